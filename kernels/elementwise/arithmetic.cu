// Element-wise arithmetic on dense tensors.
// check: -DT=bf16
// check: -DT=f32

constexpr int MAX_TERMS = 4;

// A term shorter than the output repeats.
struct Term {
    const f32* data;
    u64 length;
    f32 weight;
    u32 padding;
};

struct Terms {
    Term at[MAX_TERMS];
};

extern "C" __global__ void linear_combination(T* out, u64 count, u32 term_count, Terms terms) {
    u64 i = thread_index();
    if (i >= count) return;
    f32 sum = 0.0f;
#pragma unroll
    for (int term = 0; term < MAX_TERMS; term++)
        if (term < term_count) sum += terms.at[term].weight * terms.at[term].data[i % terms.at[term].length];
    out[i] = from_f32<T>(sum);
}

extern "C" __global__ void multiply(T* x, const T* by, u64 count) {
    u64 i = thread_index();
    if (i < count) x[i] = from_f32<T>(to_f32(x[i]) * to_f32(by[i]));
}

extern "C" __global__ void exact_gelu(T* x, u64 count) {
    u64 i = thread_index();
    if (i < count) x[i] = from_f32<T>(0.5f * to_f32(x[i]) * (1.0f + erff(to_f32(x[i]) * 0.70710678f)));
}

// Each warp writes its sums of |x - from| and of |from|.
extern "C" __global__ void l1_distance(const T* x, const T* from, u64 count, float2* partials) {
    f32 change = 0.0f, magnitude = 0.0f;
    for (u64 i = thread_index(); i < count; i += (u64)gridDim.x * blockDim.x) {
        change += fabsf(to_f32(x[i]) - to_f32(from[i]));
        magnitude += fabsf(to_f32(from[i]));
    }
    change = warp_sum<32>(change);
    magnitude = warp_sum<32>(magnitude);
    if (threadIdx.x % 32 == 0) partials[thread_index() / 32] = make_float2(change, magnitude);
}

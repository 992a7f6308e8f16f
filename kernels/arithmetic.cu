// Element-wise arithmetic on dense tensors. `sdk/nn/src/ops/elementwise.rs` has the CPU twins.
// check: -DT=bf16
// check: -DT=f32

constexpr int MOST_TERMS = 4;

// A term shorter than the output repeats.
struct Terms {
    struct { const f32* data; u64 length; f32 weight; } at[MOST_TERMS];
};

extern "C" __global__ void combine(T* out, u64 count, u32 term_count, Terms terms) {
    u64 i = thread_index();
    if (i >= count) return;
    f32 sum = 0.0f;
#pragma unroll
    for (int term = 0; term < MOST_TERMS; term++)
        if (term < term_count) sum += terms.at[term].weight * terms.at[term].data[i % terms.at[term].length];
    out[i] = narrow<T>(sum);
}

extern "C" __global__ void multiply(T* x, const T* by, u64 count) {
    u64 i = thread_index();
    if (i < count) x[i] = narrow<T>(widen(x[i]) * widen(by[i]));
}

extern "C" __global__ void exact_gelu(T* x, u64 count) {
    u64 i = thread_index();
    if (i < count) x[i] = narrow<T>(0.5f * widen(x[i]) * (1.0f + erff(widen(x[i]) * 0.70710678f)));
}

// Each warp gives its sums of |x - from| and of |from|.
extern "C" __global__ void distance(const T* x, const T* from, u64 count, float2* partials) {
    f32 change = 0.0f, size = 0.0f;
    for (u64 i = thread_index(); i < count; i += (u64)gridDim.x * blockDim.x) change += fabsf(widen(x[i]) - widen(from[i])), size += fabsf(widen(from[i]));
    change = lanes_sum<32>(change), size = lanes_sum<32>(size);
    if (threadIdx.x % 32 == 0) partials[thread_index() / 32] = make_float2(change, size);
}

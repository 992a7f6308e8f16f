// The input transform of Winograd's F(2, 3) along time. `sdk/nn/src/ops/winograd.rs` explains it, and its scale.
// check: -DT=i8
// check: -DT=bf16

constexpr int RANGE_BLOCKS = 32, RANGE_THREADS = 1024;

// Consecutive frames. In INT8, each pixel has a scale and an L2 norm.
struct Frames {
    const T* values[4];
    const f32 *scales[4], *l2_norms[4];
    u64 pixels;
    u32 count, channels;
};

// The largest scale that any pixel needs, as one partial result for each of RANGE_BLOCKS blocks. Scales are compared as
// integers, so that a NaN wins.
extern "C" __global__ void __launch_bounds__(RANGE_THREADS)
    winograd_range(const __grid_constant__ Frames frames, f32 scale_per_norm, u32* partials) {
    __shared__ u32 of_warps[RANGE_THREADS / 32];
    u32 largest = 0;
    for (u64 pixel = thread_index(); pixel < frames.pixels; pixel += RANGE_BLOCKS * RANGE_THREADS) FOR_UNROLL(t, 4)
            if (t < frames.count)
                largest = max(largest, max(__float_as_uint(frames.scales[t][pixel]),
                                           __float_as_uint(frames.l2_norms[t][pixel] * scale_per_norm)));
    largest = __reduce_max_sync(~0u, largest);
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = largest;
    __syncthreads();
    largest = __reduce_max_sync(~0u, of_warps[threadIdx.x % 32]);
    if (threadIdx.x == 0) partials[blockIdx.x] = largest;
}

// Each thread loads and stores 16 bytes of each frame.
constexpr int VECTOR = 16 / sizeof(T);

INLINE void unpack(const bf16*, uint4 bits, f32 (&to)[8]) { load((const bf16*)&bits, to); }

INLINE void unpack(const i8*, uint4 bits, f32 (&to)[16]) {
    const u32 words[4] = {bits.x, bits.y, bits.z, bits.w};
    FOR_UNROLL(i, 16) to[i] = int8_to_f32(words[i / 4], i % 4);
}

// Writes `frames.count` dense frames to `out`. In INT8, `sum_scales` become `weight_scales` times the scale of those frames.
extern "C" __global__ void winograd_input(const __grid_constant__ Frames frames, T* out, const u32* partials,
                                          const f32* weight_scales, f32* sum_scales, u32 outputs) {
    constexpr bool IS_INT8 = sizeof(T) == 1;
    const u64 elements = frames.pixels * frames.channels, first = thread_index() * VECTOR;
    const u64 source = min(first, elements - VECTOR);
    const u32 pixel = (u32)(source / VECTOR) / (frames.channels / VECTOR);
    uint4 bits[4] = {};
    f32 factors[4] = {1.0f, 1.0f, 1.0f, 1.0f};
    FOR_UNROLL(t, 4)
        if (t < frames.count) {
            bits[t] = *(const uint4*)(frames.values[t] + source);
            if (IS_INT8) factors[t] = frames.scales[t][pixel];
        }
    if (IS_INT8) {
        const f32 scale = __uint_as_float(__reduce_max_sync(~0u, partials[threadIdx.x % RANGE_BLOCKS]));
        const f32 inverse = 1.0f / scale;
        FOR_UNROLL(t, 4) factors[t] *= inverse;
        if (blockIdx.x == 0)
            for (u32 output = threadIdx.x; output < outputs; output += blockDim.x)
                sum_scales[output] = weight_scales[output] * scale;
    }
    if (first >= elements) return;
    f32 d[4][VECTOR];
    FOR_UNROLL(t, 4) {
        unpack(out, bits[t], d[t]);
        FOR_UNROLL(i, VECTOR) d[t][i] *= factors[t];
    }
    FOR_UNROLL(t, 4)
        if (t < frames.count) {
            Vector<T, VECTOR> vector;
            FOR_UNROLL(run, VECTOR / 8) {
                f32 x[8];
                FOR_UNROLL(j, 8) {
                    const int i = 8 * run + j;
                    const f32 all[4] = {0.5f * (d[1][i] + d[2][i]), d[2][i] - d[1][i], d[0][i] - d[2][i],
                                        d[3][i] - d[1][i]};
                    x[j] = IS_INT8 && t > 0 ? fminf(fmaxf(all[t], -127.0f), 127.0f) : all[t];
                }
                store(x, vector.at + 8 * run);
            }
            *(Vector<T, VECTOR>*)(out + t * elements + first) = vector;
        }
}

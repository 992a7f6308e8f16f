// Quantises a matrix to 4-bit weights. Each group tries several scales and keeps the one with the least squared error.
// check: -DT=bf16
// check: -DT=f32

constexpr int MIN_GROUP_SCALE = 43, MAX_GROUP_SCALE = 126, TRIES = 8;

// Encodes eight weights as one word, and adds their squared error to `error`.
INLINE u32 encode(const f32 (&x)[8], int group_scale, f32& error) {
    const Levels levels = Levels::of(group_scale);
    f32 magnitudes[8];
    FOR_UNROLL(level, 8)
        magnitudes[level] = to_f32(fp8{(u8)((level < 4 ? levels.low : levels.high) >> level % 4 * 8)});
    u32 word = 0;
    FOR_UNROLL(i, 8) {
        f32 nearest = magnitudes[0];
        FOR_UNROLL(level, 7)
            if (fabsf(x[i]) > 0.5f * (magnitudes[level] + magnitudes[level + 1])) {
                nearest = magnitudes[level + 1];
                word += 1u << 4 * i;
            }
        error += (fabsf(x[i]) - nearest) * (fabsf(x[i]) - nearest);
        word |= (u32)(x[i] < 0.0f) << (i % 4 * 8 + i / 4 * 4 + 3);
    }
    return word;
}

// A block of one warp quantises a row, and each half of the warp a group at a time.
extern "C" __global__ void quantize_int4(const T* from, u32 depth, u32* codes, u8* group_scales, f32* scales) {
    const u32 row = blockIdx.x, groups = depth / GROUP, word = threadIdx.x % 16;
    from += (u64)row * depth;
    f32 amax = 0.0f;
    bool finite = true;
    for (u32 i = threadIdx.x; i < depth; i += 32) {
        amax = fmaxf(amax, fabsf(to_f32(from[i])));
        finite &= isfinite(to_f32(from[i]));
    }
    const f32 scale = fp8_scale(warp_max<32>(amax));
    finite = __all_sync(~0u, finite);
    if (threadIdx.x == 0) scales[row] = finite ? scale : __uint_as_float(0x7fc00000u);

    for (u32 pair = 0; pair < groups; pair += 2) {
        const u32 requested = pair + threadIdx.x / 16, group = min(requested, groups - 1);
        f32 x[8], least_error = 3e38f;
        amax = 0.0f;
        FOR_UNROLL(i, 8) {
            x[i] = to_f32(from[group * GROUP + column_in_group(word, i)]) / scale;
            amax = fmaxf(amax, fabsf(x[i]));
        }
        const int first = from_f32<fp8>(warp_max<16>(amax)).bits + 2;
        u32 best = 0, best_scale = MIN_GROUP_SCALE;
        for (int lower = 0; lower < TRIES; lower++) {
            const int group_scale = min(max(first - lower, MIN_GROUP_SCALE), MAX_GROUP_SCALE);
            f32 error = 0.0f;
            const u32 encoded = encode(x, group_scale, error);
            error = warp_sum<16>(error);
            if (error < least_error) {
                least_error = error;
                best = encoded;
                best_scale = group_scale;
            }
        }
        if (requested == group) codes[((u64)group * gridDim.x + row) * 16 + word] = best;
        if (requested == group && word == 0) group_scales[(u64)group * gridDim.x + row] = best_scale;
    }
}

// Rounding a matrix to four bits.
// needs: four_bits.cuh
// check: -DT=bf16
// check: -DT=f32

constexpr int LOWEST_TOP = 43, HIGHEST_TOP = 126, TRIES = 8;

// Gives the word for these weights, and adds its squared error.
INLINE u32 encode(const f32 (&x)[8], int top, f32& error) {
    const Levels levels = Levels::of(top);
    f32 sizes[8];
    EACH(level, 8) sizes[level] = widen(fp8{(u8)((level < 4 ? levels.low : levels.high) >> level % 4 * 8)});
    u32 word = 0;
    EACH(i, 8) {
        f32 nearest = sizes[0];
        EACH(level, 7) if (fabsf(x[i]) > 0.5f * (sizes[level] + sizes[level + 1])) nearest = sizes[level + 1], word += 1u << 4 * i;
        error += (fabsf(x[i]) - nearest) * (fabsf(x[i]) - nearest);
        word |= (u32)(x[i] < 0.0f) << (i % 4 * 8 + i / 4 * 4 + 3);
    }
    return word;
}

// A block of one warp takes a row, and each half of it a group at a time.
extern "C" __global__ void quantize(const T* from, u32 depth, u32* codes, u8* tops, f32* scales) {
    const u32 row = blockIdx.x, groups = depth / GROUP, word = threadIdx.x % 16;
    from += (u64)row * depth;
    f32 largest = 0.0f;
    bool finite = true;
    for (u32 i = threadIdx.x; i < depth; i += 32) largest = fmaxf(largest, fabsf(widen(from[i]))), finite &= isfinite(widen(from[i]));
    const f32 scale = fp8_scale(lanes_max<32>(largest));
    finite = __all_sync(~0u, finite);
    if (threadIdx.x == 0) scales[row] = finite ? scale : __uint_as_float(0x7fc00000u);

    for (u32 pair = 0; pair < groups; pair += 2) {
        const u32 asked = pair + threadIdx.x / 16, group = min(asked, groups - 1);
        f32 x[8], least = 3e38f;
        largest = 0.0f;
        EACH(i, 8) x[i] = widen(from[group * GROUP + column_in_group(word, i)]) / scale, largest = fmaxf(largest, fabsf(x[i]));
        const int first = narrow<fp8>(lanes_max<16>(largest)).bits + 2;
        u32 best = 0, best_top = LOWEST_TOP;
        for (int lower = 0; lower < TRIES; lower++) {
            const int top = min(max(first - lower, LOWEST_TOP), HIGHEST_TOP);
            f32 error = 0.0f;
            const u32 encoded = encode(x, top, error);
            error = lanes_sum<16>(error);
            if (error < least) least = error, best = encoded, best_top = top;
        }
        if (asked == group) codes[((u64)group * gridDim.x + row) * 16 + word] = best;
        if (asked == group && word == 0) tops[(u64)group * gridDim.x + row] = best_top;
    }
}

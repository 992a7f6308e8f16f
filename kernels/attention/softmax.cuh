// The online softmax (arXiv 1805.02867), which lets attention visit the keys a tile at a time and never store a row of
// scores.
//
// For each query a kernel keeps `row_max`, the largest score so far; `row_sum`, the sum of exp(score - row_max); and an
// output accumulator, the sum of exp(score - row_max) · value. When a tile raises `row_max`, both sums are multiplied
// by exp(old max - new max). At the end, the output is the accumulator divided by `row_sum`.
//
// Base 2. The GPU has an instruction for exp2 and none for exp. So scores are multiplied by scale · log2(e), `row_max`
// is kept in those units, and a probability is exp2(score · scale_log2 - row_max): one FMA and one `ex2`. The natural
// log-sum-exp is row_max / log2(e) + log(row_sum).
//
// Lazy rescaling. Any reference near the maximum gives the same quotient, as long as nothing overflows. So Hopper's
// kernels raise `row_max` only when a score exceeds it by a threshold. After the first tiles that is rare, and most
// tiles skip both the reduction across lanes and the 64 multiplications of the accumulators.
//
// The functions below work on wgmma's accumulator layout, in which a lane has parts of two rows, `half` 0 and 1. The
// `mma.sync` kernels have layouts of their own, and write the same recurrence out.

// `row_max` before any key. It is finite, so that a row whose keys are all masked gives zeros and not NaN.
[[maybe_unused]] constexpr f32 NO_MAX = -1e30f;

// The largest of this lane's scores in one row. Two independent chains hide the latency of `fmaxf`.
template <int COUNT> INLINE f32 max_of_row(const f32 (&scores)[COUNT], int half) {
    f32 pair[2] = {scores[2 * half], scores[2 * half + 1]};
    FOR_UNROLL(j, COUNT / 4 - 1)
        FOR_UNROLL(e, 2) pair[e] = fmaxf(pair[e], scores[4 * j + 4 + 2 * half + e]);
    return fmaxf(pair[0], pair[1]);
}

// Whether any row of the warp has outgrown its `row_max`. The vote keeps the warp on one branch.
INLINE bool needs_rescale(const f32 (&tile_max)[2], const f32 (&row_max)[2], f32 threshold) {
    return __any_sync(~0u, tile_max[0] > row_max[0] + threshold || tile_max[1] > row_max[1] + threshold);
}

// Raises one row's `row_max` to `tile_max` if that exceeds it by the threshold, and rescales the row's sums to match.
INLINE void rescale_row(const f32& tile_max, f32 threshold, int half, f32 (&row_max)[2], f32 (&row_sum)[2],
                        f32 (&out)[64]) {
    const f32 new_max = tile_max > row_max[half] + threshold ? tile_max : row_max[half];
    const f32 rescale = fast_exp2(row_max[half] - new_max);
    row_max[half] = new_max;
    row_sum[half] *= rescale;
    FOR_UNROLL(j, 16)
        FOR_UNROLL(e, 2) out[4 * j + 2 * half + e] *= rescale;
}

// Turns scores into pairs of bf16 probabilities. `row_sum` gets this lane's part: the quad adds its parts after the
// last tile.
template <int COUNT>
INLINE void exponentiate(const f32 (&scores)[COUNT], f32 scale_log2, const f32 (&row_max)[2], f32 (&row_sum)[2],
                         u32 (&probs)[COUNT / 2]) {
    FOR_UNROLL(i, COUNT / 2) {
        const f32 left = fast_exp2(scores[2 * i] * scale_log2 - row_max[i % 2]);
        const f32 right = fast_exp2(scores[2 * i + 1] * scale_log2 - row_max[i % 2]);
        row_sum[i % 2] += left + right;
        probs[i] = pack_bf16(left, right);
    }
}

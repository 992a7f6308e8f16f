// Samples a token by the Gumbel-max trick. One kernel finds each row's cutoff for top-k and top-p. In the other, each
// block reduces part of a row to its best candidate and its share of the softmax's denominator. The host combines the parts.
// check: -DTHREADS=256

struct Draw {
    f32 temperature;
    // A token to return whatever the logits are, or negative to sample.
    i32 forced;
    u64 key;
    // 0 for all tokens.
    u32 top_k;
    f32 top_p;
    u32 banned_groups, padding;
};

struct Candidate {
    f32 score, token, logit, max_logit, sum_exp;
};

// Gumbel noise: the argmax of logit + noise is a sample from the softmax of the logits.
INLINE f32 gumbel(u64 key, u32 token) {
    return -logf(-log1pf(-fminf(((u32)(split_mix(key, token) >> 32) + 0.5f) * 0x1p-32f, 0x1.fffffep-1f)));
}

INLINE Candidate combine(const Candidate& a, const Candidate& b) {
    Candidate both = b.score > a.score || (b.score == a.score && b.token < a.token) ? b : a;
    both.max_logit = fmaxf(a.max_logit, b.max_logit);
    both.sum_exp = a.sum_exp * __expf(a.max_logit - both.max_logit) + b.sum_exp * __expf(b.max_logit - both.max_logit);
    return both;
}

// A block for each row. Top-p applies to what top-k leaves.
extern "C" __global__ void __launch_bounds__(SELECT_THREADS)
    top_k_top_p_cutoffs(const f32* logits, u32 vocabulary, const u8* groups, const Draw* draws, u64* cutoffs) {
    pdl_launch_dependents();
    pdl_wait();
    const Draw draw = draws[blockIdx.x];
    const Row row{logits + (u64)blockIdx.x * vocabulary, groups, vocabulary, draw.banned_groups};
    const bool samples = draw.forced < 0 && draw.temperature > 0.0f;
    __shared__ Selection selection;
    u64 cutoff = NO_CUTOFF;
    if (samples && draw.top_k != 0 && draw.top_k < vocabulary)
        cutoff =
            radix_select<false>(selection, row, cutoff, [](f32) { return 1ull; }, [&](u64) { return (u64)draw.top_k; });
    if (samples && draw.top_p < 1.0f) {
        __shared__ f32 warp_maxima[SELECT_THREADS / 32];
        f32 max_logit = MINUS_INFINITY;
        row.for_each(cutoff, [&](u64, f32 logit) { max_logit = fmaxf(max_logit, logit); });
        max_logit = warp_max<32>(max_logit);
        if (threadIdx.x % 32 == 0) warp_maxima[threadIdx.x / 32] = max_logit;
        __syncthreads();
        max_logit = warp_max<32>(warp_maxima[threadIdx.x % 32]);
        // Probabilities in fixed point, so that 2^24 of them fit a u64. `fminf` also bounds a NaN.
        auto weight = [&](f32 logit) {
            return (u64)(fminf(expf((logit - max_logit) / draw.temperature), 1.0f) * 0x1p39f);
        };
        cutoff = radix_select<true>(selection, row, cutoff, weight,
                                    [&](u64 total) { return (u64)ceil((f64)draw.top_p * total); });
    }
    if (threadIdx.x == 0) cutoffs[blockIdx.x] = cutoff;
}

// A block for each part and row.
extern "C" __global__ void __launch_bounds__(THREADS)
    sample_tokens(const f32* logits, u32 vocabulary, const u8* groups, const Draw* draws, const u64* cutoffs,
                  Candidate* candidates) {
    pdl_wait();
    const Draw draw = draws[blockIdx.y];
    const Row row{logits + (u64)blockIdx.y * vocabulary, groups, vocabulary, draw.banned_groups};
    const u64 cutoff = cutoffs[blockIdx.y];
    Candidate best{MINUS_INFINITY, 0.0f, 0.0f, -1e30f, 0.0f};
#pragma unroll 4
    for (u32 token = blockIdx.x * THREADS + threadIdx.x; token < vocabulary; token += gridDim.x * THREADS) {
        const f32 raw = row.logits[token], logit = raw / (draw.temperature > 0.0f ? draw.temperature : 1.0f);
        const f32 score = draw.forced >= 0                    ? token == draw.forced
                          : row.sort_key(token, raw) < cutoff ? MINUS_INFINITY
                          : draw.temperature > 0.0f           ? logit + gumbel(draw.key, token)
                                                              : logit;
        best = combine(best, {score, (f32)token, logit, logit, 1.0f});
    }
    __shared__ Candidate all[THREADS];
    all[threadIdx.x] = best;
    for (int half = THREADS / 2; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) all[threadIdx.x] = best = combine(best, all[threadIdx.x + half]);
    }
    if (threadIdx.x == 0) candidates[blockIdx.y * gridDim.x + blockIdx.x] = best;
}

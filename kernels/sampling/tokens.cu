// Samples a token by the Gumbel-max trick. Each block reduces part of a row of logits to its best candidate and its
// share of the softmax's denominator. The host combines the parts.
// check: -DTHREADS=256

struct Draw {
    f32 temperature;
    // A token to return whatever the logits are, or negative to sample.
    i32 forced;
    u64 key;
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

// A block for each part and row.
extern "C" __global__ void __launch_bounds__(THREADS)
    sample_tokens(const f32* logits, u32 vocabulary, const Draw* draws, Candidate* candidates) {
    pdl_wait();
    const Draw draw = draws[blockIdx.y];
    Candidate best{MINUS_INFINITY, 0.0f, 0.0f, -1e30f, 0.0f};
#pragma unroll 4
    for (u32 token = blockIdx.x * THREADS + threadIdx.x; token < vocabulary; token += gridDim.x * THREADS) {
        const f32 logit =
            logits[(u64)blockIdx.y * vocabulary + token] / (draw.temperature > 0.0f ? draw.temperature : 1.0f);
        const f32 score = draw.forced >= 0          ? token == draw.forced
                          : draw.temperature > 0.0f ? logit + gumbel(draw.key, token)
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

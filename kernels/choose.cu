// Each part of a row of logits puts forward its best token. `sdk/nn/src/ops/sampling.rs` has the CPU twin, and joins the parts.
// check: -DTHREADS=256

struct Draw {
    f32 temperature;
    // Negative for a free choice.
    i32 forced;
    u64 key;
};

struct Candidate {
    f32 score, token, logit, top, total;
};

// The largest of logit + this is a draw from their softmax.
INLINE f32 gumbel(u64 key, u32 token) {
    return -logf(-log1pf(-fminf(((u32)(split_mix(key, token) >> 32) + 0.5f) * 0x1p-32f, 0x1.fffffep-1f)));
}

INLINE Candidate join(const Candidate& a, const Candidate& b) {
    Candidate both = b.score > a.score || (b.score == a.score && b.token < a.token) ? b : a;
    both.top = fmaxf(a.top, b.top), both.total = a.total * __expf(a.top - both.top) + b.total * __expf(b.top - both.top);
    return both;
}

// A block for each part and row.
extern "C" __global__ void __launch_bounds__(THREADS) nominate(const f32* logits, u32 tokens, const Draw* draws, Candidate* candidates) {
    await_previous();
    const Draw draw = draws[blockIdx.y];
    Candidate own{MINUS_INFINITY, 0.0f, 0.0f, -1e30f, 0.0f};
#pragma unroll 4
    for (u32 token = blockIdx.x * THREADS + threadIdx.x; token < tokens; token += gridDim.x * THREADS) {
        const f32 logit = logits[(u64)blockIdx.y * tokens + token] / (draw.temperature > 0.0f ? draw.temperature : 1.0f);
        const f32 score = draw.forced >= 0 ? token == draw.forced : draw.temperature > 0.0f ? logit + gumbel(draw.key, token) : logit;
        own = join(own, {score, (f32)token, logit, logit, 1.0f});
    }
    __shared__ Candidate all[THREADS];
    all[threadIdx.x] = own;
    for (int half = THREADS / 2; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) all[threadIdx.x] = own = join(own, all[threadIdx.x + half]);
    }
    if (threadIdx.x == 0) candidates[blockIdx.y * gridDim.x + blockIdx.x] = own;
}

// Routing for a mixture of experts: top-k, the sort by expert, the permutation of tokens into slots, and the weighted
// sum back.
// check: -DT=bf16 -DEXPERTS=64 -DTOP_K=8 -DFIRST_LOCAL_EXPERT=0 -DLOCAL_EXPERTS=64
// check: -DT=f32 -DEXPERTS=3 -DTOP_K=1 -DFIRST_LOCAL_EXPERT=1 -DLOCAL_EXPERTS=2

// The slot of a choice whose expert is on another rank. Tiles number this rank's LOCAL_EXPERTS from 0.
constexpr u32 NO_SLOT = ~0u;
INLINE bool is_local(u32 slot) { return LOCAL_EXPERTS == EXPERTS || slot != NO_SLOT; }

// One warp picks a token's TOP_K experts. Their `weights` are the softmax of their logits.
extern "C" __global__ void moe_top_k(const f32* logits, u32 tokens, u32* choices, f32* weights) {
    pdl_launch_dependents();
    pdl_wait();
    constexpr int PER_LANE = (EXPERTS + 31) / 32;
    const u64 token = thread_index() / 32;
    const u32 lane = threadIdx.x % 32;
    if (token >= tokens) return;
    // Integers that sort as the logits do, with 0 for none, so that even NaN logits pick experts that exist.
    u32 sort_keys[PER_LANE], choice = 0;
    FOR_UNROLL(i, PER_LANE) {
        const u32 bits = 32 * i + lane < EXPERTS ? __float_as_uint(logits[token * EXPERTS + 32 * i + lane]) : 0;
        sort_keys[i] = 32 * i + lane < EXPERTS ? max(bits >> 31 ? ~bits : bits | 0x80000000u, 1u) : 0;
    }
    for (int round = 0; round < TOP_K; round++) {
        u32 best = 0, expert = 0;
        FOR_UNROLL(i, PER_LANE)
            if (sort_keys[i] > best) {
                best = sort_keys[i];
                expert = 32 * i + lane;
            }
        expert = __reduce_min_sync(~0u, best == __reduce_max_sync(~0u, best) ? expert : ~0u);
        FOR_UNROLL(i, PER_LANE)
            if (expert == 32 * i + lane) sort_keys[i] = 0;
        if (lane == round) choice = expert;
    }
    const f32 logit = lane < TOP_K ? logits[token * EXPERTS + choice] : MINUS_INFINITY;
    const f32 weight = expf(logit - warp_max<32>(logit)), total = warp_sum<32>(weight);
    if (lane < TOP_K) {
        choices[token * TOP_K + lane] = choice;
        weights[token * TOP_K + lane] = weight / total;
    }
}

// A counting sort of the choices by expert, in one block with at least a thread for each expert. `sources` gets each
// slot's token. The order within an expert varies from run to run, and no result depends on it.
extern "C" __global__ void moe_sort(const u32* choices, u32 count, u32* slots, u32* sources, Tile* tiles, int max_tiles,
                                    int tile_slots) {
    __shared__ int counts[LOCAL_EXPERTS], starts[LOCAL_EXPERTS], used;
    const int thread = threadIdx.x;
    pdl_launch_dependents();
    if (thread < LOCAL_EXPERTS) counts[thread] = 0;
    pdl_wait();
    __syncthreads();
    for (u32 i = thread; i < count; i += blockDim.x)
        slots[i] = choices[i] - FIRST_LOCAL_EXPERT < LOCAL_EXPERTS
                       ? atomicAdd(&counts[choices[i] - FIRST_LOCAL_EXPERT], 1)
                       : NO_SLOT;
    __syncthreads();
    if (thread < LOCAL_EXPERTS) {
        int start = 0, tile = 0, all = 0;
        for (int expert = 0; expert < LOCAL_EXPERTS; expert++) {
            const int needed = (counts[expert] + tile_slots - 1) >> (__ffs(tile_slots) - 1);
            if (expert < thread) {
                start += counts[expert];
                tile += needed;
            }
            all += needed;
        }
        for (int done = 0; done < counts[thread]; done += tile_slots)
            tiles[tile++] = {thread, start + done, min(counts[thread] - done, tile_slots), all};
        starts[thread] = start;
        if (thread == 0) used = all;
    }
    __syncthreads();
    for (int tile = used + thread; tile < max_tiles; tile += blockDim.x) tiles[tile] = {0, 0, 0, used};
    for (u32 i = thread; i < count; i += blockDim.x)
        if (is_local(slots[i])) sources[slots[i] += starts[choices[i] - FIRST_LOCAL_EXPERT]] = i / TOP_K;
}

// Copies each token's row of `pieces` × 16 bytes to its slots, with its FP8 scale if it has one.
extern "C" __global__ void moe_permute(const uint4* rows, const f32* scales, u64 tokens, u32 pieces, const u32* slots,
                                       uint4* out, f32* out_scales) {
    const u64 token = thread_index() / pieces, piece = thread_index() % pieces;
    if (token >= tokens) return;
    const uint4 value = rows[thread_index()];
    FOR_UNROLL(choice, TOP_K) {
        const u64 slot = slots[token * TOP_K + choice];
        if (!is_local(slot)) continue;
        out[slot * pieces + piece] = value;
        if (scales && piece == 0) out_scales[slot] = scales[token];
    }
}

// Adds to each token the weighted sum of its slots. A thread takes eight channels.
extern "C" __global__ void moe_combine(const T* results, const u32* slots, const f32* weights, u64 tokens, u32 width,
                                       T* x) {
    pdl_launch_dependents();
    pdl_wait();
    const u64 at = 8 * thread_index(), token = at / width;
    if (token >= tokens) return;
    f32 sums[8], terms[TOP_K][8] = {};
    load(x + at, sums);
    FOR_UNROLL(choice, TOP_K)
        if (const u32 slot = slots[token * TOP_K + choice]; is_local(slot))
            load(results + (u64)slot * width + at % width, terms[choice]);
    FOR_UNROLL(choice, TOP_K)
        FOR_UNROLL(i, 8) sums[i] += weights[token * TOP_K + choice] * terms[choice][i];
    store(sums, x + at);
}

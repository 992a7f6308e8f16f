// Sending tokens to their experts, and bringing the results back.
// needs: experts.cuh
// check: -DT=bf16 -DEXPERTS=64 -DCHOSEN=8 -DFIRST_HELD=0 -DHELD=64
// check: -DT=f32 -DEXPERTS=3 -DCHOSEN=1 -DFIRST_HELD=1 -DHELD=2

// That of a choice whose expert is on another rank. Tiles number the HELD experts from 0.
constexpr u32 NO_SLOT = ~0u;
INLINE bool is_real(u32 slot) { return HELD == EXPERTS || slot != NO_SLOT; }

// A warp takes a token. The shares are the softmax of the chosen logits.
extern "C" __global__ void route(const f32* logits, u32 tokens, u32* choices, f32* shares) {
    let_next_start();
    await_previous();
    constexpr int EACH_LANE = (EXPERTS + 31) / 32;
    const u64 token = thread_index() / 32;
    const u32 lane = threadIdx.x % 32;
    if (token >= tokens) return;
    // Integers in the logits' order, with 0 for none, so that even NaN leads to experts that exist.
    u32 ranks[EACH_LANE], choice = 0;
    EACH(i, EACH_LANE) {
        const u32 bits = 32 * i + lane < EXPERTS ? __float_as_uint(logits[token * EXPERTS + 32 * i + lane]) : 0;
        ranks[i] = 32 * i + lane < EXPERTS ? max(bits >> 31 ? ~bits : bits | 0x80000000u, 1u) : 0;
    }
    for (int round = 0; round < CHOSEN; round++) {
        u32 best = 0, expert = 0;
        EACH(i, EACH_LANE) if (ranks[i] > best) best = ranks[i], expert = 32 * i + lane;
        expert = __reduce_min_sync(~0u, best == __reduce_max_sync(~0u, best) ? expert : ~0u);
        EACH(i, EACH_LANE) if (expert == 32 * i + lane) ranks[i] = 0;
        if (lane == round) choice = expert;
    }
    const f32 logit = lane < CHOSEN ? logits[token * EXPERTS + choice] : MINUS_INFINITY;
    const f32 weight = expf(logit - lanes_max<32>(logit)), total = lanes_sum<32>(weight);
    if (lane < CHOSEN) choices[token * CHOSEN + lane] = choice, shares[token * CHOSEN + lane] = weight / total;
}

// One block, with a thread for each expert at least. The order within an expert varies, and no result depends on it.
extern "C" __global__ void sort(const u32* choices, u32 count, u32* slots, u32* sources, Tile* tiles, int most_tiles, int tile_slots) {
    __shared__ int counts[HELD], starts[HELD], used;
    const int own = threadIdx.x;
    let_next_start();
    if (own < HELD) counts[own] = 0;
    await_previous();
    __syncthreads();
    for (u32 i = own; i < count; i += blockDim.x) slots[i] = choices[i] - FIRST_HELD < HELD ? atomicAdd(&counts[choices[i] - FIRST_HELD], 1) : NO_SLOT;
    __syncthreads();
    if (own < HELD) {
        int start = 0, tile = 0, all = 0;
        for (int expert = 0; expert < HELD; expert++) {
            const int needed = (counts[expert] + tile_slots - 1) >> (__ffs(tile_slots) - 1);
            if (expert < own) start += counts[expert], tile += needed;
            all += needed;
        }
        for (int done = 0; done < counts[own]; done += tile_slots) tiles[tile++] = {own, start + done, min(counts[own] - done, tile_slots), all};
        starts[own] = start;
        if (own == 0) used = all;
    }
    __syncthreads();
    for (int tile = used + own; tile < most_tiles; tile += blockDim.x) tiles[tile] = {0, 0, 0, used};
    for (u32 i = own; i < count; i += blockDim.x)
        if (is_real(slots[i])) sources[slots[i] += starts[choices[i] - FIRST_HELD]] = i / CHOSEN;
}

// Copies each row of `pieces` times 16 bytes to its slots, with its scale if it has one.
extern "C" __global__ void spread(const uint4* rows, const f32* scales, u64 tokens, u32 pieces, const u32* slots, uint4* out, f32* out_scales) {
    const u64 token = thread_index() / pieces, piece = thread_index() % pieces;
    if (token >= tokens) return;
    const uint4 value = rows[thread_index()];
    EACH(choice, CHOSEN) {
        const u64 slot = slots[token * CHOSEN + choice];
        if (!is_real(slot)) continue;
        out[slot * pieces + piece] = value;
        if (scales && piece == 0) out_scales[slot] = scales[token];
    }
}

// Adds to each token the weighted sum of its slots. A thread takes eight channels.
extern "C" __global__ void collect(const T* results, const u32* slots, const f32* shares, u64 tokens, u32 width, T* x) {
    let_next_start();
    await_previous();
    const u64 at = 8 * thread_index(), token = at / width;
    if (token >= tokens) return;
    f32 sums[8], terms[CHOSEN][8] = {};
    load(x + at, sums);
    EACH(choice, CHOSEN) if (const u32 slot = slots[token * CHOSEN + choice]; is_real(slot)) load(results + (u64)slot * width + at % width, terms[choice]);
    EACH(choice, CHOSEN) EACH(i, 8) sums[i] += shares[token * CHOSEN + choice] * terms[choice][i];
    store(sums, x + at);
}

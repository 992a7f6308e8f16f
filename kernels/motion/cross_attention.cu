// FloodDiffusion's cross-attention, in place. Each row attends to its own prompt, which has its own address and length.
// The weights of the queries' RMSNorm are folded into the keys, so only its scale is left to apply.
// check: -DT=bf16 -DWIDTH=1024 -DPOSE=135 -DBLOCKS=8
// check: -DT=f32 -DWIDTH=384 -DPOSE=260 -DBLOCKS=1

constexpr int TILE = 16, HEADS = WIDTH / HEAD_SIZE, WARPS = HEADS < 8 ? HEADS : 8;
// 1 / sqrt(HEAD_SIZE), in the base-2 units of `softmax.cuh`.
constexpr f32 SCORE_SCALE = 0.08838834764831845f * LOG2_E;

// A tile's keys, [TILE, WIDTH]. Its values follow as [WIDTH, TILE].
INLINE const T* keys_of(const T* text, u32 tile, u32 block) {
    return text + (u64)(tile * BLOCKS + block) * 2 * TILE * WIDTH;
}

// The factor of one query's scores. The whole warp must call it.
INLINE f32 score_scale(const T* queries) {
    f32 squares = 0.0f, x[4];
    FOR_UNROLL(head, HEADS) {
        load(queries + head * HEAD_SIZE + threadIdx.x % 32 * 4, x);
        FOR_UNROLL(i, 4) squares += x[i] * x[i];
    }
    return inverse_rms(warp_sum<32>(squares)) * SCORE_SCALE;
}

// For bf16. A block takes 16 rows, and a warp one head. Operands go from global memory straight into MMA fragments: a
// dot product may be summed in any order, so a lane takes the same 16 bytes of each query and key, and four
// neighbouring tokens of the values. Rows that share a prompt are computed together.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
    motion_cross_attention(const Row* table, T* queries, u32 rows, u32 block) {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, lane_row = lane / 4, quad_lane = lane % 4;
    const int first = blockIdx.x * TILE, count = min((int)rows - first, TILE);
    queries += (u64)first * WIDTH;
    pdl_launch_dependents();
    pdl_wait();

    const Row own_row = table[first + min(lane % TILE, count - 1)];
    __shared__ f32 scales[TILE];
    FOR_UNROLL(round, (TILE + WARPS - 1) / WARPS)
        if (const int row = round * WARPS + warp; row < TILE) {
            const f32 scale = score_scale(queries + min(row, count - 1) * WIDTH);
            if (lane == 0) scales[row] = scale;
        }
    __syncthreads();

    for (int head = warp; head < HEADS; head += WARPS) {
        const int channel = head * HEAD_SIZE + 8 * quad_lane;
        Vector<u32, 4> q[2][4] = {};
        FOR_UNROLL(half, 2)
            FOR_UNROLL(chunk, 4)
                if (lane_row + 8 * half < count)
                    q[half][chunk] =
                        *(const Vector<u32, 4>*)(queries + (lane_row + 8 * half) * WIDTH + channel + 32 * chunk);
        f32 out[16][4] = {}, row_max[2] = {NO_MAX, NO_MAX}, row_sum[2] = {};

        for (u32 remaining = __ballot_sync(~0u, lane < count && own_row.tokens > 0); remaining;) {
            const int leader = __ffs(remaining) - 1;
            const T* text = (const T*)__shfl_sync(~0u, (u64)own_row.text, leader);
            const u32 tokens = __shfl_sync(~0u, own_row.tokens, leader);
            const u32 readers = remaining & __ballot_sync(~0u, own_row.text == text);
            remaining &= ~readers;
            for (u32 start = 0; start < tokens; start += TILE) {
                // Column c of MMA n is token 4 (c / 2) + 2 n + c % 2. In output t of a chunk, it is channel 8 (c / 2) +
                // 2 t + c % 2.
                const T *keys = keys_of(text, start / TILE, block), *values = keys + TILE * WIDTH;
                Vector<u32, 4> k[2][4];
                uint2 v[16];
                FOR_UNROLL(n, 2)
                    FOR_UNROLL(chunk, 4)
                        k[n][chunk] =
                            *(const Vector<u32, 4>*)(keys + (lane_row / 2 * 4 + 2 * n + lane_row % 2) * WIDTH +
                                                     channel + 32 * chunk);
                FOR_UNROLL(t, 16)
                    v[t] =
                        *(const uint2*)(values +
                                        (head * HEAD_SIZE + t / 4 * 32 + lane_row / 2 * 8 + t % 4 * 2 + lane_row % 2) *
                                            TILE +
                                        4 * quad_lane);

                f32 score[2][4] = {};
                FOR_UNROLL(chunk, 4)
                    FOR_UNROLL(step, 2) {
                        u32 a[4];
                        FOR_UNROLL(i, 4) a[i] = q[i % 2][chunk].at[2 * step + i / 2];
                        FOR_UNROLL(n, 2)
                            mma_m16n8k16(score[n], a, k[n][chunk].at[2 * step], k[n][chunk].at[2 * step + 1]);
                    }
                u32 probs[4];
                FOR_UNROLL(half, 2) {
                    const bool reads = readers >> (lane_row + 8 * half) & 1;
                    f32 x[4], new_max = row_max[half];
                    FOR_UNROLL(i, 4) {
                        x[i] = reads && start + 4 * quad_lane + i < tokens
                                   ? score[i / 2][2 * half + i % 2] * scales[lane_row + 8 * half]
                                   : MINUS_INFINITY;
                        new_max = fmaxf(new_max, x[i]);
                    }
                    new_max = warp_max<4>(new_max);
                    const f32 rescale = fast_exp2(row_max[half] - new_max);
                    FOR_UNROLL(i, 4) x[i] = fast_exp2(x[i] - new_max);
                    row_max[half] = new_max;
                    row_sum[half] = row_sum[half] * rescale + x[0] + x[1] + x[2] + x[3];
                    FOR_UNROLL(n, 2) probs[2 * n + half] = pack_bf16(x[2 * n], x[2 * n + 1]);
                    FOR_UNROLL(t, 16)
                        FOR_UNROLL(i, 2) out[t][2 * half + i] *= rescale;
                }
                FOR_UNROLL(t, 16) mma_m16n8k16(out[t], probs, v[t].x, v[t].y);
            }
        }

        FOR_UNROLL(half, 2) {
            const f32 sum = warp_sum<4>(row_sum[half]), factor = sum == 0.0f ? 0.0f : 1.0f / sum;
            FOR_UNROLL(chunk, 4)
                if (lane_row + 8 * half < count) {
                    f32 x[8];
                    FOR_UNROLL(i, 8) x[i] = out[4 * chunk + i / 2][2 * half + i % 2] * factor;
                    store(x, queries + (lane_row + 8 * half) * WIDTH + channel + 32 * chunk);
                }
        }
    }
}

// For f32. A block takes a row, and a warp one head.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
    motion_cross_attention_naive(const Row* table, T* queries, u32, u32 block) {
    pdl_launch_dependents();
    pdl_wait();
    const Row row = table[blockIdx.x];
    queries += (u64)blockIdx.x * WIDTH;
    const f32 scale = score_scale(queries);
    __syncthreads();

    for (int channel = 4 * threadIdx.x; channel < WIDTH && row.tokens > 0; channel += WARPS * HEAD_SIZE) {
        f32 q[4], k[4], out[4] = {}, row_max = NO_MAX, row_sum = 0.0f;
        load(queries + channel, q);
        for (u32 token = 0; token < row.tokens; token++) {
            const T* keys = keys_of(row.text, token / TILE, block);
            load(keys + token % TILE * WIDTH + channel, k);
            const f32 score = warp_sum<32>(q[0] * k[0] + q[1] * k[1] + q[2] * k[2] + q[3] * k[3]) * scale;
            const f32 new_max = fmaxf(row_max, score);
            const f32 rescale = fast_exp2(row_max - new_max), prob = fast_exp2(score - new_max);
            row_max = new_max;
            row_sum = row_sum * rescale + prob;
            FOR_UNROLL(i, 4)
                out[i] = out[i] * rescale + prob * to_f32(keys[(WIDTH + channel + i) * TILE + token % TILE]);
        }
        FOR_UNROLL(i, 4) out[i] /= row_sum;
        store(out, queries + channel);
    }
}

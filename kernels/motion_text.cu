// FloodDiffusion's cross-attention, in place. Each row attends to its own prompt, wherever that lies and however long it is.
// The keys carry the weights of the queries' norm, so only its scale is left to apply.
// needs: motion.cuh
// check: -DT=bf16 -DWIDTH=1024 -DPOSE=135 -DBLOCKS=8
// check: -DT=f32 -DWIDTH=384 -DPOSE=260 -DBLOCKS=1

constexpr int TILE = 16, HEADS = WIDTH / HEAD_SIZE, WARPS = HEADS < 8 ? HEADS : 8;
// 1 / sqrt(HEAD_SIZE), for powers of two.
constexpr f32 SCORE_SCALE = 0.08838834764831845f * LOG2_E;

// [TILE, WIDTH], and then the values as [WIDTH, TILE].
INLINE const T* keys_of(const T* text, u32 tile, u32 block) { return text + (u64)(tile * BLOCKS + block) * 2 * TILE * WIDTH; }

// A warp calls it.
INLINE f32 score_scale(const T* queries) {
    f32 squares = 0.0f, x[4];
    EACH(head, HEADS) {
        load(queries + head * HEAD_SIZE + threadIdx.x % 32 * 4, x);
        EACH(i, 4) squares += x[i] * x[i];
    }
    return inverse_rms(lanes_sum<32>(squares)) * SCORE_SCALE;
}

// For bf16. A block takes 16 rows, and a warp one head. Operands go from memory straight into the tensor cores: the order
// of a sum is free, so a lane takes the same 16 bytes of each query and key, and four neighbouring tokens of the values.
extern "C" __global__ void __launch_bounds__(32 * WARPS) attend_text(const Row* table, T* queries, u32 rows, u32 block) {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, line = lane / 4, quarter = lane % 4;
    const int first = blockIdx.x * TILE, count = min((int)rows - first, TILE);
    queries += (u64)first * WIDTH;
    let_next_start();
    await_previous();

    const Row own = table[first + min(lane % TILE, count - 1)];
    __shared__ f32 scales[TILE];
    EACH(turn, (TILE + WARPS - 1) / WARPS) if (const int row = turn * WARPS + warp; row < TILE) {
        const f32 scale = score_scale(queries + min(row, count - 1) * WIDTH);
        if (lane == 0) scales[row] = scale;
    }
    __syncthreads();

    for (int head = warp; head < HEADS; head += WARPS) {
        const int channel = head * HEAD_SIZE + 8 * quarter;
        Pack<u32, 4> q[2][4] = {};
        EACH(half, 2) EACH(chunk, 4) if (line + 8 * half < count) q[half][chunk] = *(const Pack<u32, 4>*)(queries + (line + 8 * half) * WIDTH + channel + 32 * chunk);
        f32 out[16][4] = {}, top[2] = {-1e30f, -1e30f}, total[2] = {};

        for (u32 left = __ballot_sync(~0u, lane < count && own.tokens > 0); left;) {
            const int leader = __ffs(left) - 1;
            const T* text = (const T*)__shfl_sync(~0u, (u64)own.text, leader);
            const u32 tokens = __shfl_sync(~0u, own.tokens, leader), readers = left & __ballot_sync(~0u, own.text == text);
            left &= ~readers;
            for (u32 start = 0; start < tokens; start += TILE) {
                // Column c of product n is token 4 (c / 2) + 2 n + c % 2. Of output t of a chunk, it is channel 8 (c / 2) + 2 t + c % 2.
                const T *keys = keys_of(text, start / TILE, block), *values = keys + TILE * WIDTH;
                Pack<u32, 4> k[2][4];
                uint2 v[16];
                EACH(n, 2) EACH(chunk, 4) k[n][chunk] = *(const Pack<u32, 4>*)(keys + (line / 2 * 4 + 2 * n + line % 2) * WIDTH + channel + 32 * chunk);
                EACH(t, 16) v[t] = *(const uint2*)(values + (head * HEAD_SIZE + t / 4 * 32 + line / 2 * 8 + t % 4 * 2 + line % 2) * TILE + 4 * quarter);

                f32 score[2][4] = {};
                EACH(chunk, 4) EACH(step, 2) {
                    u32 a[4];
                    EACH(i, 4) a[i] = q[i % 2][chunk].at[2 * step + i / 2];
                    EACH(n, 2) multiply_add(score[n], a, k[n][chunk].at[2 * step], k[n][chunk].at[2 * step + 1]);
                }
                u32 weights[4];
                EACH(half, 2) {
                    const bool reads = readers >> (line + 8 * half) & 1;
                    f32 x[4], higher = top[half];
                    EACH(i, 4) {
                        x[i] = reads && start + 4 * quarter + i < tokens ? score[i / 2][2 * half + i % 2] * scales[line + 8 * half] : MINUS_INFINITY;
                        higher = fmaxf(higher, x[i]);
                    }
                    higher = lanes_max<4>(higher);
                    const f32 fade = power_of_two(top[half] - higher);
                    EACH(i, 4) x[i] = power_of_two(x[i] - higher);
                    top[half] = higher, total[half] = total[half] * fade + x[0] + x[1] + x[2] + x[3];
                    EACH(n, 2) weights[2 * n + half] = pack_bf16(x[2 * n], x[2 * n + 1]);
                    EACH(t, 16) EACH(i, 2) out[t][2 * half + i] *= fade;
                }
                EACH(t, 16) multiply_add(out[t], weights, v[t].x, v[t].y);
            }
        }

        EACH(half, 2) {
            const f32 sum = lanes_sum<4>(total[half]), factor = sum == 0.0f ? 0.0f : 1.0f / sum;
            EACH(chunk, 4) if (line + 8 * half < count) {
                f32 x[8];
                EACH(i, 8) x[i] = out[4 * chunk + i / 2][2 * half + i % 2] * factor;
                store(x, queries + (line + 8 * half) * WIDTH + channel + 32 * chunk);
            }
        }
    }
}

// For f32. A block takes a row, and a warp one head.
extern "C" __global__ void __launch_bounds__(32 * WARPS) attend_text_plainly(const Row* table, T* queries, u32, u32 block) {
    let_next_start();
    await_previous();
    const Row row = table[blockIdx.x];
    queries += (u64)blockIdx.x * WIDTH;
    const f32 scale = score_scale(queries);
    __syncthreads();

    for (int channel = 4 * threadIdx.x; channel < WIDTH && row.tokens > 0; channel += WARPS * HEAD_SIZE) {
        f32 q[4], k[4], out[4] = {}, top = -1e30f, total = 0.0f;
        load(queries + channel, q);
        for (u32 token = 0; token < row.tokens; token++) {
            const T* keys = keys_of(row.text, token / TILE, block);
            load(keys + token % TILE * WIDTH + channel, k);
            const f32 score = lanes_sum<32>(q[0] * k[0] + q[1] * k[1] + q[2] * k[2] + q[3] * k[3]) * scale, higher = fmaxf(top, score);
            const f32 fade = power_of_two(top - higher), weight = power_of_two(score - higher);
            top = higher, total = total * fade + weight;
            EACH(i, 4) out[i] = out[i] * fade + weight * widen(keys[(WIDTH + channel + i) * TILE + token % TILE]);
        }
        EACH(i, 4) out[i] /= total;
        store(out, queries + channel);
    }
}

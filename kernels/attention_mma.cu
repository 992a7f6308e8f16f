// bf16 attention on the tensor cores of sm_80 and later, for heads of up to 128 channels in multiples of 8.
//
// A block of four warps takes one head of one tile of queries. Each warp has STRIPS strips of 16 queries, and keeps
// their outputs in registers while tiles of keys pass through shared memory. Values load during the first product, and
// the next keys during the softmax and the second.
// needs: heads.cuh
// needs: attention_request.cuh
// check: -DHEAD_SIZE=128 -DSTRIPS=2 -DOUT=bf16 -DMASKED=0
// check: -DHEAD_SIZE=128 -DSTRIPS=1 -DOUT=bf16 -DMASKED=1
// check: -DHEAD_SIZE=72 -DSTRIPS=1 -DOUT=f32 -DMASKED=1

constexpr int THREADS = 128, QUERY_TILE = 64 * STRIPS, KEY_TILE = 64;
constexpr int DEPTH = (HEAD_SIZE + 15) / 16 * 16;
// Sixteen spare bytes put the eight rows that `ldmatrix` reads in different banks.
constexpr int PITCH = DEPTH + 8;

// Rows from `valid` on, and channels beyond the head, become zeros.
template <int ROWS> INLINE void load_tile(bf16* tile, const bf16* first_row, i64 row_stride, int valid) {
    constexpr int PIECES = DEPTH / 8;
    // Unrolled, every address would be kept in registers for the whole kernel.
#pragma unroll 1
    for (int i = 0; i < ROWS * PIECES / THREADS; i++) {
        int piece = i * THREADS + threadIdx.x, row = piece / PIECES, column = piece % PIECES * 8;
        bool real = row < valid && column < HEAD_SIZE;
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(tile + row * PITCH + column)),
                     "l"(real ? first_row + row * row_stride + column : first_row), "r"(real ? 16 : 0));
    }
}

INLINE void await_tiles() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

INLINE void load_fragments(u32 (&to)[4], const bf16* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)));
}

INLINE void load_fragments_transposed(u32 (&to)[4], const bf16* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(shared_address(row)));
}



extern "C" __global__ void __launch_bounds__(THREADS, STRIPS == 1 ? 3 : 2)
attend_mma(const __grid_constant__ Request request, f32 scale) {
    extern __shared__ uint4 shared[];
    __shared__ int bounds[2];
    bf16 *query_tile = (bf16*)shared, *key_tile = query_tile + QUERY_TILE * PITCH, *value_tile = key_tile + KEY_TILE * PITCH;

    const int lane = threadIdx.x % 32, warp_row = threadIdx.x / 32 * 16 * STRIPS;
    const int head = blockIdx.y, key_head = head / (int)request.group;
    const Sequence sequence = request.sequence_of(blockIdx.x);
    const int skipped = (blockIdx.x - sequence.first_tile) * QUERY_TILE;
    const int first_query = sequence.first_query + skipped, queries = min((int)sequence.queries - skipped, QUERY_TILE);
    let_next_start();
    await_previous();
    load_tile<QUERY_TILE>(query_tile, request.queries.at<bf16>(first_query, head), request.queries.row_stride, queries);

    // Keys that no query of the tile sees are never loaded.
    int lowest = 0, highest = 0x7fffffff;
    if (MASKED && request.ranges) {
        if (threadIdx.x == 0) bounds[0] = 0x7fffffff, bounds[1] = 0;
        __syncthreads();
        if (threadIdx.x < queries) {
            int2 visible = request.visible(first_query + threadIdx.x);
            atomicMin(&bounds[0], visible.x);
            atomicMax(&bounds[1], visible.y);
        }
        __syncthreads();
        lowest = bounds[0], highest = bounds[1];
    }

    f32 out[STRIPS][DEPTH / 8][4] = {}, top[STRIPS][2], sum[STRIPS][2] = {};
    EACH(s, STRIPS) top[s][0] = top[s][1] = MINUS_INFINITY;
    scale *= LOG2_E;

    int base = 0;
    for (int e = 0; e < sequence.extents; e++) {
        const Extent& extent = request.extents()[sequence.first_extent + e];
        const bf16 *keys = extent.keys.at<bf16>(0, key_head), *values = extent.values.at<bf16>(0, key_head);
        const i64 key_stride = extent.keys.row_stride, value_stride = extent.values.row_stride;
        const int begin = max(lowest - base, 0), end = min(highest - base, (int)extent.rows);
        if (begin < end) load_tile<KEY_TILE>(key_tile, keys + begin * key_stride, key_stride, end - begin);

        for (int start = begin; start < end; start += KEY_TILE) {
            await_tiles();
            load_tile<KEY_TILE>(value_tile, values + start * value_stride, value_stride, end - start);
            f32 score[STRIPS][KEY_TILE / 8][4] = {};
            EACH(d, DEPTH / 16) {
                u32 q[STRIPS][4], k[4];
                EACH(s, STRIPS) load_fragments(q[s], query_tile + (warp_row + s * 16 + lane % 16) * PITCH + d * 16 + lane / 16 * 8);
                EACH(n, KEY_TILE / 16) {
                    load_fragments(k, key_tile + (n * 16 + lane / 16 * 8 + lane % 8) * PITCH + d * 16 + lane / 8 % 2 * 8);
                    EACH(s, STRIPS) EACH(half, 2) multiply_add(score[s][2 * n + half], q[s], k[2 * half], k[2 * half + 1]);
                }
            }
            await_tiles();
            const int next = start + KEY_TILE;
            if (next < end) load_tile<KEY_TILE>(key_tile, keys + next * key_stride, key_stride, end - next);

            EACH(s, STRIPS) EACH(half, 2) {
                EACH(n, KEY_TILE / 8) EACH(j, 2) score[s][n][2 * half + j] *= scale;
                if (MASKED || next > end) {
                    const int query = first_query + min(warp_row + s * 16 + half * 8 + lane / 4, queries - 1);
                    const int2 visible = MASKED ? request.visible(query) : make_int2(0, 0x7fffffff);
                    const int from = visible.x, to = min(visible.y, base + end);
                    const f32* bias = MASKED && request.bias.address ? request.bias.at<f32>(query, head) : nullptr;
                    EACH(n, KEY_TILE / 8) EACH(j, 2) {
                        const int key = base + start + n * 8 + lane % 4 * 2 + j;
                        f32& x = score[s][n][2 * half + j];
                        if (key < from || key >= to) x = MINUS_INFINITY;
                        else if (bias) x += bias[key * request.bias_key_stride] * LOG2_E;
                    }
                }
                f32 higher = top[s][half];
                EACH(n, KEY_TILE / 8) EACH(j, 2) higher = fmaxf(higher, score[s][n][2 * half + j]);
                higher = lanes_max<4>(higher);
                const f32 shift = higher == MINUS_INFINITY ? 0.0f : higher, fade = power_of_two(top[s][half] - shift);
                top[s][half] = higher;
                sum[s][half] *= fade;
                EACH(n, KEY_TILE / 8) EACH(j, 2) {
                    f32& x = score[s][n][2 * half + j];
                    x = power_of_two(x - shift);
                    sum[s][half] += x;
                }
                EACH(d, DEPTH / 8) EACH(j, 2) out[s][d][2 * half + j] *= fade;
            }

            EACH(n, KEY_TILE / 16) {
                u32 p[STRIPS][4], v[4];
                EACH(s, STRIPS) EACH(i, 4) p[s][i] = pack_bf16(score[s][2 * n + i / 2][i % 2 * 2], score[s][2 * n + i / 2][i % 2 * 2 + 1]);
                EACH(d, DEPTH / 16) {
                    load_fragments_transposed(v, value_tile + (n * 16 + lane % 16) * PITCH + d * 16 + lane / 16 * 8);
                    EACH(s, STRIPS) EACH(half, 2) multiply_add(out[s][2 * d + half], p[s], v[2 * half], v[2 * half + 1]);
                }
            }
        }
        base += extent.rows;
    }

    // bf16 goes out through the queries' place in shared memory, so that each store is 16 bytes.
    await_tiles();
    EACH(s, STRIPS) EACH(half, 2) {
        const int row = warp_row + s * 16 + half * 8 + lane / 4;
        const f32 total = lanes_sum<4>(sum[s][half]), factor = total == 0.0f ? 0.0f : 1.0f / total;
        if (request.log_sum_exp && row < queries && lane % 4 == 0)
            request.log_sum_exp[(first_query + row) * request.heads + head] = top[s][half] / LOG2_E + logf(total);
        EACH(d, HEAD_SIZE / 8) {
            const int column = d * 8 + lane % 4 * 2;
            const f32 left = out[s][d][2 * half] * factor, right = out[s][d][2 * half + 1] * factor;
            if (sizeof(OUT) == 2) *(u32*)(query_tile + row * PITCH + column) = pack_bf16(left, right);
            else if (row < queries) *(float2*)(request.out.at<f32>(first_query + row, head) + column) = make_float2(left, right);
        }
    }
    if (sizeof(OUT) == 2) {
        __syncthreads();
        for (int piece = threadIdx.x; piece < queries * (HEAD_SIZE / 8); piece += THREADS) {
            const int row = piece / (HEAD_SIZE / 8), column = piece % (HEAD_SIZE / 8) * 8;
            *(uint4*)(request.out.at<bf16>(first_query + row, head) + column) = *(uint4*)(query_tile + row * PITCH + column);
        }
    }
}

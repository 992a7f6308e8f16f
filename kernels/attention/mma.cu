// bf16 attention in the manner of FlashAttention-2, on the tensor cores of sm_80 and later, for head sizes up to 128 in
// multiples of 8.
//
// A block of four warps takes one head of one tile of queries. Each warp has STRIPS strips of 16 queries, and keeps
// their outputs in registers while tiles of keys and values pass through shared memory. V loads during Q · Kᵀ, and the
// next K loads during the softmax and P · V.
// shared: (QUERY_TILE + 2 * KEY_TILE) * PITCH * sizeof(bf16)
// blocks: 2
// check: -DHEAD_SIZE=128 -DSTRIPS=2 -DKEY_TILE={attention_keys} -DOUT=bf16 -DMASKED=0
// check: -DHEAD_SIZE=128 -DSTRIPS=1 -DKEY_TILE=64 -DOUT=bf16 -DMASKED=1
// check: -DHEAD_SIZE=72 -DSTRIPS=1 -DKEY_TILE=64 -DOUT=f32 -DMASKED=1

constexpr int THREADS = 128, QUERY_TILE = 64 * STRIPS;
constexpr int DEPTH = (HEAD_SIZE + 15) / 16 * 16;
// Whether the outputs and the scores leave so few registers that the order of the loads matters.
constexpr bool FILLS_REGISTERS = STRIPS * (DEPTH + KEY_TILE) / 2 > 160;
// The eight rows that `ldmatrix` reads must be in different banks. Narrow rows get sixteen bytes of padding for that.
// With padding, two blocks of the widest rows would not fit in 99 KB, so those have their 16-byte chunks permuted.
constexpr bool IS_SWIZZLED = DEPTH == 128;
constexpr int PITCH = IS_SWIZZLED ? DEPTH : DEPTH + 8;

// The place of an element in a tile. A lane's own part of the row and of the column is kept apart from the steps of
// 16 that all lanes share, so that most of the steps become immediate offsets.
INLINE u32 place(u32 row, u32 column, u32 row_step = 0, u32 column_step = 0) {
    if (!IS_SWIZZLED) return (row + row_step) * PITCH + column + column_step;
    return (row * PITCH + (column ^ row % 8 * 8) ^ column_step % 64) + row_step * PITCH + column_step / 64 * 64;
}

// Starts a `cp.async` of a tile. Rows from `valid_rows` on, and channels beyond the head, become zeros.
template <int ROWS> INLINE void load_tile(bf16* tile, const bf16* first_row, i64 row_stride, int valid_rows) {
    constexpr int PIECES = DEPTH / 8;
    // Unrolled, every address would be kept in registers for the whole kernel.
#pragma unroll 1
    for (int i = 0; i < (ROWS * PIECES + THREADS - 1) / THREADS; i++) {
        const u32 piece = i * THREADS + fresh_thread();
        const int row = piece / PIECES, column = piece % PIECES * 8;
        if (ROWS * PIECES % THREADS != 0 && row >= ROWS) break;
        bool valid = row < valid_rows && column < HEAD_SIZE;
        cp_async(shared_address(tile + place(row, column)), valid ? first_row + row * row_stride + column : first_row,
                 valid);
    }
}

INLINE void ldmatrix(u32 (&to)[4], const bf16* row) { ldmatrix(to, shared_address(row)); }

INLINE void ldmatrix_trans(u32 (&to)[4], const bf16* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row)));
}

extern "C" __global__ void __launch_bounds__(THREADS, STRIPS == 1 && !(MASKED && IS_SWIZZLED) ? 3 : 2)
    attention_mma(const __grid_constant__ Request request, f32 scale) {
    extern __shared__ uint4 shared[];
    __shared__ int bounds[2];
    bf16* query_tile = (bf16*)shared;
    bf16* key_tile = query_tile + QUERY_TILE * PITCH;
    bf16* value_tile = key_tile + KEY_TILE * PITCH;

    const int lane = threadIdx.x % 32, warp_row = threadIdx.x / 32 * 16 * STRIPS;
    const int head = blockIdx.y, key_head = head / (int)request.group;
    const Sequence sequence = request.sequence_of(blockIdx.x);
    const int skipped = (blockIdx.x - sequence.first_tile) * QUERY_TILE;
    const int first_query = sequence.first_query + skipped, queries = min((int)sequence.queries - skipped, QUERY_TILE);
    pdl_launch_dependents();
    pdl_wait();
    load_tile<QUERY_TILE>(query_tile, request.queries.at<bf16>(first_query, head), request.queries.row_stride, queries);

    // Keys that no query of the tile sees are never loaded.
    int first_key = 0, end_key = 0x7fffffff;
    if (MASKED && request.ranges) {
        if (threadIdx.x == 0) {
            bounds[0] = 0x7fffffff;
            bounds[1] = 0;
        }
        __syncthreads();
        if (threadIdx.x < queries) {
            int2 key_range = request.key_range(first_query + threadIdx.x);
            atomicMin(&bounds[0], key_range.x);
            atomicMax(&bounds[1], key_range.y);
        }
        __syncthreads();
        first_key = bounds[0];
        end_key = bounds[1];
    }

    f32 out[STRIPS][DEPTH / 8][4] = {}, row_max[STRIPS][2], row_sum[STRIPS][2] = {};
    FOR_UNROLL(s, STRIPS) row_max[s][0] = row_max[s][1] = MINUS_INFINITY;
    scale *= LOG2_E;

    int base = 0;
    for (int e = 0; e < sequence.extents; e++) {
        const Extent& extent = request.extents()[sequence.first_extent + e];
        const bf16 *keys = extent.keys.at<bf16>(0, key_head), *values = extent.values.at<bf16>(0, key_head);
        const i64 key_stride = extent.keys.row_stride, value_stride = extent.values.row_stride;
        const int begin = max(first_key - base, 0), end = min(end_key - base, (int)extent.rows);
        if (begin < end) load_tile<KEY_TILE>(key_tile, keys + begin * key_stride, key_stride, end - begin);

        for (int start = begin; start < end; start += KEY_TILE) {
            const u32 lane = fresh_thread() % 32, warp_row = fresh_thread() / 32 * 16 * STRIPS;
            cp_async_wait_and_sync();
            load_tile<KEY_TILE>(value_tile, values + start * value_stride, value_stride, end - start);
            f32 score[STRIPS][KEY_TILE / 8][4] = {};
            FOR_UNROLL(d, DEPTH / 16) {
                u32 q[STRIPS][4], k[4];
                if (FILLS_REGISTERS) scheduling_fence();
                FOR_UNROLL(s, STRIPS)
                    ldmatrix(q[s], query_tile + place(warp_row + lane % 16, lane / 16 * 8, s * 16, d * 16));
                FOR_UNROLL(n, KEY_TILE / 16) {
                    ldmatrix(k, key_tile + place(lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8, n * 16, d * 16));
                    FOR_UNROLL(s, STRIPS)
                        FOR_UNROLL(half, 2)
                            mma_m16n8k16(score[s][2 * n + half], q[s], k[2 * half], k[2 * half + 1]);
                }
            }
            cp_async_wait_and_sync();
            const int next = start + KEY_TILE;
            if (next < end) load_tile<KEY_TILE>(key_tile, keys + next * key_stride, key_stride, end - next);

            FOR_UNROLL(s, STRIPS)
                FOR_UNROLL(i, KEY_TILE / 2) score[s][i / 4][i % 4] *= scale;
            if (MASKED || next > end) FOR_UNROLL(s, STRIPS)
                    FOR_UNROLL(half, 2) {
                        const int query =
                            first_query + min((int)(warp_row + s * 16 + half * 8 + lane / 4), queries - 1);
                        const int2 key_range = MASKED ? request.key_range(query) : make_int2(0, 0x7fffffff);
                        const int from = key_range.x, to = min(key_range.y, base + end);
                        const f32* bias = MASKED && request.bias.address ? request.bias.at<f32>(query, head) : nullptr;
                        FOR_UNROLL(n, KEY_TILE / 8)
                            FOR_UNROLL(j, 2) {
                                const int key = base + start + n * 8 + lane % 4 * 2 + j;
                                f32& x = score[s][n][2 * half + j];
                                if (key < from || key >= to) x = MINUS_INFINITY;
                                else if (bias) x += bias[key * request.bias_key_stride] * LOG2_E;
                            }
                    }
            FOR_UNROLL(s, STRIPS)
                FOR_UNROLL(half, 2) {
                    if (FILLS_REGISTERS) scheduling_fence();
                    f32 new_max = row_max[s][half];
                    FOR_UNROLL(n, KEY_TILE / 8)
                        FOR_UNROLL(j, 2) new_max = fmaxf(new_max, score[s][n][2 * half + j]);
                    new_max = warp_max<4>(new_max);
                    const f32 shift = new_max == MINUS_INFINITY ? 0.0f : new_max;
                    const f32 rescale = fast_exp2(row_max[s][half] - shift);
                    row_max[s][half] = new_max;
                    row_sum[s][half] *= rescale;
                    FOR_UNROLL(n, KEY_TILE / 8)
                        FOR_UNROLL(j, 2) {
                            f32& x = score[s][n][2 * half + j];
                            x = fast_exp2(x - shift);
                            row_sum[s][half] += x;
                        }
                    FOR_UNROLL(d, DEPTH / 8)
                        FOR_UNROLL(j, 2) out[s][d][2 * half + j] *= rescale;
                }

            FOR_UNROLL(n, KEY_TILE / 16) {
                u32 p[STRIPS][4], v[4];
                if (FILLS_REGISTERS) scheduling_fence();
                FOR_UNROLL(s, STRIPS)
                    FOR_UNROLL(i, 4)
                        p[s][i] = pack_bf16(score[s][2 * n + i / 2][i % 2 * 2], score[s][2 * n + i / 2][i % 2 * 2 + 1]);
                FOR_UNROLL(d, DEPTH / 16) {
                    ldmatrix_trans(v, value_tile + place(lane % 16, lane / 16 * 8, n * 16, d * 16));
                    FOR_UNROLL(s, STRIPS)
                        FOR_UNROLL(half, 2)
                            mma_m16n8k16(out[s][2 * d + half], p[s], v[2 * half], v[2 * half + 1]);
                }
            }
        }
        base += extent.rows;
    }

    // bf16 output is staged in the query tile's shared memory, so that each global store is 16 bytes.
    cp_async_wait_and_sync();
    FOR_UNROLL(s, STRIPS)
        FOR_UNROLL(half, 2) {
            const int row = warp_row + s * 16 + half * 8 + lane / 4;
            const f32 denominator = warp_sum<4>(row_sum[s][half]);
            const f32 factor = denominator == 0.0f ? 0.0f : 1.0f / denominator;
            if (request.log_sum_exp && row < queries && lane % 4 == 0)
                request.log_sum_exp[(first_query + row) * request.heads + head] =
                    row_max[s][half] / LOG2_E + logf(denominator);
            FOR_UNROLL(d, HEAD_SIZE / 8) {
                const int column = d * 8 + lane % 4 * 2;
                const f32 left = out[s][d][2 * half] * factor, right = out[s][d][2 * half + 1] * factor;
                if (sizeof(OUT) == 2) *(u32*)(query_tile + place(row, column)) = pack_bf16(left, right);
                else if (row < queries)
                    *(float2*)(request.out.at<f32>(first_query + row, head) + column) = make_float2(left, right);
            }
        }
    if (sizeof(OUT) == 2) {
        __syncthreads();
        for (int piece = threadIdx.x; piece < queries * (HEAD_SIZE / 8); piece += THREADS) {
            const int row = piece / (HEAD_SIZE / 8), column = piece % (HEAD_SIZE / 8) * 8;
            *(uint4*)(request.out.at<bf16>(first_query + row, head) + column) =
                *(uint4*)(query_tile + place(row, column));
        }
    }
}

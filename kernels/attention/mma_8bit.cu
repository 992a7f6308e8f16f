// 8-bit attention on sm_80 and later, for heads of 128 channels. Both Q · Kᵀ and P · V are in int8, which a GeForce
// multiplies four times as fast as bf16 with f32 sums. `packed_kv.cuh` describes the keys and values.
//
// A block of four warps takes one head of 128 queries, and two blocks share an SM's 99 KB. V loads during Q · Kᵀ and the
// softmax, and the next K during P · V. A warp has two strips of 16 queries. It has registers for the scores of only one,
// so the strips take turns at K, and share each load of V.
//
// A softmax for each tile. A tile's probabilities are bytes, of which its largest is 255, and its result is weighted
// afterwards in f32. The row sum is a product with a column of ones, so it sums the probabilities as they were rounded.
//
// No conversions. Integer sums start from the bits of MAGIC, so that they end as the bits of the float MAGIC + sum.
// check: -DQUERY=bf16 -DOUT=bf16 -DRANGES=0
// check: -DQUERY=bf16 -DOUT=f32 -DRANGES=1

constexpr int THREADS = 128, STRIPS = 2, QUERY_TILE = 128, KEY_TILE = 128, TILE_BYTES = 128 * ROW_BYTES;
constexpr int KEYS_AT = TILE_BYTES, VALUES_AT = 2 * TILE_BYTES, MEANS_AT = 3 * TILE_BYTES;
// No sum reaches 2^22, so MAGIC + sum is exact, and above BELOW_SCORES.
constexpr f32 MAGIC = 0x1.8p23f, BELOW_SCORES = 0x1p23f, LOG2_255 = 7.99435344f;
constexpr i32 MAGIC_BITS = 0x4b400000;
// For lazy rescaling: see `softmax.cuh`. Tile weights are f32, so they can be far above 1.
constexpr f32 RESCALE_THRESHOLD = 24.0f;

// The running sums of a strip, of which a lane has parts of two rows.
struct Strip {
    f32 out[64] = {}, row_max[2] = {NO_MAX, NO_MAX}, row_sum[2] = {}, query_scales_log2[2];
};

INLINE void load_tile(u32 to, const u8* from) {
    const u32 first = 16 * fresh_thread();
    FOR_UNROLL(i, TILE_BYTES / 16 / THREADS)
        cp_async(to + first + i * 16 * THREADS, from + first + i * 16 * THREADS);
}

// The first row of a lane in a strip.
INLINE u32 row_of(u32 thread, int strip) { return thread / 32 * 16 * STRIPS + 16 * strip + thread % 32 / 4; }

// This lane's `ldmatrix` address for 16 rows of keys or of transposed values. Bits 5 and 6 select 32 bytes of K.
INLINE u32 operand_offset(u32 lane) { return swizzled(lane / 16 * 8 + lane % 8, lane / 8 % 2 * 16); }

// S = Q · Kᵀ for one strip, plus MAGIC.
INLINE void multiply_keys(u32 shared, int strip, f32 (&scores)[64]) {
    const u32 thread = fresh_thread(), lane = thread % 32;
    const u32 queries = swizzled(thread / 32 * 16 * STRIPS + 16 * strip + lane % 16, lane / 16 * 16);
    i32 sums[16][4];
    FOR_UNROLL(i, 64) sums[i / 4][i % 4] = MAGIC_BITS;
    FOR_UNROLL(k, 4) {
        u32 a[4], b[4];
        ldmatrix(a, shared + (queries ^ 32 * k));
        FOR_UNROLL(n, 8) {
            ldmatrix(b, shared + KEYS_AT + n * 16 * ROW_BYTES + (operand_offset(lane) ^ 32 * k));
            FOR_UNROLL(side, 2) mma(i8(), sums[2 * n + side], a, b[2 * side], b[2 * side + 1]);
        }
    }
    FOR_UNROLL(i, 64) scores[i] = __int_as_float(sums[i / 4][i % 4]);
}

// Turns a strip's scores into bytes, and gives each row's largest score in the units of `row_max`.
INLINE void to_probabilities(const f32 (&scores)[64], const Strip& strip, f32 key_scale, u32 (&probs)[4][4],
                             f32 (&tile_max)[2]) {
    FOR_UNROLL(half, 2) {
        const f32 largest = fmaxf(warp_max<4>(max_of_row(scores, half)), BELOW_SCORES);
        const f32 scale_log2 = strip.query_scales_log2[half] * key_scale + 1e-30f;
        tile_max[half] = largest == BELOW_SCORES ? MINUS_INFINITY : (largest - MAGIC) * scale_log2;
        FOR_UNROLL(i, 8) {
            auto byte = [&](int at) {
                return __float_as_uint(fast_exp2((scores[8 * i + 2 * half + at] - largest) * scale_log2 + LOG2_255) +
                                       0x1p23f);
            };
            probs[i / 2][i % 2 * 2 + half] =
                __byte_perm(__byte_perm(byte(0), byte(1), 0x40), __byte_perm(byte(4), byte(5), 0x40), 0x5410);
        }
    }
}

// O += tile weight · (P · V) for both strips.
INLINE void multiply_values(u32 shared, const u32 (&probs)[STRIPS][4][4], f32 (&weights)[STRIPS][2], f32 value_scale,
                            Strip (&strips)[STRIPS]) {
    const u32 values = operand_offset(fresh_thread() % 32);
    FOR_UNROLL(s, STRIPS) {
        i32 sums[4] = {MAGIC_BITS, MAGIC_BITS, MAGIC_BITS, MAGIC_BITS};
        FOR_UNROLL(k, 4) mma(u8(), sums, probs[s][k], 0x01010101, 0x01010101);
        FOR_UNROLL(half, 2) {
            strips[s].row_sum[half] += weights[s][half] * (__int_as_float(sums[2 * half]) - MAGIC);
            weights[s][half] *= value_scale;
        }
    }
    FOR_UNROLL(n, 8) {
        i32 sums[STRIPS][2][4];
        FOR_UNROLL(i, 8 * STRIPS) sums[i / 8][i / 4 % 2][i % 4] = MAGIC_BITS;
        FOR_UNROLL(k, 4) {
            u32 b[4];
            ldmatrix(b, shared + VALUES_AT + n * 16 * ROW_BYTES + (values ^ 32 * k));
            FOR_UNROLL(s, STRIPS)
                FOR_UNROLL(side, 2) mma(u8(), sums[s][side], probs[s][k], b[2 * side], b[2 * side + 1]);
        }
        FOR_UNROLL(s, STRIPS)
            FOR_UNROLL(i, 8)
                strips[s].out[8 * n + i] += weights[s][i / 2 % 2] * (__int_as_float(sums[s][i / 4][i % 4]) - MAGIC);
    }
}

// Undoes the values' rotation, divides by `row_sum`, and stores one row.
INLINE void store_row(const Strip& strip, int half, const Request& request, int query, bool valid) {
    const int quad_lane = threadIdx.x % 4;
    const f32 factor = strip.row_sum[half] == 0.0f ? 0.0f : 1.0f / strip.row_sum[half];
    f32 x[32];
    FOR_UNROLL(i, 32) x[i] = strip.out[i / 2 * 4 + 2 * half + i % 2] * factor;
    butterflies(x);
    if (!valid) return;
    if (request.log_sum_exp && quad_lane == 0)
        request.log_sum_exp[query * request.heads + blockIdx.y] =
            strip.row_max[half] / LOG2_E + logf(strip.row_sum[half]);
    FOR_UNROLL(j, 16) {
        f32 pair[2];
        FOR_UNROLL(e, 2) pair[e] = signed_for_hadamard(x[2 * j + e], j / 4, j % 4 * 8 + 2 * quad_lane + e);
        store(pair, request.out.at<OUT>(query, blockIdx.y) + 8 * j + 2 * quad_lane);
    }
}

// An extent's `keys` have the address of its tiles, and its first row in them in place of a stride.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    attention_mma_8bit(const __grid_constant__ Request request, f32 scale) {
    extern __shared__ __align__(128) u8 memory[];
    const u32 shared = shared_address(memory);
    // The means of the latest two tiles.
    Means* means = (Means*)(memory + MEANS_AT);
    const Sequence sequence = request.sequence_of(blockIdx.x);
    const int skipped = (blockIdx.x - sequence.first_tile) * QUERY_TILE;
    const int first_query = sequence.first_query + skipped, queries = min((int)sequence.queries - skipped, QUERY_TILE);
    const int key_heads = (int)request.heads / (int)request.group;
    auto query_of = [&](int row) { return first_query + min(row, queries - 1); };

    // Keys that no query of the tile sees are never loaded.
    int first_key = 0, end_key = 0x7fffffff;
    if (RANGES) {
        int2 range_union = make_int2(0x7fffffff, 0);
        for (int row = threadIdx.x % 32; row < queries; row += 32) {
            const int2 range = request.key_range(first_query + row);
            range_union = make_int2(min(range_union.x, range.x), max(range_union.y, range.y));
        }
        first_key = __reduce_min_sync(~0u, range_union.x);
        end_key = __reduce_max_sync(~0u, range_union.y);
    }

    Strip strips[STRIPS];
    FOR_UNROLL(s, STRIPS)
        FOR_UNROLL(half, 2) {
            const int row = row_of(threadIdx.x, s) + 8 * half, query = query_of(row);
            const f32 factor = request.query_scales.scale(query, blockIdx.y);
            strips[s].query_scales_log2[half] =
                quantize_query(request.queries.at<QUERY>(query, blockIdx.y), factor, memory, row) * scale * LOG2_E;
        }
    int latest = 0;
    if (threadIdx.x < 32) lane_share(means[latest], threadIdx.x) = {};
    auto load_keys = [&](const PackedTile* tile) {
        load_tile(shared + KEYS_AT, tile->keys);
        const u32 thread = fresh_thread();
        if (thread < 32)
            cp_async(shared + MEANS_AT + (latest ^ 1) * sizeof(Means) + 16 * thread,
                     (const uint4*)&tile->means + thread);
    };
    auto take_next_means = [&] {
        const u32 thread = fresh_thread();
        if (differ(means[0], means[1], thread)) {
            FOR_UNROLL(s, STRIPS)
                change_means(means[latest], means[latest ^ 1], memory, row_of(thread, s), thread % 4,
                             strips[s].query_scales_log2, strips[s].row_max, strips[s].row_sum, strips[s].out);
        }
        latest ^= 1;
    };

    int base = 0;
    for (int e = 0; e < sequence.extents; e++) {
        const Extent& extent = request.extents()[sequence.first_extent + e];
        const int first_row = extent.keys.row_stride, rows = extent.rows, key_of_row_0 = base - first_row;
        const int begin = first_row + min(max(first_key - base, 0), rows), end = first_row + min(end_key - base, rows);
        base += rows;
        if (begin >= end) continue;
        const PackedTile* tile = (const PackedTile*)extent.keys.address + (i64)(begin / KEY_TILE) * key_heads +
                                 blockIdx.y / (int)request.group;
        load_keys(tile);
#pragma unroll 1
        for (int row = begin / KEY_TILE * KEY_TILE; row < end; row += KEY_TILE) {
            const float2 scales = __ldg((const float2*)&tile->key_scale);
            cp_async_wait_and_sync();
            load_tile(shared + VALUES_AT, tile->values);
            take_next_means();

            u32 probs[STRIPS][4][4];
            f32 weights[STRIPS][2];
            FOR_UNROLL(s, STRIPS) {
                Strip& strip = strips[s];
                f32 scores[64], tile_max[2];
                multiply_keys(shared, s, scores);
                if (RANGES || row < begin || row + KEY_TILE > end) {
                    const u32 thread = fresh_thread();
                    FOR_UNROLL(half, 2) {
                        int from = begin, to = end;
                        if (RANGES) {
                            const int2 range = request.key_range(query_of(row_of(thread, s) + 8 * half));
                            from = max(from, min(range.x, 1 << 30) - key_of_row_0);
                            to = min(to, min(range.y, 1 << 30) - key_of_row_0);
                        }
                        from -= row + thread % 4 * 2;
                        to -= row + thread % 4 * 2;
                        FOR_UNROLL(j, 16)
                            FOR_UNROLL(i, 2)
                                if (8 * j + i < from || 8 * j + i >= to) scores[4 * j + 2 * half + i] = MINUS_INFINITY;
                    }
                }
                to_probabilities(scores, strip, scales.x, probs[s], tile_max);
                if (needs_rescale(tile_max, strip.row_max, RESCALE_THRESHOLD)) FOR_UNROLL(half, 2)
                        rescale_row(tile_max[half], RESCALE_THRESHOLD, half, strip.row_max, strip.row_sum, strip.out);
                FOR_UNROLL(half, 2)
                    weights[s][half] = fast_exp2(tile_max[half] - strip.row_max[half]) * (1.0f / 255.0f);
            }

            cp_async_wait_and_sync();
            tile += key_heads;
            if (row + KEY_TILE < end) load_keys(tile);
            multiply_values(shared, probs, weights, scales.y, strips);
        }
    }

    if (threadIdx.x < 32) lane_share(means[latest ^ 1], threadIdx.x) = {};
    __syncthreads();
    take_next_means();
    FOR_UNROLL(s, STRIPS)
        FOR_UNROLL(half, 2) {
            const int row = row_of(threadIdx.x, s) + 8 * half;
            store_row(strips[s], half, request, query_of(row), row < queries);
        }
}

// 8-bit attention on sm_80 and later, for heads of 128 channels. Both Q · Kᵀ and P · V are in int8, which a GeForce
// multiplies four times as fast as bf16 with f32 sums. `packed_kv.cuh` describes the keys and values.
//
// A block of four warps takes one head of 128 queries, and two blocks share an SM's 99 KB. A warp has two strips of 16
// queries. It has registers for the scores of only one, so the strips take turns at a tile. V loads during the first
// strip's Q · Kᵀ and softmax, and the next K during the second's softmax and P · V.
//
// A softmax for each tile. A tile's probabilities are bytes, of which its largest is 255, and its result is weighted
// afterwards in f32. The row sum is a product with a column of ones, so it sums the probabilities as they were rounded.
//
// No conversions. Integer sums start from the bits of MAGIC, so that they end as the bits of the float MAGIC + sum.
// shared: STATE_AT + sizeof(State)
// blocks: 2
// check: -DQUERY=bf16 -DOUT=bf16 -DRANGES=0
// check: -DQUERY=bf16 -DOUT=f32 -DRANGES=1

constexpr int THREADS = 128, STRIPS = 2, QUERY_TILE = 128, KEY_TILE = 128, TILE_BYTES = 128 * ROW_BYTES;
constexpr int KEYS_AT = TILE_BYTES, VALUES_AT = 2 * TILE_BYTES, STATE_AT = 3 * TILE_BYTES;
// No sum reaches 2^22, so MAGIC + sum is exact, and above BELOW_SCORES.
constexpr f32 MAGIC = 0x1.8p23f, BELOW_SCORES = 0x1p23f, LOG2_255 = 7.99435344f;
constexpr i32 MAGIC_BITS = 0x4b400000;
// Integer scores have about 160 units of rounding noise, so at this many octaves a unit, a softmax is already one-hot.
constexpr f32 MAX_SLOPE = 1.0f / 16;
// For lazy rescaling: see `softmax.cuh`. Tile weights are f32, so they can be far above 1.
constexpr f32 RESCALE_THRESHOLD = 24.0f;

// The running sums. A quad has parts of four rows: two of each strip. To save registers, each of its lanes keeps the
// maximum and the sum of only one of them, its own row.
struct Sums {
    f32 out[STRIPS][64] = {}, row_max = NO_MAX, row_sum = 0.0f;
};

INLINE bool is_own_row(int strip, int half) { return fresh_thread() % 4 == 2 * strip + half; }
INLINE f32 of_row(f32 own, int strip, int half) { return __shfl_sync(~0u, own, 2 * strip + half, 4); }

// What the loop over tiles has no registers for.
struct State {
    // That of the keys in shared memory.
    TileHeader header;
    // MAGIC_BITS four times. Given the constant, ptxas would move it into every accumulator; given these, it makes them
    // the C operand of each first MMA.
    int4 magic;
    // By strip, and by the quad that has the two rows.
    float2 query_scales_log2[STRIPS][THREADS / 4];
    // The tile whose means the running sums leave out, if any, and the hash of those.
    const PackedTile* left_out;
    u64 left_out_hash;
    u32 key_heads;
};

INLINE void load_tile(u32 to, const u8* from) {
    const u32 first = 16 * fresh_thread();
    FOR_UNROLL(i, TILE_BYTES / 16 / THREADS)
        cp_async(to + first + i * 16 * THREADS, from + first + i * 16 * THREADS);
}

template <int COUNT> INLINE void start_from(int4 magic, i32 (&sums)[COUNT][4]) {
    FOR_UNROLL(i, COUNT)
        sums[i][0] = magic.x, sums[i][1] = magic.y, sums[i][2] = magic.z, sums[i][3] = magic.w;
}

// The first row of a lane in a strip.
INLINE u32 row_of(u32 thread, int strip) { return thread / 32 * 16 * STRIPS + 16 * strip + thread % 32 / 4; }

// This lane's `ldmatrix` address for 16 rows of keys or of transposed values. Bits 5 and 6 select 32 bytes of K.
INLINE u32 operand_offset(u32 lane) { return swizzled(lane / 16 * 8 + lane % 8, lane / 8 % 2 * 16); }

// S = Q · Kᵀ for one strip, plus MAGIC.
INLINE void multiply_keys(u32 shared, int4 magic, int strip, f32 (&scores)[64]) {
    const u32 thread = fresh_thread(), lane = thread % 32;
    const u32 queries = swizzled(thread / 32 * 16 * STRIPS + 16 * strip + lane % 16, lane / 16 * 16);
    i32 sums[16][4];
    start_from(magic, sums);
    FOR_UNROLL(k, 4) {
        u32 a[4], b[4];
        scheduling_fence();
        ldmatrix(a, shared + (queries ^ 32 * k));
        FOR_UNROLL(n, 8) {
            ldmatrix(b, shared + KEYS_AT + n * 16 * ROW_BYTES + (operand_offset(lane) ^ 32 * k));
            FOR_UNROLL(side, 2) mma(i8(), sums[2 * n + side], a, b[2 * side], b[2 * side + 1]);
        }
    }
    FOR_UNROLL(i, 64) scores[i] = __int_as_float(sums[i / 4][i % 4]);
}

// Turns a strip's scores into bytes. Gives the largest score of this lane's own row in the units of `row_max`, or minus
// infinity if that row is in the other strip.
INLINE f32 to_probabilities(const f32 (&scores)[64], int strip, float2 query_scales_log2, f32 key_scale,
                            u32 (&probs)[4][4]) {
    f32 own_max = MINUS_INFINITY;
    FOR_UNROLL(half, 2) {
        const f32 largest = fmaxf(warp_max<4>(max_of_row(scores, half)), BELOW_SCORES);
        const f32 scale_log2 = (half ? query_scales_log2.y : query_scales_log2.x) * key_scale + 1e-30f;
        const f32 tile_max = largest == BELOW_SCORES ? MINUS_INFINITY : (largest - MAGIC) * scale_log2;
        // One FMA gives each exponent. Its addend is large, so it is rounded down, which keeps every byte within 255,
        // and `own_max` takes on that rounding.
        const f32 slope = fminf(scale_log2, MAX_SLOPE), addend = __fmaf_rd(-largest, slope, LOG2_255);
        if (is_own_row(strip, half)) own_max = tile_max + (LOG2_255 - __fmaf_rn(largest, slope, addend));
        FOR_UNROLL(i, 8) {
            auto byte = [&](int at) {
                return __float_as_uint(fast_exp2(__fmaf_rn(scores[8 * i + 2 * half + at], slope, addend)) + 0x1p23f);
            };
            probs[i / 2][i % 2 * 2 + half] =
                __byte_perm(__byte_perm(byte(0), byte(1), 0x40), __byte_perm(byte(4), byte(5), 0x40), 0x5410);
        }
    }
    return own_max;
}

// Raises `row_max` where a tile has outgrown it, and gives the tile's weight in this lane's own row.
INLINE f32 weigh_tile(f32 tile_max, int strip, Sums& running) {
    if (const bool outgrows = tile_max > running.row_max + RESCALE_THRESHOLD; __any_sync(~0u, outgrows)) {
        const f32 rescale = outgrows ? fast_exp2(running.row_max - tile_max) : 1.0f;
        running.row_max = outgrows ? tile_max : running.row_max;
        running.row_sum *= rescale;
        const f32 rescales[2] = {of_row(rescale, strip, 0), of_row(rescale, strip, 1)};
        FOR_UNROLL(i, 64) running.out[strip][i] *= rescales[i / 2 % 2];
    }
    return fast_exp2(tile_max - running.row_max) * (1.0f / 255.0f);
}

// O += tile weight · (P · V) for one strip.
INLINE void multiply_values(u32 shared, int4 magic, int strip, const u32 (&probs)[4][4], f32 own_weight,
                            f32 value_scale, Sums& running) {
    const u32 thread = fresh_thread(), values = operand_offset(thread % 32);
    i32 row_sums[4] = {magic.x, magic.y, magic.z, magic.w};
    FOR_UNROLL(k, 4) mma(u8(), row_sums, probs[k], 0x01010101, 0x01010101);
    running.row_sum += own_weight * (__int_as_float(thread % 2 ? row_sums[2] : row_sums[0]) - MAGIC);
    const f32 weights[2] = {of_row(own_weight * value_scale, strip, 0), of_row(own_weight * value_scale, strip, 1)};
    FOR_UNROLL(n, 8) {
        i32 sums[2][4];
        start_from(magic, sums);
        FOR_UNROLL(k, 4) {
            u32 b[4];
            ldmatrix(b, shared + VALUES_AT + n * 16 * ROW_BYTES + (values ^ 32 * k));
            FOR_UNROLL(side, 2) mma(u8(), sums[side], probs[k], b[2 * side], b[2 * side + 1]);
        }
        FOR_UNROLL(i, 8)
            running.out[strip][8 * n + i] += weights[i / 2 % 2] * (__int_as_float(sums[i / 4][i % 4]) - MAGIC);
    }
}

// Undoes the values' rotation, divides by `row_sum`, and stores one row.
INLINE void store_row(const Sums& running, int strip, int half, const Request& request, int query, bool valid) {
    const int quad_lane = threadIdx.x % 4;
    const f32 factor = of_row(running.row_sum == 0.0f ? 0.0f : __fdividef(1.0f, running.row_sum), strip, half);
    f32 x[32];
    FOR_UNROLL(i, 32) x[i] = running.out[strip][i / 2 * 4 + 2 * half + i % 2] * factor;
    butterflies(x);
    if (!valid) return;
    if (request.log_sum_exp && is_own_row(strip, half))
        request.log_sum_exp[query * request.heads + blockIdx.y] =
            running.row_max * (1.0f / LOG2_E) + logf(running.row_sum);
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
    State& state = *(State*)(memory + STATE_AT);
    const Sequence sequence = request.sequence_of(blockIdx.x);
    const int skipped = (blockIdx.x - sequence.first_tile) * QUERY_TILE;
    const int first_query = sequence.first_query + skipped, queries = min((int)sequence.queries - skipped, QUERY_TILE);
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

    Sums running;
    FOR_UNROLL(s, STRIPS)
        FOR_UNROLL(half, 2) {
            const int row = row_of(threadIdx.x, s) + 8 * half, query = query_of(row);
            const f32 factor = request.query_scales.scale(query, blockIdx.y);
            const f32 query_scale = quantize_query(request.queries.at<QUERY>(query, blockIdx.y), factor, memory, row);
            if (threadIdx.x % 4 == 0)
                ((f32*)&state.query_scales_log2[s][threadIdx.x / 4])[half] = query_scale * scale * LOG2_E;
        }
    if (threadIdx.x == 0) {
        state.magic = make_int4(MAGIC_BITS, MAGIC_BITS, MAGIC_BITS, MAGIC_BITS);
        state.left_out = nullptr;
        state.left_out_hash = 0;
        state.key_heads = (u32)request.heads / (u32)request.group;
    }
    __syncthreads();
    auto load_keys = [&](const PackedTile* tile) {
        load_tile(shared + KEYS_AT, tile->keys);
        if (fresh_thread() == 0) cp_async(shared_address(&state.header), &tile->header);
    };
    // Leaves out the means of `tile` from now on, or with no tile, none. The values' buffer must be idle.
    auto take_means = [&](const PackedTile* tile) {
        const u32 thread = fresh_thread();
        Means* means = (Means*)(memory + VALUES_AT);
        if (const PackedTile* from = thread < 32 ? state.left_out : tile; thread < 64)
            lane_share(means[thread / 32], thread) = from ? ((const uint4*)&from->means)[thread % 32] : uint4{};
        __syncthreads();
        FOR_UNROLL(s, STRIPS) {
            const f32 row_sums[2] = {of_row(running.row_sum, s, 0), of_row(running.row_sum, s, 1)};
            f32 shifts[2] = {};
            change_means(means[0], means[1], memory, row_of(thread, s), thread % 4,
                         state.query_scales_log2[s][thread / 4], shifts, row_sums, running.out[s]);
            FOR_UNROLL(half, 2) running.row_max += is_own_row(s, half) ? shifts[half] : 0.0f;
        }
        if (thread == 0) state.left_out = tile, state.left_out_hash = tile ? tile->header.means_hash : 0;
        __syncthreads();
    };

    int base = 0;
    for (int e = 0; e < sequence.extents; e++) {
        const Extent& extent = request.extents()[sequence.first_extent + e];
        const int first_row = extent.keys.row_stride, rows = extent.rows, key_of_row_0 = base - first_row;
        const int begin = first_row + min(max(first_key - base, 0), rows), end = first_row + min(end_key - base, rows);
        base += rows;
        if (begin >= end) continue;
        const PackedTile* tile = (const PackedTile*)extent.keys.address + (i64)(begin / KEY_TILE) * state.key_heads +
                                 blockIdx.y / (int)request.group;
        load_keys(tile);
#pragma unroll 1
        for (int row = begin / KEY_TILE * KEY_TILE; row < end; row += KEY_TILE) {
            cp_async_wait_and_sync();
            if (state.header.means_hash != state.left_out_hash) take_means(tile);
            load_tile(shared + VALUES_AT, tile->values);

            FOR_UNROLL(s, STRIPS) {
                f32 scores[64];
                multiply_keys(shared, state.magic, s, scores);
                const f32 key_scale = state.header.key_scale, value_scale = state.header.value_scale;
                if (s == STRIPS - 1) {
                    __syncthreads();
                    tile += state.key_heads;
                    if (row + KEY_TILE < end) load_keys(tile);
                }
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
                u32 probs[4][4];
                const float2 query_scales_log2 = state.query_scales_log2[s][fresh_thread() / 4];
                const f32 weight =
                    weigh_tile(to_probabilities(scores, s, query_scales_log2, key_scale, probs), s, running);
                if (s == 0) cp_async_wait_and_sync();
                multiply_values(shared, state.magic, s, probs, weight, value_scale, running);
            }
        }
    }

    __syncthreads();
    if (state.left_out_hash != 0) take_means(nullptr);
    FOR_UNROLL(s, STRIPS)
        FOR_UNROLL(half, 2) {
            const int row = row_of(threadIdx.x, s) + 8 * half;
            store_row(running, s, half, request, query_of(row), row < queries);
        }
}

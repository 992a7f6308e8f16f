// 8-bit attention on Hopper, for heads of 128 channels: Q · Kᵀ in int8, and P · V in FP8. `scheduler.cuh` describes the
// structure of the kernel, and `packed_kv.cuh` the keys and values. Each consumer quantises its own queries, with a
// scale for each row.
//
// A softmax for each tile. FP8 has little range, so probabilities relative to the row's running maximum would flush
// whole tiles to zero. Instead each tile is relative to its own maximum, which becomes FP8_MAX, and the tile's result
// is weighted afterwards.
//
// Two-level accumulation. The FP8 tensor cores accumulate in fewer bits than f32. So P · V starts from zero for each
// tile, and its result is added to the output in f32 registers.
//
// No exponentials. The bits of an FP8 number are eight times its base-2 logarithm plus a constant, to within about the
// format's own rounding error. So `prob_bits` gets the bits of a probability from its integer score with one FMA.
//
// The row sum comes from the tensor cores. V has eight extra columns of ones, so P · V also gives the sum of the
// probabilities exactly as they were rounded, and their rounding errors largely cancel in the division.
//
// Means cost nothing while they stay the same. `row_max` and the output are kept without the present tile's means, and
// are corrected only where the means change, and at the end.
// target: sm_90a
// shared: BARRIERS_AT + Pipeline<STAGES>::BYTES
// check: -DKEY_TILE=128 -DQUERY=bf16 -DOUT=fp8 -DRANGES=0 -DMAX_EXTENTS=2
// check: -DKEY_TILE=128 -DQUERY=bf16 -DOUT=i8 -DRANGES=0 -DMAX_EXTENTS=2
// check: -DKEY_TILE=128 -DQUERY=bf16 -DOUT=bf16 -DRANGES=1 -DMAX_EXTENTS=128
// check: -DKEY_TILE=128 -DQUERY=fp8 -DOUT=f32 -DRANGES=1 -DMAX_EXTENTS=128

// A stage is a tile's keys, its transposed values, and then eight rows of ones.
constexpr int STAGES = 5;
constexpr int KEY_BYTES = KEY_TILE * ROW_BYTES;
constexpr int STAGE_BYTES = 2 * KEY_BYTES + 8 * ROW_BYTES;

// What the producer tells the consumers of a tile. In each warp only the lane that will release a stage reads it, so the
// producer cannot overwrite it under another lane.
struct alignas(16) TileInfo {
    // Set only if they differ from the previous tile's, which the sign of `key_scale` says.
    Means means;
    f32 key_scale, value_scale;
};

// The means that a consumer warp has left out of its sums, and room for those that replace them.
struct alignas(16) LeftOut {
    Means means, next;
};

constexpr int STAGES_AT = QUERY_TILE * ROW_BYTES;
constexpr int INFO_AT = STAGES_AT + STAGES * STAGE_BYTES;
constexpr int LEFT_OUT_AT = INFO_AT + STAGES * sizeof(TileInfo);
constexpr int QUERY_SCALES_AT = LEFT_OUT_AT + CONSUMER_WARPS * sizeof(LeftOut);
constexpr int BARRIERS_AT = QUERY_SCALES_AT + 32 * CONSUMER_WARPS * sizeof(float2);
constexpr u32 FP8_ONES = 0x38383838, FP8_MAX_BITS = 126;
constexpr i32 MASKED = -(1 << 30);
// For lazy rescaling: see `softmax.cuh`. Tile weights are f32, so they can be far above 1.
constexpr f32 RESCALE_THRESHOLD = 24.0f;

struct Extent {
    const PackedTile* tiles;
    int first_row, rows;
};

struct Extents {
    Extent at[MAX_EXTENTS];
};

INLINE TileInfo& info_of(u8* memory, u32 stage) { return ((TileInfo*)(memory + INFO_AT))[stage]; }

INLINE void producer(const Request& request, const Extents& extents, u8* memory) {
    const u32 shared = shared_address(memory);
    Pipeline<STAGES> pipeline{shared + BARRIERS_AT};
    for (int item = blockIdx.x; item < request.work_items; item = next_item(request, item)) {
        const WorkItem work(request, item);
        const int heads = request.heads / request.group, head = work.head / request.group;
        u64 means_hash = 0;
        if (threadIdx.x % 32 == 0)
            for_each_key_tile<KEY_TILE>(work, extents.at, [&](const KeyTile& keys) {
                const PackedTile& tile = extents.at[keys.extent].tiles[keys.row / KEY_TILE * heads + head];
                const TileHeader header = tile.header;
                const bool has_other_means = header.means_hash != means_hash;
                means_hash = header.means_hash;
                pipeline.empty().wait(pipeline.phase ^ 1);
                TileInfo& info = info_of(memory, pipeline.stage);
                info.key_scale = __uint_as_float(__float_as_uint(header.key_scale) | (u32)has_other_means << 31);
                info.value_scale = header.value_scale;
                const MBarrier full = pipeline.full();
                full.arrive_expect_tx(2 * KEY_BYTES + has_other_means * sizeof(Means));
                tma_load_bulk(shared + STAGES_AT + pipeline.stage * STAGE_BYTES, &tile, 2 * KEY_BYTES, full);
                if (has_other_means) tma_load_bulk(shared_address(&info.means), &tile.means, sizeof(Means), full);
                pipeline.advance();
            });
        __syncwarp();
    }
}

INLINE void wgmma_qk(i32 (&acc)[64], u64 queries, u64 keys, bool accumulate) {
    WGMMA("n128k32.s32.s8.s8", 64, "+r", "%65, %66, add", "l"(queries), "l"(keys));
}

INLINE void wgmma_pv(f32 (&acc)[68], const u32* probs, u64 values, bool accumulate) {
    WGMMA("n136k32.f32.e4m3.e4m3", 68, "+f", "{%69, %70, %71, %72}, %73, add, 1, 1", "r"(probs[0]), "r"(probs[1]),
          "r"(probs[2]), "r"(probs[3]), "l"(values));
}

// The FP8 bits of FP8_MAX · 2^(-scale_log2 · below_max), or a negative number if that is too small, which `pack_u8`
// clamps to 0. Small integers reinterpreted as floats are subnormals, on which an FMA is integer arithmetic, so no
// conversion is needed either way.
INLINE i32 prob_bits(i32 below_max, f32 scale_log2) {
    return __float_as_int(__fmaf_rn(__int_as_float(below_max), -8.0f * scale_log2, __uint_as_float(FP8_MAX_BITS)));
}

// The scales of this lane's two queries, for which the loop over tiles has no registers.
INLINE float2& query_scales_log2(u8* memory) { return ((float2*)(memory + QUERY_SCALES_AT))[fresh_thread()]; }

INLINE LeftOut& left_out_of(u8* memory, u32 thread) { return ((LeftOut*)(memory + LEFT_OUT_AT))[thread / 32]; }

// Copies a stage's means to this warp's `next`. A branch on the lane would make the compiler treat the whole loop over
// tiles as divergent, so the first lane's accesses are predicated instead.
INLINE void take_means(u8* memory, u32 stage) {
    constexpr int PIECES = 8;
    const u32 thread = fresh_thread(), from = shared_address(&info_of(memory, stage).means);
    const u32 to = shared_address(&left_out_of(memory, thread).next);
    FOR_UNROLL(round, (int)sizeof(Means) / (16 * PIECES)) {
        ulonglong2 pieces[PIECES] = {};
        FOR_UNROLL(i, PIECES)
            asm volatile("{.reg .pred first; setp.eq.u32 first, %2, 0; @first ld.shared.v2.b64 {%0, %1}, [%3];}"
                         : "+l"(pieces[i].x), "+l"(pieces[i].y)
                         : "r"(thread % 32), "r"(from + 16 * (round * PIECES + i))
                         : "memory");
        FOR_UNROLL(i, PIECES)
            asm volatile("{.reg .pred first; setp.eq.u32 first, %2, 0; @first st.shared.v2.b64 [%3], {%0, %1};}"
                         :
                         : "l"(pieces[i].x), "l"(pieces[i].y), "r"(thread % 32), "r"(to + 16 * (round * PIECES + i))
                         : "memory");
    }
}

// Makes this warp leave out its `next` means.
INLINE void change_means(u8* memory, f32 (&row_max)[2], const f32 (&row_sum)[2], f32 (&out)[64]) {
    const u32 thread = fresh_thread(), row = thread / 32 * 16 + thread % 32 / 4;
    LeftOut& left_out = left_out_of(memory, thread);
    __syncwarp();
    change_means(left_out.means, left_out.next, memory, row, thread % 4, query_scales_log2(memory), row_max, row_sum,
                 out);
    __syncwarp();
    lane_share(left_out.means, thread) = lane_share(left_out.next, thread);
    __syncwarp();
}

// Sets this warp's `next` means to 0, and gives whether it leaves out any others.
INLINE bool take_no_means(u8* memory) {
    const u32 thread = fresh_thread();
    LeftOut& left_out = left_out_of(memory, thread);
    const uint4 share = lane_share(left_out.means, thread);
    lane_share(left_out.next, thread) = {};
    return __any_sync(~0u, share.x | share.y | share.z | share.w);
}

INLINE void consumer(const Request& request, const Extents& extents, f32 scale, u8* memory, int group) {
    const u32 shared = shared_address(memory);
    Pipeline<STAGES> pipeline{shared + BARRIERS_AT};
    const PingPong ping_pong(group);
    auto release = [&] {
        if (threadIdx.x % 32 == 0) pipeline.empty().arrive();
        pipeline.advance();
    };
    for (int item = blockIdx.x; item < request.work_items; item = next_item(request, item)) {
        const WorkItem work(request, item);
        // A warpgroup with no queries must still release each stage and pass on its turn.
        if (64 * group >= work.queries) {
            for_each_key_tile<KEY_TILE>(work, extents.at, [&](const KeyTile&) {
                pipeline.consumer_wait(), ping_pong.wait_turn(), ping_pong.pass_turn(), release();
            });
            continue;
        }
        f32 query_scales[2];
        FOR_UNROLL(half, 2) {
            const QUERY* query = request.queries.at<QUERY>(work.query(half), work.head);
            const f32 factor = request.query_scales.scale(work.query(half), work.head);
            query_scales[half] = quantize_query(query, factor, memory, work.row(half)) * scale * LOG2_E;
        }
        query_scales_log2(memory) = make_float2(query_scales[0], query_scales[1]);
        fence_async_shared();
        bar_sync(1 + CONSUMERS + group, WARPGROUP);

        f32 out[64] = {}, row_max[2] = {NO_MAX, NO_MAX}, row_sum[2] = {};
        for_each_key_tile<KEY_TILE>(work, extents.at, [&](const KeyTile& keys) {
            // S = Q · Kᵀ
            i32 scores[64];
            const u64 query_tile = smem_descriptor(shared + 64 * group * ROW_BYTES);
            const u64 tile = smem_descriptor(shared + STAGES_AT + pipeline.stage * STAGE_BYTES);
            pipeline.consumer_wait();
            wgmma_fence();
            FOR_UNROLL(k, 4) wgmma_qk(scores, query_tile + 2 * k, tile + 2 * k, k > 0);
            wgmma_commit();
            float2 scales = {};
            if (threadIdx.x % 32 == 0) scales = *(const float2*)&info_of(memory, pipeline.stage).key_scale;
            const bool has_other_means = __any_sync(~0u, __float_as_int(scales.x) < 0);
            const f32 key_scale = fabsf(__shfl_sync(~0u, scales.x, 0)), value_scale = __shfl_sync(~0u, scales.y, 0);
            const float2 query_scales = query_scales_log2(memory);
            wgmma_wait<0>();
            fence_regs(scores);

            // P = softmax(S), relative to this tile's maximum.
            ping_pong.wait_turn();
            apply_mask(scores, MASKED, request, work, keys);
            i32 max_score[2];
            f32 scales_log2[2], tile_max[2];
            FOR_UNROLL(half, 2) {
                i32 runs[2] = {MASKED, MASKED};
                FOR_UNROLL(j, 16)
                    runs[j % 2] = __vimax3_s32(runs[j % 2], scores[4 * j + 2 * half], scores[4 * j + 2 * half + 1]);
                max_score[half] = max(runs[0], runs[1]);
                FOR_UNROLL(step, 2)
                    max_score[half] = max(max_score[half], __shfl_xor_sync(~0u, max_score[half], 1 << step));
                scales_log2[half] = (half ? query_scales.y : query_scales.x) * key_scale + 1e-30f;
                tile_max[half] = max_score[half] == MASKED ? MINUS_INFINITY : max_score[half] * scales_log2[half];
            }
            u32 probs[16];
            FOR_UNROLL(i, 16) {
                const int half = i % 2, first = i / 2 * 8 + 2 * half;
                auto code = [&](int at) { return prob_bits(max_score[half] - scores[first + at], scales_log2[half]); };
                probs[i] = pack_u8(code(0), code(1), code(4), code(5));
            }
            ping_pong.pass_turn();

            // Here the scores' registers are free, and the other consumers do not wait for this one.
            if (has_other_means) {
                take_means(memory, pipeline.stage);
                change_means(memory, row_max, row_sum, out);
            }
            if (needs_rescale(tile_max, row_max, RESCALE_THRESHOLD))
                FOR_UNROLL(half, 2)
                    rescale_row(tile_max[half], RESCALE_THRESHOLD, half, row_max, row_sum, out);

            // O += tile weight · (P · V)
            f32 tile_out[68];
            wgmma_fence();
            FOR_UNROLL(k, 4) wgmma_pv(tile_out, probs + 4 * k, tile + KEY_BYTES / 16 + 2 * k, k > 0);
            wgmma_commit();
            f32 tile_weights[2];
            FOR_UNROLL(half, 2)
                tile_weights[half] = fast_exp2(tile_max[half] - row_max[half]) * (1.0f / FP8_MAX);
            wgmma_wait<0>();
            fence_regs(tile_out);
            FOR_UNROLL(half, 2) {
                row_sum[half] += tile_weights[half] * tile_out[64 + 2 * half];
                tile_weights[half] *= value_scale;
            }
            release();
            FOR_UNROLL(i, 64) out[i] += tile_weights[i / 2 % 2] * tile_out[i];
        });
        if (take_no_means(memory)) change_means(memory, row_max, row_sum, out);
        epilogue(out, row_max, row_sum, request, work, item);
    }
    ping_pong.end();
}

extern "C" __global__ void __launch_bounds__((CONSUMERS + 1) * WARPGROUP, 1)
    attention_hopper_8bit(const __grid_constant__ Request request, const __grid_constant__ Extents extents, f32 scale) {
    extern __shared__ __align__(1024) u8 memory[];
    const int warp = warp_uniform(threadIdx.x / 32);
    if (threadIdx.x == 0) Pipeline<STAGES>{shared_address(memory) + BARRIERS_AT}.init(CONSUMER_WARPS);
    if (threadIdx.x < 8 * ROW_BYTES / 4) {
        FOR_UNROLL(stage, STAGES)
            ((u32*)(memory + STAGES_AT + stage * STAGE_BYTES + 2 * KEY_BYTES))[threadIdx.x] = FP8_ONES;
    }
    if (warp < CONSUMER_WARPS) lane_share(left_out_of(memory, threadIdx.x).means, threadIdx.x) = {};
    fence_async_shared();
    __syncthreads();
    if (warp >= CONSUMER_WARPS) {
        setmaxnreg_dec<PRODUCER_REGISTERS>();
        if (warp == CONSUMER_WARPS) producer(request, extents, memory);
    } else {
        setmaxnreg_inc<CONSUMER_REGISTERS>();
        consumer(request, extents, scale, memory, warp / 4);
    }
}

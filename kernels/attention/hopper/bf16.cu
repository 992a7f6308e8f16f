// bf16 attention on Hopper, for heads of 128 channels. `scheduler.cuh` describes the structure of the kernel.
//
// TMA reads keys and values where they are, through a pair of tensor maps for each extent, so a KV cache in several
// pieces is never gathered. The probabilities stay in registers: the accumulators of Q · Kᵀ, rounded to bf16, are
// already in the layout of the A operand of P · V.
// target: sm_90a
// shared: BARRIERS_AT + Pipeline<STAGES>::BYTES + Pipeline<QUERY_STAGES>::BYTES
// check: -DOUT=bf16 -DRANGES=0 -DBIASED=0 -DKEY_TILE=128 -DMAX_EXTENTS=2
// check: -DOUT=fp8 -DRANGES=0 -DBIASED=1 -DKEY_TILE=96 -DMAX_EXTENTS=2
// check: -DOUT=i8 -DRANGES=0 -DBIASED=1 -DKEY_TILE=128 -DMAX_EXTENTS=2
// check: -DOUT=f32 -DRANGES=1 -DBIASED=1 -DKEY_TILE=64 -DMAX_EXTENTS=12

// A head is two swizzled tiles of 64 channels. Keys and values alternate in the stages of one pipeline.
constexpr int STAGES = 4;
constexpr int QUERY_STAGES = 2;
constexpr int HALF_BYTES = KEY_TILE * ROW_BYTES;
constexpr int STAGE_BYTES = 2 * HALF_BYTES;
constexpr int QUERY_HALF_BYTES = QUERY_TILE * ROW_BYTES;
constexpr int STAGES_AT = QUERY_STAGES * 2 * QUERY_HALF_BYTES, BARRIERS_AT = STAGES_AT + STAGES * STAGE_BYTES;
// For lazy rescaling: see `softmax.cuh`. Probabilities stay below 2^8.
constexpr f32 RESCALE_THRESHOLD = 8.0f;

// Each map is [channels, heads, rows].
struct KvMaps {
    TensorMap keys, values;
};

struct Maps {
    TensorMap queries;
    KvMaps at[MAX_EXTENTS];
};

struct Extent {
    int first_row, rows;
};

struct Extents {
    Extent at[MAX_EXTENTS];
};

INLINE void producer(const Maps& maps, const Request& request, const Extents& extents, u32 shared) {
    Pipeline<STAGES> pipeline{shared + BARRIERS_AT};
    Pipeline<QUERY_STAGES> queries{shared + BARRIERS_AT + Pipeline<STAGES>::BYTES};
    for (int item = blockIdx.x; item < request.work_items; item = next_item(request, item)) {
        const WorkItem work(request, item);
        if (threadIdx.x % 32 == 0) {
            const MBarrier full = queries.producer_acquire(2 * QUERY_HALF_BYTES);
            FOR_UNROLL(half, 2)
                tma_load(shared + (2 * queries.stage + half) * QUERY_HALF_BYTES, maps.queries, 64 * half, work.head,
                         work.first_query, full);
            queries.advance();
            const int head = work.head / request.group;
            for_each_key_tile<1>(work, extents.at, [&](const KeyTile& keys) {
                FOR_UNROLL(which, 2) {
                    const TensorMap& map = which ? maps.at[keys.extent].values : maps.at[keys.extent].keys;
                    const MBarrier full = pipeline.producer_acquire(STAGE_BYTES);
                    FOR_UNROLL(half, 2)
                        tma_load(shared + STAGES_AT + pipeline.stage * STAGE_BYTES + half * HALF_BYTES, map, 64 * half,
                                 head, keys.row, full);
                    pipeline.advance();
                }
            });
        }
        __syncwarp();
    }
}

INLINE void add_bias(f32 (&scores)[SCORES], f32 factor, const Request& request, const WorkItem& work,
                     const KeyTile& keys) {
    FOR_UNROLL(half, 2) {
        const f32* row = request.bias.at<f32>(work.query(half), work.head) + keys.key + threadIdx.x % 4 * 2;
        const int columns = keys.to - threadIdx.x % 4 * 2;
        FOR_UNROLL(j, SCORES / 4)
            FOR_UNROLL(e, 2)
                if (8 * j + e < columns) scores[4 * j + 2 * half + e] += row[8 * j + e] * factor;
    }
}

// out += P · V, with P in registers and V transposed by the instruction.
INLINE void wgmma_pv(f32 (&acc)[64], const u32* probs, u64 values) {
    constexpr bool accumulate = true;
    WGMMA("n128k16.f32.bf16.bf16", 64, "+f", "{%65, %66, %67, %68}, %69, add, 1, 1, 1", "r"(probs[0]), "r"(probs[1]),
          "r"(probs[2]), "r"(probs[3]), "l"(values));
}

INLINE void consumer(const Request& request, const Extents& extents, f32 scale, u32 shared, int group) {
    Pipeline<STAGES> pipeline{shared + BARRIERS_AT};
    Pipeline<QUERY_STAGES> queries{shared + BARRIERS_AT + Pipeline<STAGES>::BYTES};
    const PingPong ping_pong(group);
    auto release = [](auto& pipeline) {
        if (threadIdx.x % 32 == 0) pipeline.empty().arrive();
        pipeline.advance();
    };
    const f32 scale_log2 = scale * LOG2_E;
    for (int item = blockIdx.x; item < request.work_items; item = next_item(request, item)) {
        const WorkItem work(request, item);
        queries.consumer_wait();
        // A warpgroup with no queries must still release each stage and pass on its turn.
        if (64 * group >= work.queries) {
            for_each_key_tile<1>(work, extents.at, [&](const KeyTile&) {
                pipeline.consumer_wait();
                release(pipeline);
                ping_pong.wait_turn();
                ping_pong.pass_turn();
                pipeline.consumer_wait();
                release(pipeline);
            });
            release(queries);
            continue;
        }

        f32 out[64] = {}, row_max[2] = {NO_MAX, NO_MAX}, row_sum[2] = {};
        for_each_key_tile<1>(work, extents.at, [&](const KeyTile& keys) {
            // S = Q · Kᵀ
            f32 scores[SCORES];
            const u64 query_tile =
                smem_descriptor(shared + 2 * queries.stage * QUERY_HALF_BYTES + 64 * group * ROW_BYTES);
            const u64 key_tile = smem_descriptor(shared + STAGES_AT + pipeline.stage * STAGE_BYTES);
            pipeline.consumer_wait();
            wgmma_fence();
            FOR_UNROLL(k, 8)
                wgmma_ss(bf16(), scores, query_tile + k / 4 * QUERY_HALF_BYTES / 16 + k % 4 * 2,
                         key_tile + k / 4 * HALF_BYTES / 16 + k % 4 * 2, k > 0);
            wgmma_commit();
            wgmma_wait<0>();
            fence_regs(scores);
            release(pipeline);

            // P = softmax(S), online.
            if (BIASED) add_bias(scores, 1.0f / scale, request, work, keys);
            apply_mask(scores, MINUS_INFINITY, request, work, keys);
            f32 lane_max[2];
            FOR_UNROLL(half, 2) lane_max[half] = max_of_row(scores, half) * scale_log2;
            if (needs_rescale(lane_max, row_max, RESCALE_THRESHOLD))
                FOR_UNROLL(half, 2)
                    rescale_row(warp_max<4>(lane_max[half]), RESCALE_THRESHOLD, half, row_max, row_sum, out);
            ping_pong.wait_turn();
            u32 probs[SCORES / 2];
            exponentiate(scores, scale_log2, row_max, row_sum, probs);
            ping_pong.pass_turn();

            // O += P · V
            const u64 values = smem_descriptor(shared + STAGES_AT + pipeline.stage * STAGE_BYTES, HALF_BYTES);
            pipeline.consumer_wait();
            fence_regs(out);
            wgmma_fence();
            FOR_UNROLL(k, SCORES / 8) wgmma_pv(out, probs + 4 * k, values + k * 16 * ROW_BYTES / 16);
            wgmma_commit();
            wgmma_wait<0>();
            fence_regs(out);
            release(pipeline);
        });
        release(queries);
        FOR_UNROLL(half, 2) row_sum[half] = warp_sum<4>(row_sum[half]);
        epilogue(out, row_max, row_sum, request, work, item);
    }
    ping_pong.end();
}

extern "C" __global__ void __launch_bounds__((CONSUMERS + 1) * WARPGROUP, 1)
    attention_hopper_bf16(const __grid_constant__ Request request, const __grid_constant__ Extents extents, f32 scale,
                          const __grid_constant__ Maps maps) {
    extern __shared__ __align__(1024) u8 memory[];
    const u32 shared = shared_address(memory);
    const int warp = warp_uniform(threadIdx.x / 32);
    pdl_launch_dependents();
    if (threadIdx.x == 0) {
        Pipeline<STAGES>{shared + BARRIERS_AT}.init(CONSUMER_WARPS);
        Pipeline<QUERY_STAGES>{shared + BARRIERS_AT + Pipeline<STAGES>::BYTES}.init(CONSUMER_WARPS);
        prefetch_tensor_map(maps.queries);
        prefetch_tensor_map(maps.at[0].keys);
        prefetch_tensor_map(maps.at[0].values);
    }
    __syncthreads();
    pdl_wait();
    if (warp >= CONSUMER_WARPS) {
        setmaxnreg_dec<PRODUCER_REGISTERS>();
        if (warp == CONSUMER_WARPS) producer(maps, request, extents, shared);
    } else {
        setmaxnreg_inc<CONSUMER_REGISTERS>();
        consumer(request, extents, scale, shared, warp / 4);
    }
}

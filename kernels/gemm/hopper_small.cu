// A bf16 GEMM on Hopper for problems so small that launch and pipeline latency dominate.
//
// Each block computes one tile of 64 rows, and all blocks run in one wave. While the previous kernel finishes, a
// producer warp already loads as many weights as shared memory holds, so only the inputs are left to wait for.
// target: sm_90a
// shared: STAGES * STAGE_BYTES + Pipeline<STAGES>::BYTES
// check: -DOUT=bf16 -DBIAS=bf16 -DTILE_COLUMNS=32 -DSTAGES=16 -DEPILOGUE=2
// check: -DOUT=bf16 -DBIAS=bf16 -DTILE_COLUMNS=96 -DSTAGES=10 -DEPILOGUE=6
// check: -DOUT=f32 -DBIAS=f32 -DTILE_COLUMNS=192 -DSTAGES=6 -DEPILOGUE=18

constexpr int TILE_ROWS = 64, DEPTH = ROW_BYTES / sizeof(bf16), ACC_REGS = TILE_COLUMNS / 2;
constexpr int INPUT_BYTES = TILE_ROWS * ROW_BYTES, STAGE_BYTES = INPUT_BYTES + TILE_COLUMNS * ROW_BYTES;

// Both are [depth, rows, 1].
struct OperandMaps {
    TensorMap inputs, weights;
};

INLINE void producer(const OperandMaps& maps, int steps, u32 shared) {
    const int row = blockIdx.y * TILE_ROWS, column = blockIdx.x * TILE_COLUMNS, ahead = min(steps, STAGES);
    const Pipeline<STAGES> first_stage{shared + STAGES * STAGE_BYTES};
    auto load_weights = [&](Pipeline<STAGES>& pipeline, int step) {
        tma_load(shared + pipeline.stage * STAGE_BYTES + INPUT_BYTES, maps.weights, step * DEPTH, column, 0,
                 pipeline.producer_acquire(STAGE_BYTES));
    };
    prefetch_tensor_map(maps.inputs);
    Pipeline<STAGES> pipeline = first_stage;
    for (int step = 0; step < ahead; step++, pipeline.advance()) load_weights(pipeline, step);
    // The blocks of one column prefetch its remaining weights into L2 between them.
    for (int step = ahead + blockIdx.y; step < steps; step += gridDim.y)
        asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
                     :
                     : "l"(&maps.weights), "r"(step * DEPTH), "r"(column), "r"(0));
    pdl_wait();

    pipeline = first_stage;
    for (int step = 0; step < steps; step++, pipeline.advance()) {
        if (step >= ahead) load_weights(pipeline, step);
        tma_load(shared + pipeline.stage * STAGE_BYTES, maps.inputs, step * DEPTH, row, 0, pipeline.full());
    }
}

extern "C" __global__ void __launch_bounds__(WARPGROUP + 32, 1)
    gemm_hopper_small(const __grid_constant__ OperandMaps maps, OUT* out, i64 out_stride, int rows, int outputs,
                      int steps, Epilogue epilogue) {
    extern __shared__ __align__(1024) u8 memory[];
    const u32 shared = shared_address(memory);
    const int warp = warp_uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
    Pipeline<STAGES> pipeline{shared + STAGES * STAGE_BYTES};
    pdl_launch_dependents();
    if (threadIdx.x == 0) pipeline.init(WARPGROUP / 32);
    __syncthreads();
    if (warp == WARPGROUP / 32) {
        if (lane == 0) producer(maps, steps, shared);
        return;
    }

    pdl_wait();
    const int first_row = blockIdx.y * TILE_ROWS + 16 * warp + lane / 4;
    const int first_column = blockIdx.x * TILE_COLUMNS + lane % 4 * 2;
    Epilogue::Columns<2> columns[ACC_REGS / 4];
    FOR_UNROLL(j, ACC_REGS / 4) columns[j] = epilogue.columns<2>(min(first_column + 8 * j, outputs - 2));

    // Up to NVRTC 12.8, uninitialised accumulators make ptxas serialise every wgmma.
    f32 acc[ACC_REGS] = {};
    MBarrier previous{0};
    for (int step = 0; step < steps; step++, pipeline.advance()) {
        const u32 stage = shared + pipeline.stage * STAGE_BYTES;
        pipeline.consumer_wait();
        wgmma_fence();
        FOR_UNROLL(k, 4)
            wgmma_ss(bf16(), acc, smem_descriptor(stage) + 2 * k, smem_descriptor(stage + INPUT_BYTES) + 2 * k,
                     step + k > 0);
        wgmma_commit();
        wgmma_wait<1>();
        if (previous.address && lane == 0) previous.arrive();
        previous = pipeline.empty();
    }
    wgmma_wait<0>();
    fence_regs(acc);

    FOR_UNROLL(half, 2)
        if (const int row = first_row + 8 * half; row < rows) {
            const Epilogue::Pixel pixel = epilogue.at(0, 0, row);
            FOR_UNROLL(j, ACC_REGS / 4)
                if (first_column + 8 * j < outputs) {
                    OUT* target = out + row * out_stride + first_column + 8 * j;
                    f32 pair[2] = {};
                    if (has(ACCUMULATE)) load(target, pair);
                    FOR_UNROLL(e, 2) pair[e] += columns[j].apply(acc[4 * j + 2 * half + e], pixel, e);
                    store(pair, target);
                }
        }
}

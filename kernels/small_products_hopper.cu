// A bf16 product on Hopper that is so small that its start and its end are most of its time.
//
// Each block makes one tile of 64 rows, and there is a multiprocessor for each. A producer warp loads as many weights as
// shared memory holds while the kernels before this one finish, so only the inputs are left to wait for.
// target: sm_90a
// needs: hopper.cuh
// needs: epilogue.cuh
// check: -DOUT=bf16 -DBIAS=bf16 -DTILE_COLUMNS=32 -DSTAGES=16 -DEPILOGUE=2
// check: -DOUT=bf16 -DBIAS=bf16 -DTILE_COLUMNS=96 -DSTAGES=10 -DEPILOGUE=6
// check: -DOUT=f32 -DBIAS=f32 -DTILE_COLUMNS=192 -DSTAGES=6 -DEPILOGUE=18

constexpr int TILE_ROWS = 64, DEPTH = ROW_BYTES / sizeof(bf16), SUMS = TILE_COLUMNS / 2;
constexpr int INPUT_BYTES = TILE_ROWS * ROW_BYTES, STAGE_BYTES = INPUT_BYTES + TILE_COLUMNS * ROW_BYTES;

// Both are [depth, rows, 1].
struct Maps { TensorMap inputs, weights; };

INLINE void produce(const Maps& maps, int steps, u32 shared) {
    const int row = blockIdx.y * TILE_ROWS, column = blockIdx.x * TILE_COLUMNS, ahead = min(steps, STAGES);
    const Ring<STAGES> start{shared + STAGES * STAGE_BYTES};
    auto load_weights = [&](Ring<STAGES>& ring, int step) {
        load_box(shared + ring.stage * STAGE_BYTES + INPUT_BYTES, maps.weights, step * DEPTH, column, 0, ring.claim(STAGE_BYTES));
    };
    prefetch(maps.inputs);
    Ring<STAGES> ring = start;
    for (int step = 0; step < ahead; step++, ring.advance()) load_weights(ring, step);
    // The blocks of one column share out the fetching of its other weights into the L2 cache.
    for (int step = ahead + blockIdx.y; step < steps; step += gridDim.y)
        asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&maps.weights), "r"(step * DEPTH), "r"(column), "r"(0));
    await_previous();

    ring = start;
    for (int step = 0; step < steps; step++, ring.advance()) {
        if (step >= ahead) load_weights(ring, step);
        load_box(shared + ring.stage * STAGE_BYTES, maps.inputs, step * DEPTH, row, 0, ring.full());
    }
}

extern "C" __global__ void __launch_bounds__(WARPGROUP + 32, 1)
    small_products(const __grid_constant__ Maps maps, OUT* out, i64 out_stride, int rows, int outputs, int steps, Epilogue epilogue) {
    extern __shared__ __align__(1024) u8 memory[];
    const u32 shared = shared_address(memory);
    const int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
    Ring<STAGES> ring{shared + STAGES * STAGE_BYTES};
    let_next_start();
    if (threadIdx.x == 0) ring.start(WARPGROUP / 32);
    __syncthreads();
    if (warp == WARPGROUP / 32) {
        if (lane == 0) produce(maps, steps, shared);
        return;
    }

    await_previous();
    const int first_row = blockIdx.y * TILE_ROWS + 16 * warp + lane / 4, first_column = blockIdx.x * TILE_COLUMNS + lane % 4 * 2;
    Epilogue::Columns<2> columns[SUMS / 4];
    EACH(j, SUMS / 4) columns[j] = epilogue.columns<2>(min(first_column + 8 * j, outputs - 2));

    f32 sums[SUMS];
    Barrier last{0};
    for (int step = 0; step < steps; step++, ring.advance()) {
        const u32 stage = shared + ring.stage * STAGE_BYTES;
        ring.await();
        begin_products();
        EACH(k, 4) multiply(bf16(), sums, operand(stage) + 2 * k, operand(stage + INPUT_BYTES) + 2 * k, step + k > 0);
        commit_products();
        await_products<1>();
        if (last.address && lane == 0) last.arrive();
        last = ring.empty();
    }
    await_products<0>();
    pin(sums);

    EACH(half, 2) if (const int row = first_row + 8 * half; row < rows) {
        const Epilogue::Point point = epilogue.at(0, 0, row);
        EACH(j, SUMS / 4) if (first_column + 8 * j < outputs) {
            OUT* place = out + row * out_stride + first_column + 8 * j;
            f32 pair[2] = {};
            if (has(ACCUMULATE)) load(place, pair);
            EACH(e, 2) pair[e] += columns[j].finish(sums[4 * j + 2 * half + e], point, e);
            store(pair, place);
        }
    }
}

// Matrix products and convolutions on Hopper, in bf16 or FP8. A matrix is a picture of one row with one tap.
//
// Each block stays on its multiprocessor and takes tiles in turn. A producer warp feeds a ring of stages; two consumer
// warpgroups multiply, and send their rows out through shared memory. A box of points is loaded once with the rows above
// and below it, and serves every vertical tap. Two blocks form a cluster, and each loads half of the weights for both.
// `src/device/cuda/hopper.rs` chooses the tiles.
// target: sm_90a
// needs: hopper.cuh
// needs: epilogue.cuh
// check: -DT=fp8 -DOUT=fp8 -DBIAS=f32 -DTILE_COLUMNS=256 -DSTRIPS=1 -DTILE_WIDTH=128 -DTAPS_Y=1 -DSTAGES=4 -DEPILOGUE=39
// check: -DT=fp8 -DOUT=bf16 -DBIAS=f32 -DTILE_COLUMNS=256 -DSTRIPS=1 -DTILE_WIDTH=128 -DTAPS_Y=1 -DSTAGES=4 -DEPILOGUE=97
// check: -DT=fp8 -DOUT=bf16 -DBIAS=f32 -DTILE_COLUMNS=256 -DSTRIPS=1 -DTILE_WIDTH=16 -DTAPS_Y=3 -DSTAGES=4 -DEPILOGUE=3
// check: -DT=bf16 -DOUT=bf16 -DBIAS=bf16 -DTILE_COLUMNS=96 -DSTRIPS=2 -DTILE_WIDTH=16 -DTAPS_Y=2 -DSTAGES=6 -DEPILOGUE=10
// check: -DT=bf16 -DOUT=bf16 -DBIAS=f32 -DTILE_COLUMNS=16 -DSTRIPS=2 -DTILE_WIDTH=16 -DTAPS_Y=3 -DSTAGES=10 -DEPILOGUE=16

constexpr int MOST_FRAMES = 8, CONSUMER_WARPS = 8;
// A consumer has STRIPS strips of 64 points.
constexpr int TILE_POINTS = 128 * STRIPS, TILE_HEIGHT = TILE_POINTS / TILE_WIDTH, SUMS = TILE_COLUMNS / 2;
constexpr int SUMS_PER_OUTPUT = has(GATED) ? 2 : 1, OUT_COLUMNS = TILE_COLUMNS / SUMS_PER_OUTPUT;
constexpr int DEPTH = ROW_BYTES / sizeof(T);
constexpr int BOX_BYTES = (TILE_HEIGHT + TAPS_Y - 1) * TILE_WIDTH * ROW_BYTES, WEIGHT_BYTES = TILE_COLUMNS * ROW_BYTES;
// With this many boxes, one is free whenever the stage of its first tap is.
constexpr int BOXES = (STAGES + 2 * TAPS_Y - 2) / TAPS_Y;
// A piece of the output is a warp's 16 points by one row of shared memory.
constexpr int PIECES = 2, PIECE_BYTES = 16 * ROW_BYTES, PIECE_COLUMNS = ROW_BYTES / sizeof(OUT);
constexpr int WEIGHTS_AT = BOXES * BOX_BYTES, PIECES_AT = WEIGHTS_AT + STAGES * WEIGHT_BYTES;
constexpr int BARRIERS_AT = PIECES_AT + CONSUMER_WARPS * PIECES * PIECE_BYTES;

struct Maps {
    // [channels, x, y]; [channels, taps, outputs]; [outputs, x, y, frames].
    TensorMap frames[MOST_FRAMES], weights, out;
};

struct Geometry {
    int frames, height, width, outputs, depth_steps, taps_t, taps_x, pad_y, pad_x;
    // The tiles of points that are taken across all the outputs before the next, so that both operands stay in L2.
    int band;
};

struct Tile {
    int frame, y, x, column;
};

struct Tiling {
    const Geometry& geometry;
    int across, point_tiles, column_tiles, count;

    INLINE Tiling(const Geometry& geometry) : geometry(geometry) {
        across = (geometry.width + TILE_WIDTH - 1) / TILE_WIDTH;
        point_tiles = geometry.frames * across * ((geometry.height + TILE_HEIGHT - 1) / TILE_HEIGHT);
        column_tiles = (geometry.outputs + TILE_COLUMNS - 1) / TILE_COLUMNS;
        count = point_tiles * column_tiles;
    }
    // With an odd count, the last tile's partner repeats it.
    INLINE bool has_pair(int index) const { return (index & ~1) < count; }
    INLINE Tile at(int index) const {
        index = min(index, count - 1);
        const int first = index / (geometry.band * column_tiles) * geometry.band, rest = index - first * column_tiles;
        const int band = min(geometry.band, point_tiles - first), points = first + rest % band, place = points / geometry.frames;
        return {points % geometry.frames, place / across * TILE_HEIGHT, place % across * TILE_WIDTH, rest / band * TILE_COLUMNS};
    }
};

INLINE void produce(const Maps& maps, const Geometry& geometry, u32 shared) {
    const Tiling tiling(geometry);
    const int rank = blockIdx.x % 2;
    Ring<STAGES> ring{shared + BARRIERS_AT};
    int box = 0;
    for (int index = blockIdx.x; tiling.has_pair(index); index += gridDim.x) {
        const Tile tile = tiling.at(index);
        const bool same_weights = tiling.at(index ^ 1).column == tile.column;
        for (int t = 0; t < geometry.taps_t; t++)
            for (int channel = 0; channel < geometry.depth_steps * DEPTH; channel += DEPTH)
                for (int x = 0; x < geometry.taps_x; x++, box = box + 1 == BOXES ? 0 : box + 1) EACH(y, TAPS_Y) {
                    const Barrier full = ring.claim(WEIGHT_BYTES + (y == 0 ? BOX_BYTES : 0));
                    if (y == 0)
                        load_box(shared + box * BOX_BYTES, maps.frames[tile.frame + t], channel, tile.x + x - geometry.pad_x,
                                 tile.y - geometry.pad_y, full);
                    const int tap = (t * TAPS_Y + y) * geometry.taps_x + x;
                    EACH(half, 2) {
                        const u32 to = shared + WEIGHTS_AT + ring.stage * WEIGHT_BYTES + half * WEIGHT_BYTES / 2;
                        const int column = tile.column + half * TILE_COLUMNS / 2;
                        if (!same_weights) load_box(to, maps.weights, channel, tap, column, full);
                        else if (half == rank) load_box_for_pair(to, maps.weights, channel, tap, column, full);
                    }
                    ring.advance();
                }
    }
}

// `point` is the first of this warp's 16 within the tile. `piece` is the next place in shared memory.
INLINE void write_strip(const f32 (&sums)[SUMS], const Tile& tile, int point, const Geometry& geometry, const Epilogue& epilogue,
                        const TensorMap& out, u32 pieces, int& piece) {
    const int lane = threadIdx.x % 32, x = tile.x + point % TILE_WIDTH, y = tile.y + point / TILE_WIDTH;
    if (x >= geometry.width || y >= geometry.height) return;
    Epilogue::Point points[2];
    EACH(h, 2) points[h] = epilogue.at(tile.frame, y, min(x + lane / 4 + 8 * h, geometry.width - 1));

    EACH(part, (OUT_COLUMNS + PIECE_COLUMNS - 1) / PIECE_COLUMNS) {
        constexpr int RUNS = PIECE_COLUMNS / 16;
        u32 packed[RUNS][4];
        EACH(run, RUNS) EACH(i, 2) if (const int j = ((part * RUNS + run) * 2 + i) * SUMS_PER_OUTPUT; j < SUMS / 4) {
            auto columns_of = [&](int eighth) { return epilogue.columns<2>(min(tile.column + 8 * eighth + lane % 4 * 2, geometry.outputs - 2)); };
            const Epilogue::Columns<2> columns = columns_of(j), next = columns_of(j + SUMS_PER_OUTPUT - 1);
            EACH(h, 2) {
                auto finish = [&](int e) {
                    const f32 first = columns.finish(sums[4 * j + 2 * h + e], points[h], e);
                    return has(GATED) ? silu(first) * next.finish(sums[4 * (j + SUMS_PER_OUTPUT - 1) + 2 * h + e], points[h], e) : first;
                };
                const f32 left = finish(0), right = finish(1);
                packed[run][2 * i + h] = sizeof(OUT) == 2 ? pack_bf16(left, right) : pack_fp8(left, right);
            }
        }
        const u32 place = pieces + piece * PIECE_BYTES;
        piece = piece + 1 == PIECES ? 0 : piece + 1;
        if (lane == 0) await_stores<PIECES - 1>();
        __syncwarp();
        EACH(run, RUNS) if ((part * RUNS + run) * 16 < OUT_COLUMNS) {
            const u32(&words)[4] = packed[run];
            if (sizeof(OUT) == 2)
                asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                             ::"r"(place + swizzled(lane % 16, run * 32 + lane / 16 * 16)), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
            else
                EACH(i, 4) asm volatile("st.shared.u16 [%0], %1;"
                                        ::"r"(place + swizzled(lane / 4 + i % 2 * 8, run * 16 + i / 2 * 8 + lane % 4 * 2)), "h"((u16)words[i]));
        }
        publish_shared();
        __syncwarp();
        if (lane == 0) store_box<has(ACCUMULATE)>(place, out, tile.column / SUMS_PER_OUTPUT + part * PIECE_COLUMNS, x, y, tile.frame);
    }
}

INLINE void consume(const Maps& maps, const Geometry& geometry, const Epilogue& epilogue, u32 shared, int warp) {
    const Tiling tiling(geometry);
    const int lane = threadIdx.x % 32, first_point = warp / 4 * 64 * STRIPS;
    const int boxes = geometry.taps_t * geometry.depth_steps * geometry.taps_x;
    auto release = [&](Barrier empty) {
        if (lane < 2) empty.arrive_in_block(lane);
    };
    Ring<STAGES> ring{shared + BARRIERS_AT};
    int box = 0, piece = 0;
    for (int index = blockIdx.x; tiling.has_pair(index); index += gridDim.x) {
        const Tile tile = tiling.at(index);
        epilogue.prefetch(min(tile.column + 8 * lane, geometry.outputs - 1), min(tile.x + first_point + warp % 4 * 16 + lane % 16, geometry.width - 1));
        f32 sums[STRIPS][SUMS];
        Barrier last{0};
        for (int done = 0; done < boxes; done++, box = box + 1 == BOXES ? 0 : box + 1) EACH(y, TAPS_Y) {
            const u64 points = operand(shared + box * BOX_BYTES + (first_point + y * TILE_WIDTH) * ROW_BYTES);
            const u64 weights = operand(shared + WEIGHTS_AT + ring.stage * WEIGHT_BYTES);
            ring.await();
            begin_products();
            EACH(k, 4) EACH(s, STRIPS) multiply(T(), sums[s], points + s * 64 * ROW_BYTES / 16 + 2 * k, weights + 2 * k, done + y + k > 0);
            commit_products();
            await_products<1>();
            if (last.address) release(last);
            last = ring.empty();
            ring.advance();
        }
        await_products<0>();
        EACH(s, STRIPS) pin(sums[s]);
        release(last);
        if (index < tiling.count)
            EACH(s, STRIPS)
            write_strip(sums[s], tile, first_point + s * 64 + warp % 4 * 16, geometry, epilogue, maps.out,
                        shared + PIECES_AT + warp * PIECES * PIECE_BYTES, piece);
    }
    await_stores<0>();
}

extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1) __cluster_dims__(2, 1, 1)
products(const __grid_constant__ Maps maps, const __grid_constant__ Geometry geometry, const __grid_constant__ Epilogue epilogue) {
    extern __shared__ __align__(1024) u8 memory[];
    const u32 shared = shared_address(memory);
    const int warp = uniform(threadIdx.x / 32);
    if (threadIdx.x == 0) Ring<STAGES>{shared + BARRIERS_AT}.start(2 * CONSUMER_WARPS);
    meet_cluster();
    if (warp >= CONSUMER_WARPS) {
        shrink_registers<40>();
        if (threadIdx.x == 32 * CONSUMER_WARPS) produce(maps, geometry, shared);
    } else {
        grow_registers<232>();
        consume(maps, geometry, epilogue, shared, warp);
    }
    // A block's barriers must outlast its partner's use of them.
    meet_cluster();
}

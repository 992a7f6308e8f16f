// GEMM and implicit-GEMM convolution on Hopper, in bf16, FP8 or INT8. A GEMM runs as a 1 × 1 convolution of an image with one
// row.
//
// The kernel is persistent and warp-specialised: each block stays on its SM and loops over tiles, a producer warp fills
// a pipeline of stages by TMA, and two consumer warpgroups run wgmma and store their rows through shared memory.
//
// A box of pixels is loaded once with its halo rows above and below, and serves every vertical tap of the filter. Two
// blocks form a cluster, and each multicasts half of the weights to both.
//
// With WINOGRAD, the four taps in time are the four products of Winograd's F(2, 3), and a tile sums them into two output
// frames, as `rillet_convolution` defines. There are no registers for two sets of accumulators, so the second frame's
// partial sum waits in bf16.
// target: sm_90a
// shared: BARRIERS_AT + Pipeline<STAGES>::BYTES
// check: -DT=i8 -DOUT=bf16 -DBIAS=f32 -DTILE_COLUMNS=256 -DSTRIPS=1 -DTILE_WIDTH=16 -DTAPS_Y=3 -DSTAGES=4 -DEPILOGUE=19 -DWINOGRAD=1
// check: -DT=i8 -DOUT=bf16 -DBIAS=f32 -DTILE_COLUMNS=128 -DSTRIPS=2 -DTILE_WIDTH=16 -DTAPS_Y=3 -DSTAGES=4 -DEPILOGUE=3 -DWINOGRAD=1
// check: -DT=bf16 -DOUT=bf16 -DBIAS=f32 -DTILE_COLUMNS=256 -DSTRIPS=1 -DTILE_WIDTH=16 -DTAPS_Y=3 -DSTAGES=4 -DEPILOGUE=2 -DWINOGRAD=1
// check: -DT=fp8 -DOUT=fp8 -DBIAS=f32 -DTILE_COLUMNS=256 -DSTRIPS=1 -DTILE_WIDTH=128 -DTAPS_Y=1 -DSTAGES=4 -DEPILOGUE=39 -DWINOGRAD=0
// check: -DT=fp8 -DOUT=bf16 -DBIAS=f32 -DTILE_COLUMNS=256 -DSTRIPS=1 -DTILE_WIDTH=128 -DTAPS_Y=1 -DSTAGES=4 -DEPILOGUE=97 -DWINOGRAD=0
// check: -DT=fp8 -DOUT=bf16 -DBIAS=f32 -DTILE_COLUMNS=256 -DSTRIPS=1 -DTILE_WIDTH=16 -DTAPS_Y=3 -DSTAGES=4 -DEPILOGUE=3 -DWINOGRAD=0
// check: -DT=i8 -DOUT=bf16 -DBIAS=f32 -DTILE_COLUMNS=256 -DSTRIPS=1 -DTILE_WIDTH=128 -DTAPS_Y=1 -DSTAGES=4 -DEPILOGUE=39 -DWINOGRAD=0
// check: -DT=i8 -DOUT=bf16 -DBIAS=f32 -DTILE_COLUMNS=96 -DSTRIPS=2 -DTILE_WIDTH=256 -DTAPS_Y=1 -DSTAGES=4 -DEPILOGUE=49 -DWINOGRAD=0
// check: -DT=bf16 -DOUT=bf16 -DBIAS=bf16 -DTILE_COLUMNS=96 -DSTRIPS=2 -DTILE_WIDTH=16 -DTAPS_Y=2 -DSTAGES=5 -DEPILOGUE=10 -DWINOGRAD=0
// check: -DT=bf16 -DOUT=bf16 -DBIAS=f32 -DTILE_COLUMNS=16 -DSTRIPS=2 -DTILE_WIDTH=16 -DTAPS_Y=3 -DSTAGES=10 -DEPILOGUE=16 -DWINOGRAD=0

constexpr int MAX_FRAMES = 8, CONSUMER_WARPS = 8;
// A consumer warpgroup has STRIPS strips of 64 pixels.
constexpr int TILE_PIXELS = 128 * STRIPS, TILE_HEIGHT = TILE_PIXELS / TILE_WIDTH, ACC_REGS = TILE_COLUMNS / 2;
constexpr int ACC_PER_OUTPUT = has(GATED) ? 2 : 1, OUT_COLUMNS = TILE_COLUMNS / ACC_PER_OUTPUT;
constexpr int DEPTH = ROW_BYTES / sizeof(T);
constexpr int BOX_BYTES = (TILE_HEIGHT + TAPS_Y - 1) * TILE_WIDTH * ROW_BYTES, WEIGHT_BYTES = TILE_COLUMNS * ROW_BYTES;
// With this many input boxes, a box is free whenever the stage of its first tap is, so boxes need no barriers of their
// own.
constexpr int BOXES = (STAGES + 2 * TAPS_Y - 2) / TAPS_Y;
// Output is staged in pieces: a warp's 16 pixels by 128 bytes.
constexpr int PIECES = 2, PIECE_BYTES = 16 * ROW_BYTES, PIECE_COLUMNS = ROW_BYTES / sizeof(OUT);
constexpr int WEIGHTS_AT = BOXES * BOX_BYTES, PIECES_AT = WEIGHTS_AT + STAGES * WEIGHT_BYTES;
constexpr int BARRIERS_AT = PIECES_AT + CONSUMER_WARPS * PIECES * PIECE_BYTES;

typedef AccumulatorOf<T>::Type Accumulator;

struct Maps {
    // [channels, x, y]; [channels, taps, outputs]; [outputs, x, y, frames].
    TensorMap frames[MAX_FRAMES], weights, out;
};

struct Geometry {
    int frames, height, width, outputs, depth_steps, taps_t, taps_x, pad_y, pad_x;
    // Tile rasterisation: this many pixel tiles are run against all output columns before the next ones, so that both
    // operands stay in L2.
    int band;
};

struct Tile {
    int frame, y, x, column;
};

struct TileScheduler {
    const Geometry& geometry;
    int tiles_across, pixel_tiles, column_tiles, count;

    INLINE TileScheduler(const Geometry& geometry) : geometry(geometry) {
        tiles_across = (geometry.width + TILE_WIDTH - 1) / TILE_WIDTH;
        pixel_tiles = geometry.frames * tiles_across * ((geometry.height + TILE_HEIGHT - 1) / TILE_HEIGHT);
        column_tiles = (geometry.outputs + TILE_COLUMNS - 1) / TILE_COLUMNS;
        count = pixel_tiles * column_tiles;
    }
    // Whether this block's cluster has a tile. With an odd count, the last tile's partner repeats it.
    INLINE bool has_pair(int index) const { return (index & ~1) < count; }
    INLINE Tile at(int index) const {
        index = min(index, count - 1);
        const int first = index / (geometry.band * column_tiles) * geometry.band, rest = index - first * column_tiles;
        const int band = min(geometry.band, pixel_tiles - first);
        const int pixels = first + rest % band;
        const int place = pixels / geometry.frames;
        return {pixels % geometry.frames, place / tiles_across * TILE_HEIGHT, place % tiles_across * TILE_WIDTH,
                rest / band * TILE_COLUMNS};
    }
};

INLINE void producer(const Maps& maps, const Geometry& geometry, u32 shared) {
    const TileScheduler scheduler(geometry);
    const int rank = blockIdx.x % 2;
    Pipeline<STAGES> pipeline{shared + BARRIERS_AT};
    int box = 0;
    for (int index = blockIdx.x; scheduler.has_pair(index); index += gridDim.x) {
        const Tile tile = scheduler.at(index);
        const bool same_weights = scheduler.at(index ^ 1).column == tile.column;
        for (int t = 0; t < geometry.taps_t; t++)
            for (int channel = 0; channel < geometry.depth_steps * DEPTH; channel += DEPTH)
                for (int x = 0; x < geometry.taps_x; x++, box = box + 1 == BOXES ? 0 : box + 1) {
                    FOR_UNROLL(y, TAPS_Y) {
                        const MBarrier full = pipeline.producer_acquire(WEIGHT_BYTES + (y == 0 ? BOX_BYTES : 0));
                        if (y == 0)
                            tma_load(shared + box * BOX_BYTES, maps.frames[tile.frame + t], channel,
                                     tile.x + x - geometry.pad_x, tile.y - geometry.pad_y, full);
                        const int tap = (t * TAPS_Y + y) * geometry.taps_x + x;
                        FOR_UNROLL(half, 2) {
                            const u32 to =
                                shared + WEIGHTS_AT + pipeline.stage * WEIGHT_BYTES + half * WEIGHT_BYTES / 2;
                            const int column = tile.column + half * TILE_COLUMNS / 2;
                            if (!same_weights) tma_load(to, maps.weights, channel, tap, column, full);
                            else if (half == rank) tma_load_multicast(to, maps.weights, channel, tap, column, full);
                        }
                        pipeline.advance();
                    }
                }
    }
}

// Applies the epilogue to a warp's 16 pixels, from `pixel` of the tile on, and stores them. `piece` is the next staging
// buffer, and `sum(i)` is the value of this lane's accumulator `i`.
template <class Sum>
INLINE void store_strip(Sum sum, const Tile& tile, int pixel, const Geometry& geometry, const Epilogue& epilogue,
                        const TensorMap& out, u32 pieces, int& piece) {
    const int lane = threadIdx.x % 32, x = tile.x + pixel % TILE_WIDTH, y = tile.y + pixel / TILE_WIDTH;
    if (x >= geometry.width || y >= geometry.height) return;
    Epilogue::Pixel pixels[2];
    FOR_UNROLL(h, 2) pixels[h] = epilogue.at(tile.frame, y, min(x + lane / 4 + 8 * h, geometry.width - 1));

    FOR_UNROLL(part, (OUT_COLUMNS + PIECE_COLUMNS - 1) / PIECE_COLUMNS) {
        constexpr int RUNS = PIECE_COLUMNS / 16;
        u32 packed[RUNS][4];
        FOR_UNROLL(run, RUNS)
            FOR_UNROLL(i, 2)
                if (const int j = ((part * RUNS + run) * 2 + i) * ACC_PER_OUTPUT; j < ACC_REGS / 4) {
                    auto columns_of = [&](int eighth) {
                        return epilogue.columns<2>(min(tile.column + 8 * eighth + lane % 4 * 2, geometry.outputs - 2));
                    };
                    const Epilogue::Columns<2> columns = columns_of(j), next = columns_of(j + ACC_PER_OUTPUT - 1);
                    FOR_UNROLL(h, 2) {
                        auto apply = [&](int e) {
                            const f32 first = columns.apply(sum(4 * j + 2 * h + e), pixels[h], e);
                            return has(GATED) ? silu(first) * next.apply(sum(4 * (j + ACC_PER_OUTPUT - 1) + 2 * h + e),
                                                                         pixels[h], e)
                                              : first;
                        };
                        const f32 left = apply(0), right = apply(1);
                        packed[run][2 * i + h] = sizeof(OUT) == 2 ? pack_bf16(left, right) : pack_fp8(left, right);
                    }
                }
        const u32 place = pieces + piece * PIECE_BYTES;
        piece = piece + 1 == PIECES ? 0 : piece + 1;
        if (lane == 0) tma_store_wait<PIECES - 1>();
        __syncwarp();
        FOR_UNROLL(run, RUNS)
            if ((part * RUNS + run) * 16 < OUT_COLUMNS) {
                const u32(&words)[4] = packed[run];
                if (sizeof(OUT) == 2)
                    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                                 :
                                 : "r"(place + swizzled(lane % 16, run * 32 + lane / 16 * 16)), "r"(words[0]),
                                   "r"(words[1]), "r"(words[2]), "r"(words[3]));
                else FOR_UNROLL(i, 4)
                        asm volatile("st.shared.u16 [%0], %1;"
                                     :
                                     : "r"(place + swizzled(lane / 4 + i % 2 * 8, run * 16 + i / 2 * 8 + lane % 4 * 2)),
                                       "h"((u16)words[i]));
            }
        fence_async_shared();
        __syncwarp();
        if (lane == 0)
            tma_store<has(ACCUMULATE)>(place, out, tile.column / ACC_PER_OUTPUT + part * PIECE_COLUMNS, x, y,
                                       tile.frame);
    }
}

INLINE void consumer(const Maps& maps, const Geometry& geometry, const Epilogue& epilogue, u32 shared, int warp) {
    const TileScheduler scheduler(geometry);
    const int lane = threadIdx.x % 32, first_pixel = warp / 4 * 64 * STRIPS;
    const int boxes = (WINOGRAD ? 1 : geometry.taps_t) * geometry.depth_steps * geometry.taps_x;
    auto release = [&](MBarrier empty) {
        if (lane < 2) empty.arrive_remote(lane);
    };
    Pipeline<STAGES> pipeline{shared + BARRIERS_AT};
    int box = 0, piece = 0;
    for (int index = blockIdx.x; scheduler.has_pair(index); index += gridDim.x) {
        const Tile tile = scheduler.at(index);
        epilogue.prefetch(min(tile.column + 8 * lane, geometry.outputs - 1),
                          min(tile.x + first_pixel + warp % 4 * 16 + lane % 16, geometry.width - 1));
        // Up to NVRTC 12.8, uninitialised accumulators make ptxas serialise every wgmma.
        Accumulator acc[STRIPS][ACC_REGS] = {};
        // Multiplies the next `boxes` boxes.
        auto multiply = [&](bool accumulate) {
            MBarrier previous{0};
            for (int done = 0; done < boxes; done++, box = box + 1 == BOXES ? 0 : box + 1) {
                FOR_UNROLL(y, TAPS_Y) {
                    const u64 pixels =
                        smem_descriptor(shared + box * BOX_BYTES + (first_pixel + y * TILE_WIDTH) * ROW_BYTES);
                    const u64 weights = smem_descriptor(shared + WEIGHTS_AT + pipeline.stage * WEIGHT_BYTES);
                    pipeline.consumer_wait();
                    wgmma_fence();
                    FOR_UNROLL(k, 4)
                        FOR_UNROLL(s, STRIPS)
                            wgmma_ss(T(), acc[s], pixels + s * 64 * ROW_BYTES / 16 + 2 * k, weights + 2 * k,
                                     accumulate || done + y + k > 0);
                    wgmma_commit();
                    wgmma_wait<1>();
                    if (previous.address) release(previous);
                    previous = pipeline.empty();
                    pipeline.advance();
                }
            }
            wgmma_wait<0>();
            FOR_UNROLL(s, STRIPS) fence_regs(acc[s]);
            release(previous);
        };
        auto store = [&](int frame, auto sum) {
            if (index >= scheduler.count) return;
            FOR_UNROLL(s, STRIPS)
                store_strip([&](int i) { return sum(s, i); }, Tile{frame, tile.y, tile.x, tile.column},
                            first_pixel + s * 64 + warp % 4 * 16, geometry, epilogue, maps.out,
                            shared + PIECES_AT + warp * PIECES * PIECE_BYTES, piece);
        };
        auto accumulated = [&](int s, int i) { return (f32)acc[s][i]; };
        multiply(false);
        if constexpr (!WINOGRAD) {
            store(tile.frame, accumulated);
        } else {
            u32 pairs[STRIPS][ACC_REGS / 2] = {};
            auto waiting = [&](int s, int i) {
                return __uint_as_float(i % 2 ? pairs[s][i / 2] & 0xffff0000u : pairs[s][i / 2] << 16);
            };
            auto set_waiting = [&](auto sum) {
                FOR_UNROLL(s, STRIPS)
                    FOR_UNROLL(i, ACC_REGS / 2) pairs[s][i] = pack_bf16(sum(s, 2 * i), sum(s, 2 * i + 1));
            };
            FOR_UNROLL(s, STRIPS)
                FOR_UNROLL(i, ACC_REGS) acc[s][i] *= 2;
            set_waiting(accumulated);
            multiply(true);
            // The accumulators hold 2 p[0] + p[1], so this leaves 2 p[0] - p[1] waiting.
            set_waiting([&](int s, int i) { return 2.0f * waiting(s, i) - accumulated(s, i); });
            multiply(true);
            store(0, accumulated);
            if (geometry.taps_t == 4) {
                multiply(false);
                store(1, [&](int s, int i) { return waiting(s, i) + accumulated(s, i); });
            }
        }
    }
    tma_store_wait<0>();
}

extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1) __cluster_dims__(2, 1, 1)
    gemm_hopper(const __grid_constant__ Maps maps, const __grid_constant__ Geometry geometry,
                const __grid_constant__ Epilogue epilogue) {
    extern __shared__ __align__(1024) u8 memory[];
    const u32 shared = shared_address(memory);
    const int warp = warp_uniform(threadIdx.x / 32);
    if (threadIdx.x == 0) Pipeline<STAGES>{shared + BARRIERS_AT}.init(2 * CONSUMER_WARPS);
    cluster_sync();
    if (warp >= CONSUMER_WARPS) {
        setmaxnreg_dec<40>();
        if (threadIdx.x == 32 * CONSUMER_WARPS) producer(maps, geometry, shared);
    } else {
        setmaxnreg_inc<232>();
        consumer(maps, geometry, epilogue, shared, warp);
    }
    // A block's barriers must outlast its partner's use of them.
    cluster_sync();
}

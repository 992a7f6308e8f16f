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
//
// With GROUP_SCALES, the integer products of each group of the input are scaled and summed in f32, as in DeepSeek-V3's
// FP8 GEMM (arXiv 2412.19437, section 3.3.2). That adds over a third to the time with groups of 128 columns, and half as
// much with 256. So a tile whose outputs are fewer than a group, as under SwiGLU, takes two passes over K.
// target: sm_90a
// shared: BARRIERS_AT + Pipeline<STAGES>::BYTES
// check: -DT=i8 -DOUT=bf16 -DBIAS=f32 -DTILE_COLUMNS=256 -DSTRIPS=1 -DTILE_WIDTH=16 -DTAPS_Y=3 -DSTAGES=4 -DEPILOGUE=19 -DWINOGRAD=1
// check: -DT=i8 -DOUT=bf16 -DBIAS=f32 -DTILE_COLUMNS=128 -DSTRIPS=2 -DTILE_WIDTH=16 -DTAPS_Y=3 -DSTAGES=4 -DEPILOGUE=3 -DWINOGRAD=1
// check: -DT=bf16 -DOUT=bf16 -DBIAS=f32 -DTILE_COLUMNS=256 -DSTRIPS=1 -DTILE_WIDTH=16 -DTAPS_Y=3 -DSTAGES=4 -DEPILOGUE=2 -DWINOGRAD=1
// check: -DT=fp8 -DOUT=fp8 -DBIAS=f32 -DTILE_COLUMNS=256 -DSTRIPS=1 -DTILE_WIDTH=128 -DTAPS_Y=1 -DSTAGES=4 -DEPILOGUE=39 -DWINOGRAD=0
// check: -DT=fp8 -DOUT=bf16 -DBIAS=f32 -DTILE_COLUMNS=256 -DSTRIPS=1 -DTILE_WIDTH=128 -DTAPS_Y=1 -DSTAGES=4 -DEPILOGUE=97 -DWINOGRAD=0
// check: -DT=fp8 -DOUT=bf16 -DBIAS=f32 -DTILE_COLUMNS=256 -DSTRIPS=1 -DTILE_WIDTH=16 -DTAPS_Y=3 -DSTAGES=4 -DEPILOGUE=3 -DWINOGRAD=0
// check: -DT=i8 -DOUT=bf16 -DBIAS=f32 -DTILE_COLUMNS=256 -DSTRIPS=1 -DTILE_WIDTH=128 -DTAPS_Y=1 -DSTAGES=4 -DEPILOGUE=39 -DWINOGRAD=0
// check: -DT=i8 -DOUT=i8 -DBIAS=f32 -DTILE_COLUMNS=256 -DSTRIPS=1 -DTILE_WIDTH=128 -DTAPS_Y=1 -DSTAGES=4 -DEPILOGUE=609 -DWINOGRAD=0
// check: -DT=i8 -DOUT=bf16 -DBIAS=f32 -DTILE_COLUMNS=256 -DSTRIPS=1 -DTILE_WIDTH=128 -DTAPS_Y=1 -DSTAGES=4 -DEPILOGUE=403 -DWINOGRAD=0
// check: -DT=i8 -DOUT=bf16 -DBIAS=f32 -DTILE_COLUMNS=96 -DSTRIPS=2 -DTILE_WIDTH=256 -DTAPS_Y=1 -DSTAGES=4 -DEPILOGUE=49 -DWINOGRAD=0
// check: -DT=bf16 -DOUT=bf16 -DBIAS=bf16 -DTILE_COLUMNS=96 -DSTRIPS=2 -DTILE_WIDTH=16 -DTAPS_Y=2 -DSTAGES=5 -DEPILOGUE=10 -DWINOGRAD=0
// check: -DT=bf16 -DOUT=bf16 -DBIAS=f32 -DTILE_COLUMNS=16 -DSTRIPS=2 -DTILE_WIDTH=16 -DTAPS_Y=3 -DSTAGES=10 -DEPILOGUE=16 -DWINOGRAD=0

constexpr int MAX_FRAMES = 8, CONSUMER_WARPS = 8;
// A consumer warpgroup has STRIPS strips of 64 pixels.
constexpr int TILE_PIXELS = 128 * STRIPS, TILE_HEIGHT = TILE_PIXELS / TILE_WIDTH, ACC_REGS = TILE_COLUMNS / 2;
constexpr int ACC_PER_OUTPUT = has(GATED) ? 2 : 1, OUT_COLUMNS = TILE_COLUMNS / ACC_PER_OUTPUT;
constexpr int IN_GROUP_BLOCKS = has(WIDE_GROUPS) ? 2 : 1, OUT_GROUP_BLOCKS = has(WIDE_OUT_GROUPS) ? 2 : 1;
constexpr int PASSES = IS_INTEGER<OUT> && OUT_COLUMNS < OUT_GROUP_BLOCKS * HADAMARD_BLOCK ? 2 : 1;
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
        column_tiles = (geometry.outputs + PASSES * TILE_COLUMNS - 1) / (PASSES * TILE_COLUMNS);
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
                rest / band * PASSES * TILE_COLUMNS};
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
        for (int first = tile.column, pass = 0; pass < PASSES; pass++, first += TILE_COLUMNS)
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
                                const int column = first + half * TILE_COLUMNS / 2;
                                if (!same_weights) tma_load(to, maps.weights, channel, tap, column, full);
                                else if (half == rank) tma_load_multicast(to, maps.weights, channel, tap, column, full);
                            }
                            pipeline.advance();
                        }
                    }
    }
}

// A piece in registers: for each run of 16 columns, this lane's pairs of elements, as `stmatrix` takes them.
typedef u32 Piece[PIECE_COLUMNS / 16][4];

// Applies the epilogue to piece `part` of a warp's 16 pixels, whose accumulators start at `first_column`. `sum(i)` is the
// value of this lane's accumulator `i`. An INT8 output is left in bf16.
template <class Sum>
INLINE void finish_piece(Piece& packed, Sum sum, int part, int first_column, const Epilogue::Pixel (&pixels)[2],
                         const Geometry& geometry, const Epilogue& epilogue) {
    const int lane = threadIdx.x % 32;
    constexpr int RUNS = PIECE_COLUMNS / 16;
    FOR_UNROLL(run, RUNS)
        FOR_UNROLL(i, 2)
            if (const int j = ((part * RUNS + run) * 2 + i) * ACC_PER_OUTPUT; j < ACC_REGS / 4) {
                // With a first pass's outputs waiting, there are no registers to load every column's scale ahead.
                if (PASSES > 1 && j % 16 == 0) scheduling_fence();
                auto columns_of = [&](int eighth) {
                    return epilogue.columns<2>(min(first_column + 8 * eighth + lane % 4 * 2, geometry.outputs - 2));
                };
                const Epilogue::Columns<2> columns = columns_of(j), next = columns_of(j + ACC_PER_OUTPUT - 1);
                FOR_UNROLL(h, 2) {
                    auto apply = [&](int e) {
                        const f32 first = columns.apply(sum(4 * j + 2 * h + e), pixels[h], e);
                        return has(GATED) ? silu(first) *
                                                next.apply(sum(4 * (j + ACC_PER_OUTPUT - 1) + 2 * h + e), pixels[h], e)
                                          : first;
                    };
                    const f32 left = apply(0), right = apply(1);
                    packed[run][2 * i + h] = FP8_OUT ? pack_fp8(left, right) : pack_bf16(left, right);
                }
            }
}

// Stores the lanes' words as four matrices of 8 rows by 16 bytes, from `byte` of a piece's rows on.
INLINE void stmatrix(u32 place, int byte, u32 upper_left, u32 lower_left, u32 upper_right, u32 lower_right) {
    const int lane = threadIdx.x % 32;
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(place + swizzled(lane % 16, byte + lane / 16 * 16)), "r"(upper_left), "r"(lower_left),
                   "r"(upper_right), "r"(lower_right));
}

// A warp's staging buffers, through which pieces go to the output.
struct Staging {
    u32 buffers;
    int next = 0;

    // `fill` writes the piece to the buffer that it is given.
    template <class Fill> INLINE void store(const TensorMap& out, int column, int x, int y, int frame, Fill fill) {
        const u32 place = buffers + next * PIECE_BYTES;
        next = next + 1 == PIECES ? 0 : next + 1;
        if (threadIdx.x % 32 == 0) tma_store_wait<PIECES - 1>();
        __syncwarp();
        fill(place);
        fence_async_shared();
        __syncwarp();
        if (threadIdx.x % 32 == 0) tma_store<has(ACCUMULATE)>(place, out, column, x, y, frame);
    }
};

// Applies the epilogue to a warp's 16 pixels, from `pixel` of the tile on, and stores them as bf16 or FP8.
template <class Sum>
INLINE void store_strip(Sum sum, const Tile& tile, int pixel, const Geometry& geometry, const Epilogue& epilogue,
                        const TensorMap& out, Staging& staging) {
    const int lane = threadIdx.x % 32, x = tile.x + pixel % TILE_WIDTH, y = tile.y + pixel / TILE_WIDTH;
    if (x >= geometry.width || y >= geometry.height) return;
    Epilogue::Pixel pixels[2];
    FOR_UNROLL(h, 2) pixels[h] = epilogue.at(tile.frame, y, min(x + lane / 4 + 8 * h, geometry.width - 1));

    FOR_UNROLL(part, (OUT_COLUMNS + PIECE_COLUMNS - 1) / PIECE_COLUMNS) {
        Piece packed;
        finish_piece(packed, sum, part, tile.column, pixels, geometry, epilogue);
        staging.store(out, tile.column / ACC_PER_OUTPUT + part * PIECE_COLUMNS, x, y, tile.frame, [&](u32 place) {
            FOR_UNROLL(run, PIECE_COLUMNS / 16)
                if (part * PIECE_COLUMNS + run * 16 < OUT_COLUMNS) {
                    const u32(&words)[4] = packed[run];
                    if (!FP8_OUT) stmatrix(place, run * 32, words[0], words[1], words[2], words[3]);
                    else FOR_UNROLL(i, 4)
                            asm volatile(
                                "st.shared.u16 [%0], %1;"
                                :
                                : "r"(place + swizzled(lane / 4 + i % 2 * 8, run * 16 + i / 2 * 8 + lane % 4 * 2)),
                                  "h"((u16)words[i]));
                }
        });
    }
}

// Quantises and stores the blocks of a warp's 16 rows, which start at `row` and at `column` of the output.
template <int COUNT>
INLINE void store_groups(const u32 (&blocks)[COUNT][8][4], int row, int column, const Geometry& geometry,
                         const Epilogue& epilogue, const TensorMap& out, Staging& staging) {
    constexpr int GROUP = OUT_GROUP_BLOCKS * HADAMARD_BLOCK;
    const int lane = threadIdx.x % 32, row_groups = geometry.outputs / ACC_PER_OUTPUT / GROUP;
    FOR_UNROLL(g, COUNT / OUT_GROUP_BLOCKS) {
        const int group = column / GROUP + g;
        if (row >= geometry.width || group >= row_groups) return;
        u32 codes[OUT_GROUP_BLOCKS][8][2];
        f32 scales[2];
        quantize_group(blocks + g * OUT_GROUP_BLOCKS, codes, scales);
        FOR_UNROLL(h, 2)
            if (const int own = row + lane / 4 + 8 * h; lane % 4 == 0 && own < geometry.width)
                epilogue.out_scales[(i64)own * row_groups + group] = scales[h];
        FOR_UNROLL(b, OUT_GROUP_BLOCKS)
            staging.store(out, group * GROUP + b * HADAMARD_BLOCK, row, 0, 0, [&](u32 place) {
                FOR_UNROLL(pair, 4) {
                    const u32(&left)[2] = codes[b][2 * pair], (&right)[2] = codes[b][2 * pair + 1];
                    stmatrix(place, 32 * pair, left[0], left[1], right[0], right[1]);
                }
            });
    }
}

INLINE void release(MBarrier empty) {
    if (threadIdx.x % 32 < 2) empty.arrive_remote(threadIdx.x % 32);
}

// The main loop with GROUP_SCALES, for a warp whose 16 rows start at `first_row`. A stage is one block of the input.
// Beside the sums there are registers for the products of only half a wide tile. The warpgroups take turns, so that one
// scales its half while the other's wgmma has the tensor cores.
template <int COUNT>
INLINE void multiply_groups(f32 (&sums)[COUNT], Pipeline<STAGES>& pipeline, u32 shared, int warpgroup, int first_row,
                            const Geometry& geometry, const Epilogue& epilogue) {
    constexpr int PARTS = COUNT > 64 ? 2 : 1, PART_REGS = COUNT / PARTS;
    const int groups = geometry.depth_steps / IN_GROUP_BLOCKS;
    const f32* row_scales[2];
    FOR_UNROLL(h, 2) {
        const int row = min(first_row + (int)threadIdx.x % 32 / 4 + 8 * h, geometry.width - 1);
        row_scales[h] = epilogue.row_scales + (i64)row * groups;
    }
    i32 products[PART_REGS] = {};
    f32 next[2] = {__ldg(row_scales[0]), __ldg(row_scales[1])};
    for (int group = 0; group < groups; group++) {
        const f32 scales[2] = {next[0], next[1]};
        if (group + 1 < groups) FOR_UNROLL(h, 2) next[h] = __ldg(row_scales[h] + group + 1);
        Pipeline<STAGES> stages[IN_GROUP_BLOCKS];
        FOR_UNROLL(b, IN_GROUP_BLOCKS) {
            stages[b] = pipeline;
            pipeline.advance();
        }
        stages[0].consumer_wait();
        FOR_UNROLL(part, PARTS) {
            fence_regs(products);
            bar_sync(1 + warpgroup, 2 * WARPGROUP);
            wgmma_fence();
            FOR_UNROLL(b, IN_GROUP_BLOCKS) {
                const u64 rows = smem_descriptor(shared + stages[b].stage * BOX_BYTES + warpgroup * 64 * ROW_BYTES);
                const u64 weights = smem_descriptor(shared + WEIGHTS_AT + stages[b].stage * WEIGHT_BYTES);
                if (b > 0 && part == 0) stages[b].consumer_wait();
                FOR_UNROLL(k, 4)
                    wgmma_ss(i8(), products, rows + 2 * k, weights + part * WEIGHT_BYTES / PARTS / 16 + 2 * k,
                             b + k > 0);
            }
            wgmma_commit();
            bar_arrive(2 - warpgroup, 2 * WARPGROUP);
            wgmma_wait<0>();
            fence_regs(products);
            if (part == PARTS - 1) FOR_UNROLL(b, IN_GROUP_BLOCKS) release(stages[b].empty());
            FOR_UNROLL(i, PART_REGS) sums[part * PART_REGS + i] += (f32)products[i] * scales[i / 2 % 2];
        }
    }
}

// It is a template so that `if constexpr` leaves out the code for other outputs.
template <class Out>
INLINE void consumer(const Maps& maps, const Geometry& geometry, const Epilogue& epilogue, u32 shared, int warp) {
    const TileScheduler scheduler(geometry);
    const int lane = threadIdx.x % 32, first_pixel = warp / 4 * 64 * STRIPS;
    const int boxes = (WINOGRAD ? 1 : geometry.taps_t) * geometry.depth_steps * geometry.taps_x;
    Pipeline<STAGES> pipeline{shared + BARRIERS_AT};
    Staging staging{shared + PIECES_AT + warp * PIECES * PIECE_BYTES};
    int box = 0;
    // The first turn in `multiply_groups` is the first warpgroup's.
    if (has(GROUP_SCALES) && warp >= 4) bar_arrive(1, 2 * WARPGROUP);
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
                            first_pixel + s * 64 + warp % 4 * 16, geometry, epilogue, maps.out, staging);
        };
        auto accumulated = [&](int s, int i) { return (f32)acc[s][i]; };
        // Multiplies over all of K, and gives the sums to `use`.
        auto one_pass = [&](auto use) {
            if constexpr (has(GROUP_SCALES)) {
                static_assert(!has(GROUP_SCALES) || (STRIPS == 1 && DEPTH == HADAMARD_BLOCK && BOXES == STAGES));
                f32 sums[ACC_REGS] = {};
                multiply_groups(sums, pipeline, shared, warp / 4, tile.x + 16 * warp, geometry, epilogue);
                use([&](int, int i) { return sums[i]; });
            } else {
                multiply(false);
                use(accumulated);
            }
        };
        if constexpr (IS_INTEGER<Out>) {
            constexpr int PASS_BLOCKS = OUT_COLUMNS * sizeof(Out) / ROW_BYTES;
            const int row = tile.x + 16 * warp;
            Piece blocks[PASSES * PASS_BLOCKS];
            FOR_UNROLL(pass, PASSES)
                one_pass([&](auto sum) {
                    Epilogue::Pixel rows[2];
                    FOR_UNROLL(h, 2)
                        rows[h] = epilogue.at(0, 0, min(row + lane / 4 + 8 * h, geometry.width - 1));
                    FOR_UNROLL(part, PASS_BLOCKS)
                        finish_piece(
                            blocks[pass * PASS_BLOCKS + part], [&](int i) { return sum(0, i); }, part,
                            tile.column + pass * TILE_COLUMNS, rows, geometry, epilogue);
                });
            if (index < scheduler.count)
                store_groups(blocks, row, tile.column / ACC_PER_OUTPUT, geometry, epilogue, maps.out, staging);
        } else if constexpr (!WINOGRAD) {
            one_pass([&](auto sum) { store(tile.frame, sum); });
        } else {
            multiply(false);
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
    if (has(GROUP_SCALES) && warp < 4) bar_sync(1, 2 * WARPGROUP);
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
        consumer<OUT>(maps, geometry, epilogue, shared, warp);
    }
    // A block's barriers must outlast its partner's use of them.
    cluster_sync();
}

// The experts' grouped GEMM on Hopper. Both operands are of type T or, with INT4, the weights are decoded to FP8 in
// registers.
//
// Only wgmma's A operand can come from registers, so the kernel computes the transposed product, weights · inputsᵀ, and
// its epilogue transposes the result. It is persistent and warp-specialised: a producer warp fills a pipeline of stages
// by TMA, and each of two consumer warpgroups has two strips of 64 weight rows.
// target: sm_90a
// shared: sizeof(Shared)
// check: -DT=fp8 -DINT4=1 -DGATED=1 -DSTAGES=6
// check: -DT=fp8 -DINT4=1 -DGATED=0 -DSTAGES=6
// check: -DT=fp8 -DINT4=0 -DGATED=0 -DSTAGES=4
// check: -DT=bf16 -DINT4=0 -DGATED=1 -DSTAGES=4

constexpr int TILE_SLOTS = 128, TILE_COLUMNS = 256, CONSUMER_WARPS = 8, DEPTH = ROW_BYTES / sizeof(T);
// Tile rasterisation: this many tiles of slots are run against all columns before the next ones, so that both operands
// stay in L2.
constexpr int BAND = 12;
// With INT4 every lane reads the stage itself, and so must release it.
constexpr int RELEASING_LANES = INT4 ? 32 : 1;

struct Shared {
    u8 inputs[STAGES][TILE_SLOTS * ROW_BYTES], weights[STAGES][TILE_COLUMNS * (INT4 ? GROUP_BYTES : ROW_BYTES)];
    // For each warpgroup: 64 columns of every slot, and the slots' scales.
    u8 outputs[2][TILE_SLOTS * ROW_BYTES];
    f32 slot_scales[2][TILE_SLOTS];
    u8 group_scales[STAGES][TILE_COLUMNS], barriers[Pipeline<STAGES>::BYTES];
};

struct GroupedGemm {
    // [depth, 1, slots]; [depth, outputs, experts].
    TensorMap inputs, weights;
    ExpertWeights experts;
    const Tile* tiles;
    const f32* slot_scales;
    bf16* out;

    // Calls `visit` with each of this block's tiles, and its first column.
    template <class Visit> INLINE void for_each_tile(Visit visit) const {
        const int count = tiles[0].tiles, column_tiles = ((int)experts.outputs + TILE_COLUMNS - 1) / TILE_COLUMNS;
        for (int index = blockIdx.x; index < count * column_tiles; index += gridDim.x) {
            const int first = index / (BAND * column_tiles) * BAND;
            const int rest = index - first * column_tiles;
            const int band = min(BAND, count - first);
            visit(tiles[first + rest % band], rest / band * TILE_COLUMNS);
        }
    }
};

INLINE void producer(const GroupedGemm& request, Shared& shared) {
    const ExpertWeights& experts = request.experts;
    const int steps = experts.depth / DEPTH;
    Pipeline<STAGES> pipeline{shared_address(shared.barriers)};
    request.for_each_tile([&](const Tile tile, int column) {
        const int rows = min(TILE_COLUMNS, (int)experts.outputs - column);
        for (int step = 0; step < steps; step++, pipeline.advance()) {
            const MBarrier full = pipeline.producer_acquire(
                sizeof(shared.inputs[0]) + (INT4 ? rows * (GROUP_BYTES + 1) : sizeof(shared.weights[0])));
            const u32 weights = shared_address(shared.weights[pipeline.stage]);
            tma_load(shared_address(shared.inputs[pipeline.stage]), request.inputs, step * DEPTH, 0, tile.first, full);
            if (INT4) {
                const i64 offset = (tile.expert * steps + step) * experts.outputs + column;
                tma_load_bulk(weights, experts.values + offset * GROUP_BYTES, rows * GROUP_BYTES, full);
                tma_load_bulk(shared_address(shared.group_scales[pipeline.stage]), experts.group_scales + offset, rows,
                              full);
            } else {
                tma_load(weights, request.weights, step * DEPTH, column, tile.expert, full);
            }
        }
    });
}

// acc += a · bᵀ in FP8, with `a` in registers and `b` in shared memory (RS).
// clang-format off
#define DEFINE_WGMMA_RS(columns, count, operands)                                                                       \
    INLINE void wgmma_rs(f32 (&acc)[count], const u32 (&a)[4], u64 b, bool accumulate) {                               \
        WGMMA("n" #columns "k32.f32.e4m3.e4m3", count, "+f", operands ", add, 1, 1", "r"(a[0]), "r"(a[1]), "r"(a[2]), \
              "r"(a[3]), "l"(b));                                                                                     \
    }
DEFINE_WGMMA_RS(64, 32, "{%33, %34, %35, %36}, %37")
DEFINE_WGMMA_RS(128, 64, "{%65, %66, %67, %68}, %69")
// clang-format on

// The weight row, within the tile, of this lane's accumulators `half` of a strip.
INLINE int row_of(int strip, int half) {
    return threadIdx.x / WARPGROUP * 128 + strip * 64 + threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 32 / 4 +
           8 * half;
}

// While one strip's wgmma runs, the other strip's next weights are decoded.
template <int ACC_REGS>
INLINE void mainloop(f32 (&acc)[2][ACC_REGS], int steps, const Shared& shared, Pipeline<STAGES>& pipeline, int group) {
    MBarrier previous{0};
    auto release_previous = [&] {
        if (threadIdx.x % 32 < RELEASING_LANES && previous.address) previous.arrive();
    };
    for (int step = 0; step < steps; step++, previous = pipeline.empty(), pipeline.advance()) {
        const u64 inputs = smem_descriptor(shared_address(shared.inputs[pipeline.stage]));
        pipeline.consumer_wait();
        FOR_UNROLL(strip, 2) {
            if constexpr (INT4) {
                Vector<u32, 4> words[2];
                u32 group_scales[2], a_fragment[4][4];
                FOR_UNROLL(half, 2) {
                    words[half] =
                        *(const Vector<u32, 4>*)&shared
                             .weights[pipeline.stage][row_of(strip, half) * GROUP_BYTES + threadIdx.x % 4 * 16];
                    group_scales[half] = shared.group_scales[pipeline.stage][row_of(strip, half)];
                }
                wgmma_wait<1>();
                FOR_UNROLL(k, 4)
                    FOR_UNROLL(i, 4)
                        a_fragment[k][i] = Levels::of(group_scales[i % 2]).weights(words[i % 2].at[k], i / 2);
                FOR_UNROLL(k, 4)
                    FOR_UNROLL(i, 4) asm volatile("" : "+r"(a_fragment[k][i]) : : "memory");
                wgmma_fence();
                FOR_UNROLL(k, 4) wgmma_rs(acc[strip], a_fragment[k], inputs + 2 * k, step + k > 0);
            } else {
                const u64 weights = smem_descriptor(shared_address(shared.weights[pipeline.stage]) +
                                                    (2 * group + strip) * 64 * ROW_BYTES);
                wgmma_wait<1>();
                wgmma_fence();
                FOR_UNROLL(k, 4) wgmma_ss(T(), acc[strip], weights + 2 * k, inputs + 2 * k, step + k > 0);
            }
            wgmma_commit();
        }
        release_previous();
    }
    wgmma_wait<0>();
    FOR_UNROLL(strip, 2) fence_regs(acc[strip]);
    release_previous();
}

// Computes and stores the first 2 ACC_REGS slots of the tile.
template <int ACC_REGS>
INLINE void compute_tile(const GroupedGemm& request, const Tile& tile, int column, Shared& shared,
                         Pipeline<STAGES>& pipeline, int group) {
    const int thread = threadIdx.x % WARPGROUP, lane = thread % 32, width = request.experts.outputs >> GATED;
    const f32 slot_scale = sizeof(T) == 1 ? request.slot_scales[tile.first + min(thread, tile.count - 1)] : 1.0f;
    // Left uninitialised, the accumulators of both widths would count as live throughout the loop over tiles.
    f32 acc[2][ACC_REGS] = {}, scales[2][2];
    FOR_UNROLL(strip, 2)
        FOR_UNROLL(half, 2)
            scales[strip][half] = request.experts.scale(tile.expert, column + row_of(strip, half));
    mainloop(acc, request.experts.depth / DEPTH, shared, pipeline, group);
    shared.slot_scales[group][thread] = slot_scale;

    // A warp has two runs of eight outputs in each 64: one from each strip with GATED, and else the halves of one
    // strip.
    FOR_UNROLL(part, GATED ? 1 : 2) {
        bar_sync(1 + group, WARPGROUP);
        FOR_UNROLL(first, ACC_REGS / 16) {
            u32 pairs[2][4];
            FOR_UNROLL(i, 4) {
                const int j = 4 * first + i;
                const float2 both = *(const float2*)&shared.slot_scales[group][8 * j + lane % 4 * 2];
                auto scaled = [&](int strip, int half, int e) {
                    return acc[strip][4 * j + 2 * half + e] * scales[strip][half] * (e ? both.y : both.x);
                };
                auto output = [&](int run, int e) {
                    return GATED ? silu(scaled(run, 0, e)) * scaled(run, 1, e) : scaled(part, run, e);
                };
                FOR_UNROLL(run, 2) pairs[run][i] = pack_bf16(output(run, 0), output(run, 1));
            }
            FOR_UNROLL(run, 2) {
                const u32 offset =
                    swizzled(32 * first + lane, 16 * (GATED ? 4 * run + thread / 32 : thread / 32 * 2 + run));
                asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                             :
                             : "r"(shared_address(shared.outputs[group]) + offset), "r"(pairs[run][0]),
                               "r"(pairs[run][1]), "r"(pairs[run][2]), "r"(pairs[run][3])
                             : "memory");
            }
        }
        bar_sync(1 + group, WARPGROUP);
        const int output = ((column + 128 * group) >> GATED) + 64 * part + thread % 8 * 8;
        FOR_UNROLL(i, ACC_REGS / 8)
            if (const int slot = 16 * i + thread / 8; slot < tile.count && output < width)
                *(uint4*)(request.out + (i64)(tile.first + slot) * width + output) =
                    *(const uint4*)&shared.outputs[group][swizzled(slot, thread % 8 * 16)];
    }
}

extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1)
    grouped_gemm_hopper(const __grid_constant__ GroupedGemm request) {
    extern __shared__ __align__(1024) u8 memory[];
    Shared& shared = *(Shared*)memory;
    Pipeline<STAGES> pipeline{shared_address(shared.barriers)};
    const int warp = warp_uniform(threadIdx.x / 32);
    if (threadIdx.x == 0) pipeline.init(CONSUMER_WARPS * RELEASING_LANES);
    __syncthreads();
    if (warp >= CONSUMER_WARPS) {
        setmaxnreg_dec<40>();
        if (threadIdx.x == 32 * CONSUMER_WARPS) producer(request, shared);
    } else {
        setmaxnreg_inc<232>();
        request.for_each_tile([&](const Tile tile, int column) {
            // An expert's last tile is seldom full, so there is a narrower form. With a third width, the compiler
            // serialises the wgmmas.
            if (warp_uniform(tile.count) > 64) compute_tile<64>(request, tile, column, shared, pipeline, warp / 4);
            else compute_tile<32>(request, tile, column, shared, pipeline, warp / 4);
        });
    }
}

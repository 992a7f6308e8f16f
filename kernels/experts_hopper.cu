// Each expert's product with its slots on Hopper. Both operands are T, or with FOUR_BITS the weights become FP8 in registers.
//
// Only wgmma's left operand can come from registers, so the weights are on the left, and the sums are turned on their way
// out. Each block stays on its multiprocessor and takes tiles in turn. A producer warp feeds a ring of stages, and each of two
// consumer warpgroups has two strips of 64 rows of weights.
// target: sm_90a
// needs: hopper.cuh
// needs: four_bits.cuh
// needs: experts.cuh
// check: -DT=fp8 -DFOUR_BITS=1 -DGATED=1 -DSTAGES=6
// check: -DT=fp8 -DFOUR_BITS=1 -DGATED=0 -DSTAGES=6
// check: -DT=fp8 -DFOUR_BITS=0 -DGATED=0 -DSTAGES=4
// check: -DT=bf16 -DFOUR_BITS=0 -DGATED=1 -DSTAGES=4

constexpr int TILE_SLOTS = 128, TILE_COLUMNS = 256, CONSUMER_WARPS = 8, DEPTH = ROW_BYTES / sizeof(T);
// The tiles of slots that are taken across all the columns before the next, so that both operands stay in L2.
constexpr int BAND = 12;
// Each lane that reads a stage itself says when it is done.
constexpr int RELEASING_LANES = FOUR_BITS ? 32 : 1;

struct Shared {
    u8 inputs[STAGES][TILE_SLOTS * ROW_BYTES], weights[STAGES][TILE_COLUMNS * (FOUR_BITS ? GROUP_BYTES : ROW_BYTES)];
    // For each warpgroup: 64 columns of every slot, and the slots' scales.
    u8 outputs[2][TILE_SLOTS * ROW_BYTES];
    f32 slot_scales[2][TILE_SLOTS];
    u8 tops[STAGES][TILE_COLUMNS], barriers[Ring<STAGES>::BYTES];
};

struct Request {
    // [depth, 1, slots]; [depth, outputs, experts].
    TensorMap inputs, weights;
    Matrices matrices;
    const Tile* tiles;
    const f32* slot_scales;
    bf16* out;

    // Calls `visit` with each of this block's tiles, and its first column.
    template <class Visit> INLINE void walk(Visit visit) const {
        const int count = tiles[0].tiles, across = ((int)matrices.outputs + TILE_COLUMNS - 1) / TILE_COLUMNS;
        for (int index = blockIdx.x; index < count * across; index += gridDim.x) {
            const int first = index / (BAND * across) * BAND, rest = index - first * across, band = min(BAND, count - first);
            visit(tiles[first + rest % band], rest / band * TILE_COLUMNS);
        }
    }
};

INLINE void produce(const Request& request, Shared& shared) {
    const Matrices& matrices = request.matrices;
    const int steps = matrices.depth / DEPTH;
    Ring<STAGES> ring{shared_address(shared.barriers)};
    request.walk([&](const Tile tile, int column) {
        const int rows = min(TILE_COLUMNS, (int)matrices.outputs - column);
        for (int step = 0; step < steps; step++, ring.advance()) {
            const Barrier full = ring.claim(sizeof(shared.inputs[0]) + (FOUR_BITS ? rows * (GROUP_BYTES + 1) : sizeof(shared.weights[0])));
            const u32 weights = shared_address(shared.weights[ring.stage]);
            load_box(shared_address(shared.inputs[ring.stage]), request.inputs, step * DEPTH, 0, tile.first, full);
            if (FOUR_BITS) {
                const i64 place = (tile.expert * steps + step) * matrices.outputs + column;
                load_bytes(weights, matrices.values + place * GROUP_BYTES, rows * GROUP_BYTES, full);
                load_bytes(shared_address(shared.tops[ring.stage]), matrices.tops + place, rows, full);
            } else {
                load_box(weights, request.weights, step * DEPTH, column, tile.expert, full);
            }
        }
    });
}

// sums += a · bᵀ in FP8, with `a` in registers.
#define HELD_PRODUCTS(columns, count, operands)                                                                       \
    INLINE void multiply_held(f32 (&sums)[count], const u32 (&a)[4], u64 b, bool add) {                               \
        WGMMA("n" #columns "k32.f32.e4m3.e4m3", count, "+f", operands ", add, 1, 1", "r"(a[0]), "r"(a[1]), "r"(a[2]), \
              "r"(a[3]), "l"(b));                                                                                     \
    }
HELD_PRODUCTS(64, 32, "{%33, %34, %35, %36}, %37")
HELD_PRODUCTS(128, 64, "{%65, %66, %67, %68}, %69")

// The row of a tile's weights that this lane's sums `half` of a strip belong to.
INLINE int row_of(int strip, int half) { return threadIdx.x / WARPGROUP * 128 + strip * 64 + threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half; }

// While one strip is multiplied, the other's next weights are decoded.
template <int SUMS> INLINE void sum_tile(f32 (&sums)[2][SUMS], int steps, const Shared& shared, Ring<STAGES>& ring, int group) {
    Barrier last{0};
    auto release_last = [&] {
        if (threadIdx.x % 32 < RELEASING_LANES && last.address) last.arrive();
    };
    for (int step = 0; step < steps; step++, last = ring.empty(), ring.advance()) {
        const u64 inputs = operand(shared_address(shared.inputs[ring.stage]));
        ring.await();
        EACH(strip, 2) {
            if constexpr (FOUR_BITS) {
                Pack<u32, 4> words[2];
                u32 tops[2], left[4][4];
                EACH(half, 2) {
                    words[half] = *(const Pack<u32, 4>*)&shared.weights[ring.stage][row_of(strip, half) * GROUP_BYTES + threadIdx.x % 4 * 16];
                    tops[half] = shared.tops[ring.stage][row_of(strip, half)];
                }
                await_products<1>();
                EACH(k, 4) EACH(i, 4) left[k][i] = Levels::of(tops[i % 2]).weights(words[i % 2].at[k], i / 2);
                EACH(k, 4) EACH(i, 4) asm volatile("" : "+r"(left[k][i])::"memory");
                begin_products();
                EACH(k, 4) multiply_held(sums[strip], left[k], inputs + 2 * k, step + k > 0);
            } else {
                const u64 weights = operand(shared_address(shared.weights[ring.stage]) + (2 * group + strip) * 64 * ROW_BYTES);
                await_products<1>();
                begin_products();
                EACH(k, 4) multiply(T(), sums[strip], weights + 2 * k, inputs + 2 * k, step + k > 0);
            }
            commit_products();
        }
        release_last();
    }
    await_products<0>();
    EACH(strip, 2) pin(sums[strip]);
    release_last();
}

// It takes the first 2 SUMS slots of the tile.
template <int SUMS> INLINE void take_tile(const Request& request, const Tile& tile, int column, Shared& shared, Ring<STAGES>& ring, int group) {
    const int own = threadIdx.x % WARPGROUP, lane = own % 32, width = request.matrices.outputs >> GATED;
    const f32 slot_scale = sizeof(T) == 1 ? request.slot_scales[tile.first + min(own, tile.count - 1)] : 1.0f;
    // Unset, the sums of every width would count as live throughout the loop over tiles.
    f32 sums[2][SUMS] = {}, scales[2][2];
    EACH(strip, 2) EACH(half, 2) scales[strip][half] = request.matrices.scale(tile.expert, column + row_of(strip, half));
    sum_tile(sums, request.matrices.depth / DEPTH, shared, ring, group);
    shared.slot_scales[group][own] = slot_scale;

    // A warp has two runs of eight outputs in each 64: one from each strip with GATED, and else the halves of one strip.
    EACH(part, GATED ? 1 : 2) {
        meet(1 + group, WARPGROUP);
        EACH(first, SUMS / 16) {
            u32 pairs[2][4];
            EACH(i, 4) {
                const int j = 4 * first + i;
                const float2 both = *(const float2*)&shared.slot_scales[group][8 * j + lane % 4 * 2];
                auto scaled = [&](int strip, int half, int e) { return sums[strip][4 * j + 2 * half + e] * scales[strip][half] * (e ? both.y : both.x); };
                auto output = [&](int run, int e) { return GATED ? silu(scaled(run, 0, e)) * scaled(run, 1, e) : scaled(part, run, e); };
                EACH(run, 2) pairs[run][i] = pack_bf16(output(run, 0), output(run, 1));
            }
            EACH(run, 2) {
                const u32 place = swizzled(32 * first + lane, 16 * (GATED ? 4 * run + own / 32 : own / 32 * 2 + run));
                asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(shared.outputs[group]) + place),
                             "r"(pairs[run][0]), "r"(pairs[run][1]), "r"(pairs[run][2]), "r"(pairs[run][3]) : "memory");
            }
        }
        meet(1 + group, WARPGROUP);
        const int output = ((column + 128 * group) >> GATED) + 64 * part + own % 8 * 8;
        EACH(i, SUMS / 8) if (const int slot = 16 * i + own / 8; slot < tile.count && output < width)
            *(uint4*)(request.out + (i64)(tile.first + slot) * width + output) = *(const uint4*)&shared.outputs[group][swizzled(slot, own % 8 * 16)];
    }
}

extern "C" __global__ void __launch_bounds__(3 * WARPGROUP, 1) expert_products(const __grid_constant__ Request request) {
    extern __shared__ __align__(1024) u8 memory[];
    Shared& shared = *(Shared*)memory;
    Ring<STAGES> ring{shared_address(shared.barriers)};
    const int warp = uniform(threadIdx.x / 32);
    if (threadIdx.x == 0) ring.start(CONSUMER_WARPS * RELEASING_LANES);
    __syncthreads();
    if (warp >= CONSUMER_WARPS) {
        shrink_registers<40>();
        if (threadIdx.x == 32 * CONSUMER_WARPS) produce(request, shared);
    } else {
        grow_registers<232>();
        request.walk([&](const Tile tile, int column) {
            // An expert's last tile is seldom full. With a third width, the compiler no longer overlaps the products.
            if (uniform(tile.count) > 64) take_tile<64>(request, tile, column, shared, ring, warp / 4);
            else take_tile<32>(request, tile, column, shared, ring, warp / 4);
        });
    }
}

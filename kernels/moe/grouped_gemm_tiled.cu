// The experts' grouped GEMM for many tokens, on sm_80 and later. Activations are of type T: bf16, or with 4-bit weights
// INT8. GATED is SwiGLU: weight rows come in runs of eight gates and then their eight values.
//
// A block takes TILE_SLOTS slots of one expert, whose inputs pass through shared memory a group of columns at a time.
// Each of its warps has 32 rows of weights, which it reads straight into registers and decodes once for all the slots.
//
// 4-bit weights are stored without a rotation, so INT8 inputs cannot have one. They have a scale for each group of
// columns instead, as the weights do, and an outlying channel then harms only its own group. Each group's integer sums
// are scaled into f32 sums, for which a GeForce has time to spare between its MMAs.
// shared: 2 * sizeof(Stage)
// check: -DT=i8 -DW=fp8 -DINT4=1 -DGATED=1 -DTILE_SLOTS={expert_slots}
// check: -DT=bf16 -DW=fp8 -DINT4=1 -DGATED=0 -DTILE_SLOTS={expert_slots}
// check: -DT=bf16 -DW=bf16 -DINT4=0 -DGATED=1 -DTILE_SLOTS={expert_slots}

constexpr int THREADS = 256, TILE_COLUMNS = 256, SLOT_RUNS = TILE_SLOTS / 8;
constexpr bool IS_INT8 = sizeof(T) == 1;
// The chunks of 16 bytes in a slot's group of inputs.
constexpr int CHUNKS = GROUP * sizeof(T) / 16;

struct Stage {
    // A chunk of padding puts neighbouring slots in different banks.
    uint4 inputs[TILE_SLOTS][CHUNKS + 1];
    f32 scales[TILE_SLOTS];
};

// Quantises bf16 to INT8, with a scale for each GROUP elements. Each thread takes eight.
extern "C" __global__ void moe_quantize(const bf16* from, u64 elements, i8* to, f32* scales) {
    const u64 first = min(8 * thread_index(), elements - GROUP + 8 * threadIdx.x % GROUP);
    f32 x[8], amax = 0.0f, sum = 0.0f;
    load(from + first, x);
    FOR_UNROLL(i, 8) amax = fmaxf(amax, fabsf(x[i])), sum += 0.0f * x[i];
    // Rounding would lose a NaN or an infinity, so the scale takes it on.
    const f32 scale = fmaxf(warp_max<GROUP / 8>(amax) / 127.0f, 1e-30f) + warp_sum<GROUP / 8>(sum);
    if (8 * thread_index() >= elements) return;
    FOR_UNROLL(i, 8) x[i] *= __fdividef(1.0f, scale);
    store(x, to + first);
    if (first % GROUP == 0) scales[first / GROUP] = scale;
}

// A group's eight magnitudes as integers, in units of 2^(exponent - 13) of its scale, from that scale's three mantissa
// bits. The largest is from 64 to 120, and all but the smallest are exact.
INLINE Levels integer_levels(u32 mantissa) {
    constexpr u32 EXPONENT = 13;
    const Levels codes = Levels::of(EXPONENT << 3 | mantissa);
    auto integers = [](u32 four) {
        u32 word = 0;
        FOR_UNROLL(i, 4) word |= __float2uint_rn(to_f32(fp8{(u8)(four >> 8 * i)})) << 8 * i;
        return word;
    };
    return {integers(codes.low), integers(codes.high)};
}

// A warp's 4-bit weights for one group, as INT8 operands.
struct IntegerWeights {
    u32 operands[2][4][4];
    f32 units[4];

    // `table` has the `integer_levels` of each mantissa.
    INLINE IntegerWeights(const WeightFragment (&fragments)[4], const Levels* table) {
        FOR_UNROLL(i, 4) {
            const u32 scale = fragments[i].group_scale;
            const Levels levels = table[scale % 8];
            units[i] = __uint_as_float((scale / 8 + 127 - 13) << 23);
            FOR_UNROLL(k, 4)
                FOR_UNROLL(half, 2) {
                    const u32 word = fragments[i].pieces[0][k];
                    // No magnitude is 0, so negating one byte never carries into the next.
                    const u32 negative = permute_bytes(half ? word : word << 4, 0, 0xba98);
                    operands[i / 2][k][2 * half + i % 2] =
                        (levels.magnitudes(word, half) ^ negative) + (negative & 0x01010101u);
                }
        }
    }
};

typedef f32 Accumulators[2][SLOT_RUNS][4];

// Integer sums start from the bits of MAGIC, so that they end as the bits of the float MAGIC + sum.
INLINE void multiply(const IntegerWeights& weights, const Stage& stage, int slots, Accumulators& acc) {
    constexpr f32 MAGIC = 0x1.8p23f;
    const u32 lane = threadIdx.x % 32;
    FOR_UNROLL(n, SLOT_RUNS) {
        if (n % 4 == 0 && 8 * n >= slots) return;
        u32 inputs[2][4];
        FOR_UNROLL(half, 2)
            ldmatrix(inputs[half], shared_address(&stage.inputs[8 * n + lane % 8][4 * half + lane / 8]));
        const float2 scales = *(const float2*)&stage.scales[8 * n + lane % 4 * 2];
        FOR_UNROLL(m, 2) {
            i32 sums[4];
            FOR_UNROLL(i, 4) sums[i] = __float_as_int(MAGIC);
            FOR_UNROLL(k, 4)
                mma(i8(), sums, weights.operands[m][k], inputs[k / 2][k % 2 * 2], inputs[k / 2][k % 2 * 2 + 1]);
            FOR_UNROLL(i, 4) {
                const f32 unit = weights.units[2 * m + i / 2];
                acc[m][n][i] += __fmaf_rn(__int_as_float(sums[i]), unit, -MAGIC * unit) * (i % 2 ? scales.y : scales.x);
            }
        }
    }
}

INLINE void multiply(const WeightFragment (&fragments)[4], const Stage& stage, Accumulators& acc) {
    const u32 lane = threadIdx.x % 32;
    FOR_UNROLL(run, 8) {
        u32 weights[2][4];
        FOR_UNROLL(i, 4) fragments[i].run_to_bf16(run, weights[i / 2][i % 2], weights[i / 2][2 + i % 2]);
        FOR_UNROLL(n, SLOT_RUNS) {
            const bf16* row = (const bf16*)stage.inputs[8 * n + lane / 4];
            const uint2 inputs = *(const uint2*)(row + WeightFragment::column(run, lane % 4));
            FOR_UNROLL(m, 2) mma_m16n8k16(acc[m][n], weights[m], inputs.x, inputs.y);
        }
    }
}

// Scales the sums and stores them. A lane has two slots of an output, and a transpose gives it two outputs of a slot.
INLINE void store_tile(const Accumulators& acc, const Tile& tile, const ExpertWeights& experts, int first, bf16* out) {
    const u32 lane = fresh_thread() % 32;
    f32 scales[4];
    FOR_UNROLL(i, 4) scales[i] = experts.scale(tile.expert, first + 8 * i + lane / 4);
    FOR_UNROLL(n, SLOT_RUNS)
        FOR_UNROLL(run, GATED ? 2 : 4) {
            auto scaled = [&](int i, int e) { return acc[i / 2][n][i % 2 * 2 + e] * scales[i]; };
            auto output = [&](int e) {
                return GATED ? silu(scaled(2 * run % 4, e)) * scaled(2 * run % 4 + 1, e) : scaled(run, e);
            };
            u32 pair = pack_bf16(output(0), output(1));
            asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
            const int slot = 8 * n + lane / 4, column = (first >> GATED) + 8 * run + lane % 4 * 2;
            if (slot < tile.count && column < experts.outputs >> GATED)
                *(u32*)(out + (tile.first + slot) * (experts.outputs >> GATED) + column) = pair;
        }
}

// The grid is [tiles of columns, tiles of slots]. A slot's input is its row of `x`, or the row that `sources` names.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    grouped_gemm_tiled(const T* x, const f32* x_scales, const u32* sources, const Tile* tiles, ExpertWeights experts,
                       bf16* out) {
    extern __shared__ uint4 memory[];
    __shared__ u32 rows[TILE_SLOTS];
    __shared__ __align__(8) Levels table[8];
    Stage* stages = (Stage*)memory;
    const Tile tile = tiles[blockIdx.y];
    if (tile.count == 0) return;
    if (threadIdx.x < TILE_SLOTS) {
        const int slot = tile.first + min((int)threadIdx.x, tile.count - 1);
        rows[threadIdx.x] = sources ? sources[slot] : slot;
    }
    if (IS_INT8 && threadIdx.x < 8) table[threadIdx.x] = integer_levels(threadIdx.x);
    __syncthreads();
    const int groups = experts.depth / GROUP, first = blockIdx.x * TILE_COLUMNS + threadIdx.x / 32 * 32;

    auto load_inputs = [&](int group) {
        Stage& stage = stages[group % 2];
        const u32 thread = fresh_thread();
#pragma unroll 1
        for (u32 slot = thread / CHUNKS; slot < TILE_SLOTS; slot += THREADS / CHUNKS)
            cp_async(shared_address(&stage.inputs[slot][thread % CHUNKS]),
                     (const uint4*)(x + rows[slot] * experts.depth + group * GROUP) + thread % CHUNKS);
        if (IS_INT8 && thread < TILE_SLOTS)
            asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"
                         :
                         : "r"(shared_address(&stage.scales[thread])),
                           "l"(x_scales + (u64)rows[thread] * groups + group));
    };
    WeightFragment fragments[4];
    auto load_weights = [&](int group) {
        const u32 lane = fresh_thread() % 32;
        FOR_UNROLL(i, 4)
            fragments[i].fetch(experts, tile.expert, min(first + 8 * i + (int)lane / 4, (int)experts.outputs - 1),
                               group, lane % 4, evict_first_policy());
    };

    Accumulators acc = {};
    load_inputs(0);
    load_weights(0);
#pragma unroll 1
    for (int group = 0; group < groups; group++) {
        const bool has_next = group + 1 < groups;
        cp_async_wait_and_sync();
        if (has_next) load_inputs(group + 1);
        if constexpr (IS_INT8) {
            const IntegerWeights weights(fragments, table);
            if (has_next) load_weights(group + 1);
            multiply(weights, stages[group % 2], tile.count, acc);
        } else {
            multiply(fragments, stages[group % 2], acc);
            if (has_next) load_weights(group + 1);
        }
    }
    store_tile(acc, tile, experts, first, out);
}

// 8-bit attention on Hopper, for heads of 128 channels: integer queries and keys, FP8 weights and values.
//
// Each tile of keys has a softmax of its own, whose largest weight is the largest FP8 number. Its sums leave the tensor
// cores, which keep few bits, and are added up in f32. A column of ones among the values gives the sum of the weights.
// target: sm_90a
// needs: hopper.cuh
// needs: heads.cuh
// needs: packed_heads.cuh
// needs: attention_hopper.cuh
// check: -DKEY_TILE=128 -DQUERY=bf16 -DOUT=fp8 -DRANGES=0 -DMOST_EXTENTS=2
// check: -DKEY_TILE=128 -DQUERY=bf16 -DOUT=bf16 -DRANGES=1 -DMOST_EXTENTS=128
// check: -DKEY_TILE=128 -DQUERY=fp8 -DOUT=f32 -DRANGES=1 -DMOST_EXTENTS=128

// A stage is a tile's keys and values, and then eight rows of ones.
constexpr int STAGES = 5, KEY_BYTES = KEY_TILE * ROW_BYTES, STAGE_BYTES = 2 * KEY_BYTES + 8 * ROW_BYTES, SCALE_BYTES = 16;
constexpr int STAGES_AT = QUERY_TILE * ROW_BYTES, SCALES_AT = STAGES_AT + STAGES * STAGE_BYTES, BARRIERS_AT = SCALES_AT + STAGES * SCALE_BYTES;
constexpr u32 FP8_ONES = 0x38383838, FP8_MAX_CODE = 126;
constexpr i32 HIDDEN = -(1 << 30);
// The sums are rescaled only when a tile passes their reference by this power of two, which is rare.
constexpr f32 SLACK = 24.0f;

struct Extents {
    struct { const PackedTile* tiles; int first_row, rows; } at[MOST_EXTENTS];
};

INLINE void produce(const Request& request, const Extents& extents, u32 shared) {
    Ring<STAGES> ring{shared + BARRIERS_AT};
    for (int item = blockIdx.x; item < request.items; item += gridDim.x) {
        const Work work(request, item);
        const int heads = request.heads / request.group, head = work.head / request.group;
        if (threadIdx.x % 32 == 0) walk<KEY_TILE>(work, extents.at, [&](const Keys& keys) {
            const PackedTile& tile = extents.at[keys.extent].tiles[keys.row / KEY_TILE * heads + head];
            const Barrier full = ring.claim(2 * KEY_BYTES + SCALE_BYTES);
            load_bytes(shared + STAGES_AT + ring.stage * STAGE_BYTES, &tile, 2 * KEY_BYTES, full);
            load_bytes(shared + SCALES_AT + ring.stage * SCALE_BYTES, &tile.key_scale, SCALE_BYTES, full);
            ring.advance();
        });
        __syncwarp();
    }
}

// Gives the row's scale.
INLINE f32 pack_query(const Request& request, const Work& work, int half, u8* memory) {
    f32 x[32];
    load_quarter(request.queries.at<QUERY>(work.query(half), work.head), request.query_scales.scale(work.query(half), work.head), x);
    turn(x);
    u32 bits = largest_bits(x);
    EACH(step, 2) bits = max(bits, __shfl_xor_sync(~0u, bits, 1 << step));
    const f32 scale = __uint_as_float(bits) * (1.0f / 127.0f);
    store_integers(x, scale, memory, work.row(half));
    return scale;
}

INLINE void score(i32 (&sums)[64], u64 queries, u64 keys, bool add) {
    WGMMA("n128k32.s32.s8.s8", 64, "+r", "%65, %66, add", "l"(queries), "l"(keys));
}

INLINE void weigh(f32 (&sums)[68], const u32* weights, u64 values, bool add) {
    WGMMA("n136k32.f32.e4m3.e4m3", 68, "+f", "{%69, %70, %71, %72}, %73, add, 1, 1", "r"(weights[0]), "r"(weights[1]),
          "r"(weights[2]), "r"(weights[3]), "l"(values));
}

// The FP8 code of FP8_MAX · 2^(-rate · deficit), or a negative number for what is too small. A code is eight times a
// logarithm, to within the size of its own rounding, so no exponential is needed. Small integers, read as floats, are
// subnormals, so no conversion is either.
INLINE i32 weight_code(i32 deficit, f32 rate) {
    return __float_as_int(__fmaf_rn(__int_as_float(deficit), -8.0f * rate, __uint_as_float(FP8_MAX_CODE)));
}

INLINE void consume(const Request& request, const Extents& extents, f32 scale, u8* memory, int group) {
    const u32 shared = shared_address(memory);
    Ring<STAGES> ring{shared + BARRIERS_AT};
    const Turns turns(group);
    auto release = [&] {
        if (threadIdx.x % 32 == 0) ring.empty().arrive();
        ring.advance();
    };
    for (int item = blockIdx.x; item < request.items; item += gridDim.x) {
        const Work work(request, item);
        if (64 * group >= work.queries) {
            walk<KEY_TILE>(work, extents.at, [&](const Keys&) { ring.await(), turns.take(), turns.give(), release(); });
            continue;
        }
        f32 query_rates[2];
        EACH(half, 2) query_rates[half] = pack_query(request, work, half, memory) * scale * LOG2_E;
        publish_shared();
        meet(1 + GROUPS + group, WARPGROUP);

        f32 out[64] = {}, top[2] = {-1e30f, -1e30f}, total[2] = {};
        walk<KEY_TILE>(work, extents.at, [&](const Keys& keys) {
            i32 scores[64];
            const u64 own = operand(shared + 64 * group * ROW_BYTES), tile = operand(shared + STAGES_AT + ring.stage * STAGE_BYTES);
            ring.await();
            begin_products();
            EACH(k, 4) score(scores, own + 2 * k, tile + 2 * k, k > 0);
            commit_products();
            // The lane that will release the stage is the one that reads it.
            float2 scales = {};
            if (threadIdx.x % 32 == 0) scales = *(const float2*)(memory + SCALES_AT + ring.stage * SCALE_BYTES);
            scales = make_float2(__shfl_sync(~0u, scales.x, 0), __shfl_sync(~0u, scales.y, 0));
            await_products<0>();
            pin(scores);

            turns.take();
            mask(scores, HIDDEN, request, work, keys);
            i32 best[2];
            f32 rates[2], levels[2];
            EACH(half, 2) {
                i32 runs[2] = {HIDDEN, HIDDEN};
                EACH(j, 16) runs[j % 2] = __vimax3_s32(runs[j % 2], scores[4 * j + 2 * half], scores[4 * j + 2 * half + 1]);
                best[half] = max(runs[0], runs[1]);
                EACH(step, 2) best[half] = max(best[half], __shfl_xor_sync(~0u, best[half], 1 << step));
                rates[half] = query_rates[half] * scales.x + 1e-30f;
                levels[half] = best[half] == HIDDEN ? MINUS_INFINITY : best[half] * rates[half];
            }
            u32 weights[16];
            EACH(i, 16) {
                const int half = i % 2, first = i / 2 * 8 + 2 * half;
                auto code = [&](int at) { return weight_code(best[half] - scores[first + at], rates[half]); };
                weights[i] = pack_unsigned(code(0), code(1), code(4), code(5));
            }
            turns.give();

            if (__any_sync(~0u, levels[0] > top[0] + SLACK || levels[1] > top[1] + SLACK)) EACH(half, 2) {
                const f32 raised = levels[half] > top[half] + SLACK ? levels[half] : top[half], fade = power_of_two(top[half] - raised);
                top[half] = raised, total[half] *= fade;
                EACH(j, 16) EACH(e, 2) out[4 * j + 2 * half + e] *= fade;
            }
            f32 sums[68];
            begin_products();
            EACH(k, 4) weigh(sums, weights + 4 * k, tile + KEY_BYTES / 16 + 2 * k, k > 0);
            commit_products();
            f32 shares[2];
            EACH(half, 2) shares[half] = power_of_two(levels[half] - top[half]) * (1.0f / FP8_MAX);
            await_products<0>();
            pin(sums);
            EACH(half, 2) total[half] += shares[half] * sums[64 + 2 * half], shares[half] *= scales.y;
            release();
            EACH(i, 64) out[i] += shares[i / 2 % 2] * sums[i];
        });
        finish(out, top, total, request, work, item);
    }
    turns.end();
}

extern "C" __global__ void __launch_bounds__((GROUPS + 1) * WARPGROUP, 1)
attend_packed(const __grid_constant__ Request request, const __grid_constant__ Extents extents, f32 scale) {
    extern __shared__ __align__(1024) u8 memory[];
    const int warp = uniform(threadIdx.x / 32);
    if (threadIdx.x == 0) Ring<STAGES>{shared_address(memory) + BARRIERS_AT}.start(CONSUMER_WARPS);
    if (threadIdx.x < 8 * ROW_BYTES / 4) EACH(stage, STAGES) ((u32*)(memory + STAGES_AT + stage * STAGE_BYTES + 2 * KEY_BYTES))[threadIdx.x] = FP8_ONES;
    publish_shared();
    __syncthreads();
    if (warp >= CONSUMER_WARPS) {
        shrink_registers<PRODUCER_REGISTERS>();
        if (warp == CONSUMER_WARPS) produce(request, extents, shared_address(memory));
    } else {
        grow_registers<CONSUMER_REGISTERS>();
        consume(request, extents, scale, memory, warp / 4);
    }
}

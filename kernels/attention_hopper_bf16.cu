// bf16 attention on Hopper, for heads of 128 channels. Keys and values are read in place.
// target: sm_90a
// needs: hopper.cuh
// needs: heads.cuh
// needs: attention_hopper.cuh
// check: -DOUT=bf16 -DRANGES=0 -DBIASED=0 -DKEY_TILE=128 -DMOST_EXTENTS=2
// check: -DOUT=fp8 -DRANGES=0 -DBIASED=1 -DKEY_TILE=96 -DMOST_EXTENTS=2
// check: -DOUT=f32 -DRANGES=1 -DBIASED=1 -DKEY_TILE=64 -DMOST_EXTENTS=12

// A head is two tiles of 64 channels. Keys and values take the stages of one ring in turn.
constexpr int STAGES = 4, QUERY_STAGES = 2, HALF_BYTES = KEY_TILE * ROW_BYTES, STAGE_BYTES = 2 * HALF_BYTES, QUERY_HALF_BYTES = QUERY_TILE * ROW_BYTES;
constexpr int STAGES_AT = QUERY_STAGES * 2 * QUERY_HALF_BYTES, BARRIERS_AT = STAGES_AT + STAGES * STAGE_BYTES;
// The sums are rescaled only when a score passes their reference by this power of two, which is rare.
constexpr f32 SLACK = 8.0f;

struct Maps {
    // Each [channels, heads, rows].
    TensorMap queries;
    struct { TensorMap keys, values; } at[MOST_EXTENTS];
};

struct Extents {
    struct { int first_row, rows; } at[MOST_EXTENTS];
};

INLINE void produce(const Maps& maps, const Request& request, const Extents& extents, u32 shared) {
    Ring<STAGES> ring{shared + BARRIERS_AT};
    Ring<QUERY_STAGES> queries{shared + BARRIERS_AT + Ring<STAGES>::BYTES};
    for (int item = blockIdx.x; item < request.items; item += gridDim.x) {
        const Work work(request, item);
        if (threadIdx.x % 32 == 0) {
            const Barrier full = queries.claim(2 * QUERY_HALF_BYTES);
            EACH(half, 2) load_box(shared + (2 * queries.stage + half) * QUERY_HALF_BYTES, maps.queries, 64 * half, work.head, work.first_query, full);
            queries.advance();
            const int head = work.head / request.group;
            walk<1>(work, extents.at, [&](const Keys& keys) {
                EACH(which, 2) {
                    const TensorMap& map = which ? maps.at[keys.extent].values : maps.at[keys.extent].keys;
                    const Barrier full = ring.claim(STAGE_BYTES);
                    EACH(half, 2) load_box(shared + STAGES_AT + ring.stage * STAGE_BYTES + half * HALF_BYTES, map, 64 * half, head, keys.row, full);
                    ring.advance();
                }
            });
        }
        __syncwarp();
    }
}

INLINE void add_bias(f32 (&scores)[SCORES], f32 factor, const Request& request, const Work& work, const Keys& keys) {
    EACH(half, 2) {
        const f32* row = request.bias.at<f32>(work.query(half), work.head) + keys.key + threadIdx.x % 4 * 2;
        const int columns = keys.to - threadIdx.x % 4 * 2;
        EACH(j, SCORES / 4) EACH(e, 2) if (8 * j + e < columns) scores[4 * j + 2 * half + e] += row[8 * j + e] * factor;
    }
}

// out += weights · values, with the weights in registers and the values transposed.
INLINE void weigh(f32 (&sums)[64], const u32* weights, u64 values) {
    constexpr bool add = true;
    WGMMA("n128k16.f32.bf16.bf16", 64, "+f", "{%65, %66, %67, %68}, %69, add, 1, 1, 1", "r"(weights[0]), "r"(weights[1]),
          "r"(weights[2]), "r"(weights[3]), "l"(values));
}

INLINE void consume(const Request& request, const Extents& extents, f32 scale, u32 shared, int group) {
    Ring<STAGES> ring{shared + BARRIERS_AT};
    Ring<QUERY_STAGES> queries{shared + BARRIERS_AT + Ring<STAGES>::BYTES};
    const Turns turns(group);
    auto release = [](auto& ring) {
        if (threadIdx.x % 32 == 0) ring.empty().arrive();
        ring.advance();
    };
    const f32 rate = scale * LOG2_E;
    for (int item = blockIdx.x; item < request.items; item += gridDim.x) {
        const Work work(request, item);
        queries.await();
        if (64 * group >= work.queries) {
            walk<1>(work, extents.at, [&](const Keys&) {
                ring.await(), release(ring);
                turns.take(), turns.give();
                ring.await(), release(ring);
            });
            release(queries);
            continue;
        }

        f32 out[64] = {}, top[2] = {-1e30f, -1e30f}, total[2] = {};
        walk<1>(work, extents.at, [&](const Keys& keys) {
            f32 scores[SCORES];
            const u64 own = operand(shared + 2 * queries.stage * QUERY_HALF_BYTES + 64 * group * ROW_BYTES);
            const u64 tile = operand(shared + STAGES_AT + ring.stage * STAGE_BYTES);
            ring.await();
            begin_products();
            EACH(k, 8) multiply(bf16(), scores, own + k / 4 * QUERY_HALF_BYTES / 16 + k % 4 * 2, tile + k / 4 * HALF_BYTES / 16 + k % 4 * 2, k > 0);
            commit_products();
            await_products<0>();
            pin(scores);
            release(ring);

            if (BIASED) add_bias(scores, 1.0f / scale, request, work, keys);
            mask(scores, MINUS_INFINITY, request, work, keys);
            f32 highest[2];
            EACH(half, 2) {
                f32 pair[2] = {scores[2 * half], scores[2 * half + 1]};
                EACH(j, SCORES / 4 - 1) EACH(e, 2) pair[e] = fmaxf(pair[e], scores[4 * j + 4 + 2 * half + e]);
                highest[half] = fmaxf(pair[0], pair[1]) * rate;
            }
            if (__any_sync(~0u, highest[0] > top[0] + SLACK || highest[1] > top[1] + SLACK)) EACH(half, 2) {
                const f32 level = lanes_max<4>(highest[half]), raised = level > top[half] + SLACK ? level : top[half];
                const f32 fade = power_of_two(top[half] - raised);
                top[half] = raised, total[half] *= fade;
                EACH(j, 16) EACH(e, 2) out[4 * j + 2 * half + e] *= fade;
            }
            turns.take();
            u32 weights[SCORES / 2];
            EACH(i, SCORES / 2) {
                const f32 left = power_of_two(scores[2 * i] * rate - top[i % 2]), right = power_of_two(scores[2 * i + 1] * rate - top[i % 2]);
                total[i % 2] += left + right;
                weights[i] = pack_bf16(left, right);
            }
            turns.give();

            const u64 values = operand(shared + STAGES_AT + ring.stage * STAGE_BYTES, HALF_BYTES);
            ring.await();
            pin(out);
            begin_products();
            EACH(k, SCORES / 8) weigh(out, weights + 4 * k, values + k * 16 * ROW_BYTES / 16);
            commit_products();
            await_products<0>();
            pin(out);
            release(ring);
        });
        release(queries);
        EACH(half, 2) total[half] = lanes_sum<4>(total[half]);
        finish(out, top, total, request, work, item);
    }
    turns.end();
}

extern "C" __global__ void __launch_bounds__((GROUPS + 1) * WARPGROUP, 1)
attend_bf16(const __grid_constant__ Request request, const __grid_constant__ Extents extents, f32 scale, const __grid_constant__ Maps maps) {
    extern __shared__ __align__(1024) u8 memory[];
    const u32 shared = shared_address(memory);
    const int warp = uniform(threadIdx.x / 32);
    let_next_start();
    if (threadIdx.x == 0) {
        Ring<STAGES>{shared + BARRIERS_AT}.start(CONSUMER_WARPS);
        Ring<QUERY_STAGES>{shared + BARRIERS_AT + Ring<STAGES>::BYTES}.start(CONSUMER_WARPS);
        prefetch(maps.queries), prefetch(maps.at[0].keys), prefetch(maps.at[0].values);
    }
    __syncthreads();
    await_previous();
    if (warp >= CONSUMER_WARPS) {
        shrink_registers<PRODUCER_REGISTERS>();
        if (warp == CONSUMER_WARPS) produce(maps, request, extents, shared);
    } else {
        grow_registers<CONSUMER_REGISTERS>();
        consume(request, extents, scale, shared, warp / 4);
    }
}

// What Hopper's two attention kernels share: the request, the walk over tiles, and the output.
// `plugins/attention/hopper/src/launch.rs` writes the request's words in this order.
//
// Each block stays on its multiprocessor and takes tiles of one head's queries in turn. A producer warp feeds it keys
// and values. Each of GROUPS consumer warpgroups has 64 queries, and does its softmax while the others multiply.

constexpr int GROUPS = 3, QUERY_TILE = 64 * GROUPS, CONSUMER_WARPS = 4 * GROUPS, MOST_SEQUENCES = 12;
// A lane has this many scores of a tile of KEY_TILE keys.
constexpr int SCORES = KEY_TILE / 2;
constexpr int CONSUMER_REGISTERS = 160, PRODUCER_REGISTERS = 32;

struct Sequence {
    int first_query, queries, first_extent, extents, first_tile, keys;
};

struct Request {
    Heads queries, query_scales, out, bias;
    f32* log_sum_exp;
    const int2* ranges;
    // For FP8: the one scale of every output, and where each query gets a copy.
    const f32* out_scale;
    f32* out_scales;
    float4* partials;
    // `tiles` counts those of one head. Of those of all heads, the first `whole` are one item of work each; the `rest`
    // are each split along their keys into `parts`, which `merge` then joins.
    int heads, group, tiles, sequence_count, whole, rest, parts, items;
    Sequence sequences[MOST_SEQUENCES];
};

// One item of work. A whole warp makes it.
struct Work {
    int head, first_query, queries, first_extent, end_extent;
    // Its keys, without those that none of its queries sees.
    int lowest, highest;

    INLINE Work(const Request& request, int item) {
        const bool split = item >= request.whole;
        const int index = split ? request.whole + (item - request.whole) % request.rest : item;
        int tile = index % request.tiles, found = 0;
        head = index / request.tiles;
        while (found + 1 < request.sequence_count && request.sequences[found + 1].first_tile <= tile) found++;
        const Sequence& sequence = request.sequences[found];
        const int skipped = (tile - sequence.first_tile) * QUERY_TILE;
        first_query = sequence.first_query + skipped, queries = min(sequence.queries - skipped, QUERY_TILE);
        first_extent = sequence.first_extent, end_extent = first_extent + sequence.extents;
        lowest = 0, highest = sequence.keys;
        if (RANGES) {
            int2 seen = make_int2(sequence.keys, 0);
            for (int row = threadIdx.x % 32; row < queries; row += 32) {
                const int2 range = request.ranges[first_query + row];
                seen = make_int2(min(seen.x, max(range.x, 0)), max(seen.y, range.y));
            }
            highest = min(highest, __reduce_max_sync(~0u, seen.y)), lowest = min(highest, __reduce_min_sync(~0u, seen.x));
        }
        if (split) {
            const int share = (highest - lowest + request.parts * KEY_TILE - 1) / (request.parts * KEY_TILE) * KEY_TILE;
            lowest += (item - request.whole) / request.rest * share, highest = min(highest, lowest + share);
        }
    }

    // The row of a consumer's sums `half`. One beyond the tile repeats the last.
    INLINE int row(int half) const { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half; }
    INLINE int query(int half) const { return first_query + min(row(half), queries - 1); }
};

// A tile of keys: the row of its extent and the key of its sequence that it starts at, and its columns that exist.
struct Keys {
    int extent, row, key, from, to;
};

// Calls `visit` with each tile of keys. An extent has `rows` from `first_row` on, and tiles start at multiples of ALIGNMENT.
template <int ALIGNMENT, class Extents, class Visit> INLINE void walk(const Work& work, const Extents& extents, Visit visit) {
    int base = 0;
    for (int e = work.first_extent; e < work.end_extent; base += extents[e++].rows) {
        const int first_row = extents[e].first_row, rows = extents[e].rows;
        const int begin = first_row + min(max(work.lowest - base, 0), rows), end = first_row + min(work.highest - base, rows);
        if (begin >= end) continue;
#pragma unroll 1
        for (int row = begin / ALIGNMENT * ALIGNMENT; row < end; row += KEY_TILE)
            visit(Keys{e, row, base + row - first_row, begin - row, end - row});
    }
}

// Puts `hidden` in place of each score whose key is not to be seen.
template <class Score> INLINE void mask(Score (&scores)[SCORES], Score hidden, const Request& request, const Work& work, const Keys& keys) {
    if (!RANGES && keys.from <= 0 && keys.to >= KEY_TILE) return;
    EACH(half, 2) {
        int from = keys.from, to = keys.to;
        if (RANGES) {
            const int2 range = request.ranges[work.query(half)];
            from = max(from, min(max(range.x, 0), 1 << 30) - keys.key), to = min(to, min(max(range.y, 0), 1 << 30) - keys.key);
            if (__all_sync(~0u, from <= 0 && to >= KEY_TILE)) continue;
        }
        from -= threadIdx.x % 4 * 2, to -= threadIdx.x % 4 * 2;
        EACH(j, SCORES / 4) EACH(e, 2) if (8 * j + e < from || 8 * j + e >= to) scores[4 * j + 2 * half + e] = hidden;
    }
}

// The warpgroups take turns at the softmax. Left alone, they would all want the same unit at once.
struct Turns {
    int group;

    INLINE Turns(int group) : group(group) {
        if (group == GROUPS - 1) give();
    }
    INLINE void take() const { meet(1 + group, 2 * WARPGROUP); }
    INLINE void give() const { pass(1 + (group + 1) % GROUPS, 2 * WARPGROUP); }
    INLINE void end() const {
        if (group == 0) take();
    }
};

// Word i of each lane of four changes places with that lane's word of lane i.
INLINE void transpose_in_fours(u32 (&words)[4]) {
    EACH(step, 2) EACH(pair, 2) {
        const int bit = 1 << step, low = pair << (1 - step);
        const bool upper = threadIdx.x & bit;
        const u32 received = __shfl_xor_sync(~0u, upper ? words[low] : words[low + bit], bit);
        words[low] = upper ? received : words[low], words[low + bit] = upper ? words[low + bit] : received;
    }
}

// A row's weights were relative to 2^top, and add up to `total`.
INLINE void write_rows(const f32 (&out)[64], const f32 (&top)[2], const f32 (&total)[2], const Request& request, const Work& work) {
    const int lane = threadIdx.x % 4;
    EACH(half, 2) {
        const bool real = work.row(half) < work.queries;
        const int query = work.query(half);
        if (request.log_sum_exp && real && lane == 0)
            request.log_sum_exp[(i64)query * request.heads + work.head] = top[half] / LOG2_E + logf(total[half]);
        f32 factor = total[half] == 0.0f ? 0.0f : __fdividef(1.0f, total[half]);
        if (sizeof(OUT) == 1) {
            factor = __fdividef(factor, fmaxf(*request.out_scale, 1e-30f));
            if (real && lane == 0 && work.head == 0) request.out_scales[query] = *request.out_scale;
        }
        OUT* row = request.out.at<OUT>(query, work.head);
        auto value = [&](int j, int e) { return out[4 * j + 2 * half + e] * factor; };
        u32 words[4];
        if constexpr (sizeof(OUT) == 4) {
            EACH(j, 16) if (real) *(float2*)(row + 8 * j + 2 * lane) = make_float2(value(j, 0), value(j, 1));
        } else if constexpr (sizeof(OUT) == 2) {
            EACH(part, 4) {
                EACH(i, 4) words[i] = pack_bf16(value(4 * part + i, 0), value(4 * part + i, 1));
                transpose_in_fours(words);
                if (real) *(uint4*)(row + 32 * part + 8 * lane) = make_uint4(words[0], words[1], words[2], words[3]);
            }
        } else {
            EACH(part, 2) {
                auto pair = [&](int j) { return (u32)pack_fp8(value(8 * part + j, 0), value(8 * part + j, 1)); };
                EACH(i, 4) words[i] = pair(2 * i) | pair(2 * i + 1) << 16;
                transpose_in_fours(words);
                auto joined = [&](int i, u32 which) { return __byte_perm(words[i], words[i + 1], which); };
                if (real) *(uint4*)(row + 64 * part + 16 * lane) = make_uint4(joined(0, 0x5410), joined(2, 0x5410), joined(0, 0x7632), joined(2, 0x7632));
            }
        }
    }
}

// A thread's sums, and then its tops and totals.
INLINE float4* partial(const Request& request, int part, int index) { return request.partials + (part * 17 + index) * 32 * CONSUMER_WARPS + threadIdx.x; }

INLINE void finish(const f32 (&out)[64], const f32 (&top)[2], const f32 (&total)[2], const Request& request, const Work& work, int item) {
    if (item < request.whole) return write_rows(out, top, total, request, work);
    if (threadIdx.x / 32 * 16 >= work.queries) return;
    EACH(i, 16) *partial(request, item - request.whole, i) = make_float4(out[4 * i], out[4 * i + 1], out[4 * i + 2], out[4 * i + 3]);
    *partial(request, item - request.whole, 16) = make_float4(top[0], top[1], total[0], total[1]);
}

// A block for each split tile, with a thread for each of the consumers'.
extern "C" __global__ void __launch_bounds__(32 * CONSUMER_WARPS) merge(const __grid_constant__ Request request) {
    const Work work(request, request.whole + blockIdx.x);
    if (threadIdx.x / 32 * 16 >= work.queries) return;
    f32 out[64] = {}, top[2] = {-1e30f, -1e30f}, total[2] = {};
    for (int part = blockIdx.x; part < request.rest * request.parts; part += request.rest) {
        const float4 own = *partial(request, part, 16);
        f32 fades[2], shares[2];
        EACH(half, 2) {
            const f32 level = half ? own.y : own.x, raised = fmaxf(top[half], level);
            fades[half] = power_of_two(top[half] - raised), shares[half] = power_of_two(level - raised);
            top[half] = raised, total[half] = total[half] * fades[half] + (half ? own.w : own.z) * shares[half];
        }
        EACH(i, 16) {
            const float4 sums = *partial(request, part, i);
            const f32 terms[4] = {sums.x, sums.y, sums.z, sums.w};
            EACH(e, 4) out[4 * i + e] = out[4 * i + e] * fades[e / 2] + terms[e] * shares[e / 2];
        }
    }
    write_rows(out, top, total, request, work);
}

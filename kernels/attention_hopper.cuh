// What Hopper's two attention kernels share: the request, the walk over tiles, and the output.
// `plugins/attention-hopper/src/launch.rs` writes the request's words in this order.
//
// Each block stays on its multiprocessor and takes tiles of one head's queries in turn. A producer warp feeds it keys
// and values. Each of GROUPS consumer warpgroups has 64 queries, and does its softmax while the others multiply.

constexpr int GROUPS = 3, KEY_TILE = 128, QUERY_TILE = 64 * GROUPS, CONSUMER_WARPS = 4 * GROUPS, MOST_SEQUENCES = 12;
constexpr int CONSUMER_REGISTERS = 160, PRODUCER_REGISTERS = 32;

struct Sequence {
    int first_query, queries, first_extent, extents, first_tile;
};

struct Request {
    Heads queries, query_scales, out, bias;
    f32* log_sum_exp;
    const int2* ranges;
    // For FP8: the one scale of every output, and where each query gets a copy.
    const f32* out_scale;
    f32* out_scales;
    // `tiles` counts those of one head.
    int heads, group, tiles, sequence_count;
    Sequence sequences[MOST_SEQUENCES];
};

// One tile of queries. A whole warp makes it.
struct Work {
    int head, first_query, queries, first_extent, end_extent;
    // The keys that any of its queries sees.
    int lowest = 0, highest = 0x7fffffff;

    INLINE Work(const Request& request, int index) : head(index / request.tiles) {
        int tile = index % request.tiles, found = 0;
        while (found + 1 < request.sequence_count && request.sequences[found + 1].first_tile <= tile) found++;
        const Sequence& sequence = request.sequences[found];
        const int skipped = (tile - sequence.first_tile) * QUERY_TILE;
        first_query = sequence.first_query + skipped, queries = min(sequence.queries - skipped, QUERY_TILE);
        first_extent = sequence.first_extent, end_extent = first_extent + sequence.extents;
        if (!RANGES) return;
        lowest = 0x7fffffff, highest = 0;
        for (int row = threadIdx.x % 32; row < queries; row += 32) {
            const int2 range = request.ranges[first_query + row];
            lowest = min(lowest, max(range.x, 0)), highest = max(highest, range.y);
        }
        lowest = __reduce_min_sync(~0u, lowest), highest = __reduce_max_sync(~0u, highest);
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
template <class Score> INLINE void mask(Score (&scores)[64], Score hidden, const Request& request, const Work& work, const Keys& keys) {
    if (!RANGES && keys.from <= 0 && keys.to >= KEY_TILE) return;
    EACH(half, 2) {
        int from = keys.from, to = keys.to;
        if (RANGES) {
            const int2 range = request.ranges[work.query(half)];
            from = max(from, min(max(range.x, 0), 1 << 30) - keys.key), to = min(to, min(max(range.y, 0), 1 << 30) - keys.key);
            if (__all_sync(~0u, from <= 0 && to >= KEY_TILE)) continue;
        }
        from -= threadIdx.x % 4 * 2, to -= threadIdx.x % 4 * 2;
        EACH(j, 16) EACH(e, 2) if (8 * j + e < from || 8 * j + e >= to) scores[4 * j + 2 * half + e] = hidden;
    }
}

// The warpgroups take turns at the softmax. Left alone, they would all want the same unit at once.
struct Turns {
    int group;

    INLINE Turns(int group) : group(group) {
        if ( group == GROUPS - 1) give();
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

// The request, the tile scheduler and the masks of Hopper's two attention kernels, which follow FlashAttention-3
// (arXiv 2407.08608).
//
// Persistent blocks. There is one block for each SM, which loops over work items. An item is QUERY_TILE queries of one
// head. The producer loads the next item's tiles while the consumers store the last one's output.
//
// Warp specialisation. One producer warp issues TMA loads of keys and values into a pipeline of shared-memory stages.
// Each of the CONSUMERS warpgroups has 64 queries, and runs Q · Kᵀ, the softmax and P · V on every stage. The
// producer's warpgroup gives most of its registers to the consumers, whose accumulators need them.
//
// Ping-pong. The softmax runs on the special-function and vector units, and the GEMMs on the tensor cores. Left alone,
// the consumers would move in step and all want the same unit at once. So they take turns at the softmax, and one's
// softmax overlaps the others' GEMMs.
//
// Split-KV for the last wave. If the last wave has too few tiles to fill the GPU, each of them is split along its keys
// into several items, whose partial results `combine_splits` merges. If they fill most of it, each is split unevenly in
// two: its own block takes the long first part, and the blocks that would be idle share out the short second parts.
//
// Skipping masked tiles. With key ranges, an item visits only the keys that at least one of its queries sees. A tile
// that all of a warp's queries see whole needs no mask.

constexpr int CONSUMERS = 3, QUERY_TILE = 64 * CONSUMERS, CONSUMER_WARPS = 4 * CONSUMERS, MAX_SEQUENCES = 12;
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
    // For an FP8 output: its one scale, and the vector that gets a copy of it for each query. For an INT8
    // one, `out_scales` gets a scale for each query and head.
    const f32* out_scale;
    f32* out_scales;
    float4* partials;
    // `tiles` counts the query tiles of one head. Over all heads, the first `whole_tiles` are one work item each, and
    // the other `split_tiles` are `splits` items each. `group` query heads share a KV head.
    int heads, group, tiles, sequence_count, whole_tiles, split_tiles, splits, work_items;
    // With uneven splits, the first one's share of the keys in 256ths, and the number of blocks that take the second
    // ones. Otherwise both are 0.
    int first_share, spare_blocks;
    Sequence sequences[MAX_SEQUENCES];
};

// The item that this block takes after `item`. Its first is `blockIdx.x`, and it stops at `work_items` or beyond.
INLINE int next_item(const Request& request, int item) {
    if (item < request.whole_tiles || request.spare_blocks == 0) return item + gridDim.x;
    return item < request.whole_tiles + request.split_tiles ? request.work_items : item + request.spare_blocks;
}

// One work item. A whole warp must construct it.
struct WorkItem {
    int head, first_query, queries, first_extent, end_extent;
    // The item's keys, without those that none of its queries sees.
    int first_key, end_key;
    // With RANGES, the keys that all of its queries see.
    int first_common_key, end_common_key;

    INLINE WorkItem(const Request& request, int item) {
        const bool split = item >= request.whole_tiles;
        const int index = split ? request.whole_tiles + (item - request.whole_tiles) % request.split_tiles : item;
        int tile = index % request.tiles, found = 0;
        head = index / request.tiles;
        while (found + 1 < request.sequence_count && request.sequences[found + 1].first_tile <= tile) found++;
        const Sequence& sequence = request.sequences[found];
        const int skipped = (tile - sequence.first_tile) * QUERY_TILE;
        first_query = sequence.first_query + skipped;
        queries = min(sequence.queries - skipped, QUERY_TILE);
        first_extent = sequence.first_extent;
        end_extent = first_extent + sequence.extents;
        first_key = 0;
        end_key = sequence.keys;
        if (RANGES) {
            int2 range_union = make_int2(sequence.keys, 0), common = make_int2(0, sequence.keys);
            for (int row = threadIdx.x % 32; row < queries; row += 32) {
                const int2 range = request.ranges[first_query + row];
                range_union = make_int2(min(range_union.x, max(range.x, 0)), max(range_union.y, range.y));
                common = make_int2(max(common.x, range.x), min(common.y, range.y));
            }
            first_common_key = __reduce_max_sync(~0u, common.x);
            end_common_key = __reduce_min_sync(~0u, common.y);
            end_key = min(end_key, __reduce_max_sync(~0u, range_union.y));
            first_key = min(end_key, __reduce_min_sync(~0u, range_union.x));
        }
        if (split) {
            const int key_tiles = (end_key - first_key + KEY_TILE - 1) / KEY_TILE;
            const int split_keys = KEY_TILE * (request.first_share ? (key_tiles * request.first_share + 255) / 256
                                                                   : (key_tiles + request.splits - 1) / request.splits);
            first_key += (item - request.whole_tiles) / request.split_tiles * split_keys;
            end_key = min(end_key, first_key + split_keys);
        }
    }

    // The query row of a consumer lane's accumulators `half`. For a row beyond the tile, `query` repeats the last one.
    INLINE int row(int half, u32 thread = fresh_thread()) const {
        return thread / 32 * 16 + thread % 32 / 4 + 8 * half;
    }
    INLINE int query(int half, u32 thread = fresh_thread()) const {
        return first_query + min(row(half, thread), queries - 1);
    }
};

// A tile of keys. It starts at `row` of its extent, which is `key` of its sequence. Its columns from `from` up to `to`
// are valid.
struct KeyTile {
    int extent, row, key, from, to;
};

// Calls `visit` with each of an item's tiles of keys. An extent has `rows` rows from `first_row` on, and tiles start at
// multiples of ALIGNMENT.
template <int ALIGNMENT, class Extents, class Visit>
INLINE void for_each_key_tile(const WorkItem& work, const Extents& extents, Visit visit) {
    int base = 0;
    for (int e = work.first_extent; e < work.end_extent; base += extents[e++].rows) {
        const int first_row = extents[e].first_row, rows = extents[e].rows;
        const int begin = first_row + min(max(work.first_key - base, 0), rows);
        const int end = first_row + min(work.end_key - base, rows);
        if (begin >= end) continue;
#pragma unroll 1
        for (int row = begin / ALIGNMENT * ALIGNMENT; row < end; row += KEY_TILE)
            visit(KeyTile{e, row, base + row - first_row, begin - row, end - row});
    }
}

// Replaces with `masked` each score whose key does not exist, or is outside its query's range.
template <class Score>
INLINE void apply_mask(Score (&scores)[SCORES], Score masked, const Request& request, const WorkItem& work,
                       const KeyTile& keys) {
    const bool is_common = !RANGES || (keys.key >= work.first_common_key && keys.key + KEY_TILE <= work.end_common_key);
    if (is_common && keys.from <= 0 && keys.to >= KEY_TILE) return;
    const u32 thread = fresh_thread();
    FOR_UNROLL(half, 2) {
        int from = keys.from, to = keys.to;
        if (RANGES) {
            const int2 range = request.ranges[work.query(half, thread)];
            from = max(from, min(max(range.x, 0), 1 << 30) - keys.key);
            to = min(to, min(max(range.y, 0), 1 << 30) - keys.key);
            if (__all_sync(~0u, from <= 0 && to >= KEY_TILE)) continue;
        }
        from -= thread % 4 * 2;
        to -= thread % 4 * 2;
        FOR_UNROLL(j, SCORES / 4)
            FOR_UNROLL(e, 2)
                if (8 * j + e < from || 8 * j + e >= to) scores[4 * j + 2 * half + e] = masked;
    }
}

// The consumers' turns at the softmax: each waits on a named barrier that the one before it signals.
struct PingPong {
    int group;

    INLINE PingPong(int group) : group(group) {
        if (group == CONSUMERS - 1) pass_turn();
    }
    INLINE void wait_turn() const { bar_sync(1 + group, 2 * WARPGROUP); }
    INLINE void pass_turn() const { bar_arrive(1 + (group + 1) % CONSUMERS, 2 * WARPGROUP); }
    INLINE void end() const {
        if (group == 0) wait_turn();
    }
};

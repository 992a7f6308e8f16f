// An attention request, as the portable kernels receive it. A request is a batch of sequences. A sequence is a run of
// queries and a list of extents, which are runs of keys and values that may lie anywhere in memory.

struct Extent {
    Heads keys, values, key_scales, value_scales;
    i64 rows;
};

struct Sequence {
    i64 first_query, queries, first_extent, extents, first_tile;
};

#ifndef INLINE_WORDS
#define INLINE_WORDS 64
#endif

struct Request {
    Heads queries, query_scales, out, bias;
    i64 bias_key_stride;
    f32* log_sum_exp;
    // For each query, the first key that it sees and the end of those keys. Null if it sees all.
    const i32* ranges;
    // `group` query heads share a KV head.
    i64 heads, group, sequence_count;
    // The sequences and then the extents. They are in `words`, among the kernel's arguments, when they fit, and else at
    // `table`.
    const i64* table;
    i64 words[INLINE_WORDS];

    INLINE const Sequence* sequences() const { return (const Sequence*)(table ? table : words); }
    INLINE const Extent* extents() const { return (const Extent*)(sequences() + sequence_count); }

    INLINE Sequence sequence_of(i64 tile) const {
        int found = 0;
        while (found + 1 < sequence_count && sequences()[found + 1].first_tile <= tile) found++;
        return sequences()[found];
    }

    INLINE int2 key_range(i64 query) const {
        return ranges ? make_int2(max(ranges[2 * query], 0), max(ranges[2 * query + 1], 0)) : make_int2(0, 0x7fffffff);
    }

    INLINE f32 bias_at(i64 query, i64 head, i64 key) const {
        return bias.address ? bias.at<f32>(query, head)[key * bias_key_stride] : 0.0f;
    }
};

// An attention request as kernels receive it. `plugins/attention/cuda/src/request.rs` writes these words in this order.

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
    const i32* ranges;
    i64 heads, group, sequence_count;
    // The sequences, then the extents: in `words` when they fit, else at `table`.
    const i64* table;
    i64 words[INLINE_WORDS];

    INLINE const Sequence* sequences() const { return (const Sequence*)(table ? table : words); }
    INLINE const Extent* extents() const { return (const Extent*)(sequences() + sequence_count); }

    INLINE Sequence sequence_of(i64 tile) const {
        int found = 0;
        while (found + 1 < sequence_count && sequences()[found + 1].first_tile <= tile) found++;
        return sequences()[found];
    }

    INLINE int2 visible(i64 query) const {
        return ranges ? make_int2(max(ranges[2 * query], 0), max(ranges[2 * query + 1], 0)) : make_int2(0, 0x7fffffff);
    }

    INLINE f32 bias_at(i64 query, i64 head, i64 key) const {
        return bias.address ? bias.at<f32>(query, head)[key * bias_key_stride] : 0.0f;
    }
};

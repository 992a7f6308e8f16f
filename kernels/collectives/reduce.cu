// The arithmetic around collectives: the sum of an all-reduce, and the steps of ring attention.
// check: -DT=bf16 -DVECTOR=8
// check: -DT=f32 -DVECTOR=1

// Adds `count` arrays of `length` elements to `out`.
extern "C" __global__ void accumulate(const T* parts, u32 count, u64 length, T* out) {
    const u64 at = VECTOR * thread_index();
    if (at >= length) return;
    f32 sum[VECTOR], term[VECTOR];
    load(out + at, sum);
    for (u32 part = 0; part < count; part++) {
        load(parts + part * length + at, term);
        FOR_UNROLL(i, VECTOR) sum[i] += term[i];
    }
    store(sum, out + at);
}

// Merges attention over one more set of keys into the attention so far, weighting both by their log-sum-exp (LSE). One
// warp takes one head of one query.
extern "C" __global__ void merge_attention(const f32* part, const f32* part_lse, f32* out, f32* lse, u64 heads,
                                           u32 size) {
    const u64 head = thread_index() / 32;
    if (head >= heads) return;
    const f32 old_lse = lse[head], new_lse = part_lse[head];
    if (new_lse == MINUS_INFINITY) return;
    const f32 merged_lse = fmaxf(old_lse, new_lse) + log1pf(expf(-fabsf(old_lse - new_lse)));
    const f32 old_weight = expf(old_lse - merged_lse);
    const f32 new_weight = expf(new_lse - merged_lse);
    for (u64 at = head * size + threadIdx.x % 32; at < (head + 1) * size; at += 32)
        out[at] = old_weight * out[at] + new_weight * part[at];
    __syncwarp();
    if (threadIdx.x % 32 == 0) lse[head] = merged_lse;
}

struct KeyRun {
    i32 start, end;
};

struct Kept {
    KeyRun runs[3];
};

// Maps key indices to what they are once only the `kept` runs of keys remain.
extern "C" __global__ void renumber_key_ranges(const i32* bounds, u64 count, Kept kept, i32* out) {
    const u64 at = thread_index();
    if (at >= count) return;
    i32 before = 0;
    FOR_UNROLL(i, 3)
        before += min(max(bounds[at], kept.runs[i].start), kept.runs[i].end) - kept.runs[i].start;
    out[at] = before;
}

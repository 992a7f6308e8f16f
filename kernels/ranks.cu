// What the ranks compute around their exchanges. `src/comm/arithmetic.rs` has the CPU twins.
// check: -DT=bf16 -DVECTOR=8
// check: -DT=f32 -DVECTOR=1

extern "C" __global__ void add_up(const T* parts, u32 count, u64 length, T* out) {
    const u64 at = VECTOR * thread_index();
    if (at >= length) return;
    f32 sum[VECTOR], term[VECTOR];
    load(out + at, sum);
    for (u32 part = 0; part < count; part++) {
        load(parts + part * length + at, term);
        EACH(i, VECTOR) sum[i] += term[i];
    }
    store(sum, out + at);
}

// A warp takes one head of one query.
extern "C" __global__ void merge(const f32* part, const f32* part_levels, f32* sums, f32* levels, u64 heads, u32 size) {
    const u64 head = thread_index() / 32;
    if (head >= heads) return;
    const f32 old = levels[head], own = part_levels[head];
    if (own == MINUS_INFINITY) return;
    const f32 level = fmaxf(old, own) + log1pf(expf(-fabsf(old - own))), fade = expf(old - level), share = expf(own - level);
    for (u64 at = head * size + threadIdx.x % 32; at < (head + 1) * size; at += 32) sums[at] = fade * sums[at] + share * part[at];
    __syncwarp();
    if (threadIdx.x % 32 == 0) levels[head] = level;
}

struct Kept {
    struct { i32 start, end; } runs[3];
};

extern "C" __global__ void renumber(const i32* bounds, u64 count, Kept kept, i32* out) {
    const u64 at = thread_index();
    if (at >= count) return;
    i32 before = 0;
    EACH(i, 3) before += min(max(bounds[at], kept.runs[i].start), kept.runs[i].end) - kept.runs[i].start;
    out[at] = before;
}

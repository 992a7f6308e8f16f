// out[row] (+)= from[indices[row]], as in an embedding lookup. A row whose index is out of range is left unchanged.
// check: -DFROM=bf16 -DOUT=bf16 -DVECTOR=8 -DADD=0
// check: -DFROM=bf16 -DOUT=f32 -DVECTOR=1 -DADD=1

extern "C" __global__ void gather(const FROM* from, u32 from_rows, const u32* indices, i64 index_stride, OUT* out,
                                  u64 rows, u32 width) {
    pdl_launch_dependents();
    pdl_wait();
    const u64 at = thread_index() * VECTOR, row = at / width;
    if (row >= rows || indices[row * index_stride] >= from_rows) return;
    f32 values[VECTOR], before[VECTOR];
    load(from + (u64)indices[row * index_stride] * width + at % width, values);
    if (ADD) {
        load(out + at, before);
        FOR_UNROLL(i, VECTOR) values[i] += before[i];
    }
    store(values, out + at);
}

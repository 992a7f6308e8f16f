// Conversions to and from INT8 groups, around a kernel that does not take or write them itself. Both tensors are
// matrices with dense rows, whose scales are dense.
// check: -DT=bf16 -DBLOCKS=2
// check: -DT=f32 -DBLOCKS=1

constexpr int GROUP = BLOCKS * HADAMARD_BLOCK;

// A warp takes 16 groups, each as one row of `quantize_group`. `from` is dense.
extern "C" __global__ void quantize_groups(const T* from, i8* to, i64 to_stride, f32* scales, u64 count,
                                           u32 row_groups) {
    const u64 first = thread_index() / 32 * 16 + threadIdx.x % 32 / 4;
    const int quad_lane = threadIdx.x % 4;
    u32 blocks[BLOCKS][8][4], codes[BLOCKS][8][2];
    f32 own_scales[2];
    FOR_UNROLL(run, 8 * BLOCKS)
        FOR_UNROLL(i, 4) {
            f32 pair[2];
            load(from + min(first + i % 2 * 8, count - 1) * GROUP + 16 * run + i / 2 * 8 + 2 * quad_lane, pair);
            blocks[run / 8][run % 8][i] = pack_bf16(pair[0], pair[1]);
        }
    quantize_group(blocks, codes, own_scales);
    FOR_UNROLL(h, 2)
        if (const u64 group = first + 8 * h; group < count) {
            i8* out = to + group / row_groups * to_stride + group % row_groups * GROUP + 4 * quad_lane;
            FOR_UNROLL(run, 8 * BLOCKS) *(u32*)(out + 16 * run) = codes[run / 8][run % 8][h];
            if (quad_lane == 0) scales[group] = own_scales[h];
        }
}

// The values stay rotated. `to` is dense.
extern "C" __global__ void dequantize_groups(const i8* from, i64 from_stride, const f32* scales, T* to, u64 count,
                                             u32 width) {
    const u64 at = thread_index();
    if (at < count) to[at] = from_f32<T>(from[at / width * from_stride + at % width] * scales[at / GROUP]);
}

// A strided copy over RANK axes, converting FROM to TO. With CONVERT=0 both are one integer type, as wide as the layout
// allows.
// check: -DFROM=uint4 -DTO=uint4 -DCONVERT=0 -DRANK=3 -DINDEX=u32
// check: -DFROM=f16 -DTO=bf16 -DCONVERT=1 -DRANK=8 -DINDEX=u64
// check: -DFROM=i8 -DTO=bf16 -DCONVERT=1 -DRANK=1 -DINDEX=u32
// check: -DFROM=f64 -DTO=f16 -DCONVERT=1 -DRANK=1 -DINDEX=u32

struct Axis {
    i64 length, from_stride, to_stride;
};

struct Axes {
    Axis at[RANK];
};

extern "C" __global__ void copy(const FROM* __restrict__ from, TO* __restrict__ to, u64 count, Axes axes) {
    if (thread_index() >= count) return;
    INDEX rest = thread_index();
#pragma unroll
    for (int axis = RANK - 1; axis >= 0; axis--) {
        INDEX index = axis ? rest % (INDEX)axes.at[axis].length : rest;
        rest /= (INDEX)axes.at[axis].length;
        from += (i64)index * axes.at[axis].from_stride;
        to += (i64)index * axes.at[axis].to_stride;
    }
#if CONVERT
    *to = from_f32<TO>(to_f32(*from));
#else
    *to = *from;
#endif
}

// The epilogue as a kernel of its own, after a GEMM on cuBLASLt or a convolution on cuDNN.
// check: -DACC=bf16 -DOUT=fp8 -DBIAS=f32 -DVECTOR=8 -DEPILOGUE=39
// check: -DACC=f32 -DOUT=f32 -DBIAS=f32 -DVECTOR=1 -DEPILOGUE=26
// check: -DACC=bf16 -DOUT=bf16 -DBIAS=f32 -DVECTOR=8 -DEPILOGUE=97

// By frame, y, x and column.
struct Layout {
    i64 shape[4], acc_strides[4], out_strides[4];
};

extern "C" __global__ void apply_epilogue(const ACC* acc, OUT* out, Layout layout, Epilogue epilogue) {
    u64 index[4], rest = thread_index() * VECTOR;
    FOR_UNROLL(i, 4) {
        const int axis = 3 - i;
        index[axis] = rest % layout.shape[axis];
        rest /= layout.shape[axis];
        acc += (axis == 3 ? accumulator_column(index[3]) : index[axis]) * layout.acc_strides[axis];
        out += index[axis] * layout.out_strides[axis];
    }
    if (rest) return;
    const Epilogue::Pixel pixel = epilogue.at(index[0], index[1], index[2]);
    const Epilogue::Columns<VECTOR> columns = epilogue.columns<VECTOR>(accumulator_column(index[3]));
    f32 values[VECTOR], before[VECTOR] = {};
    load(acc, values);
    if (has(ACCUMULATE)) load(out, before);
    FOR_UNROLL(i, VECTOR) values[i] = columns.apply(values[i], pixel, i) + before[i];
    if (has(GATED)) {
        const Epilogue::Columns<VECTOR> next = epilogue.columns<VECTOR>(accumulator_column(index[3]) + GATED_RUN);
        load(acc + GATED_RUN, before);
        FOR_UNROLL(i, VECTOR) values[i] = silu(values[i]) * next.apply(before[i], pixel, i);
    }
    store(values, out);
}

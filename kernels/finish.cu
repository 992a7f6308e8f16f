// The epilogue as a kernel of its own, for sums that a library has made.
// needs: epilogue.cuh
// check: -DSUM=bf16 -DOUT=fp8 -DBIAS=f32 -DVECTOR=8 -DEPILOGUE=39
// check: -DSUM=f32 -DOUT=f32 -DBIAS=f32 -DVECTOR=1 -DEPILOGUE=26
// check: -DSUM=bf16 -DOUT=bf16 -DBIAS=f32 -DVECTOR=8 -DEPILOGUE=97

// By frame, y, x and column.
struct Layout {
    i64 shape[4], sum_strides[4], out_strides[4];
};

extern "C" __global__ void finish(const SUM* sums, OUT* out, Layout layout, Epilogue epilogue) {
    u64 index[4], rest = thread_index() * VECTOR;
    EACH(i, 4) {
        const int axis = 3 - i;
        index[axis] = rest % layout.shape[axis], rest /= layout.shape[axis];
        sums += (axis == 3 ? sum_column(index[3]) : index[axis]) * layout.sum_strides[axis];
        out += index[axis] * layout.out_strides[axis];
    }
    if (rest) return;
    const Epilogue::Point point = epilogue.at(index[0], index[1], index[2]);
    const Epilogue::Columns<VECTOR> columns = epilogue.columns<VECTOR>(sum_column(index[3]));
    f32 values[VECTOR], before[VECTOR] = {};
    load(sums, values);
    if (has(ACCUMULATE)) load(out, before);
    EACH(i, VECTOR) values[i] = columns.finish(values[i], point, i) + before[i];
    if (has(GATED)) {
        const Epilogue::Columns<VECTOR> next = epilogue.columns<VECTOR>(sum_column(index[3]) + GATED_RUN);
        load(sums + GATED_RUN, before);
        EACH(i, VECTOR) values[i] = silu(values[i]) * next.finish(before[i], point, i);
    }
    store(values, out);
}

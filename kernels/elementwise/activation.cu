// Activations in place on a dense tensor, VECTOR elements to a thread. Each keeps a NaN, so that a later check finds it.
// check: -DT=bf16 -DVECTOR=8
// check: -DT=f32 -DVECTOR=8
// check: -DT=f32 -DVECTOR=1

template <class Function> INLINE void map_in_place(T* x, u64 count, Function function) {
    const u64 first = thread_index() * VECTOR;
    if (first >= count) return;
    f32 values[VECTOR];
    load(x + first, values);
    FOR_UNROLL(i, VECTOR) values[i] = function(values[i]);
    store(values, x + first);
}

extern "C" __global__ void relu(T* x, u64 count) {
    map_in_place(x, count, [](f32 value) { return value < 0.0f ? 0.0f : value; });
}

extern "C" __global__ void soft_clamp(T* x, u64 count, f32 limit) {
    map_in_place(x, count, [=](f32 value) { return limit * tanhf(value / limit); });
}

extern "C" __global__ void threshold(T* x, u64 count, f32 level) {
    map_in_place(x, count, [=](f32 value) { return value > level ? 1.0f : value <= level ? 0.0f : value; });
}

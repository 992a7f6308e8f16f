// The root mean square of a difference, in two launches, so that its sum has a fixed order.
// check: -DT=f32

// Each warp writes its sum of (x - from)².
extern "C" __global__ void squared_difference(const T* x, const T* from, u64 count, f32* partials) {
    f32 sum = 0.0f;
    for (u64 i = thread_index(); i < count; i += (u64)gridDim.x * blockDim.x) {
        const f32 difference = to_f32(x[i]) - to_f32(from[i]);
        sum += difference * difference;
    }
    sum = warp_sum<32>(sum);
    if (threadIdx.x % 32 == 0) partials[thread_index() / 32] = sum;
}

// The first warp raises `largest` to the root mean square of the `count` elements that the partial sums cover.
extern "C" __global__ void raise_to_rms(const f32* partials, u64 partial_count, u64 count, f32* largest) {
    if (thread_index() >= 32) return;
    f32 sum = 0.0f;
    for (u64 i = threadIdx.x; i < partial_count; i += 32) sum += partials[i];
    sum = warp_sum<32>(sum);
    if (threadIdx.x == 0) *largest = fmaxf(*largest, sqrtf(sum / count));
}

// The statistics of a group norm, as a scale and a shift for each channel. `sdk/nn/src/ops/group_norm.rs` has the CPU twin.
// check: -DT=bf16
// check: -DT=f32

constexpr int SIDE = 16;

// A block of SIDE × SIDE threads sums 8 SIDE channels, and their squares, over every gridDim.x-th run of SIDE points.
extern "C" __global__ void channel_sums(const T* x, u64 points, u32 channels, float2* partials) {
    const u32 first = blockIdx.y * 8 * SIDE, own = threadIdx.y * SIDE + threadIdx.x;
    f32 sums[8] = {}, squares[8] = {}, values[8];
    if (first + 8 * threadIdx.x < channels)
#pragma unroll 4
        for (u64 point = blockIdx.x * SIDE + threadIdx.y; point < points; point += gridDim.x * SIDE) {
            load(x + point * channels + first + 8 * threadIdx.x, values);
            EACH(i, 8) sums[i] += values[i], squares[i] += values[i] * values[i];
        }
    __shared__ float2 shares[SIDE][8 * SIDE];
    EACH(i, 8) shares[threadIdx.y][8 * threadIdx.x + i] = make_float2(sums[i], squares[i]);
    __syncthreads();
    if (own >= 8 * SIDE || first + own >= channels) return;
    float2 both = {};
    EACH(y, SIDE) both.x += shares[y][own].x, both.y += shares[y][own].y;
    partials[blockIdx.x * channels + first + own] = both;
}

// A block of 256 threads for each group. `tables` is the scales and then the shifts.
extern "C" __global__ void group_tables(const float2* partials, u32 blocks, u64 points, u32 channels, f32 epsilon, const f32* weight, const f32* bias, f32* tables) {
    const u32 size = channels / gridDim.x, first = blockIdx.x * size;
    __shared__ f64 sums[256], squares[256];
    f64 sum = 0.0, square = 0.0;
    for (u32 i = threadIdx.x; i < blocks * size; i += 256) {
        const float2 both = partials[i / size * channels + first + i % size];
        sum += both.x, square += both.y;
    }
    sums[threadIdx.x] = sum, squares[threadIdx.x] = square;
    for (int half = 128; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half], squares[threadIdx.x] += squares[threadIdx.x + half];
    }
    __syncthreads();
    const f64 mean = sums[0] / (points * size), inverse = rsqrt(fmax(squares[0] / (points * size) - mean * mean, 0.0) + epsilon);
    for (u32 channel = first + threadIdx.x; channel < first + size; channel += 256)
        tables[channel] = weight[channel] * inverse, tables[channels + channel] = bias[channel] - mean * inverse * weight[channel];
}

// The statistics of GroupNorm, folded with its weight and bias into a scale and a shift for each channel. `add_norm`
// applies them.
// check: -DT=bf16
// check: -DT=f32

constexpr int SIDE = 16;

// A block of SIDE × SIDE threads sums 8 SIDE channels, and their squares, over every gridDim.x-th run of SIDE pixels.
extern "C" __global__ void group_norm_sums(const T* x, u64 pixels, u32 channels, float2* partials) {
    const u32 first = blockIdx.y * 8 * SIDE, thread = threadIdx.y * SIDE + threadIdx.x;
    f32 sums[8] = {}, squares[8] = {}, values[8];
    if (first + 8 * threadIdx.x < channels)
#pragma unroll 4
        for (u64 pixel = blockIdx.x * SIDE + threadIdx.y; pixel < pixels; pixel += gridDim.x * SIDE) {
            load(x + pixel * channels + first + 8 * threadIdx.x, values);
            FOR_UNROLL(i, 8) {
                sums[i] += values[i];
                squares[i] += values[i] * values[i];
            }
        }
    __shared__ float2 thread_sums[SIDE][8 * SIDE];
    FOR_UNROLL(i, 8) thread_sums[threadIdx.y][8 * threadIdx.x + i] = make_float2(sums[i], squares[i]);
    __syncthreads();
    if (thread >= 8 * SIDE || first + thread >= channels) return;
    float2 both = {};
    FOR_UNROLL(y, SIDE) {
        both.x += thread_sums[y][thread].x;
        both.y += thread_sums[y][thread].y;
    }
    partials[blockIdx.x * channels + first + thread] = both;
}

// A block of 256 threads for each group. `tables` is the scales and then the shifts.
extern "C" __global__ void group_norm_affine(const float2* partials, u32 blocks, u64 pixels, u32 channels, f32 epsilon,
                                             const f32* weight, const f32* bias, f32* tables) {
    const u32 size = channels / gridDim.x, first = blockIdx.x * size;
    __shared__ f64 sums[256], squares[256];
    f64 sum = 0.0, square = 0.0;
    for (u32 i = threadIdx.x; i < blocks * size; i += 256) {
        const float2 both = partials[i / size * channels + first + i % size];
        sum += both.x;
        square += both.y;
    }
    sums[threadIdx.x] = sum;
    squares[threadIdx.x] = square;
    for (int half = 128; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) {
            sums[threadIdx.x] += sums[threadIdx.x + half];
            squares[threadIdx.x] += squares[threadIdx.x + half];
        }
    }
    __syncthreads();
    const f64 mean = sums[0] / (pixels * size);
    const f64 inverse = rsqrt(fmax(squares[0] / (pixels * size) - mean * mean, 0.0) + epsilon);
    for (u32 channel = first + threadIdx.x; channel < first + size; channel += 256) {
        tables[channel] = weight[channel] * inverse;
        tables[channels + channel] = bias[channel] - mean * inverse * weight[channel];
    }
}

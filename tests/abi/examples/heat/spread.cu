// Each cell of a ring becomes a weighted sum of itself and its neighbours.
extern "C" __global__ void spread(const float *taps, const float *from, float *to, int cells) {
    const int cell = blockIdx.x * blockDim.x + threadIdx.x;
    if (cell < cells) to[cell] = taps[0] * from[(cell + cells - 1) % cells] + taps[1] * from[cell] + taps[2] * from[(cell + 1) % cells];
}

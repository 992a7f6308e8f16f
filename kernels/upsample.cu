// The end of an upsampling convolution: it picks each output point from the four phases, adds the bias, and adds the
// duplicating shortcut. `plugins/nn/src/upsample.rs` has the CPU twin and the definitions.
// check: -DT=bf16 -DVECTOR=8 -DCHANNELS=512 -DSOURCE_CHANNELS=1024 -DTIME_FACTOR=1
// check: -DT=f32 -DVECTOR=1 -DCHANNELS=10 -DSOURCE_CHANNELS=0 -DTIME_FACTOR=2

// The grid is [pieces of a row, rows, frames] of the output. `height` and `width` are those before doubling.
extern "C" __global__ void join_phases(const T* __restrict__ phases, const f32* __restrict__ bias, const T* __restrict__ source,
                                       T* __restrict__ out, u32 height, u32 width, u32 dropped_frames) {
    const u32 index = thread_index() * VECTOR, x = index / CHANNELS, channel = index % CHANNELS, y = blockIdx.y;
    if (x >= 2 * width) return;
    const u64 frame = blockIdx.z;
    const u32 dy = y % 2, dx = x % 2;
    const u64 point = (frame * (height + 1) + y / 2 + dy) * (width + 1) + x / 2 + dx;
    f32 value[VECTOR], term[VECTOR];
    load(phases + (point * 4 + dy * 2 + dx) * CHANNELS + channel, value);
    load(bias + channel, term);
#pragma unroll
    for (int i = 0; i < VECTOR; i++) value[i] += term[i];
#if SOURCE_CHANNELS
    constexpr u32 REPEATS = 4 * TIME_FACTOR * CHANNELS / SOURCE_CHANNELS;
    const u64 time = frame + dropped_frames;
    const T* from = source + ((time / TIME_FACTOR * height + y / 2) * width + x / 2) * SOURCE_CHANNELS;
#pragma unroll
    for (int i = 0; i < VECTOR; i++)
        value[i] += widen(from[((((channel + i) * TIME_FACTOR + (u32)time % TIME_FACTOR) * 2 + dy) * 2 + dx) / REPEATS]);
#endif
    store(value, out + ((frame * 2 * height + y) * 2 * width + x) * CHANNELS + channel);
}

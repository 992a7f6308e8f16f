// Converts frames from a pixel format to RGB floats in [-1, 1], and resizes them. `src/device/pixels.rs` has the CPU version.
// check: -DFORMAT=0
// check: -DFORMAT=3

enum Format { RGB8, RGBA8, BGRA8, RGB32F };

INLINE f32 channel(const u8* row, u32 x, int c) {
    if (FORMAT == RGB32F) return fminf(fmaxf(((const f32*)row)[3 * x + c], -1.0f), 1.0f);
    const u8 byte = FORMAT == RGB8 ? row[3 * x + c] : row[4 * x + (FORMAT == BGRA8 ? 2 - c : c)];
    return byte / 127.5f - 1.0f;
}

// One thread for each pixel of `rgb`, which is [frames, height, width, 3]. An output pixel spans `scale` source pixels,
// counted from (`left`, `top`). The triangle filter widens with `scale`, so that shrinking does not alias.
extern "C" __global__ void read_pixels(const u8* rows, i64 pitch, u32 source_height, u32 source_width, f32* rgb,
                                       u64 count, u32 height, u32 width, f32 scale, f32 top, f32 left) {
    const u64 i = thread_index();
    if (i >= count) return;
    const u8* frame = rows + i / width / height * source_height * pitch;
    const f32 radius = fmaxf(scale, 1.0f);
    const f32 center_y = top + ((u32)(i / width % height) + 0.5f) * scale;
    const f32 center_x = left + ((u32)(i % width) + 0.5f) * scale;
    const u32 first_y = (u32)fmaxf(center_y - radius + 0.5f, 0.0f),
              first_x = (u32)fmaxf(center_x - radius + 0.5f, 0.0f);
    const u32 end_y = min((u32)(center_y + radius + 0.5f), source_height);
    const u32 end_x = min((u32)(center_x + radius + 0.5f), source_width);
    f32 sums[3] = {0.0f, 0.0f, 0.0f}, total = 0.0f;
    for (u32 y = first_y; y < end_y; y++) {
        const f32 row_weight = fmaxf(1.0f - fabsf(y + 0.5f - center_y) / radius, 0.0f);
        for (u32 x = first_x; x < end_x; x++) {
            const f32 weight = row_weight * fmaxf(1.0f - fabsf(x + 0.5f - center_x) / radius, 0.0f);
            total += weight;
#pragma unroll
            for (int c = 0; c < 3; c++) sums[c] += weight * channel(frame + y * pitch, x, c);
        }
    }
#pragma unroll
    for (int c = 0; c < 3; c++) rgb[3 * i + c] = sums[c] / total;
}

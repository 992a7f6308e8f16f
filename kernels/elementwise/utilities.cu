// The element-wise kernels behind the core's own functions, over elements of type T.
// check: -DT=bf16
// check: -DT=f16
// check: -DT=f32

// Each thread clears 16 bytes.
extern "C" __global__ void zero(u8* out, u64 bytes) {
    const u64 at = 16 * thread_index();
    if ((u64)out % 16 == 0 && at + 16 <= bytes) *(uint4*)(out + at) = make_uint4(0, 0, 0, 0);
    else
        for (u64 i = at; i < min(at + 16, bytes); i++) out[i] = 0;
}

// `failed_stage` is pinned host memory. It keeps the first stage with a NaN or an infinity, since later stages only
// inherit them.
extern "C" __global__ void check_finite(const T* values, u64 count, volatile u32* failed_stage, u32 stage) {
    bool bad = false;
    for (u64 i = thread_index(); i < count; i += (u64)gridDim.x * blockDim.x) bad |= !isfinite(to_f32(values[i]));
    if (__syncthreads_or(bad) && threadIdx.x == 0 && *failed_stage == 0) *failed_stage = stage;
}

// The made-up weights of a recipe: uniform in center ± half_range, rounded to bf16.
extern "C" __global__ void synthesize(T* out, u64 count, u64 first, u64 seed, f32 center, f32 half_range) {
    u64 i = thread_index();
    if (i >= count) return;
    f32 unit = (f32)(u32)(split_mix(seed, first + i) >> 40) * 0x1p-23f - 1.0f;
    out[i] = from_f32<T>(to_f32(from_f32<bf16>(center + unit * half_range)));
}

// FP8 with a scale for each row. One warp quantises a row.
extern "C" __global__ void quantize_rows(const T* from, fp8* to, f32* scales, u64 rows, u32 width) {
    const u64 row = thread_index() / 32;
    if (row >= rows) return;
    from += row * width;
    to += row * width;
    f32 amax = 0.0f;
    for (u32 i = threadIdx.x % 32; i < width; i += 32) amax = fmaxf(amax, fabsf(to_f32(from[i])));
    const f32 scale = fp8_scale(warp_max<32>(amax));
    for (u32 i = threadIdx.x % 32; i < width; i += 32) to[i] = from_f32<fp8>(to_f32(from[i]) / scale);
    if (threadIdx.x % 32 == 0) scales[row] = scale;
}

enum Format { RGB8, RGBA8, BGRA8, RGB32F };

// From RGB in [-1, 1] to a pixel format. `rounding` is added before a value is truncated to a byte.
extern "C" __global__ void write_pixels(const T* rgb, u8* out, u64 count, u32 width, i64 pitch, u32 format,
                                        f32 rounding) {
    u64 i = thread_index();
    if (i >= count) return;
    u8* row = out + i / width * pitch;
    u32 x = i % width;
#pragma unroll
    for (int c = 0; c < 3; c++) {
        f32 value = fminf(fmaxf(to_f32(rgb[3 * i + c]), -1.0f), 1.0f);
        u8 byte = (u8)(255.0f * ((value + 1.0f) * 0.5f) + rounding);
        if (format == RGB32F) ((f32*)row)[3 * x + c] = value;
        else if (format == RGB8) row[3 * x + c] = byte;
        else row[4 * x + (format == BGRA8 ? 2 - c : c)] = byte;
    }
    if (format == RGBA8 || format == BGRA8) row[4 * x + 3] = 255;
}

// What comes before Hopper's attention: packing keys and values, and the scale of an FP8 output.
// target: sm_90a
// needs: hopper.cuh
// needs: heads.cuh
// needs: packed_heads.cuh
// check: -DT=bf16
// check: -DT=fp8

constexpr int THREADS = 512;

INLINE f32 block_largest(u32 bits) {
    __shared__ u32 partial[THREADS / 32];
    bits = __reduce_max_sync(~0u, bits);
    __syncthreads();
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = bits;
    __syncthreads();
    return __uint_as_float(__reduce_max_sync(~0u, partial[threadIdx.x % (THREADS / 32)]));
}

// Stores `rows` from `first_row` on. The grid is [tiles touched, heads]. The other rows of a tile are brought to its new
// scales if `keep`, and else become zeros.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
pack(Heads keys, Heads values, Heads key_scales, Heads value_scales, PackedTile* tiles, int first_row, int rows, int keep) {
    // Each quarter of the channels starts in other banks.
    __shared__ __align__(16) fp8 turned[4][32 * ROW_BYTES + 32];
    const int number = first_row / 128 + blockIdx.x, head = blockIdx.y, row = threadIdx.x / 4, quarter = threadIdx.x % 4;
    const int source = number * 128 + row - first_row, nearest = min(max(source, 0), rows - 1);
    PackedTile& tile = tiles[(i64)number * gridDim.y + head];
    f32 x[32];

    load_quarter(keys.at<T>(nearest, head), key_scales.scale(nearest, head), x);
    turn(x);
    if (source != nearest) EACH(i, 32) x[i] = keep ? (signed char)tile.keys[swizzled(row, 32 * quarter + i)] * tile.key_scale : 0.0f;
    const f32 key_scale = block_largest(largest_bits(x)) / 127.0f;
    store_integers(x, key_scale, tile.keys, row);

    load_quarter(values.at<T>(nearest, head), value_scales.scale(nearest, head), x);
    if (source != nearest) EACH(i, 32) x[i] = keep ? widen(tile.values[swizzled(32 * quarter + i, value_place(row))]) * tile.value_scale : 0.0f;
    // A power of two, so that kept rows do not change.
    const f32 least = block_largest(largest_bits(x)) / FP8_MAX + 1e-30f;
    const f32 value_scale = isfinite(least) ? __uint_as_float((__float_as_uint(least) + 0x7fffffu) & 0x7f800000u) : least;
    const f32 inverse = 1.0f / value_scale;
    EACH(i, 32) turned[quarter][swizzled(i, value_place(row))] = narrow<fp8>(x[i] * inverse);
    __syncthreads();
    EACH(run, 2) {
        const int piece = run * THREADS + threadIdx.x;
        ((uint4*)tile.values)[piece] = ((uint4*)turned[piece / 256])[piece % 256];
    }
    if (threadIdx.x == 0) tile.key_scale = key_scale, tile.value_scale = value_scale;
}

// An output is a mean of values, so a scale that holds every value holds it. These two raise `scale`, which starts at 0,
// to cover one extent.
INLINE void raise(f32* scale, f32 least) {
    if (threadIdx.x == 0) atomicMax((u32*)scale, __float_as_uint(least) & 0x7fffffffu);
}

extern "C" __global__ void __launch_bounds__(THREADS) cover_packed(const PackedTile* tiles, u64 count, f32* scale) {
    raise(scale, block_largest(__float_as_uint(tiles[min(thread_index(), count - 1)].value_scale) & 0x7fffffffu));
}

// The grid is [runs of 128 rows, heads].
extern "C" __global__ void __launch_bounds__(THREADS) cover_plain(Heads values, int rows, f32* scale) {
    f32 x[32];
    load_quarter(values.at<T>(min((int)(thread_index() / 4), rows - 1), blockIdx.y), 1.0f, x);
    raise(scale, block_largest(largest_bits(x)) / FP8_MAX);
}

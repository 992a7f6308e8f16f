// The kernels that run before Hopper's attention: packing keys and values into 8 bits, and finding the scale of an FP8
// output.
// target: sm_90a
// check: -DT=bf16
// check: -DT=fp8

constexpr int THREADS = 512;

INLINE f32 block_amax(u32 bits) {
    __shared__ u32 partial[THREADS / 32];
    bits = __reduce_max_sync(~0u, bits);
    __syncthreads();
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = bits;
    __syncthreads();
    return __uint_as_float(__reduce_max_sync(~0u, partial[threadIdx.x % (THREADS / 32)]));
}

// Packs `rows` tokens, from `first_row` of the tiles on. The grid is [tiles touched, heads]. With `keep`, a tile's
// other rows are requantised to its new scales; without, they become zeros.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    pack_kv(Heads keys, Heads values, Heads key_scales, Heads value_scales, PackedTile* tiles, int first_row, int rows,
            int keep) {
    // Each quarter of the channels starts in other banks.
    __shared__ __align__(16) fp8 transposed[4][32 * ROW_BYTES + 32];
    const int number = first_row / 128 + blockIdx.x;
    const int head = blockIdx.y;
    const int row = threadIdx.x / 4;
    const int quad_lane = threadIdx.x % 4;
    const int source = number * 128 + row - first_row, nearest = min(max(source, 0), rows - 1);
    PackedTile& tile = tiles[(i64)number * gridDim.y + head];
    f32 x[32];

    load_quarter(keys.at<T>(nearest, head), key_scales.scale(nearest, head), x);
    hadamard(x);
    if (source != nearest) {
        FOR_UNROLL(i, 32)
            x[i] = keep ? (signed char)tile.keys[swizzled(row, 32 * quad_lane + i)] * tile.key_scale : 0.0f;
    }
    const f32 key_scale = block_amax(amax_bits(x)) / 127.0f;
    store_int8(x, key_scale, tile.keys, row);

    load_quarter(values.at<T>(nearest, head), value_scales.scale(nearest, head), x);
    if (source != nearest) {
        FOR_UNROLL(i, 32)
            x[i] =
                keep ? to_f32(tile.values[swizzled(32 * quad_lane + i, value_column(row))]) * tile.value_scale : 0.0f;
    }
    // The scale is a power of two, so that requantising the kept values does not round them again.
    const f32 min_scale = block_amax(amax_bits(x)) / FP8_MAX + 1e-30f;
    const f32 value_scale =
        isfinite(min_scale) ? __uint_as_float((__float_as_uint(min_scale) + 0x7fffffu) & 0x7f800000u) : min_scale;
    const f32 inverse = 1.0f / value_scale;
    FOR_UNROLL(i, 32) transposed[quad_lane][swizzled(i, value_column(row))] = from_f32<fp8>(x[i] * inverse);
    __syncthreads();
    FOR_UNROLL(run, 2) {
        const int piece = run * THREADS + threadIdx.x;
        ((uint4*)tile.values)[piece] = ((uint4*)transposed[piece / 256])[piece % 256];
    }
    if (threadIdx.x == 0) {
        tile.key_scale = key_scale;
        tile.value_scale = value_scale;
    }
}

// An attention output is a weighted mean of values, so an FP8 scale that covers every value covers it. These two
// kernels raise `scale`, which starts at 0, to cover one extent.
INLINE void raise_scale(f32* scale, f32 min_scale) {
    if (threadIdx.x == 0) atomicMax((u32*)scale, __float_as_uint(min_scale) & 0x7fffffffu);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    output_scale_packed(const PackedTile* tiles, u64 count, f32* scale) {
    raise_scale(scale, block_amax(__float_as_uint(tiles[min(thread_index(), count - 1)].value_scale) & 0x7fffffffu));
}

// The grid is [runs of 128 rows, heads].
extern "C" __global__ void __launch_bounds__(THREADS) output_scale_bf16(Heads values, int rows, f32* scale) {
    f32 x[32];
    load_quarter(values.at<T>(min((int)(thread_index() / 4), rows - 1), blockIdx.y), 1.0f, x);
    raise_scale(scale, block_amax(amax_bits(x)) / FP8_MAX);
}

// The kernels that run before 8-bit attention: packing keys and values, and finding the scale of an FP8 output.
// check: -DT=bf16 -DVALUE=fp8 -DEXTENTS=1
// check: -DT=bf16 -DVALUE=fp8 -DEXTENTS=16
// check: -DT=fp8 -DVALUE=i8 -DEXTENTS=1
// check: -DT=fp8 -DVALUE=i8 -DEXTENTS=16

constexpr int THREADS = 512;

INLINE f32 block_amax(u32 bits) {
    __shared__ u32 partial[THREADS / 32];
    bits = __reduce_max_sync(~0u, bits);
    __syncthreads();
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = bits;
    __syncthreads();
    return __uint_as_float(__reduce_max_sync(~0u, partial[threadIdx.x % (THREADS / 32)]));
}

// Estimates the means of a head's keys and of its values from a sample of the rows. Every block takes the same sample.
//
// A channel's mean counts only if it is four standard errors from 0, so that one outlying token is not taken for a
// mean. A mean that is smaller than the spread costs under half a bit, and is left in, which spares attention its
// corrections.
INLINE void estimate_means(const Heads& keys, const Heads& values, const Heads& key_scales, const Heads& value_scales,
                           int rows, Means& means) {
    constexpr int SAMPLES = 64, GROUPS = THREADS / 64;
    // By group of samples, keys or values, sums or sums of squares, and channel.
    __shared__ __align__(16) f32 partial[GROUPS][2][2][128];
    const int first = threadIdx.x % 32 * 4, side = threadIdx.x / 32 % 2, group = threadIdx.x / 64;
    f32 sums[4] = {}, squares[4] = {}, x[4];
    FOR_UNROLL(sample, SAMPLES / GROUPS) {
        // Steps of the golden ratio cover the rows evenly, and keep in step with no image's width.
        const int row = __umulhi((sample * GROUPS + group) * 0x9e3779b9u, rows);
        load((side ? values.at<T>(row, blockIdx.y) : keys.at<T>(row, blockIdx.y)) + first, x);
        const f32 scale = side ? value_scales.scale(row, blockIdx.y) : key_scales.scale(row, blockIdx.y);
        FOR_UNROLL(i, 4) {
            sums[i] += x[i] * scale;
            squares[i] += x[i] * scale * x[i] * scale;
        }
    }
    store(sums, partial[group][side][0] + first);
    store(squares, partial[group][side][1] + first);
    __syncthreads();
    if (group == 0) {
        f32 mean_energy = 0.0f, spread_energy = 0.0f;
        FOR_UNROLL(i, 4) {
            f32 mean = 0.0f, square = 0.0f;
            FOR_UNROLL(other, GROUPS) {
                mean += partial[other][side][0][first + i] / SAMPLES;
                square += partial[other][side][1][first + i] / SAMPLES;
            }
            const f32 variance = square - mean * mean;
            x[i] = mean * mean * (min(rows, SAMPLES) - 1) > 16.0f * variance ? mean : 0.0f;
            mean_energy += x[i] * x[i];
            spread_energy += variance;
        }
        const bool matters = warp_sum<32>(mean_energy) > warp_sum<32>(spread_energy);
        FOR_UNROLL(i, 4) x[i] = matters ? x[i] : 0.0f;
        bf16* mean = side ? means.value : means.key;
        store(x, mean + first);
        if (matters && (side == 0 || IS_INTEGER<VALUE>)) {
            f32 quarter[32];
            __syncwarp();
            load_quarter(mean, 1.0f, quarter);
            hadamard(quarter);
            __syncwarp();
            if (first < 16) FOR_UNROLL(i, 32) mean[8 * first + i] = from_f32<bf16>(quarter[i]);
        }
    }
    __syncthreads();
}

// A whole warp must call it.
INLINE u64 hash_of(const Means& means) {
    u64 hash = 0;
    FOR_UNROLL(i, 2) {
        const u64 word = ((const u64*)&means)[32 * i + threadIdx.x];
        hash ^= word ? split_mix(word, 32 * i + threadIdx.x) : 0;
    }
    return (u64)__reduce_xor_sync(~0u, (u32)(hash >> 32)) << 32 | __reduce_xor_sync(~0u, (u32)hash);
}

INLINE void add_quarter(f32 (&x)[32], f32 factor, const bf16* head) {
    FOR_UNROLL(run, 4) {
        f32 terms[8];
        load(head + threadIdx.x % 4 * 32 + 8 * run, terms);
        FOR_UNROLL(i, 8) x[8 * run + i] += factor * terms[i];
    }
}

// Packs one tile of `pack_kv`. `estimated` has the means of the new rows.
INLINE void pack_tile(const Heads& keys, const Heads& values, const Heads& key_scales, const Heads& value_scales,
                      PackedTile& tile, int first_source, int rows, bool keep, const Means& estimated) {
    // Each quarter of the channels starts in other banks.
    __shared__ __align__(16) VALUE transposed[4][32 * ROW_BYTES + 32];
    __shared__ Means means;
    const int head = blockIdx.y, row = fresh_thread() / 4, quad_lane = fresh_thread() % 4;
    const int source = first_source + row, nearest = min(max(source, 0), rows - 1);
    f32 x[32];

    // A tile that keeps rows keeps its means too, since new ones would round those rows again. Only a tile of zeros has
    // no value scale.
    const bool is_covered = first_source >= 0 && first_source + 128 <= rows;
    const bool keeps_rows = keep && !is_covered && tile.header.value_scale != 0.0f;
    // The first warp is the last to read the previous tile's means.
    if (threadIdx.x < 32) {
        __syncwarp();
        ((uint4*)&means)[threadIdx.x] = ((const uint4*)(keeps_rows ? &tile.means : &estimated))[threadIdx.x];
        ((uint4*)&tile.means)[threadIdx.x] = ((uint4*)&means)[threadIdx.x];
    }
    __syncthreads();
    // The rows of a tile of zeros must still stand for zeros once it has means.
    const f32 mean_factor = source == nearest || (keep && !keeps_rows) ? -1.0f : 0.0f;

    load_quarter(keys.at<T>(nearest, head), key_scales.scale(nearest, head), x);
    hadamard(x);
    if (source != nearest) {
        FOR_UNROLL(i, 32)
            x[i] = keep ? (signed char)tile.keys[swizzled(row, 32 * quad_lane + i)] * tile.header.key_scale : 0.0f;
    }
    add_quarter(x, mean_factor, means.key);
    const f32 key_scale = block_amax(amax_bits(x)) / 127.0f;
    store_int8(x, key_scale, tile.keys, row);

    load_quarter(values.at<T>(nearest, head), value_scales.scale(nearest, head), x);
    if (IS_INTEGER<VALUE>) hadamard(x);
    if (source != nearest) {
        const VALUE* kept = (const VALUE*)tile.values;
        FOR_UNROLL(i, 32)
            x[i] =
                keep ? to_f32(kept[swizzled(32 * quad_lane + i, value_column(row))]) * tile.header.value_scale : 0.0f;
    }
    add_quarter(x, mean_factor, means.value);
    const f32 min_scale = block_amax(amax_bits(x)) / (IS_INTEGER<VALUE> ? 127.0f : FP8_MAX) + 1e-30f;
    // An FP8 scale is a power of two, so that requantising the kept values does not round them again.
    const f32 value_scale = IS_INTEGER<VALUE> || !isfinite(min_scale)
                                ? min_scale
                                : __uint_as_float((__float_as_uint(min_scale) + 0x7fffffu) & 0x7f800000u);
    const f32 inverse = 1.0f / value_scale;
    FOR_UNROLL(i, 32)
        transposed[quad_lane][swizzled(i, value_column(row))] =
            from_f32<VALUE>(IS_INTEGER<VALUE> ? rintf(x[i] * inverse) : x[i] * inverse);
    __syncthreads();
    FOR_UNROLL(run, 2) {
        const int piece = run * THREADS + threadIdx.x;
        ((uint4*)tile.values)[piece] = ((uint4*)transposed[piece / 256])[piece % 256];
    }
    if (threadIdx.x >= 32) return;
    load_quarter(means.value, 1.0f, x);
    const f32 largest_mean = __uint_as_float(__reduce_max_sync(~0u, amax_bits(x)));
    const u64 means_hash = hash_of(means);
    if (threadIdx.x == 0) {
        tile.header = {key_scale, value_scale, means_hash};
        tile.value_mean_scale = largest_mean / FP8_MAX;
    }
}

// The `rows` tokens of one extent, which go to `tiles` from `first_row` on.
struct Packing {
    Heads keys, values, key_scales, value_scales;
    PackedTile* tiles;
    int first_row, rows;
};

struct Packings {
    Packing at[EXTENTS];
};

// The grid is [any number of blocks, heads, extents], and a block takes every so many tiles, so that it estimates the means
// only once. With `keep`, a tile's other rows are requantised to its new scales; without, they have no set value.
// With several extents, the kernel would spill registers on sm_86 at two blocks per SM, so it is bounded for one.
extern "C" __global__ void __launch_bounds__(THREADS, EXTENTS == 1 ? 2 : 1)
    pack_kv(const __grid_constant__ Packings packings, int keep) {
    const Packing& own = packings.at[EXTENTS == 1 ? 0 : blockIdx.z];
    const Heads &keys = own.keys, &values = own.values, &key_scales = own.key_scales, &value_scales = own.value_scales;
    const int first_row = own.first_row, rows = own.rows;
    __shared__ Means estimated;
    // A tile's rows travel from memory while the means are found, or the previous tile is packed.
    auto prefetch = [&](int number) {
        const u32 thread = fresh_thread();
        const int source = number * 128 + thread / 4 - first_row;
        if (source < 0 || source >= rows) return;
        asm volatile("prefetch.global.L2 [%0];" : : "l"(keys.at<T>(source, blockIdx.y) + thread % 4 * 32));
        asm volatile("prefetch.global.L2 [%0];" : : "l"(values.at<T>(source, blockIdx.y) + thread % 4 * 32));
    };
    int number = first_row / 128 + blockIdx.x;
    if (EXTENTS > 1 && number * 128 >= first_row + rows) return;
    prefetch(number);
    estimate_means(keys, values, key_scales, value_scales, rows, estimated);
    for (; number * 128 < first_row + rows; number += gridDim.x) {
        prefetch(number + gridDim.x);
        pack_tile(keys, values, key_scales, value_scales, own.tiles[(i64)number * gridDim.y + blockIdx.y],
                  number * 128 - first_row, rows, keep, estimated);
    }
}

// An attention output is a weighted mean of values, so an FP8 scale that covers every value covers it. These two
// kernels raise `scale`, which starts at 0, to cover one extent.
INLINE void raise_scale(f32* scale, f32 min_scale) {
    if (threadIdx.x == 0) atomicMax((u32*)scale, __float_as_uint(min_scale) & 0x7fffffffu);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    output_scale_packed(const PackedTile* tiles, u64 count, f32* scale) {
    const PackedTile& tile = tiles[min(thread_index(), count - 1)];
    raise_scale(scale, block_amax(__float_as_uint(tile.header.value_scale + tile.value_mean_scale) & 0x7fffffffu));
}

// The grid is [runs of 128 rows, heads].
extern "C" __global__ void __launch_bounds__(THREADS) output_scale_bf16(Heads values, int rows, f32* scale) {
    f32 x[32];
    load_quarter(values.at<T>(min((int)(thread_index() / 4), rows - 1), blockIdx.y), 1.0f, x);
    raise_scale(scale, block_amax(amax_bits(x)) / FP8_MAX);
}

// The 8-bit KV format: int8 keys, and values in FP8 on Hopper and in int8 elsewhere. A tile holds 128 tokens of one
// head, with one scale for its keys and one for its values, in the very layout that the tensor cores read from shared
// memory. Tiles are stored by token, then by head. All-zero bytes are a tile of zeros.
//
// Keys, and the queries that meet them, are first multiplied by a Hadamard matrix. That leaves their dot products
// unchanged, and spreads an outlier channel over all channels, so that they quantise well to integers. In FP8, queries
// and keys would put an error of 3.7% on every score; in int8 it is about 1.2%. Values in int8 are rotated too.
//
// Trained networks' keys and values can share a mean that is far larger than their spread, and would take all of the
// bits. So a tile holds them less their means, as in SageAttention (arXiv 2410.02367). The tiles that are packed
// together have the same means, so attention seldom has to account for a change of them.

struct alignas(16) Means {
    // A mean is rotated if its rows are.
    bf16 key[128], value[128];
};

// What attention reads of every tile, besides its keys and values.
struct alignas(16) TileHeader {
    f32 key_scale, value_scale;
    // Tells this tile's means from any others. It is 0 for means of 0.
    u64 means_hash;
};

struct PackedTile {
    // [row][channel]
    u8 keys[128 * ROW_BYTES];
    // [channel][`value_column` of the row]
    u8 values[128 * ROW_BYTES];
    TileHeader header;
    Means means;
    // The FP8 scale that would cover the values' mean.
    f32 value_mean_scale;
    f32 padding[27];
};

// An 8-bit MMA wants its A fragments in another column order than its accumulators have. The values' rows are stored in
// that order, so that scores become the A operand of P · V with no shuffles.
INLINE u32 value_column(u32 row) { return (row & ~14) | (row & 6) << 1 | (row & 8) >> 2; }

// A quad of lanes holds a head, 32 channels to a lane.
template <class Element> INLINE void load_quarter(const Element* head, f32 scale, f32 (&to)[32]) {
    FOR_UNROLL(run, 4) {
        f32 values[8];
        load(head + threadIdx.x % 4 * 32 + 8 * run, values);
        FOR_UNROLL(i, 8) to[8 * run + i] = values[i] * scale;
    }
}

// The random sign and the factor of the transform below, applied to channel `i` of a quarter of a head. The signs keep a
// regular pattern, such as a constant, from gathering in one channel.
INLINE f32 signed_for_hadamard(f32 x, u32 quarter, u32 i) {
    const u32 signs = 0x9e3779b9u * (2 * quarter + 0x2545f491u);
    return __uint_as_float(__float_as_uint(x) ^ (signs << i & 0x80000000u)) * 0.08838834764831845f;
}

// The Walsh-Hadamard transform of the 128 values of a quad. It treats all bits of an index alike, so it holds for any
// way of dealing those bits between lanes and registers.
INLINE void butterflies(f32 (&x)[32]) {
    FOR_UNROLL(step, 5)
        FOR_UNROLL(i, 32)
            if (const int other = i | 1 << step; other != i) {
                const f32 sum = x[i] + x[other];
                x[other] = x[i] - x[other];
                x[i] = sum;
            }
    FOR_UNROLL(step, 2)
        FOR_UNROLL(i, 32)
            x[i] = __shfl_xor_sync(~0u, x[i], 1 << step) + (threadIdx.x >> step & 1 ? -x[i] : x[i]);
}

// A randomised Hadamard transform of a head.
INLINE void hadamard(f32 (&x)[32]) {
    FOR_UNROLL(i, 32) x[i] = signed_for_hadamard(x[i], threadIdx.x % 4, i);
    butterflies(x);
}

// The bits of the largest magnitude. Compared as integers, a NaN wins, and so is not lost.
INLINE u32 amax_bits(const f32 (&x)[32]) {
    u32 amax = 0;
    FOR_UNROLL(i, 32) amax = max(amax, __float_as_uint(x[i]) & 0x7fffffffu);
    return amax;
}

// Four integers packed as bytes, with saturation.
#define PACK_BYTES(name, type)                                                                   \
    INLINE u32 name(i32 a, i32 b, i32 c, i32 d) {                                                \
        u32 word;                                                                                \
        asm("{.reg .b32 high; cvt.pack.sat." type ".s32.b32 high, %4, %3, 0; cvt.pack.sat." type \
            ".s32.b32 %0, %2, %1, high;}"                                                        \
            : "=r"(word)                                                                         \
            : "r"(a), "r"(b), "r"(c), "r"(d));                                                   \
        return word;                                                                             \
    }
PACK_BYTES(pack_s8, "s8")
PACK_BYTES(pack_u8, "u8")

// Quantises this lane's quarter of a row to int8, into a swizzled tile.
INLINE void store_int8(const f32 (&x)[32], f32 scale, u8* tile, int row) {
    const f32 inverse = scale > 1e-30f ? __fdividef(1.0f, scale) : 0.0f;
    auto integer = [&](int i) { return __float2int_rn(x[i] * inverse); };
    auto word = [&](int i) { return pack_s8(integer(i), integer(i + 1), integer(i + 2), integer(i + 3)); };
    FOR_UNROLL(run, 2)
        *(uint4*)(tile + swizzled(row, threadIdx.x % 4 * 32 + 16 * run)) =
            make_uint4(word(16 * run), word(16 * run + 4), word(16 * run + 8), word(16 * run + 12));
}

// Rotates and quantises a query into a swizzled tile, and returns its scale. A quad calls it together.
template <class Element> INLINE f32 quantize_query(const Element* head, f32 factor, u8* tile, int row) {
    f32 x[32];
    load_quarter(head, factor, x);
    hadamard(x);
    u32 bits = amax_bits(x);
    FOR_UNROLL(step, 2) bits = max(bits, __shfl_xor_sync(~0u, bits, 1 << step));
    const f32 scale = __uint_as_float(bits) * (1.0f / 127.0f);
    store_int8(x, scale, tile, row);
    return scale;
}

// Puts `before` back into the running sums of two rows, and takes `after` out of them. A key mean adds one number to all
// of a row's scores, and a value mean adds `row_sum` times itself to the output. The rows are `row` and `row + 8` of the
// quantised `queries`.
INLINE void change_means(const Means& before, const Means& after, const u8* queries, u32 row, u32 quad_lane,
                         float2 query_scales_log2, f32 (&row_max)[2], const f32 (&row_sum)[2], f32 (&out)[64]) {
    auto difference = [](const bf16* these, const bf16* those) {
        const u32 a = *(const u32*)these, b = *(const u32*)those;
        return make_float2(__uint_as_float(a << 16) - __uint_as_float(b << 16),
                           __uint_as_float(a & 0xffff0000u) - __uint_as_float(b & 0xffff0000u));
    };
    f32 scores[2] = {};
    FOR_UNROLL(run, 4) {
        const u32 channel = 32 * run + 8 * quad_lane;
        f32 these[8], those[8];
        load(before.key + channel, these);
        load(after.key + channel, those);
        FOR_UNROLL(half, 2) {
            const uint2 query = *(const uint2*)(queries + swizzled(row + 8 * half, channel));
            FOR_UNROLL(i, 8)
                scores[half] += int8_to_f32(i < 4 ? query.x : query.y, i % 4) * (these[i] - those[i]);
        }
    }
    FOR_UNROLL(half, 2)
        row_max[half] += warp_sum<4>(scores[half]) * (half ? query_scales_log2.y : query_scales_log2.x);
    FOR_UNROLL(j, 16) {
        const float2 value = difference(before.value + 8 * j + 2 * quad_lane, after.value + 8 * j + 2 * quad_lane);
        FOR_UNROLL(i, 4) out[4 * j + i] += row_sum[i / 2] * (i % 2 ? value.y : value.x);
    }
}

// One lane's sixteen bytes of the means.
INLINE uint4& lane_share(Means& means, u32 thread) { return ((uint4*)&means)[thread % 32]; }

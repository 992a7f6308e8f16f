// The 8-bit KV format: int8 keys and FP8 values. A tile holds 128 tokens of one head, with one scale for its keys and
// one for its values, in the very layout that wgmma reads from shared memory. Tiles are stored by token, then by head.
// All-zero bytes are a tile of zeros.
//
// Keys, and the queries that meet them, are first multiplied by a Hadamard matrix. That leaves their dot products
// unchanged, and spreads an outlier channel over all channels, so that they quantise well to integers. In FP8, queries
// and keys would put an error of 3.7% on every score; in int8 it is about 1.2%.
//
// Trained networks' keys and values can share a mean that is far larger than their spread, and would take all of the
// bits. So a tile holds them less their means, as in SageAttention (arXiv 2410.02367). The tiles that are packed
// together have the same means, so attention seldom has to account for a change of them.

struct Means {
    // The keys' mean is rotated, as they are.
    bf16 key[128], value[128];
};

struct PackedTile {
    // [row][channel]
    u8 keys[128 * ROW_BYTES];
    // [channel][`value_column` of the row]
    fp8 values[128 * ROW_BYTES];
    // `value_mean_scale` is the FP8 scale that would cover the values' mean.
    f32 key_scale, value_scale, value_mean_scale, unused;
    Means means;
    f32 padding[28];
};

// FP8 wgmma wants its A fragments in another column order than its accumulators have. The values' rows are stored in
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

// A randomised Hadamard transform of a head. The random signs keep a regular pattern, such as a constant, from
// gathering in one channel.
INLINE void hadamard(f32 (&x)[32]) {
    const u32 signs = 0x9e3779b9u * (2 * (threadIdx.x % 4) + 0x2545f491u);
    FOR_UNROLL(i, 32)
        x[i] = __uint_as_float(__float_as_uint(x[i]) ^ (signs << i & 0x80000000u)) * 0.08838834764831845f;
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

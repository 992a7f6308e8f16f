// Keys and values in 8 bits. A tile holds 128 rows of one head, as the tensor cores read them from shared memory; tiles
// are stored by row, then by head. All zeros is a tile of zeros.
//
// Keys, like the queries that meet them, are turned by a Hadamard matrix, which spreads a large channel over all of them,
// and are then integers. In FP8 the two would put an error of 3.7% on every score; as integers it is about 1.2%.

struct PackedTile {
    // [row][channel]
    u8 keys[128 * ROW_BYTES];
    // [channel][`value_place` of the row]
    fp8 values[128 * ROW_BYTES];
    f32 key_scale, value_scale, unused[30];
};

// Rows are in the order in which a lane's scores become its operand of the next product, so that no lanes swap any.
INLINE u32 value_place(u32 row) { return (row & ~14) | (row & 6) << 1 | (row & 8) >> 2; }

// Four neighbouring lanes hold a head, 32 channels each.
template <class Element> INLINE void load_quarter(const Element* head, f32 scale, f32 (&to)[32]) {
    EACH(run, 4) {
        f32 values[8];
        load(head + threadIdx.x % 4 * 32 + 8 * run, values);
        EACH(i, 8) to[8 * run + i] = values[i] * scale;
    }
}

// It keeps dot products. The signs keep a regular pattern, such as a constant, from gathering in one channel.
INLINE void turn(f32 (&x)[32]) {
    const u32 signs = 0x9e3779b9u * (2 * (threadIdx.x % 4) + 0x2545f491u);
    EACH(i, 32) x[i] = __uint_as_float(__float_as_uint(x[i]) ^ (signs << i & 0x80000000u)) * 0.08838834764831845f;
    EACH(step, 5) EACH(i, 32) if (const int other = i | 1 << step; other != i) {
        const f32 sum = x[i] + x[other];
        x[other] = x[i] - x[other], x[i] = sum;
    }
    EACH(step, 2) EACH(i, 32) x[i] = __shfl_xor_sync(~0u, x[i], 1 << step) + (threadIdx.x >> step & 1 ? -x[i] : x[i]);
}

// The bits of the largest size. As integers, a NaN wins, and so is not lost.
INLINE u32 largest_bits(const f32 (&x)[32]) {
    u32 largest = 0;
    EACH(i, 32) largest = max(largest, __float_as_uint(x[i]) & 0x7fffffffu);
    return largest;
}

// Four integers as bytes, each held to the range of a byte.
#define PACK_BYTES(name, type)                                                                                          \
    INLINE u32 name(i32 a, i32 b, i32 c, i32 d) {                                                                       \
        u32 word;                                                                                                       \
        asm("{.reg .b32 high; cvt.pack.sat." type ".s32.b32 high, %4, %3, 0; cvt.pack.sat." type ".s32.b32 %0, %2, %1, high;}" \
            : "=r"(word) : "r"(a), "r"(b), "r"(c), "r"(d));                                                             \
        return word;                                                                                                    \
    }
PACK_BYTES(pack_signed, "s8")
PACK_BYTES(pack_unsigned, "u8")

// Writes this lane's quarter of a row of a swizzled tile.
INLINE void store_integers(const f32 (&x)[32], f32 scale, u8* tile, int row) {
    const f32 inverse = scale > 1e-30f ? __fdividef(1.0f, scale) : 0.0f;
    auto integer = [&](int i) { return __float2int_rn(x[i] * inverse); };
    auto word = [&](int i) { return pack_signed(integer(i), integer(i + 1), integer(i + 2), integer(i + 3)); };
    EACH(run, 2)
    *(uint4*)(tile + swizzled(row, threadIdx.x % 4 * 32 + 16 * run)) = make_uint4(word(16 * run), word(16 * run + 4), word(16 * run + 8), word(16 * run + 12));
}

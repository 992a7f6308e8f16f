// 4-bit weights: a sign and one of eight magnitudes, which follow from the FP8 scale of a group of 128 weights. A
// weight decodes to FP8 by byte permutes alone. `docs/packing.md` defines the format.

constexpr int GROUP = 128;
[[maybe_unused]] constexpr int GROUP_BYTES = GROUP / 2;

// The column of weight `index` in a group's 32-bit `word`. In this order, a lane's four words are its A fragments of
// four MMAs.
INLINE int column_in_group(int word, int index) { return word % 4 * 32 + index / 4 * 16 + word / 4 * 4 + index % 4; }

INLINE u32 permute_bytes(u32 low, u32 high, u32 selectors) {
    u32 bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
    return bytes;
}

// A lookup table of eight bytes, indexed by a weight's three magnitude bits.
struct Levels {
    u32 low, high;

    // The FP8 bits of a group's eight magnitudes, from those of its scale, which is the largest.
    static INLINE Levels of(u32 group_scale) {
        return {group_scale * 0x01010101u - 0x0c101623u, group_scale * 0x01010101u - 0x00030609u};
    }

    INLINE u32 magnitudes(u32 word, int half) const {
        return permute_bytes(low, high, (word & 0x77777777u) >> 16 * half);
    }

    // The first or the second four weights of a word.
    INLINE u32 weights(u32 word, int half) const {
        return magnitudes(word, half) | ((half ? word : word << 4) & 0x80808080u);
    }
};

// Weights in four bits. `docs/packing.md` defines the format, and `sdk/nn/src/ops/int4.rs` has the CPU twin.

constexpr int GROUP = 128;
[[maybe_unused]] constexpr int GROUP_BYTES = GROUP / 2;

// The column of weight `index` of a group's word. A lane's four words are then its operands of four products.
INLINE int column_in_group(int word, int index) { return word % 4 * 32 + index / 4 * 16 + word / 4 * 4 + index % 4; }

INLINE u32 pick_bytes(u32 low, u32 high, u32 picks) {
    u32 bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(picks));
    return bytes;
}

// Eight bytes, for a word's weights to choose from.
struct Levels {
    u32 low, high;

    // The FP8 codes of a group's sizes, from that of its largest.
    static INLINE Levels of(u32 top) { return {top * 0x01010101u - 0x0c101623u, top * 0x01010101u - 0x00030609u}; }

    INLINE u32 sizes(u32 word, int half) const { return pick_bytes(low, high, (word & 0x77777777u) >> 16 * half); }

    // The first or the second four weights of a word.
    INLINE u32 weights(u32 word, int half) const { return sizes(word, half) | ((half ? word : word << 4) & 0x80808080u); }
};

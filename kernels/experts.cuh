// What the kernels of a mixture of experts share. `sdk/nn/src/ops/moe/cuda.rs` launches them.
//
// Each choice of an expert by a token has a slot, and slots are sorted by expert.

// Consecutive slots of one expert. Every entry has the number of tiles in use; the others have no slots.
struct alignas(16) Tile {
    int expert, first, count, tiles;
};

// One matrix of each expert.
struct Matrices {
    // [experts, outputs, depth]; in four bits, [experts, groups, outputs, GROUP_BYTES].
    const u8* values;
    // In four bits: [experts, groups, outputs].
    const u8* tops;
    // [experts, outputs], or null.
    const f32* scales;
    i64 outputs, depth;

    INLINE f32 scale(int expert, int output) const { return scales ? scales[expert * outputs + min(output, (int)outputs - 1)] : 1.0f; }
};

// The types that the mixture-of-experts kernels share.
//
// Each (token, chosen expert) pair has a slot: a row of the experts' inputs and outputs. Slots are sorted by expert.

// Consecutive slots of one expert. The table of tiles is sized for the worst routing: every entry holds the number of
// `tiles` in use, and unused entries have no slots.
struct alignas(16) Tile {
    int expert, first, count, tiles;
};

// One weight matrix of every expert.
struct ExpertWeights {
    // [experts, outputs, depth]; for 4-bit weights, [experts, groups, outputs, GROUP_BYTES].
    const u8* values;
    // For 4-bit weights: [experts, groups, outputs].
    const u8* group_scales;
    // [experts, outputs], or null.
    const f32* scales;
    i64 outputs, depth;

    INLINE f32 scale(int expert, int output) const {
        return scales ? scales[expert * outputs + min(output, (int)outputs - 1)] : 1.0f;
    }
};

// The types that FloodDiffusion's kernels share. A row is one frame's token in one guidance pass of one stream.

[[maybe_unused]] constexpr int HEAD_SIZE = 128;
constexpr f32 EPSILON = 1e-6f;

struct Row {
    // The K/V tiles of the row's prompt or, in a pass without cross-attention, the constants that stand in for it.
    const T* text;
    // The prompt's length, which is 0 for padding before the visible frames; the noise level; the RoPE position; and
    // the row's index among all rows.
    u32 tokens, level, position, source;
};

INLINE f32 inverse_rms(f32 squares) { return rsqrtf(squares / WIDTH + EPSILON); }

// What FloodDiffusion's kernels share. `plugins/families/flood/src/pass` says how rows are laid out, and has the CPU twins.

[[maybe_unused]] constexpr int HEAD_SIZE = 128;
constexpr f32 EPSILON = 1e-6f;

struct Row {
    // Its prompt's tiles or, in a pass without cross-attention, its constants.
    const T* text;
    // Before the visible frames there are no tokens. The source is its place among all rows.
    u32 tokens, level, position, source;
};

INLINE f32 inverse_rms(f32 squares) { return rsqrtf(squares / WIDTH + EPSILON); }

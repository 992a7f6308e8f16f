// Tiles in shared memory have the 128-byte swizzle: a row's 16-byte chunks are permuted by its number, so that a column
// spans all banks.
constexpr int ROW_BYTES = 128;
INLINE u32 swizzled(u32 row, u32 byte) { return row * ROW_BYTES + (byte ^ row % 8 * 16); }

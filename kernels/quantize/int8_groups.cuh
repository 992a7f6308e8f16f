// Rotated INT8 with a scale for each group of a row. A group is one or two blocks of the rotation. A GEMM's or
// attention's epilogue can write that, because it holds whole groups, though never a whole row.

constexpr int HADAMARD_BLOCK = 128;
// Bit i of these words, from the first on, is set if column i of a block is negated before the Hadamard transform.
constexpr u32 HADAMARD_SIGNS[4] = {0x5cedc834, 0xf39cc060, 0x7f4a7c15, 0x9e3779b9};

// The signs of one lane of a quad. Bit j is that of its column 8 j + 2 lane, and bit 16 + j that of the next column.
__device__ constexpr u32 signs_of_lane(int lane) {
    u32 signs = 0;
    for (int bit = 0; bit < 32; bit++) {
        const int column = bit % 16 * 8 + 2 * lane + bit / 16;
        signs |= (HADAMARD_SIGNS[column / 32] >> column % 32 & 1) << bit;
    }
    return signs;
}

// Unlike `fmaxf` it keeps a NaN, which then reaches the scale. INT8 itself has none.
INLINE f32 max_or_nan(f32 a, f32 b) {
    f32 larger;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
    return larger;
}

// Rotates one block of a warp's 16 rows, less the factor 1 / sqrt(128). `runs[r]` is columns 16 r to 16 r + 15 in bf16,
// as the first operand of `mma_m16n8k16`. `x[r][t][2 h + e]` becomes column 16 r + 4 (lane % 4) + 2 t + e of row
// lane / 4 + 8 h, and `amax[h]` rises to the largest magnitude that this lane has of that row.
//
// Sylvester's matrix of order 128 is the Kronecker product of those of orders 4 and 32. The tensor cores multiply by
// the latter, which mixes the lanes of a quad, and two stages of butterflies within each lane do the rest.
INLINE void rotate_block(const u32 (&runs)[8][4], f32 (&x)[8][2][4], f32 (&amax)[2]) {
    constexpr u32 ONES = 0x3f803f80, SIGN_BITS = 0x80008000;
    constexpr u32 SIGNS_0 = signs_of_lane(0), SIGNS_1 = signs_of_lane(1), SIGNS_2 = signs_of_lane(2),
                  SIGNS_3 = signs_of_lane(3);
    const u32 thread = fresh_thread(), quad_lane = thread % 4, lane_row = thread % 32 / 4;
    const u32 signs = quad_lane == 0 ? SIGNS_0 : quad_lane == 1 ? SIGNS_1 : quad_lane == 2 ? SIGNS_2 : SIGNS_3;

    // The matrix of order 16 as two operands of 8 columns, ordered so that a lane gets four consecutive outputs.
    u32 matrix[2][2];
    FOR_UNROLL(t, 2)
        FOR_UNROLL(i, 2) {
            const u32 column = lane_row / 2 * 4 + 2 * t + lane_row % 2, row = 8 * i + 2 * quad_lane;
            matrix[t][i] = ONES ^ (__popc(column & row) % 2 * SIGN_BITS) ^ (column % 2 << 31);
        }

    FOR_UNROLL(pair, 4) {
        u32 a[2][4];
        FOR_UNROLL(r, 2)
            FOR_UNROLL(i, 4)
                a[r][i] = runs[2 * pair + r][i] ^ (signs << (15 - 4 * pair - 2 * r - i / 2) & SIGN_BITS);
        FOR_UNROLL(t, 2) {
            f32 first[4] = {};
            mma_m16n8k16(first, a[0], matrix[t][0], matrix[t][1]);
            FOR_UNROLL(r, 2) {
                FOR_UNROLL(i, 4) x[2 * pair + r][t][i] = first[i];
                mma_m16n8k16(x[2 * pair + r][t], a[1], matrix[t][0] ^ r * SIGN_BITS, matrix[t][1] ^ r * SIGN_BITS);
            }
        }
    }

    auto butterfly = [](f32& low, f32& high) {
        const f32 sum = low + high;
        high = low - high;
        low = sum;
    };
    FOR_UNROLL(r, 2)
        FOR_UNROLL(element, 8) {
            auto at = [&](int run) -> f32& { return x[r + run][element / 4][element % 4]; };
            FOR_UNROLL(i, 2) butterfly(at(4 * i), at(4 * i + 2));
            FOR_UNROLL(i, 2) {
                f32& largest = amax[element / 2 % 2];
                // The larger magnitude of their sum and their difference.
                largest = max_or_nan(largest, fabsf(at(2 * i)) + fabsf(at(2 * i + 4)));
                butterfly(at(2 * i), at(2 * i + 4));
            }
        }
}

// Rotates and quantises a group of COUNT `blocks`. For row lane / 4 + 8 h, `codes[b][r][h]` becomes the four
// bytes from column 16 r + 4 (lane % 4) of block b on, and `scales[h]` their scale.
template <int COUNT>
INLINE void quantize_group(const u32 (*blocks)[8][4], u32 (&codes)[COUNT][8][2], f32 (&scales)[2]) {
    // The least value keeps the gain of a row of zeros finite.
    f32 x[COUNT][8][2][4], amax[2] = {1e-27f, 1e-27f};
    FOR_UNROLL(b, COUNT) rotate_block(blocks[b], x[b], amax);
    FOR_UNROLL(h, 2) {
        FOR_UNROLL(step, 2) amax[h] = max_or_nan(amax[h], __shfl_xor_sync(~0u, amax[h], 1 << step));
        scales[h] = amax[h] * (0.08838834764831845f / 127.0f);
        const f32 gain = __fdividef(127.0f, amax[h]);
        FOR_UNROLL(b, COUNT)
            FOR_UNROLL(r, 8) {
                auto at = [&](int byte) { return x[b][r][byte / 2][2 * h + byte % 2] * gain; };
                codes[b][r][h] = pack_int8(at(0), at(1), at(2), at(3));
            }
    }
}

// The experts' weights on their way from global memory to the A operand of an MMA. They are of type W, or 4-bit with
// INT4.

// A lane's 32 weights from one row and GROUP columns, as they are stored. They are eight runs of four columns.
struct WeightFragment {
    static constexpr int PIECES = INT4 ? 1 : 2 * sizeof(W), RUNS = 8 / PIECES;
    u32 pieces[PIECES][4], group_scale;

    static INLINE int column(int run, int quad_lane) {
        return INT4 ? 16 * run + 4 * quad_lane : (run / RUNS * 4 + quad_lane) * 4 * RUNS + run % RUNS * 4;
    }

    INLINE void fetch(const ExpertWeights& experts, i64 expert, int output, int group, int quad_lane, u64 policy) {
        const i64 offset = (expert * (experts.depth / GROUP) + group) * experts.outputs + output;
        const W* row = (const W*)experts.values + (expert * experts.outputs + output) * experts.depth + group * GROUP;
        if (INT4) {
            load_streaming(experts.values + offset * GROUP_BYTES + 16 * quad_lane, policy, true, pieces[0]);
            group_scale = experts.group_scales[offset];
        } else FOR_UNROLL(piece, PIECES)
                load_streaming(row + column(piece * RUNS, quad_lane), policy, true, pieces[piece]);
    }

    // A run, as two pairs of bf16.
    INLINE void run_to_bf16(int run, u32& first, u32& second) const {
        const u32(&piece)[4] = pieces[run / RUNS];
        if (INT4) {
            // Looking up each byte of the bf16 value is quicker than widening its FP8 code.
            const Levels codes = Levels::of(group_scale);
            const Levels lows{codes.low << 4 & 0xf0f0f0f0u, codes.high << 4 & 0xf0f0f0f0u};
            const Levels highs{(codes.low >> 4 & 0x07070707u) + 0x3c3c3c3cu,
                               (codes.high >> 4 & 0x07070707u) + 0x3c3c3c3cu};
            const u32 low = lows.magnitudes(piece[run / 2], run % 2), high = highs.weights(piece[run / 2], run % 2);
            first = permute_bytes(low, high, 0x5140);
            second = permute_bytes(low, high, 0x7362);
        } else if (sizeof(W) == 1) {
            first = fp8_pair_to_bf16(piece[run % 4], 0);
            second = fp8_pair_to_bf16(piece[run % 4], 1);
        } else {
            first = piece[run % 2 * 2];
            second = piece[run % 2 * 2 + 1];
        }
    }
};

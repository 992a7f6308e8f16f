// The epilogue of a GEMM or a convolution, applied to its accumulators:
//
//     out (+)= (gelu(acc * row scale * column scale + bias) + addend) / out scale
//
// EPILOGUE has a bit for each part that is present. Only GEMMs have row scales and out scales, and their rows are x.
// GATED is SwiGLU: an output is silu(gate) * value, from two accumulators that are GATED_RUN columns apart.
//
// Only `hopper.cu` takes INT8 groups. With GROUP_SCALES, `row_scales` has one for each group of the input, which its main
// loop applies. With an INT8 output, it writes a scale for each group of that to `out_scales`. Groups have 128 columns, or
// 256 with WIDE_GROUPS for the input and WIDE_OUT_GROUPS for the output.

enum EpiloguePart {
    COLUMN_SCALES,
    ADD_BIAS,
    GELU,
    ADDEND,
    ACCUMULATE,
    ROW_SCALES,
    GATED,
    GROUP_SCALES,
    WIDE_GROUPS,
    WIDE_OUT_GROUPS
};
__device__ constexpr bool has(EpiloguePart part) { return EPILOGUE >> part & 1; }

[[maybe_unused]] constexpr int GATED_RUN = 8;
[[maybe_unused]] constexpr bool FP8_OUT = sizeof(OUT) == 1 && !IS_INTEGER<OUT>;

// INT8 products are summed exactly, in 32-bit integers.
template <class Operand> struct AccumulatorOf {
    typedef f32 Type;
};
template <> struct AccumulatorOf<i8> {
    typedef i32 Type;
};

// The accumulator column of an output column. With GATED, that of its gate.
INLINE int accumulator_column(int column) {
    return has(GATED) ? column / GATED_RUN * 2 * GATED_RUN + column % GATED_RUN : column;
}

struct Epilogue {
    const f32 *row_scales, *column_scales;
    f32* out_scales;
    const BIAS* bias;
    const OUT* addend;
    // By frame, y, x and column.
    i64 addend_strides[4];

    struct Pixel {
        f32 scale, inverse;
        const OUT* addend;
    };

    template <int COUNT> struct Columns {
        f32 scales[COUNT], biases[COUNT];
        i64 first, stride;

        INLINE f32 apply(f32 x, const Pixel& pixel, int i) const {
            if (has(ROW_SCALES)) x *= pixel.scale;
            if (has(COLUMN_SCALES)) x *= scales[i];
            if (has(ADD_BIAS)) x += biases[i];
            if (has(GELU))
                x = sizeof(OUT) == 4 ? x / (1.0f + expf(-x * (1.5957691216f + 0.0713548163f * x * x))) : gelu(x);
            if (has(ADDEND)) x += to_f32(pixel.addend[(first + i) * stride]);
            return FP8_OUT ? x * pixel.inverse : x;
        }
    };

    INLINE Pixel at(i64 frame, i64 y, i64 x) const {
        return {has(ROW_SCALES) ? row_scales[x] : 1.0f, FP8_OUT ? 1.0f / out_scales[x] : 1.0f,
                addend + frame * addend_strides[0] + y * addend_strides[1] + x * addend_strides[2]};
    }

    template <int COUNT> INLINE Columns<COUNT> columns(int first) const {
        Columns<COUNT> columns{{}, {}, first, addend_strides[3]};
        if (has(COLUMN_SCALES)) load(column_scales + first, columns.scales);
        if (has(ADD_BIAS)) load(bias + first, columns.biases);
        return columns;
    }

    INLINE void prefetch(int column, int x) const {
        auto fetch = [](const void* address) { asm volatile("prefetch.global.L1 [%0];" : : "l"(address)); };
        if (has(COLUMN_SCALES)) fetch(column_scales + column);
        if (has(ADD_BIAS)) fetch(bias + column);
        if (has(ROW_SCALES)) fetch(row_scales + x);
        if (FP8_OUT) fetch(out_scales + x);
    }
};

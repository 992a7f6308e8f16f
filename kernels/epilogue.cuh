// What follows the sums of a product or a convolution. `src/device/cuda/epilogue.rs` writes these words in this order.
//
//     out (+)= (gelu(sum * row scale * column scale + bias) + addend) / out scale
//
// EPILOGUE says which parts there are. Row scales and out scales belong to matrices, whose rows are x.
// With GATED, an output is silu(gate) * value, of two finished sums that are GATED_RUN columns apart.

enum Part { COLUMN_SCALES, ADD_BIAS, GELU, ADDEND, ACCUMULATE, ROW_SCALES, GATED };
__device__ constexpr bool has(Part part) { return EPILOGUE >> part & 1; }

[[maybe_unused]] constexpr int GATED_RUN = 8;

// The first sum of an output's column.
INLINE int sum_column(int column) { return has(GATED) ? column / GATED_RUN * 2 * GATED_RUN + column % GATED_RUN : column; }

struct Epilogue {
    const f32 *row_scales, *column_scales, *out_scales;
    const BIAS* bias;
    const OUT* addend;
    // By frame, y, x and column.
    i64 addend_strides[4];

    struct Point {
        f32 scale, inverse;
        const OUT* addend;
    };

    template <int COUNT> struct Columns {
        f32 scales[COUNT], biases[COUNT];
        i64 first, stride;

        INLINE f32 finish(f32 x, const Point& point, int i) const {
            if (has(ROW_SCALES)) x *= point.scale;
            if (has(COLUMN_SCALES)) x *= scales[i];
            if (has(ADD_BIAS)) x += biases[i];
            if (has(GELU)) x = sizeof(OUT) == 4 ? x / (1.0f + expf(-x * (1.5957691216f + 0.0713548163f * x * x))) : gelu(x);
            if (has(ADDEND)) x += widen(point.addend[(first + i) * stride]);
            return sizeof(OUT) == 1 ? x * point.inverse : x;
        }
    };

    INLINE Point at(i64 frame, i64 y, i64 x) const {
        return {has(ROW_SCALES) ? row_scales[x] : 1.0f, sizeof(OUT) == 1 ? 1.0f / out_scales[x] : 1.0f,
                addend + frame * addend_strides[0] + y * addend_strides[1] + x * addend_strides[2]};
    }

    template <int COUNT> INLINE Columns<COUNT> columns(int first) const {
        Columns<COUNT> columns{{}, {}, first, addend_strides[3]};
        if (has(COLUMN_SCALES)) load(column_scales + first, columns.scales);
        if (has(ADD_BIAS)) load(bias + first, columns.biases);
        return columns;
    }

    INLINE void prefetch(int column, int x) const {
        auto fetch = [](const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); };
        if (has(COLUMN_SCALES)) fetch(column_scales + column);
        if (has(ADD_BIAS)) fetch(bias + column);
        if (has(ROW_SCALES)) fetch(row_scales + x);
        if (sizeof(OUT) == 1) fetch(out_scales + x);
    }
};

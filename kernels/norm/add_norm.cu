// The residual add, norm, modulation, activation, RoPE and quantisation between two GEMMs or convolutions, fused
// into one pass:
//
//     sum = x + bias + gate * branch;    out = hadamard(rope(silu(normalize(sum) * scale + shift)))
//
// STAGES has a bit for each part that is present. An 8-bit output is multiplied by `gain` or, with ROW_SCALES, divided by
// a scale of its own row. A row of WIDTH elements stays in the registers of LANES threads, which access VECTOR elements
// at a time.
// check: -DX=bf16 -DBRANCH=bf16 -DOUT=bf16 -DWIDTH=3072 -DVECTOR=8 -DLANES=128 -DSTAGES=478 -DHEAD_SIZE=2
// check: -DX=bf16 -DBRANCH=bf16 -DOUT=bf16 -DWIDTH=3072 -DVECTOR=8 -DLANES=128 -DSTAGES=1192 -DHEAD_SIZE=128
// check: -DX=bf16 -DBRANCH=bf16 -DOUT=fp8 -DWIDTH=3072 -DVECTOR=8 -DLANES=128 -DSTAGES=2526 -DHEAD_SIZE=2
// check: -DX=bf16 -DBRANCH=bf16 -DOUT=i8 -DWIDTH=14336 -DVECTOR=8 -DLANES=512 -DSTAGES=6152 -DHEAD_SIZE=2
// check: -DX=f32 -DBRANCH=bf16 -DOUT=bf16 -DWIDTH=576 -DVECTOR=8 -DLANES=32 -DSTAGES=4264 -DHEAD_SIZE=2
// check: -DX=f32 -DBRANCH=bf16 -DOUT=f32 -DWIDTH=10 -DVECTOR=2 -DLANES=2 -DSTAGES=2031 -DHEAD_SIZE=2
// check: -DX=bf16 -DBRANCH=bf16 -DOUT=f32 -DWIDTH=3 -DVECTOR=1 -DLANES=1 -DSTAGES=9 -DHEAD_SIZE=2

enum Stage {
    BIAS,
    ADD,
    GATE,
    WRITE_OUT,
    LAYER_NORM,
    RMS_NORM,
    WRITE_SUM,
    SCALE,
    SHIFT,
    SILU,
    ROPE,
    ROW_SCALES,
    HADAMARD
};
__device__ constexpr bool has(Stage stage) { return STAGES >> stage & 1; }

constexpr int ROWS = LANES < 128 ? 128 / LANES : 1;
constexpr int ITEMS = (WIDTH / VECTOR + LANES - 1) / LANES;

// One f32 vector for each group of rows. A stride of 0 shares it among all.
struct Table {
    const f32* data;
    i64 stride;
};

// RoPE's cosines and sines, [frames or tokens of a frame, HEAD_SIZE / 2, 2].
struct Rope {
    const f32 *frame_angles, *spatial_angles;
    i64 frame_tokens, frame_channels, kept_channels;
};

INLINE f32 row_sum(f32 x) {
    x = warp_sum<(LANES < 32 ? LANES : 32)>(x);
    if constexpr (LANES > 32) {
        __shared__ f32 partial[ROWS][(LANES + 31) / 32];
        __syncthreads();
        if (threadIdx.x % 32 == 0) partial[threadIdx.y][threadIdx.x / 32] = x;
        __syncthreads();
        x = 0.0f;
#pragma unroll
        for (int warp = 0; warp < LANES / 32; warp++) x += partial[threadIdx.y][warp];
    }
    return x;
}

// The maximum of `x` and the sum of `y` over a row.
INLINE float2 row_max_and_sum(f32 x, f32 y) {
    float2 both = make_float2(warp_max<(LANES < 32 ? LANES : 32)>(x), warp_sum<(LANES < 32 ? LANES : 32)>(y));
    if constexpr (LANES > 32) {
        __shared__ float2 partial[ROWS][(LANES + 31) / 32];
        if (threadIdx.x % 32 == 0) partial[threadIdx.y][threadIdx.x / 32] = both;
        __syncthreads();
        both = {};
        FOR_UNROLL(warp, LANES / 32)
            both = make_float2(fmaxf(both.x, partial[threadIdx.y][warp].x), both.y + partial[threadIdx.y][warp].y);
    }
    return both;
}

// The rotation of `sdk/base/src/hadamard.rs`, less its factor: random signs, and then the fast Walsh-Hadamard transform
// of each HADAMARD_SIZE columns. A thread has eight consecutive columns, so three stages of butterflies stay in its
// registers, and the others exchange values with neighbouring lanes. The whole warp must call it.
constexpr int HADAMARD_SIZE = WIDTH % 128 == 0 ? 128 : 64;
INLINE void hadamard(f32 (&x)[VECTOR], u64 low_signs, u64 high_signs) {
    const int first = threadIdx.x * VECTOR % HADAMARD_SIZE;
    const u32 signs = (first < 64 ? low_signs : high_signs) >> first % 64;
    FOR_UNROLL(i, VECTOR) x[i] = __uint_as_float(__float_as_uint(x[i]) ^ (signs >> i << 31));
#pragma unroll
    for (int distance = 1; distance < VECTOR; distance *= 2) FOR_UNROLL(i, VECTOR)
            if (!(i & distance)) {
                const f32 a = x[i], b = x[i + distance];
                x[i] = a + b;
                x[i + distance] = a - b;
            }
#pragma unroll
    for (int lanes = 1; lanes < HADAMARD_SIZE / VECTOR; lanes *= 2) {
        const f32 own_sign = threadIdx.x & lanes ? -1.0f : 1.0f;
        FOR_UNROLL(i, VECTOR) x[i] = own_sign * x[i] + __shfl_xor_sync(~0u, x[i], lanes);
    }
}

// A row's scale. Rounding to INT8 would lose a NaN or an infinity, so the scale takes it on from the sum of squares.
template <class Float> INLINE f32 row_scale(Float, f32 amax, f32 squares) { return fp8_scale(amax); }
INLINE f32 row_scale(i8, f32 amax, f32 squares) { return fmaxf(amax / 127.0f, 1e-30f) + 0.0f * squares; }

#define FOR_ITEMS                                                                     \
    _Pragma("unroll") for (int item = 0, column = threadIdx.x * VECTOR; item < ITEMS; \
                           item++, column += LANES * VECTOR) if (WIDTH % (LANES * VECTOR) == 0 || column < WIDTH)
#define FOR_ELEMENTS _Pragma("unroll") for (int i = 0; i < VECTOR; i++)

extern "C" __global__ void __launch_bounds__(LANES* ROWS)
    add_norm(X* x, i64 x_stride, const BRANCH* branch, i64 branch_stride, OUT* out, i64 out_stride, u32 count,
             u32 group_rows, u32 first_row, Table bias, Table gate, Table scale, Table shift, Rope rope, f32 epsilon,
             f32 gain, f32* scales, f32* l2_norms, u64 low_signs, u64 high_signs) {
    // Rows go last to first, since the GEMM before leaves its last ones in L2, and the GEMM after starts with the first.
    // Threads beyond the last row repeat it without storing, so that every one reaches the barriers.
    const u32 requested = (gridDim.x - 1 - blockIdx.x) * ROWS + threadIdx.y;
    const u32 row = min(requested, count - 1);
    const u32 global_row = first_row + row;
    const u32 group = global_row / group_rows;
    const bool valid = requested < count;
    f32 value[ITEMS][VECTOR] = {}, term[VECTOR], factor[VECTOR];
    pdl_launch_dependents();
    pdl_wait();

    FOR_ITEMS {
        load(x + row * x_stride + column, value[item]);
        if (has(BIAS)) {
            load(bias.data + group * bias.stride + column, term);
            FOR_ELEMENTS value[item][i] += term[i];
        }
        if (has(ADD)) {
            load(branch + row * branch_stride + column, term);
            if (has(GATE)) load(gate.data + group * gate.stride + column, factor);
            FOR_ELEMENTS value[item][i] += has(GATE) ? factor[i] * term[i] : term[i];
        }
    }
    if (has(WRITE_SUM) && valid) FOR_ITEMS store(value[item], x + row * x_stride + column);
    if (!has(WRITE_OUT)) return;

    if (has(LAYER_NORM)) {
        f32 total = 0.0f;
        FOR_ITEMS
            FOR_ELEMENTS total += value[item][i];
        const f32 mean = row_sum(total) / WIDTH;
        FOR_ITEMS
            FOR_ELEMENTS value[item][i] -= mean;
    }
    f32 inverse_std = 1.0f;
    if (has(LAYER_NORM) || has(RMS_NORM)) {
        f32 squares = 0.0f;
        FOR_ITEMS
            FOR_ELEMENTS squares += value[item][i] * value[item][i];
        inverse_std = rsqrtf(row_sum(squares) / WIDTH + epsilon);
    }

    FOR_ITEMS {
        f32(&y)[VECTOR] = value[item];
        if (has(SCALE)) load(scale.data + group * scale.stride + column, factor);
        if (has(SHIFT)) load(shift.data + group * shift.stride + column, term);
        FOR_ELEMENTS {
            y[i] = y[i] * inverse_std * (has(SCALE) ? factor[i] : 1.0f) + (has(SHIFT) ? term[i] : 0.0f);
            if (has(SILU)) y[i] = silu(y[i]);
        }
        if constexpr (has(ROPE)) {
            const u32 frame = global_row / (u32)rope.frame_tokens, position = global_row % (u32)rope.frame_tokens;
            const int channel = column % HEAD_SIZE;
            load(rope.frame_angles + (u64)frame * HEAD_SIZE + channel, factor);
            load(rope.spatial_angles + (u64)position * HEAD_SIZE + channel, term);
#pragma unroll
            for (int i = 0; i + 1 < VECTOR; i += 2) {
                const bool by_frame = channel + i < (int)rope.frame_channels;
                const bool kept = channel + i < (int)rope.kept_channels;
                const f32 cosine = by_frame ? factor[i] : term[i], sine = by_frame ? factor[i + 1] : term[i + 1];
                const f32 a = kept ? y[i] : 0.0f, b = kept ? y[i + 1] : 0.0f;
                y[i] = a * cosine - b * sine;
                y[i + 1] = a * sine + b * cosine;
            }
        }
    }
    if constexpr (has(HADAMARD)) {
        static_assert(!has(HADAMARD) || (VECTOR == 8 && LANES * VECTOR % HADAMARD_SIZE == 0));
        FOR_UNROLL(item, ITEMS) {
            hadamard(value[item], low_signs, high_signs);
            FOR_ELEMENTS value[item][i] *= HADAMARD_SIZE == 128 ? 0.08838834764831845f : 0.125f;
        }
    }
    if (has(ROW_SCALES)) {
        f32 amax = 0.0f, squares = 0.0f;
        FOR_ITEMS
            FOR_ELEMENTS {
                amax = fmaxf(amax, fabsf(value[item][i]));
                squares += value[item][i] * value[item][i];
            }
        const float2 both = row_max_and_sum(amax, squares);
        const f32 own_scale = row_scale(OUT(), both.x, both.y);
        gain = 1.0f / own_scale;
        if (valid && threadIdx.x == 0) {
            scales[row] = own_scale;
            l2_norms[row] = sqrtf(both.y);
        }
    }
    if (valid) {
        FOR_ITEMS {
            if (sizeof(OUT) == 1) FOR_ELEMENTS value[item][i] *= gain;
            store(value[item], out + row * out_stride + column);
        }
    }
}

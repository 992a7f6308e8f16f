// GEMV: a GEMM of up to 16 bf16 rows with bf16, FP8 or INT8 weights, which is bound by reading the weights.
//
// A block computes 32 output columns, and its warps split K. Weights go from global memory straight into the MMA's A
// operand, with no shared memory or shuffle: a dot product may be summed in any order, so each lane takes 16
// consecutive bytes of a weight row, and the same range of K from each input row.
// check: -DT=bf16 -DOUT=bf16 -DBIAS=bf16 -DROW_TILES=1 -DWARPS=8 -DBUFFERS=1 -DEPILOGUE=64
// check: -DT=bf16 -DOUT=bf16 -DBIAS=bf16 -DROW_TILES=2 -DWARPS=16 -DBUFFERS=2 -DEPILOGUE=16
// check: -DT=fp8 -DOUT=bf16 -DBIAS=f32 -DROW_TILES=1 -DWARPS=8 -DBUFFERS=1 -DEPILOGUE=65
// check: -DT=fp8 -DOUT=f32 -DBIAS=f32 -DROW_TILES=2 -DWARPS=16 -DBUFFERS=1 -DEPILOGUE=3
// check: -DT=i8 -DOUT=bf16 -DBIAS=f32 -DROW_TILES=1 -DWARPS=8 -DBUFFERS=1 -DEPILOGUE=65

// A warp has BUFFERS sets of loads in flight, each of CHUNKS chunks of K.
constexpr int COLUMNS = 32;
constexpr int CHUNKS = 2;
constexpr int PIECE = 16 / sizeof(T);
constexpr int CHUNK = 4 * PIECE;
constexpr int PAIRS = PIECE / 2;
constexpr int STRIDE = WARPS * CHUNKS * CHUNK;

// Two neighbouring weights of a piece, in bf16. The first parameter selects the element type.
INLINE u32 pair_of(bf16, const u32 (&piece)[4], int pair) { return piece[pair % 4]; }
INLINE u32 pair_of(fp8, const u32 (&piece)[4], int pair) { return fp8_pair_to_bf16(piece[pair / 2], pair % 2); }
// A byte has at most seven bits, so the upper half of its f32 is its bf16.
INLINE u32 pair_of(i8, const u32 (&piece)[4], int pair) {
    auto widen = [&](int byte) { return __float_as_uint(int8_to_f32(piece[pair / 2], byte)); };
    return __byte_perm(widen(pair % 2 * 2), widen(pair % 2 * 2 + 1), 0x7632);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS)
    gemv(const bf16* a, i64 a_stride, const T* b, i64 b_stride, OUT* out, i64 out_stride, int rows, int outputs,
         int depth, Epilogue epilogue) {
    const int warp = threadIdx.x / 32;
    const int lane_row = threadIdx.x % 32 / 4;
    const int quad_lane = threadIdx.x % 4;
    const int first = blockIdx.x * COLUMNS;
    pdl_launch_dependents();
    const u64 policy = evict_first_policy();
    u32 weights[BUFFERS][CHUNKS][4][4];
    auto fetch = [&](int buffer, int start) {
        FOR_UNROLL(chunk, CHUNKS)
            FOR_UNROLL(i, 4) {
                const int k = start + chunk * CHUNK;
                load_streaming(b + min(first + 8 * i + lane_row, outputs - 1) * b_stride + k, policy, k < depth,
                               weights[buffer][chunk][i]);
            }
    };
    // Weights are constant, so they can load while the previous kernel finishes.
    const int first_k = warp * CHUNKS * CHUNK + quad_lane * PIECE;
    FOR_UNROLL(buffer, BUFFERS) fetch(buffer, first_k + buffer * STRIDE);
    pdl_wait();

    f32 acc[2][ROW_TILES][4] = {};
#pragma unroll 1
    for (int done = 0; done < depth; done += BUFFERS * STRIDE) {
        FOR_UNROLL(buffer, BUFFERS) {
            const int start = first_k + done + buffer * STRIDE;
            Vector<u32, PAIRS> inputs[CHUNKS][ROW_TILES] = {};
            FOR_UNROLL(chunk, CHUNKS)
                FOR_UNROLL(tile, ROW_TILES) {
                    const int k = start + chunk * CHUNK, row = 8 * tile + lane_row;
                    if (k < depth && row < rows)
                        inputs[chunk][tile] = *(const Vector<u32, PAIRS>*)(a + row * a_stride + k);
                }
            if (start - quad_lane * PIECE >= depth) break;
            FOR_UNROLL(chunk, CHUNKS)
                FOR_UNROLL(step, PAIRS / 2)
                    FOR_UNROLL(half, 2) {
                        u32 a_fragment[4];
                        FOR_UNROLL(i, 4)
                            a_fragment[i] = pair_of(T(), weights[buffer][chunk][2 * half + i % 2], 2 * step + i / 2);
                        FOR_UNROLL(tile, ROW_TILES)
                            mma_m16n8k16(acc[half][tile], a_fragment, inputs[chunk][tile].at[2 * step],
                                         inputs[chunk][tile].at[2 * step + 1]);
                    }
            fetch(buffer, start + BUFFERS * STRIDE);
        }
    }

    __shared__ f32 warp_acc[WARPS][8 * ROW_TILES][COLUMNS + 4];
    FOR_UNROLL(half, 2)
        FOR_UNROLL(tile, ROW_TILES)
            FOR_UNROLL(i, 4)
                warp_acc[warp][8 * tile + 2 * quad_lane + i % 2][16 * half + i / 2 * 8 + lane_row] = acc[half][tile][i];
    __syncthreads();
    constexpr int OUT_COLUMNS = has(GATED) ? COLUMNS / 2 : COLUMNS;
    for (int index = threadIdx.x; index < rows * OUT_COLUMNS; index += 32 * WARPS) {
        const int row = index / OUT_COLUMNS, column = accumulator_column(index % OUT_COLUMNS);
        if (first + column >= outputs) continue;
        auto apply = [&](int column) {
            f32 sum = 0.0f;
            FOR_UNROLL(other, WARPS) sum += warp_acc[other][row][column];
            return epilogue.columns<1>(first + column).apply(sum, epilogue.at(0, 0, row), 0);
        };
        OUT& target = out[row * out_stride + blockIdx.x * OUT_COLUMNS + index % OUT_COLUMNS];
        const f32 value = has(GATED) ? silu(apply(column)) * apply(column + GATED_RUN) : apply(column);
        target = from_f32<OUT>(has(ACCUMULATE) ? to_f32(target) + value : value);
    }
}

// A product of up to 16 bf16 rows with bf16 or FP8 weights, which takes as long as reading the weights does.
//
// A block makes 32 columns, and its warps share out the depth. Weights go from memory straight into the tensor cores'
// left operand: a sum's order is free, so each lane takes 16 bytes of a row as they lie, and the same part of each input.
// needs: streaming.cuh
// needs: epilogue.cuh
// check: -DT=bf16 -DOUT=bf16 -DBIAS=bf16 -DROW_TILES=1 -DWARPS=8 -DBUFFERS=1 -DEPILOGUE=64
// check: -DT=bf16 -DOUT=bf16 -DBIAS=bf16 -DROW_TILES=2 -DWARPS=16 -DBUFFERS=2 -DEPILOGUE=16
// check: -DT=fp8 -DOUT=bf16 -DBIAS=f32 -DROW_TILES=1 -DWARPS=8 -DBUFFERS=1 -DEPILOGUE=65
// check: -DT=fp8 -DOUT=f32 -DBIAS=f32 -DROW_TILES=2 -DWARPS=16 -DBUFFERS=2 -DEPILOGUE=3

// A warp has BUFFERS sets of loads in flight, each of CHUNKS chunks of the depth.
constexpr int COLUMNS = 32, CHUNKS = 2, PIECE = 16 / sizeof(T), CHUNK = 4 * PIECE, PAIRS = PIECE / 2, STRIDE = WARPS * CHUNKS * CHUNK;

// Two neighbouring weights of a piece, in bf16.
INLINE u32 pair_of(const u32 (&piece)[4], int pair) { return sizeof(T) == 2 ? piece[pair % 4] : widen_pair(piece[pair / 2], pair % 2); }

extern "C" __global__ void __launch_bounds__(32 * WARPS)
few_rows(const bf16* a, i64 a_stride, const T* b, i64 b_stride, OUT* out, i64 out_stride, int rows, int outputs, int depth, Epilogue epilogue) {
    const int warp = threadIdx.x / 32, line = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4, first = blockIdx.x * COLUMNS;
    let_next_start();
    const u64 policy = read_once_policy();
    u32 weights[BUFFERS][CHUNKS][4][4];
    auto fetch = [&](int buffer, int start) {
        EACH(chunk, CHUNKS) EACH(i, 4) {
            const int k = start + chunk * CHUNK;
            stream(b + min(first + 8 * i + line, outputs - 1) * b_stride + k, policy, k < depth, weights[buffer][chunk][i]);
        }
    };
    // The memory bus would be idle while the kernels before this one finish.
    const int own = warp * CHUNKS * CHUNK + quarter * PIECE;
    EACH(buffer, BUFFERS) fetch(buffer, own + buffer * STRIDE);
    await_previous();

    f32 sums[2][ROW_TILES][4] = {};
#pragma unroll 1
    for (int done = 0; done < depth; done += BUFFERS * STRIDE) EACH(buffer, BUFFERS) {
        const int start = own + done + buffer * STRIDE;
        Pack<u32, PAIRS> inputs[CHUNKS][ROW_TILES] = {};
        EACH(chunk, CHUNKS) EACH(tile, ROW_TILES) {
            const int k = start + chunk * CHUNK, row = 8 * tile + line;
            if (k < depth && row < rows) inputs[chunk][tile] = *(const Pack<u32, PAIRS>*)(a + row * a_stride + k);
        }
        if (start - quarter * PIECE >= depth) break;
        EACH(chunk, CHUNKS) EACH(step, PAIRS / 2) EACH(half, 2) {
            u32 left[4];
            EACH(i, 4) left[i] = pair_of(weights[buffer][chunk][2 * half + i % 2], 2 * step + i / 2);
            EACH(tile, ROW_TILES) multiply_add(sums[half][tile], left, inputs[chunk][tile].at[2 * step], inputs[chunk][tile].at[2 * step + 1]);
        }
        fetch(buffer, start + BUFFERS * STRIDE);
    }

    __shared__ f32 shares[WARPS][8 * ROW_TILES][COLUMNS + 4];
    EACH(half, 2) EACH(tile, ROW_TILES) EACH(i, 4) shares[warp][8 * tile + 2 * quarter + i % 2][16 * half + i / 2 * 8 + line] = sums[half][tile][i];
    __syncthreads();
    constexpr int WRITTEN = has(GATED) ? COLUMNS / 2 : COLUMNS;
    for (int index = threadIdx.x; index < rows * WRITTEN; index += 32 * WARPS) {
        const int row = index / WRITTEN, column = sum_column(index % WRITTEN);
        if (first + column >= outputs) continue;
        auto finish = [&](int column) {
            f32 sum = 0.0f;
            EACH(other, WARPS) sum += shares[other][row][column];
            return epilogue.columns<1>(first + column).finish(sum, epilogue.at(0, 0, row), 0);
        };
        OUT& place = out[row * out_stride + blockIdx.x * WRITTEN + index % WRITTEN];
        const f32 value = has(GATED) ? silu(finish(column)) * finish(column + GATED_RUN) : finish(column);
        place = narrow<OUT>(has(ACCUMULATE) ? widen(place) + value : value);
    }
}

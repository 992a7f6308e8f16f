// The experts' grouped GEMM for few tokens. Activations are of type T, and weights of type W, or 4-bit with INT4. GATED is
// SwiGLU: weight rows come in runs of eight gates and then their eight values.
// check: -DT=bf16 -DW=fp8 -DINT4=1 -DGATED=1 -DROW_TILES=1
// check: -DT=bf16 -DW=fp8 -DINT4=0 -DGATED=0 -DROW_TILES=4
// check: -DT=bf16 -DW=bf16 -DINT4=0 -DGATED=1 -DROW_TILES=4
// check: -DT=f32 -DW=f32 -DINT4=0 -DGATED=0 -DROW_TILES=1

constexpr int COLUMNS = 32, WARPS = 8, OUT_COLUMNS = GATED ? COLUMNS / 2 : COLUMNS;

// Four weights from column `k` on, without their row's scale.
INLINE void load_four(const ExpertWeights& experts, i64 expert, int output, int k, f32 (&to)[4]) {
    if (!INT4) return load((const W*)experts.values + (expert * experts.outputs + output) * experts.depth + k, to);
    const i64 group = (expert * (experts.depth / GROUP) + k / GROUP) * experts.outputs + output;
    const u32 word = ((const u32*)experts.values)[16 * group + k % 16 / 4 * 4 + k % GROUP / 32];
    const u32 codes = Levels::of(experts.group_scales[group]).weights(word, k % 32 / 16);
    FOR_UNROLL(i, 4) to[i] = to_f32(fp8{(u8)(codes >> 8 * i)});
}

// Dequantises weights to dense bf16, without their row scales. A block takes a row.
extern "C" __global__ void moe_dequantize(ExpertWeights experts, bf16* out) {
    for (int k = 4 * threadIdx.x; k < experts.depth; k += 4 * blockDim.x) {
        f32 weights[4];
        load_four(experts, blockIdx.y, blockIdx.x, k, weights);
        store(weights, out + (blockIdx.y * experts.outputs + blockIdx.x) * experts.depth + k);
    }
}

// The epilogue: a block scales and stores COLUMNS columns of a tile. `sum(row, column)` gives an accumulator.
template <class Sum> INLINE void store_tile(const Tile& tile, const ExpertWeights& experts, T* out, Sum sum) {
    const int first = blockIdx.y * COLUMNS;
    for (int index = threadIdx.x; index < tile.count * OUT_COLUMNS; index += 32 * WARPS) {
        const int row = index / OUT_COLUMNS;
        const int out_column = index % OUT_COLUMNS;
        const int column = GATED ? out_column / 8 * 16 + out_column % 8 : out_column;
        if (first + column >= experts.outputs) continue;
        auto scaled = [&](int column) { return sum(row, column) * experts.scale(tile.expert, first + column); };
        out[(tile.first + row) * (experts.outputs >> GATED) + blockIdx.y * OUT_COLUMNS + out_column] =
            from_f32<T>(GATED ? silu(scaled(column)) * scaled(column + 8) : scaled(column));
    }
}

// Without tensor cores, for any type and depth. A slot's input is its row of `x`, or the row that `sources` names.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
    grouped_gemm_naive(const T* x, const u32* sources, const Tile* tiles, ExpertWeights experts, T* out) {
    pdl_wait();
    const Tile tile = tiles[blockIdx.x];
    store_tile(tile, experts, out, [&](int row, int column) {
        const T* input = x + (sources ? sources[tile.first + row] : tile.first + row) * experts.depth;
        f32 acc[4] = {}, inputs[4], weights[4];
        for (int k = 0; k < experts.depth; k += 4) {
            load(input + k, inputs);
            load_four(experts, tile.expert, blockIdx.y * COLUMNS + column, k, weights);
            FOR_UNROLL(i, 4) acc[i] += inputs[i] * weights[i];
        }
        return acc[0] + acc[1] + (acc[2] + acc[3]);
    });
}

// On the tensor cores, for bf16 and a depth of whole groups. As in `gemv.cu`, weights stream from global memory into
// the A operand, and warps split K. A tile has up to 8 ROW_TILES slots.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
    grouped_gemm_mma(const T* x, const u32* sources, const Tile* tiles, ExpertWeights experts, T* out) {
    const int warp = threadIdx.x / 32, lane_row = threadIdx.x % 32 / 4, quad_lane = threadIdx.x % 4;
    pdl_launch_dependents();
    pdl_wait();
    const Tile tile = tiles[blockIdx.x];
    if (tile.count == 0) return;
    const T* inputs[ROW_TILES];
    FOR_UNROLL(part, ROW_TILES) {
        const int slot = tile.first + min(8 * part + lane_row, tile.count - 1);
        inputs[part] = x + (sources ? sources[slot] : slot) * experts.depth;
    }
    const u64 policy = evict_first_policy();
    f32 acc[2][ROW_TILES][4] = {};
    for (int group = warp; group < experts.depth / GROUP; group += WARPS) {
        WeightFragment fragments[4];
        FOR_UNROLL(i, 4)
            fragments[i].fetch(experts, tile.expert,
                               min((int)blockIdx.y * COLUMNS + 8 * i + lane_row, (int)experts.outputs - 1), group,
                               quad_lane, policy);
        FOR_UNROLL(run, 8) {
            u32 a_fragment[2][4];
            FOR_UNROLL(i, 4)
                fragments[i].run_to_bf16(run, a_fragment[i / 2][i % 2], a_fragment[i / 2][2 + i % 2]);
            FOR_UNROLL(part, ROW_TILES) {
                const uint2 b_fragment =
                    *(const uint2*)(inputs[part] + group * GROUP + WeightFragment::column(run, quad_lane));
                FOR_UNROLL(half, 2)
                    mma_m16n8k16(acc[half][part], a_fragment[half], b_fragment.x, b_fragment.y);
            }
        }
    }
    __shared__ f32 warp_acc[WARPS][8 * ROW_TILES][COLUMNS + 4];
    FOR_UNROLL(half, 2)
        FOR_UNROLL(part, ROW_TILES)
            FOR_UNROLL(i, 4)
                warp_acc[warp][8 * part + 2 * quad_lane + i % 2][16 * half + i / 2 * 8 + lane_row] = acc[half][part][i];
    __syncthreads();
    store_tile(tile, experts, out, [&](int row, int column) {
        f32 sum = 0.0f;
        FOR_UNROLL(other, WARPS) sum += warp_acc[other][row][column];
        return sum;
    });
}

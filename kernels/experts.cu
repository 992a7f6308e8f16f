// Each expert's product with its slots, on any GPU. Activations are T, and weights W, or four bits with FOUR_BITS.
// With GATED, rows of weights come in runs of eight, gates and then their values.
// needs: streaming.cuh
// needs: four_bits.cuh
// needs: experts.cuh
// check: -DT=bf16 -DW=fp8 -DFOUR_BITS=1 -DGATED=1 -DROW_TILES=1
// check: -DT=bf16 -DW=fp8 -DFOUR_BITS=0 -DGATED=0 -DROW_TILES=4
// check: -DT=bf16 -DW=bf16 -DFOUR_BITS=0 -DGATED=1 -DROW_TILES=4
// check: -DT=f32 -DW=f32 -DFOUR_BITS=0 -DGATED=0 -DROW_TILES=1

constexpr int COLUMNS = 32, WARPS = 8, WRITTEN = GATED ? COLUMNS / 2 : COLUMNS;

// Four weights from column `k` on, without their row's scale.
INLINE void load_four(const Matrices& matrices, i64 expert, int output, int k, f32 (&to)[4]) {
    if (!FOUR_BITS) return load((const W*)matrices.values + (expert * matrices.outputs + output) * matrices.depth + k, to);
    const i64 group = (expert * (matrices.depth / GROUP) + k / GROUP) * matrices.outputs + output;
    const u32 word = ((const u32*)matrices.values)[16 * group + k % 16 / 4 * 4 + k % GROUP / 32];
    const u32 codes = Levels::of(matrices.tops[group]).weights(word, k % 32 / 16);
    EACH(i, 4) to[i] = widen(fp8{(u8)(codes >> 8 * i)});
}

// To dense bf16, without the scales. A block takes a row.
extern "C" __global__ void expand(Matrices matrices, bf16* out) {
    for (int k = 4 * threadIdx.x; k < matrices.depth; k += 4 * blockDim.x) {
        f32 weights[4];
        load_four(matrices, blockIdx.y, blockIdx.x, k, weights);
        store(weights, out + (blockIdx.y * matrices.outputs + blockIdx.x) * matrices.depth + k);
    }
}

// A block writes COLUMNS columns of a tile. `sum` takes a row of the tile and one of those columns.
template <class Sum> INLINE void write_tile(const Tile& tile, const Matrices& matrices, T* out, Sum sum) {
    const int first = blockIdx.y * COLUMNS;
    for (int index = threadIdx.x; index < tile.count * WRITTEN; index += 32 * WARPS) {
        const int row = index / WRITTEN, written = index % WRITTEN, column = GATED ? written / 8 * 16 + written % 8 : written;
        if (first + column >= matrices.outputs) continue;
        auto scaled = [&](int column) { return sum(row, column) * matrices.scale(tile.expert, first + column); };
        out[(tile.first + row) * (matrices.outputs >> GATED) + blockIdx.y * WRITTEN + written] =
            narrow<T>(GATED ? silu(scaled(column)) * scaled(column + 8) : scaled(column));
    }
}

// For any type and depth. A slot's input is its row of `x`, or the one that `sources` names.
extern "C" __global__ void __launch_bounds__(32 * WARPS) plain(const T* x, const u32* sources, const Tile* tiles, Matrices matrices, T* out) {
    await_previous();
    const Tile tile = tiles[blockIdx.x];
    write_tile(tile, matrices, out, [&](int row, int column) {
        const T* input = x + (sources ? sources[tile.first + row] : tile.first + row) * matrices.depth;
        f32 sums[4] = {}, inputs[4], weights[4];
        for (int k = 0; k < matrices.depth; k += 4) {
            load(input + k, inputs), load_four(matrices, tile.expert, blockIdx.y * COLUMNS + column, k, weights);
            EACH(i, 4) sums[i] += inputs[i] * weights[i];
        }
        return sums[0] + sums[1] + (sums[2] + sums[3]);
    });
}

// A lane's 32 weights of one row and GROUP columns, as they lie in memory. They are eight runs of four columns.
struct Held {
    static constexpr int PIECES = FOUR_BITS ? 1 : 2 * sizeof(W), RUNS = 8 / PIECES;
    u32 pieces[PIECES][4], top;

    static INLINE int column(int run, int quarter) { return FOUR_BITS ? 16 * run + 4 * quarter : (run / RUNS * 4 + quarter) * 4 * RUNS + run % RUNS * 4; }

    INLINE void fetch(const Matrices& matrices, i64 expert, int output, int group, int quarter, u64 policy) {
        const i64 place = (expert * (matrices.depth / GROUP) + group) * matrices.outputs + output;
        const W* row = (const W*)matrices.values + (expert * matrices.outputs + output) * matrices.depth + group * GROUP;
        if (FOUR_BITS) stream(matrices.values + place * GROUP_BYTES + 16 * quarter, policy, true, pieces[0]), top = matrices.tops[place];
        else EACH(piece, PIECES) stream(row + column(piece * RUNS, quarter), policy, true, pieces[piece]);
    }

    // A run, as two pairs of bf16.
    INLINE void widen_run(int run, u32& first, u32& second) const {
        const u32(&piece)[4] = pieces[run / RUNS];
        if (FOUR_BITS) {
            // Looking up each byte of the bf16 value is quicker than widening its FP8 code.
            const Levels codes = Levels::of(top), lows{codes.low << 4 & 0xf0f0f0f0u, codes.high << 4 & 0xf0f0f0f0u};
            const Levels highs{(codes.low >> 4 & 0x07070707u) + 0x3c3c3c3cu, (codes.high >> 4 & 0x07070707u) + 0x3c3c3c3cu};
            const u32 low = lows.sizes(piece[run / 2], run % 2), high = highs.weights(piece[run / 2], run % 2);
            first = pick_bytes(low, high, 0x5140), second = pick_bytes(low, high, 0x7362);
        } else if (sizeof(W) == 1) {
            first = widen_pair(piece[run % 4], 0), second = widen_pair(piece[run % 4], 1);
        } else {
            first = piece[run % 2 * 2], second = piece[run % 2 * 2 + 1];
        }
    }
};

// As `plain`, for bf16 and whole groups, on the tensor cores. A tile has up to 8 ROW_TILES slots, and warps share out the depth.
extern "C" __global__ void __launch_bounds__(32 * WARPS) streamed(const T* x, const u32* sources, const Tile* tiles, Matrices matrices, T* out) {
    const int warp = threadIdx.x / 32, line = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
    let_next_start();
    await_previous();
    const Tile tile = tiles[blockIdx.x];
    if (tile.count == 0) return;
    const T* inputs[ROW_TILES];
    EACH(part, ROW_TILES) {
        const int slot = tile.first + min(8 * part + line, tile.count - 1);
        inputs[part] = x + (sources ? sources[slot] : slot) * matrices.depth;
    }
    const u64 policy = read_once_policy();
    f32 sums[2][ROW_TILES][4] = {};
    for (int group = warp; group < matrices.depth / GROUP; group += WARPS) {
        Held held[4];
        EACH(i, 4) held[i].fetch(matrices, tile.expert, min((int)blockIdx.y * COLUMNS + 8 * i + line, (int)matrices.outputs - 1), group, quarter, policy);
        EACH(run, 8) {
            u32 left[2][4];
            EACH(i, 4) held[i].widen_run(run, left[i / 2][i % 2], left[i / 2][2 + i % 2]);
            EACH(part, ROW_TILES) {
                const uint2 right = *(const uint2*)(inputs[part] + group * GROUP + Held::column(run, quarter));
                EACH(half, 2) multiply_add(sums[half][part], left[half], right.x, right.y);
            }
        }
    }
    __shared__ f32 shares[WARPS][8 * ROW_TILES][COLUMNS + 4];
    EACH(half, 2) EACH(part, ROW_TILES) EACH(i, 4) shares[warp][8 * part + 2 * quarter + i % 2][16 * half + i / 2 * 8 + line] = sums[half][part][i];
    __syncthreads();
    write_tile(tile, matrices, out, [&](int row, int column) {
        f32 sum = 0.0f;
        EACH(other, WARPS) sum += shares[other][row][column];
        return sum;
    });
}

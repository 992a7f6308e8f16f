// GEMM and implicit-GEMM convolution on sm_80 and later, in INT8 or bf16. A GEMM runs as a 1 × 1 convolution of an image
// with one row.
//
// A block of eight warps computes TILE_PIXELS consecutive pixels of one frame by TILE_COLUMNS outputs. `cp.async` fills a
// ring of STAGES buffers, each with 64 bytes of K. A warp loads its fragments for the next 32 bytes while it multiplies
// the present ones, so the one barrier of a stage falls between its two halves.
//
// An MMA leaves a lane two neighbouring columns of every eight. So the weights' rows are permuted on their way into
// shared memory, and a lane ends with runs of eight outputs, which it stores 16 bytes at a time.
//
// With WINOGRAD, a tile sums the four products of Winograd's F(2, 3) into two frames, as `hopper.cu` does.
// shared: STAGES * STAGE_BYTES
// check: -DT=i8 -DOUT=bf16 -DBIAS=f32 -DTILE_COLUMNS={gemm_columns} -DSTAGES={gemm_stages} -DTAPS_Y=1 -DTAPS_X=1 -DWINOGRAD=0 -DVECTOR=8 -DEPILOGUE=39
// check: -DT=i8 -DOUT=bf16 -DBIAS=f32 -DTILE_COLUMNS=128 -DSTAGES={gemm_stages} -DTAPS_Y=3 -DTAPS_X=3 -DWINOGRAD=1 -DVECTOR=8 -DEPILOGUE=19
// check: -DT=bf16 -DOUT=bf16 -DBIAS=f32 -DTILE_COLUMNS=32 -DSTAGES={gemm_stages} -DTAPS_Y=3 -DTAPS_X=3 -DWINOGRAD=0 -DVECTOR=1 -DEPILOGUE=10

constexpr int MAX_FRAMES = 8, THREADS = 256, TILE_PIXELS = 128, ROW_BYTES = 64, TAPS = TAPS_Y * TAPS_X;
constexpr int WARPS_ACROSS = TILE_COLUMNS < 128 ? 1 : 4;
constexpr int WARP_PIXELS = TILE_PIXELS * WARPS_ACROSS / 8, WARP_COLUMNS = TILE_COLUMNS / WARPS_ACROSS;
constexpr int ROW_TILES = WARP_PIXELS / 16, COLUMN_TILES = WARP_COLUMNS / 8;
constexpr int WEIGHTS_AT = TILE_PIXELS * ROW_BYTES, STAGE_BYTES = WEIGHTS_AT + TILE_COLUMNS * ROW_BYTES;
// Each pass of the block's threads copies this many rows.
constexpr int PASS_ROWS = THREADS * 16 / ROW_BYTES;
constexpr int PIXEL_PASSES = TILE_PIXELS / PASS_ROWS, WEIGHT_PASSES = (TILE_COLUMNS + PASS_ROWS - 1) / PASS_ROWS;
// The consecutive columns of a lane. With GATED, they are a run of gates and the run of their values.
constexpr int RUN = has(GATED) ? 2 * GATED_RUN : 8;

typedef AccumulatorOf<T>::Type Accumulator;
typedef Accumulator Accumulators[ROW_TILES][COLUMN_TILES][4];

struct Problem {
    const u8* frames[MAX_FRAMES];
    const u8* weights;
    OUT* out;
    // By frame, y and x.
    i64 out_strides[3];
    // The bytes from one pixel to the next, from one output's weights to the next, and of one pixel's channels.
    int pixel_bytes, weight_bytes, depth_bytes;
    int in_height, in_width, height, width, outputs, taps_t, pad_y, pad_x;
    // Tile rasterisation: this many pixel tiles are run against all output columns before the next ones, so that both
    // operands stay in L2.
    int band;
};

// A row's 16-byte chunks are permuted by its number, so that the eight rows of an `ldmatrix` span all banks.
INLINE u32 swizzled(u32 row, u32 chunk) { return row * ROW_BYTES + (chunk ^ row / 2 % 4) * 16; }

// The tile's column that a row of the weights in shared memory holds.
INLINE int permuted(int row) {
    const int within = row % (4 * RUN);
    return row - within + within % 8 / 2 * RUN + within / 8 * 2 + within % 2;
}

// Walks K, which is taps in time, then channels, then taps in space. Neighbouring taps read mostly the same pixels.
struct Loader {
    const Problem& problem;
    int frame, t = 0, channel_byte = 0, tap = 0;
    int pixel_offsets[PIXEL_PASSES], weight_offsets[WEIGHT_PASSES];
    // A bit for each tap that falls inside the frame.
    u32 inside[PIXEL_PASSES] = {};

    INLINE Loader(const Problem& problem, int frame, int first_pixel, int first_column)
        : problem(problem), frame(frame) {
        const int row = threadIdx.x / 4, byte = threadIdx.x % 4 * 16;
        FOR_UNROLL(pass, PIXEL_PASSES) {
            const int pixel = min(first_pixel + pass * PASS_ROWS + row, problem.height * problem.width - 1);
            const int y = pixel / problem.width - problem.pad_y, x = pixel % problem.width - problem.pad_x;
            pixel_offsets[pass] = (y * problem.in_width + x) * problem.pixel_bytes + byte;
            FOR_UNROLL(i, TAPS)
                inside[pass] |= ((u32)(y + i / TAPS_X) < problem.in_height && (u32)(x + i % TAPS_X) < problem.in_width)
                                << i;
        }
        FOR_UNROLL(pass, WEIGHT_PASSES)
            weight_offsets[pass] =
                min(first_column + permuted(pass * PASS_ROWS + row), problem.outputs - 1) * problem.weight_bytes + byte;
    }

    // Starts the copies of the next stage. Past the end of K they are zeros.
    INLINE void load(u32 stage) {
        const u32 to = stage + swizzled(threadIdx.x / 4, threadIdx.x % 4);
        const bool valid = t < problem.taps_t && channel_byte + threadIdx.x % 4 * 16 < problem.depth_bytes;
        const int shift = (tap / TAPS_X * problem.in_width + tap % TAPS_X) * problem.pixel_bytes + channel_byte;
        const u8* pixels = problem.frames[frame + min(t, problem.taps_t - 1)] + shift;
        const u8* weights = problem.weights + (t * TAPS + tap) * problem.depth_bytes + channel_byte;
        FOR_UNROLL(pass, PIXEL_PASSES)
            cp_async<(TAPS > 1)>(to + pass * PASS_ROWS * ROW_BYTES, pixels + pixel_offsets[pass],
                                 valid && inside[pass] >> tap & 1);
        FOR_UNROLL(pass, WEIGHT_PASSES)
            if (TILE_COLUMNS >= PASS_ROWS || threadIdx.x / 4 < TILE_COLUMNS)
                cp_async(to + WEIGHTS_AT + pass * PASS_ROWS * ROW_BYTES, weights + weight_offsets[pass], valid);
        cp_async_commit();
        if (++tap < TAPS) return;
        tap = 0;
        channel_byte += ROW_BYTES;
        if (channel_byte < problem.depth_bytes) return;
        channel_byte = 0;
        t++;
    }
};

// A warp's operands for 32 bytes of K.
struct Fragments {
    u32 pixels[ROW_TILES][4], weights[COLUMN_TILES / 2][4];

    INLINE void load(u32 stage, int half) {
        const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
        const u32 a = stage + (swizzled(warp / WARPS_ACROSS * WARP_PIXELS + lane % 16, lane / 16) ^ 32 * half);
        const u32 b =
            stage + WEIGHTS_AT +
            (swizzled(warp % WARPS_ACROSS * WARP_COLUMNS + lane / 16 * 8 + lane % 8, lane / 8 % 2) ^ 32 * half);
        FOR_UNROLL(m, ROW_TILES) ldmatrix(pixels[m], a + m * 16 * ROW_BYTES);
        FOR_UNROLL(n, COLUMN_TILES / 2) ldmatrix(weights[n], b + n * 16 * ROW_BYTES);
    }

    INLINE void multiply(Accumulators& acc) const {
        FOR_UNROLL(n, COLUMN_TILES)
            FOR_UNROLL(m, ROW_TILES)
                mma(T(), acc[m][n], pixels[m], weights[n / 2][n % 2 * 2], weights[n / 2][n % 2 * 2 + 1]);
    }
};

// Applies the epilogue to a warp's sums, and stores them. `sum(m, n, i)` is the value of an accumulator.
template <class Sum>
INLINE void store_tile(Sum sum, const Problem& problem, const Epilogue& epilogue, int frame, int first_pixel,
                       int first_column) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    FOR_UNROLL(group, WARP_COLUMNS / (4 * RUN))
        FOR_UNROLL(piece, 8 / VECTOR) {
            const int start = first_column + warp % WARPS_ACROSS * WARP_COLUMNS + (4 * group + lane % 4) * RUN;
            const int column = start + piece * VECTOR;
            if (column >= problem.outputs) continue;
            const Epilogue::Columns<VECTOR> columns = epilogue.columns<VECTOR>(column);
            const Epilogue::Columns<VECTOR> values = epilogue.columns<VECTOR>(column + (has(GATED) ? GATED_RUN : 0));
            FOR_UNROLL(row, 2 * ROW_TILES) {
                const int index = first_pixel + warp / WARPS_ACROSS * WARP_PIXELS + 8 * row + lane / 4;
                if (index >= problem.height * problem.width) continue;
                const int y = problem.height == 1 ? 0 : index / problem.width, x = index - y * problem.width;
                const Epilogue::Pixel pixel = epilogue.at(frame, y, x);
                OUT* out = problem.out + frame * problem.out_strides[0] + y * problem.out_strides[1] +
                           x * problem.out_strides[2] + (has(GATED) ? start / 2 : start) + piece * VECTOR;
                auto of_run = [&](int at) { return sum(row / 2, (group * RUN + at) / 2, row % 2 * 2 + at % 2); };
                f32 results[VECTOR] = {};
                if (has(ACCUMULATE)) load(out, results);
                FOR_UNROLL(i, VECTOR) {
                    const f32 first = columns.apply(of_run(piece * VECTOR + i), pixel, i);
                    if constexpr (has(GATED))
                        results[i] = silu(first) * values.apply(of_run(piece * VECTOR + i + GATED_RUN), pixel, i);
                    else results[i] = has(ACCUMULATE) ? results[i] + first : first;
                }
                store(results, out);
            }
        }
}

#define FOR_ACCUMULATORS FOR_UNROLL(m, ROW_TILES) FOR_UNROLL(n, COLUMN_TILES) FOR_UNROLL(i, 4)

// The grid is [tiles of a frame, frames].
extern "C" __global__ void __launch_bounds__(THREADS, TILE_COLUMNS < 128 ? 2 : 1)
    gemm_mma(const __grid_constant__ Problem problem, const __grid_constant__ Epilogue epilogue) {
    extern __shared__ __align__(128) u8 memory[];
    const u32 shared = shared_address(memory);
    const int pixel_tiles = (problem.height * problem.width + TILE_PIXELS - 1) / TILE_PIXELS;
    const int band_tiles = problem.band * ((problem.outputs + TILE_COLUMNS - 1) / TILE_COLUMNS);
    const int band_start = blockIdx.x / band_tiles * problem.band, band = min(problem.band, pixel_tiles - band_start);
    const int first_pixel = (band_start + blockIdx.x % band_tiles % band) * TILE_PIXELS;
    const int first_column = blockIdx.x % band_tiles / band * TILE_COLUMNS;

    Loader loader(problem, blockIdx.y, first_pixel, first_column);
    FOR_UNROLL(stage, STAGES - 1) loader.load(shared + stage * STAGE_BYTES);
    Fragments fragments[2];
    u32 reading = shared, writing = shared + (STAGES - 1) * STAGE_BYTES;
    cp_async_wait<STAGES - 2>();
    __syncthreads();
    fragments[0].load(reading, 0);

    Accumulators acc = {};
    const int steps = (WINOGRAD ? 1 : problem.taps_t) * TAPS * ((problem.depth_bytes + ROW_BYTES - 1) / ROW_BYTES);
    auto multiply = [&] {
#pragma unroll 1
        for (int step = 0; step < steps; step++) {
            fragments[1].load(reading, 1);
            // Every warp finished reading this buffer before the last barrier.
            loader.load(writing);
            fragments[0].multiply(acc);
            writing = reading;
            reading = reading == shared + (STAGES - 1) * STAGE_BYTES ? shared : reading + STAGE_BYTES;
            cp_async_wait<STAGES - 2>();
            __syncthreads();
            fragments[0].load(reading, 0);
            fragments[1].multiply(acc);
        }
    };
    auto accumulated = [&](int m, int n, int i) { return (f32)acc[m][n][i]; };
    multiply();
    if constexpr (!WINOGRAD) {
        store_tile(accumulated, problem, epilogue, blockIdx.y, first_pixel, first_column);
    } else {
        // The second frame's partial sum, 2 p[0] - p[1]. This tile is narrow enough to keep it exactly.
        Accumulators waiting;
        FOR_ACCUMULATORS waiting[m][n][i] = acc[m][n][i] *= 2;
        multiply();
        FOR_ACCUMULATORS waiting[m][n][i] = 2 * waiting[m][n][i] - acc[m][n][i];
        multiply();
        store_tile(accumulated, problem, epilogue, 0, first_pixel, first_column);
        if (problem.taps_t == 4) {
            FOR_ACCUMULATORS acc[m][n][i] = waiting[m][n][i];
            multiply();
            store_tile(accumulated, problem, epilogue, 1, first_pixel, first_column);
        }
    }
    cp_async_wait<0>();
}

// A denoising step of FloodDiffusion, apart from its GEMMs and its attention. Everything that changes from step to step
// is read from `StreamState` in device memory, so one CUDA graph serves every step.
// check: -DT=bf16 -DWIDTH=1024 -DPOSE=135 -DBLOCKS=8
// check: -DT=f32 -DWIDTH=384 -DPOSE=260 -DBLOCKS=1

constexpr int ACTIVE = 30, MAX_WINDOW = 150, ROOT = 3, INPUTS = (ROOT + POSE + 7) / 8 * 8;

// A frame's prompt, as K/V tiles, and its root trajectory.
struct Frame {
    const T* tiles;
    u32 tokens;
    f32 root[ROOT];
};

// The host writes one for each stream before each step.
struct StreamState {
    // The steps so far, including this one, and the first frame that is still visible.
    i64 steps, cutoff;
    f32 *latents, *out;
    const T* null_text;
    u32 null_tokens, reads_prompts, window, first_row, rows;
    f32 guidance;
    // By age: the newest frame is first.
    Frame frames[MAX_WINDOW];
    f32 noise[POSE];

    INLINE int visible() const { return (int)min(steps - cutoff, (i64)window); }
    INLINE f32* latent(int age) const { return latents + (steps - 1 - age) % window * POSE; }
};

// Builds the network's inputs, the table of rows and their attention ranges. There is a block for each frame of each
// stream.
extern "C" __global__ void motion_prepare(const StreamState* states, Row* table, int2* ranges, T* inputs, u32 pass_rows,
                                          u32 passes) {
    pdl_launch_dependents();
    const StreamState& state = states[blockIdx.y];
    const int rows = state.rows, position = blockIdx.x, age = rows - 1 - position, visible = state.visible();
    if (age < 0) return;
    const bool valid = age < visible;

    for (int column = threadIdx.x; column < INPUTS; column += blockDim.x) {
        f32 value = 0.0f;
        if (valid && column < ROOT) value = state.frames[age].root[column];
        else if (valid && column < ROOT + POSE) {
            f32& latent = state.latent(age)[column - ROOT];
            if (age == 0) latent = value = state.noise[column - ROOT];
            else value = latent;
        }
        inputs[(u64)(state.first_row + position) * INPUTS + column] = from_f32<T>(value);
    }

    const u32 pass = threadIdx.x;
    if (pass >= passes) return;
    const bool conditional = pass == 0 && state.reads_prompts;
    const int first = pass * pass_rows + state.first_row, source = first + position, oldest = first + rows - visible;
    const Row row{conditional ? state.frames[age].tiles : state.null_text,
                  !valid        ? 0
                  : conditional ? state.frames[age].tokens
                                : state.null_tokens,
                  (u32)min(age, ACTIVE), (u32)position, (u32)source};
    const int2 range = make_int2(oldest, !valid ? oldest : age < ACTIVE ? first + rows : source + 1);
    table[source] = row;
    ranges[source] = range;
    if (age < ACTIVE) {
        const int again = passes * pass_rows + (pass * gridDim.y + blockIdx.y + 1) * ACTIVE - 1 - age;
        table[again] = row;
        ranges[again] = range;
    }
}

// In the kernels over rows, a block takes a row and a thread takes four channels.
constexpr int ROW_THREADS = WIDTH / 4;

// Each use within a kernel has its own USE, and so its own shared memory, which saves a barrier.
template <int USE> INLINE f32 row_sum(f32 x) {
    __shared__ f32 partial[ROW_THREADS / 32];
    x = warp_sum<32>(x);
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = x;
    __syncthreads();
    x = 0.0f;
    FOR_UNROLL(warp, ROW_THREADS / 32) x += partial[warp];
    return x;
}

INLINE f32 squares_of(const f32 (&x)[4]) { return x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3]; }

// One f32 vector for each noise level.
struct ByLevel {
    const f32* data;
    i64 stride;

    INLINE void read(u32 level, f32 (&to)[4]) const { load(data + level * stride + 4 * threadIdx.x, to); }
};

struct Modulation {
    ByLevel gate, scale, shift, unprompted_scale, unprompted_shift;
};
// If `x_rows` is 0, row i reads row i of `x`.
struct Counts {
    u32 x_rows, branch_rows, first_unprompted, block;
};

// The gated residual add, and then AdaLN.
template <class Out>
INLINE void add_norm_row(const Row* table, const f32* x, const T* branch, f32* sum, Out* out,
                         const Modulation& modulation, Counts counts) {
    const u32 index = blockIdx.x, column = 4 * threadIdx.x;
    const bool unprompted = index >= counts.first_unprompted;
    pdl_launch_dependents();
    pdl_wait();

    const Row row = table[index];
    f32 value[4], added[4] = {}, gate[4] = {1.0f, 1.0f, 1.0f, 1.0f}, constant[4] = {}, scale[4], shift[4];
    if (branch) load(branch + (u64)(index % counts.branch_rows) * WIDTH + column, added);
    load(x + (u64)(counts.x_rows ? row.source % counts.x_rows : index) * WIDTH + column, value);
    if (modulation.gate.data) modulation.gate.read(row.level, gate);
    if (unprompted) load(row.text + counts.block * WIDTH + column, constant);
    (unprompted ? modulation.unprompted_scale : modulation.scale).read(row.level, scale);
    (unprompted ? modulation.unprompted_shift : modulation.shift).read(row.level, shift);
    FOR_UNROLL(i, 4) value[i] += gate[i] * added[i] + constant[i];
    if (sum) store(value, sum + (u64)index * WIDTH + column);

    const f32 mean = row_sum<0>(value[0] + value[1] + value[2] + value[3]) / WIDTH;
    FOR_UNROLL(i, 4) value[i] -= mean;
    const f32 inverse = inverse_rms(row_sum<1>(squares_of(value)));
    FOR_UNROLL(i, 4) value[i] = value[i] * inverse * scale[i] + shift[i];
    store(value, out + (u64)index * WIDTH + column);
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    motion_add_norm(const Row* table, const f32* x, const T* branch, f32* sum, T* out,
                    const __grid_constant__ Modulation modulation, Counts counts) {
    add_norm_row(table, x, branch, sum, out, modulation, counts);
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    motion_add_norm_f32(const Row* table, const f32* x, const T* branch, f32* sum, f32* out,
                        const __grid_constant__ Modulation modulation, Counts counts) {
    add_norm_row(table, x, branch, sum, out, modulation, counts);
}

struct HeadRows {
    const Row* table;
    T* x;
    i64 stride;
    const f32* gains;
    u64 rows;
};

// RMSNorm and RoPE in place. The first blocks take the queries, and the others the keys.
extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    motion_qk_norm_rope(const f32* angles, HeadRows queries, HeadRows keys) {
    const bool is_query = blockIdx.x < queries.rows;
    const HeadRows heads = is_query ? queries : keys;
    const u32 index = blockIdx.x - (is_query ? 0 : queries.rows), column = 4 * threadIdx.x;
    T* place = heads.x + index * heads.stride + column;
    f32 value[4], gain[4], angle[4];
    pdl_launch_dependents();
    load(heads.gains + column, gain);
    pdl_wait();

    load(place, value);
    load(angles + heads.table[index].position * HEAD_SIZE + column % HEAD_SIZE, angle);
    const f32 inverse = inverse_rms(row_sum<0>(squares_of(value)));
    FOR_UNROLL(pair, 2) {
        const int i = 2 * pair;
        const f32 a = value[i] * inverse * gain[i], b = value[i + 1] * inverse * gain[i + 1];
        value[i] = a * angle[i] - b * angle[i + 1];
        value[i + 1] = a * angle[i + 1] + b * angle[i];
    }
    store(value, place);
}

// The output head, guidance and the Euler step. The head is linear, so guidance can mix its inputs instead of its
// outputs. A block takes FRAMES frames of one stream, and each warp OUTPUTS values.
extern "C" __global__ void __launch_bounds__(256)
    motion_euler_step(const StreamState* states, const f32* h, const f32* weights, const f32* biases, u32 passes) {
    constexpr int FRAMES = 5, OUTPUTS = 2, PIECES = WIDTH / 128;
    const int lane = threadIdx.x % 32;
    const int first_output = (blockIdx.x * 8 + threadIdx.x / 32) * OUTPUTS;
    const int first_frame = blockIdx.y * FRAMES;
    f32 weight[OUTPUTS][PIECES][4];
    FOR_UNROLL(o, OUTPUTS)
        FOR_UNROLL(piece, PIECES)
            load(weights + min(first_output + o, POSE - 1) * WIDTH + 128 * piece + 4 * lane, weight[o][piece]);
    const StreamState& state = states[blockIdx.z];
    const f32 guidance = state.guidance;
    pdl_wait();

    __shared__ __align__(16) f32 mixed[FRAMES * WIDTH];
    h += (u64)(blockIdx.z * ACTIVE + first_frame) * WIDTH;
    FOR_UNROLL(chunk, (FRAMES * WIDTH + 1023) / 1024)
        if (const int at = 1024 * chunk + 4 * threadIdx.x; at < FRAMES * WIDTH) {
            f32 text[4], null_text[4];
            load(h + at, text);
            if (passes == 2) {
                load(h + (u64)gridDim.z * ACTIVE * WIDTH + at, null_text);
                FOR_UNROLL(i, 4) text[i] = guidance * text[i] + (1.0f - guidance) * null_text[i];
            }
            store(text, mixed + at);
        }
    __syncthreads();

    f32 velocity = 0.0f;
    FOR_UNROLL(frame, FRAMES) {
        f32 sums[OUTPUTS] = {}, input[4];
        FOR_UNROLL(piece, PIECES) {
            load(mixed + frame * WIDTH + 128 * piece + 4 * lane, input);
            FOR_UNROLL(o, OUTPUTS)
                FOR_UNROLL(i, 4) sums[o] += weight[o][piece][i] * input[i];
        }
        FOR_UNROLL(o, OUTPUTS)
            if (const f32 sum = warp_sum<32>(sums[o]); lane == frame * OUTPUTS + o) velocity = sum;
    }
    const int output = first_output + lane % OUTPUTS, age = ACTIVE - 1 - first_frame - lane / OUTPUTS;
    if (lane >= FRAMES * OUTPUTS || output >= POSE || age >= state.visible()) return;
    const f32 latent = state.latent(age)[output] += (velocity + biases[output]) / ACTIVE;
    if (state.out && age == ACTIVE - 1) state.out[output] = latent;
}

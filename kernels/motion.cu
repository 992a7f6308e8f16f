// A step of FloodDiffusion, but for its products and its attention. All that changes from step to step is in the notes,
// so one graph serves for ever.
// needs: motion.cuh
// check: -DT=bf16 -DWIDTH=1024 -DPOSE=135 -DBLOCKS=8
// check: -DT=f32 -DWIDTH=384 -DPOSE=260 -DBLOCKS=1

constexpr int ACTIVE = 30, LARGEST_WINDOW = 150, ROOT = 3, INPUTS = (ROOT + POSE + 7) / 8 * 8;

// `plugins/families/flood/src/pass/cuda.rs` writes one for each stream.
struct Note {
    // The steps include this one.
    i64 steps, cutoff;
    f32 *latents, *out;
    const T* null;
    u32 null_tokens, reads_prompts, window, first_row, rows;
    f32 guidance;
    struct {
        const T* tiles;
        u32 tokens;
        f32 root[ROOT];
    } frames[LARGEST_WINDOW];
    f32 noise[POSE];

    INLINE int visible() const { return (int)min(steps - cutoff, (i64)window); }
    INLINE f32* latent(int age) const { return latents + (steps - 1 - age) % window * POSE; }
};

// A block for each frame of each stream.
extern "C" __global__ void begin(const Note* notes, Row* table, int2* ranges, T* inputs, u32 pass_rows, u32 passes) {
    let_next_start();
    const Note& note = notes[blockIdx.y];
    const int rows = note.rows, position = blockIdx.x, age = rows - 1 - position, visible = note.visible();
    if (age < 0) return;
    const bool real = age < visible;

    for (int column = threadIdx.x; column < INPUTS; column += blockDim.x) {
        f32 value = 0.0f;
        if (real && column < ROOT) value = note.frames[age].root[column];
        else if (real && column < ROOT + POSE) {
            f32& latent = note.latent(age)[column - ROOT];
            if (age == 0) latent = value = note.noise[column - ROOT];
            else value = latent;
        }
        inputs[(u64)(note.first_row + position) * INPUTS + column] = narrow<T>(value);
    }

    const u32 pass = threadIdx.x;
    if (pass >= passes) return;
    const bool own = pass == 0 && note.reads_prompts;
    const int first = pass * pass_rows + note.first_row, source = first + position, oldest = first + rows - visible;
    const Row row{own ? note.frames[age].tiles : note.null, !real ? 0 : own ? note.frames[age].tokens : note.null_tokens,
                  (u32)min(age, ACTIVE), (u32)position, (u32)source};
    const int2 sees = make_int2(oldest, !real ? oldest : age < ACTIVE ? first + rows : source + 1);
    table[source] = row, ranges[source] = sees;
    if (age < ACTIVE) {
        const int again = passes * pass_rows + (pass * gridDim.y + blockIdx.y + 1) * ACTIVE - 1 - age;
        table[again] = row, ranges[again] = sees;
    }
}

// In the kernels over rows, a block takes a row and a thread four channels.
constexpr int ROW_THREADS = WIDTH / 4;

// Each use within a kernel has a number of its own.
template <int USE> INLINE f32 row_sum(f32 x) {
    __shared__ f32 partial[ROW_THREADS / 32];
    x = lanes_sum<32>(x);
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = x;
    __syncthreads();
    x = 0.0f;
    EACH(warp, ROW_THREADS / 32) x += partial[warp];
    return x;
}

INLINE f32 squares_of(const f32 (&x)[4]) { return x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3]; }

struct ByLevel {
    const f32* data;
    i64 stride;

    INLINE void read(u32 level, f32 (&to)[4]) const { load(data + level * stride + 4 * threadIdx.x, to); }
};

struct Tables { ByLevel gate, scale, shift, unprompted_scale, unprompted_shift; };
// With no `x_rows`, row i reads row i.
struct Counts { u32 x_rows, branch_rows, first_unprompted, block; };

template <class Out>
INLINE void settle_row(const Row* table, const f32* x, const T* branch, f32* sum, Out* out, const Tables& tables, Counts counts) {
    const u32 index = blockIdx.x, column = 4 * threadIdx.x;
    const bool unprompted = index >= counts.first_unprompted;
    let_next_start();
    await_previous();

    const Row row = table[index];
    f32 value[4], added[4] = {}, gate[4] = {1.0f, 1.0f, 1.0f, 1.0f}, constant[4] = {}, scale[4], shift[4];
    if (branch) load(branch + (u64)(index % counts.branch_rows) * WIDTH + column, added);
    load(x + (u64)(counts.x_rows ? row.source % counts.x_rows : index) * WIDTH + column, value);
    if (tables.gate.data) tables.gate.read(row.level, gate);
    if (unprompted) load(row.text + counts.block * WIDTH + column, constant);
    (unprompted ? tables.unprompted_scale : tables.scale).read(row.level, scale);
    (unprompted ? tables.unprompted_shift : tables.shift).read(row.level, shift);
    EACH(i, 4) value[i] += gate[i] * added[i] + constant[i];
    if (sum) store(value, sum + (u64)index * WIDTH + column);

    const f32 mean = row_sum<0>(value[0] + value[1] + value[2] + value[3]) / WIDTH;
    EACH(i, 4) value[i] -= mean;
    const f32 inverse = inverse_rms(row_sum<1>(squares_of(value)));
    EACH(i, 4) value[i] = value[i] * inverse * scale[i] + shift[i];
    store(value, out + (u64)index * WIDTH + column);
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    settle(const Row* table, const f32* x, const T* branch, f32* sum, T* out, const __grid_constant__ Tables tables, Counts counts) {
    settle_row(table, x, branch, sum, out, tables, counts);
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    settle_to_f32(const Row* table, const f32* x, const T* branch, f32* sum, f32* out, const __grid_constant__ Tables tables, Counts counts) {
    settle_row(table, x, branch, sum, out, tables, counts);
}

struct Heads {
    const Row* table;
    T* x;
    i64 stride;
    const f32* gains;
    u64 rows;
};

// The first blocks take the queries, and the others the keys.
extern "C" __global__ void __launch_bounds__(ROW_THREADS) turn(const f32* angles, Heads queries, Heads keys) {
    const bool is_query = blockIdx.x < queries.rows;
    const Heads heads = is_query ? queries : keys;
    const u32 index = blockIdx.x - (is_query ? 0 : queries.rows), column = 4 * threadIdx.x;
    T* place = heads.x + index * heads.stride + column;
    f32 value[4], gain[4], angle[4];
    let_next_start();
    load(heads.gains + column, gain);
    await_previous();

    load(place, value);
    load(angles + heads.table[index].position * HEAD_SIZE + column % HEAD_SIZE, angle);
    const f32 inverse = inverse_rms(row_sum<0>(squares_of(value)));
    EACH(pair, 2) {
        const int i = 2 * pair;
        const f32 a = value[i] * inverse * gain[i], b = value[i + 1] * inverse * gain[i + 1];
        value[i] = a * angle[i] - b * angle[i + 1], value[i + 1] = a * angle[i + 1] + b * angle[i];
    }
    store(value, place);
}

// The head is linear, so guidance mixes its inputs. A block takes FRAMES frames of one stream, and each warp OUTPUTS values.
extern "C" __global__ void __launch_bounds__(256) advance(const Note* notes, const f32* h, const f32* weights, const f32* biases, u32 passes) {
    constexpr int FRAMES = 5, OUTPUTS = 2, PIECES = WIDTH / 128;
    const int lane = threadIdx.x % 32, first_output = (blockIdx.x * 8 + threadIdx.x / 32) * OUTPUTS, first_frame = blockIdx.y * FRAMES;
    f32 weight[OUTPUTS][PIECES][4];
    EACH(o, OUTPUTS) EACH(piece, PIECES) load(weights + min(first_output + o, POSE - 1) * WIDTH + 128 * piece + 4 * lane, weight[o][piece]);
    const Note& note = notes[blockIdx.z];
    const f32 guidance = note.guidance;
    await_previous();

    __shared__ __align__(16) f32 mixed[FRAMES * WIDTH];
    h += (u64)(blockIdx.z * ACTIVE + first_frame) * WIDTH;
    EACH(turn, (FRAMES * WIDTH + 1023) / 1024) if (const int at = 1024 * turn + 4 * threadIdx.x; at < FRAMES * WIDTH) {
        f32 text[4], null[4];
        load(h + at, text);
        if (passes == 2) {
            load(h + (u64)gridDim.z * ACTIVE * WIDTH + at, null);
            EACH(i, 4) text[i] = guidance * text[i] + (1.0f - guidance) * null[i];
        }
        store(text, mixed + at);
    }
    __syncthreads();

    f32 velocity = 0.0f;
    EACH(frame, FRAMES) {
        f32 sums[OUTPUTS] = {}, input[4];
        EACH(piece, PIECES) {
            load(mixed + frame * WIDTH + 128 * piece + 4 * lane, input);
            EACH(o, OUTPUTS) EACH(i, 4) sums[o] += weight[o][piece][i] * input[i];
        }
        EACH(o, OUTPUTS) if (const f32 sum = lanes_sum<32>(sums[o]); lane == frame * OUTPUTS + o) velocity = sum;
    }
    const int output = first_output + lane % OUTPUTS, age = ACTIVE - 1 - first_frame - lane / OUTPUTS;
    if (lane >= FRAMES * OUTPUTS || output >= POSE || age >= note.visible()) return;
    const f32 latent = note.latent(age)[output] += (velocity + biases[output]) / ACTIVE;
    if (note.out && age == ACTIVE - 1) note.out[output] = latent;
}

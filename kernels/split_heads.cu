// From a joined projection to queries, keys and values in their places. Queries and keys get an RMS norm of each head,
// and are turned in pairs (i, i + HEAD_SIZE / 2) after it or, with TURN_FIRST, before. With GROUPED, each key head and its
// value follow the queries that read them. `sdk/nn/src/ops/qk_norm_rope.rs` has the CPU twin.
// check: -DT=bf16 -DHEAD_SIZE=128 -DTARGETS=1 -DGROUPED=0 -DTURN_FIRST=0
// check: -DT=f32 -DHEAD_SIZE=16 -DTARGETS=64 -DGROUPED=1 -DTURN_FIRST=1

constexpr int HALF = HEAD_SIZE / 2, LANES = HALF / 8;

struct Targets {
    struct { T *keys, *values; u64 rows; } at[TARGETS];
};

struct Counts {
    u32 rows, query_heads, key_heads, query_rows, angle_rows;
};

extern "C" __global__ void split_heads(const T* joined, const uint4* places, const f32* angles, const f32* query_norm, const f32* key_norm,
                                       T* queries, f32 epsilon, Counts counts, const __grid_constant__ Targets targets) {
    let_next_start();
    await_previous();
    // Threads beyond the last head repeat it without storing, so that whole warps reach the sum.
    const u32 heads = counts.query_heads + 2 * counts.key_heads, channel = threadIdx.x % LANES * 8;
    const u64 asked = thread_index() / LANES, index = min(asked, (u64)counts.rows * heads - 1);
    const uint4 place = places[index / heads];
    const u32 stored = index % heads, sharing = counts.query_heads / counts.key_heads, group = stored / (sharing + 2), slot = stored % (sharing + 2);
    const u32 head = !GROUPED ? stored : slot < sharing ? group * sharing + slot : counts.query_heads + (slot - sharing) * counts.key_heads + group;
    const u32 key_head = (head - counts.query_heads) % counts.key_heads;
    const bool query = head < counts.query_heads, value = head >= heads - counts.key_heads;
    f32 x[2][8], squares = 0.0f;
    EACH(half, 2) load(joined + index * HEAD_SIZE + half * HALF + channel, x[half]);
    EACH(half, 2) EACH(i, 8) squares += x[half][i] * x[half][i];
    const f32 inverse = rsqrtf(lanes_sum<LANES>(squares) / HEAD_SIZE + epsilon);
    if (asked != index || place.x >= counts.query_rows || place.y >= TARGETS || place.z >= targets.at[place.y].rows || place.w >= counts.angle_rows) return;

    if (!value) {
        f32 weights[2][8], turns[16];
        EACH(half, 2) load((query ? query_norm : key_norm) + half * HALF + channel, weights[half]);
        load(angles + (u64)place.w * HEAD_SIZE + 2 * channel, turns);
        EACH(i, 8) {
            // Turning keeps a head's length, so only the weights care about the order.
            const f32 a = x[0][i] * inverse * (TURN_FIRST ? 1.0f : weights[0][i]), b = x[1][i] * inverse * (TURN_FIRST ? 1.0f : weights[1][i]);
            x[0][i] = a * turns[2 * i] - b * turns[2 * i + 1], x[1][i] = b * turns[2 * i] + a * turns[2 * i + 1];
            if (TURN_FIRST) EACH(half, 2) x[half][i] *= weights[half][i];
        }
    }
    T* out = query ? queries + ((u64)place.x * counts.query_heads + head) * HEAD_SIZE
                   : (value ? targets.at[place.y].values : targets.at[place.y].keys) + ((u64)place.z * counts.key_heads + key_head) * HEAD_SIZE;
    EACH(half, 2) store(x[half], out + half * HALF + channel);
}

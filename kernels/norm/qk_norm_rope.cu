// Splits a fused QKV projection into queries and the KV cache. Queries and keys get an RMSNorm of each head, and RoPE
// over channel pairs (i, i + HEAD_SIZE / 2): after the norm or, with ROPE_FIRST, before it. With GROUPED, each KV head
// follows the query heads that read it; otherwise all queries come first, then all keys, then all values.
// check: -DT=bf16 -DHEAD_SIZE=128 -DTARGETS=1 -DGROUPED=0 -DROPE_FIRST=0
// check: -DT=f32 -DHEAD_SIZE=16 -DTARGETS=64 -DGROUPED=1 -DROPE_FIRST=1

constexpr int HALF = HEAD_SIZE / 2, LANES = HALF / 8;

// One extent of the KV cache.
struct Target {
    T *keys, *values;
    u64 rows;
};

struct Targets {
    Target at[TARGETS];
};

struct Counts {
    u32 rows, query_heads, key_heads, query_rows, angle_rows;
};

// A token's `positions` are its row of `queries`, its target, its row there, and its row of `angles`.
extern "C" __global__ void qk_norm_rope(const T* qkv, const uint4* positions, const f32* angles, const f32* query_norm,
                                        const f32* key_norm, T* queries, f32 epsilon, Counts counts,
                                        const __grid_constant__ Targets targets) {
    pdl_launch_dependents();
    pdl_wait();
    // Threads beyond the last head repeat it without storing, so that whole warps reach the sum.
    const u32 heads = counts.query_heads + 2 * counts.key_heads, channel = threadIdx.x % LANES * 8;
    const u64 requested = thread_index() / LANES, index = min(requested, (u64)counts.rows * heads - 1);
    const uint4 position = positions[index / heads];
    const u32 stored = index % heads;
    const u32 group_size = counts.query_heads / counts.key_heads;
    const u32 group = stored / (group_size + 2);
    const u32 slot = stored % (group_size + 2);
    const u32 head = !GROUPED            ? stored
                     : slot < group_size ? group * group_size + slot
                                         : counts.query_heads + (slot - group_size) * counts.key_heads + group;
    const u32 key_head = (head - counts.query_heads) % counts.key_heads;
    const bool query = head < counts.query_heads, value = head >= heads - counts.key_heads;
    f32 x[2][8], squares = 0.0f;
    FOR_UNROLL(half, 2) load(qkv + index * HEAD_SIZE + half * HALF + channel, x[half]);
    FOR_UNROLL(half, 2)
        FOR_UNROLL(i, 8) squares += x[half][i] * x[half][i];
    const f32 inverse_rms = rsqrtf(warp_sum<LANES>(squares) / HEAD_SIZE + epsilon);
    if (requested != index || position.x >= counts.query_rows || position.y >= TARGETS ||
        position.z >= targets.at[position.y].rows || position.w >= counts.angle_rows)
        return;

    if (!value) {
        f32 weights[2][8], cos_sin[16];
        FOR_UNROLL(half, 2) load((query ? query_norm : key_norm) + half * HALF + channel, weights[half]);
        load(angles + (u64)position.w * HEAD_SIZE + 2 * channel, cos_sin);
        FOR_UNROLL(i, 8) {
            // RoPE preserves a head's length, so the order matters only to the norm's weights.
            const f32 a = x[0][i] * inverse_rms * (ROPE_FIRST ? 1.0f : weights[0][i]);
            const f32 b = x[1][i] * inverse_rms * (ROPE_FIRST ? 1.0f : weights[1][i]);
            x[0][i] = a * cos_sin[2 * i] - b * cos_sin[2 * i + 1];
            x[1][i] = b * cos_sin[2 * i] + a * cos_sin[2 * i + 1];
            if (ROPE_FIRST) FOR_UNROLL(half, 2) x[half][i] *= weights[half][i];
        }
    }
    T* out = query ? queries + ((u64)position.x * counts.query_heads + head) * HEAD_SIZE
                   : (value ? targets.at[position.y].values : targets.at[position.y].keys) +
                         ((u64)position.z * counts.key_heads + key_head) * HEAD_SIZE;
    FOR_UNROLL(half, 2) store(x[half], out + half * HALF + channel);
}

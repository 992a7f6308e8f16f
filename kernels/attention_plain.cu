// Attention without tensor cores, for any types and head size, and the helpers of the other paths.
// needs: heads.cuh
// needs: attention_request.cuh
// check: -DQUERY=f32 -DKEY=f32 -DOUT=f32 -DHEAD_SIZE=72
// check: -DQUERY=fp8 -DKEY=fp8 -DOUT=bf16 -DHEAD_SIZE=1024
// check: -DQUERY=bf16 -DKEY=bf16 -DOUT=bf16 -DHEAD_SIZE=384 -DWEIGHT=bf16

// A table goes through kernel arguments, because a graph can hold those.
constexpr int PIECE_WORDS = 256;
struct Piece { i64 words[PIECE_WORDS]; };

extern "C" __global__ void write_table(i64* to, const __grid_constant__ Piece piece) {
    to[threadIdx.x] = piece.words[threadIdx.x];
}

// A warp takes one query of one head, and its lanes share the channels. A tile is `blockDim.y` queries.
extern "C" __global__ void attend_plain(const __grid_constant__ Request request, f32 scale) {
    constexpr int ITEMS = (HEAD_SIZE + 31) / 32;
    const Sequence sequence = request.sequence_of(blockIdx.x);
    const i64 local = (blockIdx.x - sequence.first_tile) * blockDim.y + threadIdx.y;
    if (local >= sequence.queries) return;
    const i64 query = sequence.first_query + local, head = blockIdx.y, key_head = head / request.group;
    const int2 visible = request.visible(query);

    auto channel = [](auto* row, int item) {
        int index = item * 32 + threadIdx.x;
        return index < HEAD_SIZE ? widen(row[index]) : 0.0f;
    };
    f32 q[ITEMS], out[ITEMS] = {}, top = MINUS_INFINITY, sum = 0.0f;
    scale *= request.query_scales.scale(query, head);
#pragma unroll
    for (int i = 0; i < ITEMS; i++) q[i] = channel(request.queries.at<QUERY>(query, head), i) * scale;

    i64 base = 0;
    for (int e = 0; e < sequence.extents; e++) {
        const Extent extent = request.extents()[sequence.first_extent + e];
        for (i64 row = max(visible.x - base, 0ll); row < min(visible.y - base, extent.rows); row++) {
            f32 dot = 0.0f;
#pragma unroll
            for (int i = 0; i < ITEMS; i++) dot += q[i] * channel(extent.keys.at<KEY>(row, key_head), i);
            f32 score = lanes_sum<32>(dot) * extent.key_scales.scale(row, key_head) + request.bias_at(query, head, base + row);
            if (score == MINUS_INFINITY) continue;
            f32 higher = fmaxf(top, score), fade = expf(top - higher), weight = expf(score - higher);
            top = higher;
            sum = sum * fade + weight;
            weight *= extent.value_scales.scale(row, key_head);
#pragma unroll
            for (int i = 0; i < ITEMS; i++) out[i] = out[i] * fade + weight * channel(extent.values.at<KEY>(row, key_head), i);
        }
        base += extent.rows;
    }
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
        int index = i * 32 + threadIdx.x;
        if (index < HEAD_SIZE) request.out.at<OUT>(query, head)[index] = narrow<OUT>(sum == 0.0f ? 0.0f : out[i] / sum);
    }
    if (request.log_sum_exp && threadIdx.x == 0) request.log_sum_exp[query * request.heads + head] = top + logf(sum);
}

// The middle of the path for wide heads, between two matrix products. A warp turns one row of dot products into weights.
#ifdef WEIGHT
extern "C" __global__ void softmax_rows(const __grid_constant__ Request request, f32 scale, const f32* dots, WEIGHT* weights,
                                        i64 pitch, i64 keys, i64 first_query, i64 queries, i64 head) {
    const i64 row = (i64)blockIdx.x * blockDim.y + threadIdx.y, query = first_query + row;
    if (row >= queries) return;
    const int2 visible = request.visible(query);
    auto score = [&](i64 key) {
        bool seen = key >= visible.x && key < visible.y;
        return seen ? dots[row * pitch + key] * scale + request.bias_at(query, head, key) : MINUS_INFINITY;
    };
    f32 top = MINUS_INFINITY, sum = 0.0f;
    for (i64 key = threadIdx.x; key < keys; key += 32) top = fmaxf(top, score(key));
    top = lanes_max<32>(top);
    const f32 shift = top == MINUS_INFINITY ? 0.0f : top;
    for (i64 key = threadIdx.x; key < keys; key += 32) sum += expf(score(key) - shift);
    sum = lanes_sum<32>(sum);
    const f32 factor = sum == 0.0f ? 0.0f : 1.0f / sum;
    for (i64 key = threadIdx.x; key < keys; key += 32) weights[row * pitch + key] = narrow<WEIGHT>(expf(score(key) - shift) * factor);
    if (request.log_sum_exp && threadIdx.x == 0) request.log_sum_exp[query * request.heads + head] = top + logf(sum);
}
#endif

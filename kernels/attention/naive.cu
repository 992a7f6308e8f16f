// Attention without tensor cores, for any types and head size, and two helpers of the other paths.
// check: -DQUERY=f32 -DKEY=f32 -DOUT=f32 -DHEAD_SIZE=72
// check: -DQUERY=fp8 -DKEY=fp8 -DOUT=bf16 -DHEAD_SIZE=1024
// check: -DQUERY=bf16 -DKEY=bf16 -DOUT=bf16 -DHEAD_SIZE=384 -DPROB=bf16

// Uploads part of a request's table. It travels as a kernel argument because a graph can hold that, and cannot hold a
// copy from the host.
constexpr int PIECE_WORDS = 256;
struct Piece {
    i64 words[PIECE_WORDS];
};

extern "C" __global__ void write_table(i64* to, const __grid_constant__ Piece piece) {
    to[threadIdx.x] = piece.words[threadIdx.x];
}

// A warp takes one query of one head, and its lanes share the channels. A tile is `blockDim.y` queries.
extern "C" __global__ void attention_naive(const __grid_constant__ Request request, f32 scale) {
    constexpr int ITEMS = (HEAD_SIZE + 31) / 32;
    const Sequence sequence = request.sequence_of(blockIdx.x);
    const i64 local = (blockIdx.x - sequence.first_tile) * blockDim.y + threadIdx.y;
    if (local >= sequence.queries) return;
    const i64 query = sequence.first_query + local, head = blockIdx.y, key_head = head / request.group;
    const int2 key_range = request.key_range(query);

    auto channel = [](auto* row, int item) {
        int index = item * 32 + threadIdx.x;
        return index < HEAD_SIZE ? to_f32(row[index]) : 0.0f;
    };
    f32 q[ITEMS], out[ITEMS] = {}, row_max = MINUS_INFINITY, row_sum = 0.0f;
    scale *= request.query_scales.scale(query, head);
#pragma unroll
    for (int i = 0; i < ITEMS; i++) q[i] = channel(request.queries.at<QUERY>(query, head), i) * scale;

    i64 base = 0;
    for (int e = 0; e < sequence.extents; e++) {
        const Extent extent = request.extents()[sequence.first_extent + e];
        for (i64 row = max(key_range.x - base, 0ll); row < min(key_range.y - base, extent.rows); row++) {
            f32 dot = 0.0f;
#pragma unroll
            for (int i = 0; i < ITEMS; i++) dot += q[i] * channel(extent.keys.at<KEY>(row, key_head), i);
            f32 score =
                warp_sum<32>(dot) * extent.key_scales.scale(row, key_head) + request.bias_at(query, head, base + row);
            if (score == MINUS_INFINITY) continue;
            f32 new_max = fmaxf(row_max, score), rescale = expf(row_max - new_max), prob = expf(score - new_max);
            row_max = new_max;
            row_sum = row_sum * rescale + prob;
            prob *= extent.value_scales.scale(row, key_head);
#pragma unroll
            for (int i = 0; i < ITEMS; i++)
                out[i] = out[i] * rescale + prob * channel(extent.values.at<KEY>(row, key_head), i);
        }
        base += extent.rows;
    }
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
        int index = i * 32 + threadIdx.x;
        if (index < HEAD_SIZE)
            request.out.at<OUT>(query, head)[index] = from_f32<OUT>(row_sum == 0.0f ? 0.0f : out[i] / row_sum);
    }
    if (request.log_sum_exp && threadIdx.x == 0)
        request.log_sum_exp[query * request.heads + head] = row_max + logf(row_sum);
}

// The softmax between the two GEMMs of the path for wide heads. A warp turns one row of dot products into
// probabilities.
#ifdef PROB
extern "C" __global__ void softmax_rows(const __grid_constant__ Request request, f32 scale, const f32* dots,
                                        PROB* probs, i64 pitch, i64 keys, i64 first_query, i64 queries, i64 head) {
    const i64 row = (i64)blockIdx.x * blockDim.y + threadIdx.y, query = first_query + row;
    if (row >= queries) return;
    const int2 key_range = request.key_range(query);
    auto score = [&](i64 key) {
        bool seen = key >= key_range.x && key < key_range.y;
        return seen ? dots[row * pitch + key] * scale + request.bias_at(query, head, key) : MINUS_INFINITY;
    };
    f32 row_max = MINUS_INFINITY, row_sum = 0.0f;
    for (i64 key = threadIdx.x; key < keys; key += 32) row_max = fmaxf(row_max, score(key));
    row_max = warp_max<32>(row_max);
    const f32 shift = row_max == MINUS_INFINITY ? 0.0f : row_max;
    for (i64 key = threadIdx.x; key < keys; key += 32) row_sum += expf(score(key) - shift);
    row_sum = warp_sum<32>(row_sum);
    const f32 factor = row_sum == 0.0f ? 0.0f : 1.0f / row_sum;
    for (i64 key = threadIdx.x; key < keys; key += 32)
        probs[row * pitch + key] = from_f32<PROB>(expf(score(key) - shift) * factor);
    if (request.log_sum_exp && threadIdx.x == 0)
        request.log_sum_exp[query * request.heads + head] = row_max + logf(row_sum);
}
#endif

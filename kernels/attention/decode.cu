// bf16 attention for sequences of one query, as in text decoding. As in flash-decoding, each sequence's keys are split
// among blocks, and a second kernel combines the splits.
//
// A block takes one split of one KV head, and the query heads that share that head are the rows of the MMA's A operand.
// Each warp takes 16 keys at a time, straight from global memory: a dot product may be summed in any order, so each
// lane takes 16 consecutive bytes of a key.
// check: -DHEAD_SIZE=128 -DOUT=bf16 -DINLINE_WORDS=448
// check: -DHEAD_SIZE=64 -DOUT=f32

constexpr int WARPS = 4, STEP = 16, MAX_GROUP = 8, MAX_SPLITS = 32;
using Piece = Vector<u32, 4>;

// One query head's unnormalised output over some of the keys, with the state of its softmax.
struct Partial {
    f32 acc[HEAD_SIZE], row_max, row_sum;
};

// There is a block for each split, KV head and sequence.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
    attention_decode(const __grid_constant__ Request request, f32 scale, Partial* partials) {
    pdl_launch_dependents();
    pdl_wait();
    const int warp = threadIdx.x / 32, lane_row = threadIdx.x % 32 / 4, quad_lane = threadIdx.x % 4, query = blockIdx.z;
    const Sequence sequence = request.sequences()[query];
    const Extent* extents = request.extents() + sequence.first_extent;
    int keys = 0;
    for (int e = 0; e < sequence.extents; e++) keys += extents[e].rows;
    int2 range = request.key_range(query);
    range.y = min(range.y, keys);
    range.x = min(range.x, range.y);
    const int warp_keys = (range.y - range.x + gridDim.x * WARPS * STEP - 1) / (gridDim.x * WARPS * STEP) * STEP;
    const int first_key = range.x + (blockIdx.x * WARPS + warp) * warp_keys;
    const int end_key = min(range.y, first_key + warp_keys);

    Piece heads[HEAD_SIZE / 32] = {};
    if (lane_row < request.group) {
        FOR_UNROLL(i, HEAD_SIZE / 32)
            heads[i] = ((const Piece*)request.queries.at<bf16>(query, blockIdx.y * request.group +
                                                                          lane_row))[4 * i + quad_lane];
    }
    f32 out[HEAD_SIZE / 8][4] = {}, row_max = NO_MAX, row_sum = 0.0f;
    for (int e = 0, base = 0; e < sequence.extents; base += extents[e++].rows) {
        const Heads all_keys = extents[e].keys, all_values = extents[e].values;
        const int end = min(end_key - base, (int)extents[e].rows);
        for (int row = max(first_key - base, 0); row < end; row += STEP) {
            auto pieces = [&](const Heads& all, int key) {
                return (const Piece*)all.at<bf16>(min(row + key, end - 1), blockIdx.y);
            };
            Piece k[2][HEAD_SIZE / 32], v[4][HEAD_SIZE / 64];
            FOR_UNROLL(half, 2)
                FOR_UNROLL(i, HEAD_SIZE / 32)
                    k[half][i] = pieces(all_keys, 8 * half + lane_row)[4 * i + quad_lane];
            FOR_UNROLL(j, 4)
                FOR_UNROLL(i, HEAD_SIZE / 64)
                    v[j][i] = pieces(all_values, j / 2 * 8 + 2 * quad_lane + j % 2)[8 * i + lane_row];

            f32 scores[2][4] = {}, new_max = row_max;
            FOR_UNROLL(half, 2)
                FOR_UNROLL(i, HEAD_SIZE / 32)
                    FOR_UNROLL(step, 2)
                        mma_m16n8k16(scores[half], {heads[i].at[2 * step], 0, heads[i].at[2 * step + 1], 0},
                                     k[half][i].at[2 * step], k[half][i].at[2 * step + 1]);
            FOR_UNROLL(half, 2)
                FOR_UNROLL(j, 2) {
                    f32& score = scores[half][j];
                    score = row + 8 * half + 2 * quad_lane + j < end ? score * scale * LOG2_E : MINUS_INFINITY;
                    new_max = fmaxf(new_max, score);
                }
            new_max = warp_max<4>(new_max);
            const f32 rescale = fast_exp2(row_max - new_max);
            row_max = new_max;
            row_sum *= rescale;
            FOR_UNROLL(half, 2)
                FOR_UNROLL(j, 2) row_sum += scores[half][j] = fast_exp2(scores[half][j] - row_max);
            const u32 probs[4] = {pack_bf16(scores[0][0], scores[0][1]), 0, pack_bf16(scores[1][0], scores[1][1]), 0};
            // Column n of MMA c is channel 64 (c / 8) + 8 n + c % 8.
            FOR_UNROLL(c, HEAD_SIZE / 8) {
                auto pair = [&](int j) {
                    return __byte_perm(v[j][c / 8].at[c % 8 / 2], v[j + 1][c / 8].at[c % 8 / 2],
                                       c % 2 ? 0x7632 : 0x5410);
                };
                out[c][0] *= rescale;
                out[c][1] *= rescale;
                mma_m16n8k16(out[c], probs, pair(0), pair(2));
            }
        }
    }

    __shared__ Partial warp_partials[WARPS][MAX_GROUP];
    row_sum = warp_sum<4>(row_sum);
    if (quad_lane == 0) {
        warp_partials[warp][lane_row].row_max = row_max;
        warp_partials[warp][lane_row].row_sum = row_sum;
    }
    FOR_UNROLL(c, HEAD_SIZE / 8)
        FOR_UNROLL(j, 2)
            warp_partials[warp][lane_row].acc[c / 8 * 64 + 8 * (2 * quad_lane + j) + c % 8] = out[c][j];
    __syncthreads();
    if (threadIdx.x >= HEAD_SIZE) return;
    FOR_UNROLL(head, MAX_GROUP)
        if (head < request.group) {
            f32 sum = 0.0f;
            row_max = NO_MAX;
            row_sum = 0.0f;
            FOR_UNROLL(other, WARPS) row_max = fmaxf(row_max, warp_partials[other][head].row_max);
            FOR_UNROLL(other, WARPS) {
                const f32 rescale = fast_exp2(warp_partials[other][head].row_max - row_max);
                sum += rescale * warp_partials[other][head].acc[threadIdx.x];
                row_sum += rescale * warp_partials[other][head].row_sum;
            }
            Partial& partial =
                partials[(query * request.heads + blockIdx.y * request.group + head) * gridDim.x + blockIdx.x];
            partial.acc[threadIdx.x] = sum;
            if (threadIdx.x == 0) {
                partial.row_max = row_max;
                partial.row_sum = row_sum;
            }
        }
}

// A block for each query head and sequence, with a thread for each channel.
extern "C" __global__ void __launch_bounds__(HEAD_SIZE)
    combine_decode_splits(const __grid_constant__ Request request, const Partial* partials, int splits) {
    pdl_launch_dependents();
    pdl_wait();
    const int head = blockIdx.x, query = blockIdx.y, lane = threadIdx.x % 32;
    partials += (query * request.heads + head) * splits;
    f32 acc[MAX_SPLITS], sum = 0.0f;
    FOR_UNROLL(split, MAX_SPLITS) acc[split] = split < splits ? partials[split].acc[threadIdx.x] : 0.0f;
    const f32 split_max = lane < splits ? partials[lane].row_max : NO_MAX;
    const f32 row_max = warp_max<32>(split_max);
    const f32 rescale = fast_exp2(split_max - row_max);
    const f32 row_sum = warp_sum<32>(lane < splits ? rescale * partials[lane].row_sum : 0.0f);
    FOR_UNROLL(split, MAX_SPLITS) sum += acc[split] * __shfl_sync(~0u, rescale, split);
    request.out.at<OUT>(query, head)[threadIdx.x] = from_f32<OUT>(row_sum == 0.0f ? 0.0f : sum / row_sum);
    if (request.log_sum_exp && threadIdx.x == 0)
        request.log_sum_exp[query * request.heads + head] = row_max / LOG2_E + logf(row_sum);
}

// bf16 attention for sequences of one query, as in text decoding. The keys of each are split into parts.
//
// A block takes one part of one key head, whose group of query heads are the rows of the tensor cores' left operand. Each
// warp takes 16 keys at a time, straight from memory: the order of channels is free, so a lane takes 16 bytes as they lie.
// needs: heads.cuh
// needs: attention_request.cuh
// check: -DHEAD_SIZE=128 -DOUT=bf16 -DINLINE_WORDS=448
// check: -DHEAD_SIZE=64 -DOUT=f32

constexpr int WARPS = 4, STEP = 16, MOST_GROUP = 8, MOST_PARTS = 32;
constexpr f32 LOWEST = -1e30f;
using Piece = Pack<u32, 4>;

// What some keys give one query head. Their weights were relative to 2^top, and add up to `total`.
struct Partial {
    f32 sums[HEAD_SIZE], top, total;
};

// A block for each part, key head and sequence.
extern "C" __global__ void __launch_bounds__(32 * WARPS) attend_token(const __grid_constant__ Request request, f32 scale, Partial* partials) {
    let_next_start();
    await_previous();
    const int warp = threadIdx.x / 32, line = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4, query = blockIdx.z;
    const Sequence sequence = request.sequences()[query];
    const Extent* extents = request.extents() + sequence.first_extent;
    int keys = 0;
    for (int e = 0; e < sequence.extents; e++) keys += extents[e].rows;
    int2 seen = request.visible(query);
    seen.y = min(seen.y, keys), seen.x = min(seen.x, seen.y);
    const int share = (seen.y - seen.x + gridDim.x * WARPS * STEP - 1) / (gridDim.x * WARPS * STEP) * STEP;
    const int lowest = seen.x + (blockIdx.x * WARPS + warp) * share, highest = min(seen.y, lowest + share);

    Piece heads[HEAD_SIZE / 32] = {};
    if (line < request.group) EACH(i, HEAD_SIZE / 32) heads[i] = ((const Piece*)request.queries.at<bf16>(query, blockIdx.y * request.group + line))[4 * i + quarter];
    f32 out[HEAD_SIZE / 8][4] = {}, top = LOWEST, total = 0.0f;
    for (int e = 0, base = 0; e < sequence.extents; base += extents[e++].rows) {
        const Heads all_keys = extents[e].keys, all_values = extents[e].values;
        const int end = min(highest - base, (int)extents[e].rows);
        for (int row = max(lowest - base, 0); row < end; row += STEP) {
            auto pieces = [&](const Heads& all, int key) { return (const Piece*)all.at<bf16>(min(row + key, end - 1), blockIdx.y); };
            Piece k[2][HEAD_SIZE / 32], v[4][HEAD_SIZE / 64];
            EACH(half, 2) EACH(i, HEAD_SIZE / 32) k[half][i] = pieces(all_keys, 8 * half + line)[4 * i + quarter];
            EACH(j, 4) EACH(i, HEAD_SIZE / 64) v[j][i] = pieces(all_values, j / 2 * 8 + 2 * quarter + j % 2)[8 * i + line];

            f32 scores[2][4] = {}, raised = top;
            EACH(half, 2) EACH(i, HEAD_SIZE / 32) EACH(step, 2)
                multiply_add(scores[half], {heads[i].at[2 * step], 0, heads[i].at[2 * step + 1], 0}, k[half][i].at[2 * step], k[half][i].at[2 * step + 1]);
            EACH(half, 2) EACH(j, 2) {
                f32& score = scores[half][j];
                score = row + 8 * half + 2 * quarter + j < end ? score * scale * LOG2_E : MINUS_INFINITY, raised = fmaxf(raised, score);
            }
            raised = lanes_max<4>(raised);
            const f32 fade = power_of_two(top - raised);
            top = raised, total *= fade;
            EACH(half, 2) EACH(j, 2) total += scores[half][j] = power_of_two(scores[half][j] - top);
            const u32 weights[4] = {pack_bf16(scores[0][0], scores[0][1]), 0, pack_bf16(scores[1][0], scores[1][1]), 0};
            // Column n of product c is channel 64 (c / 8) + 8 n + c % 8.
            EACH(c, HEAD_SIZE / 8) {
                auto pair = [&](int j) { return __byte_perm(v[j][c / 8].at[c % 8 / 2], v[j + 1][c / 8].at[c % 8 / 2], c % 2 ? 0x7632 : 0x5410); };
                out[c][0] *= fade, out[c][1] *= fade;
                multiply_add(out[c], weights, pair(0), pair(2));
            }
        }
    }

    __shared__ Partial own[WARPS][MOST_GROUP];
    total = lanes_sum<4>(total);
    if (quarter == 0) own[warp][line].top = top, own[warp][line].total = total;
    EACH(c, HEAD_SIZE / 8) EACH(j, 2) own[warp][line].sums[c / 8 * 64 + 8 * (2 * quarter + j) + c % 8] = out[c][j];
    __syncthreads();
    if (threadIdx.x >= HEAD_SIZE) return;
    EACH(head, MOST_GROUP) if (head < request.group) {
        f32 sum = 0.0f;
        top = LOWEST, total = 0.0f;
        EACH(other, WARPS) top = fmaxf(top, own[other][head].top);
        EACH(other, WARPS) {
            const f32 fade = power_of_two(own[other][head].top - top);
            sum += fade * own[other][head].sums[threadIdx.x], total += fade * own[other][head].total;
        }
        Partial& partial = partials[(query * request.heads + blockIdx.y * request.group + head) * gridDim.x + blockIdx.x];
        partial.sums[threadIdx.x] = sum;
        if (threadIdx.x == 0) partial.top = top, partial.total = total;
    }
}

// A block for each query head and sequence, with a thread for each channel.
extern "C" __global__ void __launch_bounds__(HEAD_SIZE) join_parts(const __grid_constant__ Request request, const Partial* partials, int parts) {
    let_next_start();
    await_previous();
    const int head = blockIdx.x, query = blockIdx.y, lane = threadIdx.x % 32;
    partials += (query * request.heads + head) * parts;
    f32 sums[MOST_PARTS], sum = 0.0f;
    EACH(part, MOST_PARTS) sums[part] = part < parts ? partials[part].sums[threadIdx.x] : 0.0f;
    const f32 level = lane < parts ? partials[lane].top : LOWEST, top = lanes_max<32>(level), fade = power_of_two(level - top);
    const f32 total = lanes_sum<32>(lane < parts ? fade * partials[lane].total : 0.0f);
    EACH(part, MOST_PARTS) sum += sums[part] * __shfl_sync(~0u, fade, part);
    request.out.at<OUT>(query, head)[threadIdx.x] = narrow<OUT>(total == 0.0f ? 0.0f : sum / total);
    if (request.log_sum_exp && threadIdx.x == 0) request.log_sum_exp[query * request.heads + head] = top / LOG2_E + logf(total);
}

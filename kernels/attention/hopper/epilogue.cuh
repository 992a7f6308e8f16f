// The epilogue of Hopper's two attention kernels, and the kernel that merges split tiles.

// Transposes a 4 × 4 matrix of words across a quad, so that each lane can store 16 consecutive bytes.
INLINE void quad_transpose(u32 (&words)[4]) {
    FOR_UNROLL(step, 2)
        FOR_UNROLL(pair, 2) {
            const int bit = 1 << step, low = pair << (1 - step);
            const bool upper = threadIdx.x & bit;
            const u32 received = __shfl_xor_sync(~0u, upper ? words[low] : words[low + bit], bit);
            words[low] = upper ? received : words[low];
            words[low + bit] = upper ? words[low + bit] : received;
        }
}

// Stores a head as one INT8 group. `factors` multiply the accumulators of the lane's two rows.
INLINE void store_group(const f32 (&out)[64], const f32 (&factors)[2], const Request& request, const WorkItem& work) {
    const int lane = threadIdx.x % 4;
    u32 runs[8][4], codes[1][8][2];
    f32 scales[2];
    FOR_UNROLL(i, 32)
        runs[i / 4][i % 4] = pack_bf16(out[2 * i] * factors[i % 2], out[2 * i + 1] * factors[i % 2]);
    quantize_group(&runs, codes, scales);
    FOR_UNROLL(half, 2) {
        const bool valid = work.row(half) < work.queries;
        const int query = work.query(half);
        if (valid && lane == 0) request.out_scales[(i64)query * request.heads + work.head] = scales[half];
        FOR_UNROLL(part, 2) {
            u32 words[4];
            FOR_UNROLL(i, 4) words[i] = codes[0][4 * part + i][half];
            quad_transpose(words);
            if (valid)
                *(uint4*)(request.out.at<i8>(query, work.head) + 64 * part + 16 * lane) =
                    make_uint4(words[0], words[1], words[2], words[3]);
        }
    }
}

// Divides the accumulators by `row_sum`, and stores them and the log-sum-exp.
INLINE void store_output(const f32 (&out)[64], const f32 (&row_max)[2], const f32 (&row_sum)[2], const Request& request,
                         const WorkItem& work) {
    const int lane = threadIdx.x % 4;
    f32 factors[2];
    FOR_UNROLL(half, 2) {
        const bool valid = work.row(half) < work.queries;
        const int query = work.query(half);
        if (request.log_sum_exp && valid && lane == 0)
            request.log_sum_exp[(i64)query * request.heads + work.head] = row_max[half] / LOG2_E + logf(row_sum[half]);
        f32 factor = row_sum[half] == 0.0f ? 0.0f : __fdividef(1.0f, row_sum[half]);
        factors[half] = factor;
        if (sizeof(OUT) == 1 && !IS_INTEGER<OUT>) {
            factor = __fdividef(factor, fmaxf(*request.out_scale, 1e-30f));
            if (valid && lane == 0 && work.head == 0) request.out_scales[query] = *request.out_scale;
        }
        OUT* row = request.out.at<OUT>(query, work.head);
        auto value = [&](int j, int e) { return out[4 * j + 2 * half + e] * factor; };
        u32 words[4];
        if constexpr (sizeof(OUT) == 4) {
            FOR_UNROLL(j, 16)
                if (valid) *(float2*)(row + 8 * j + 2 * lane) = make_float2(value(j, 0), value(j, 1));
        } else if constexpr (sizeof(OUT) == 2) {
            FOR_UNROLL(part, 4) {
                FOR_UNROLL(i, 4) words[i] = pack_bf16(value(4 * part + i, 0), value(4 * part + i, 1));
                quad_transpose(words);
                if (valid) *(uint4*)(row + 32 * part + 8 * lane) = make_uint4(words[0], words[1], words[2], words[3]);
            }
        } else if constexpr (!IS_INTEGER<OUT>) {
            FOR_UNROLL(part, 2) {
                auto pair = [&](int j) { return (u32)pack_fp8(value(8 * part + j, 0), value(8 * part + j, 1)); };
                FOR_UNROLL(i, 4) words[i] = pair(2 * i) | pair(2 * i + 1) << 16;
                quad_transpose(words);
                auto joined = [&](int i, u32 which) { return __byte_perm(words[i], words[i + 1], which); };
                if (valid)
                    *(uint4*)(row + 64 * part + 16 * lane) =
                        make_uint4(joined(0, 0x5410), joined(2, 0x5410), joined(0, 0x7632), joined(2, 0x7632));
            }
        }
    }
    if (IS_INTEGER<OUT>) store_group(out, factors, request, work);
}

// A thread's partial result for a split: 16 vectors of accumulators, and then one of `row_max` and `row_sum`.
INLINE float4* partial(const Request& request, int part, int index) {
    return request.partials + (part * 17 + index) * 32 * CONSUMER_WARPS + threadIdx.x;
}

INLINE void epilogue(const f32 (&out)[64], const f32 (&row_max)[2], const f32 (&row_sum)[2], const Request& request,
                     const WorkItem& work, int item) {
    if (item < request.whole_tiles) return store_output(out, row_max, row_sum, request, work);
    if (threadIdx.x / 32 * 16 >= work.queries) return;
    FOR_UNROLL(i, 16)
        *partial(request, item - request.whole_tiles, i) =
            make_float4(out[4 * i], out[4 * i + 1], out[4 * i + 2], out[4 * i + 3]);
    *partial(request, item - request.whole_tiles, 16) = make_float4(row_max[0], row_max[1], row_sum[0], row_sum[1]);
}

// Merges the splits of a tile. There is a block for each split tile, whose threads mirror the consumers'.
extern "C" __global__ void __launch_bounds__(32 * CONSUMER_WARPS)
    combine_splits(const __grid_constant__ Request request) {
    const WorkItem work(request, request.whole_tiles + blockIdx.x);
    if (threadIdx.x / 32 * 16 >= work.queries) return;
    f32 out[64] = {}, row_max[2] = {NO_MAX, NO_MAX}, row_sum[2] = {};
    for (int part = blockIdx.x; part < request.split_tiles * request.splits; part += request.split_tiles) {
        const float4 state = *partial(request, part, 16);
        f32 rescales[2], split_weights[2];
        FOR_UNROLL(half, 2) {
            const f32 split_max = half ? state.y : state.x, new_max = fmaxf(row_max[half], split_max);
            rescales[half] = fast_exp2(row_max[half] - new_max);
            split_weights[half] = fast_exp2(split_max - new_max);
            row_max[half] = new_max;
            row_sum[half] = row_sum[half] * rescales[half] + (half ? state.w : state.z) * split_weights[half];
        }
        FOR_UNROLL(i, 16) {
            const float4 split_out = *partial(request, part, i);
            const f32 terms[4] = {split_out.x, split_out.y, split_out.z, split_out.w};
            FOR_UNROLL(e, 4)
                out[4 * i + e] = out[4 * i + e] * rescales[e / 2] + terms[e] * split_weights[e / 2];
        }
    }
    store_output(out, row_max, row_sum, request, work);
}

// BAGEL's classifier-free guidance over text and image conditions, with renormalisation. It runs as one block, whose
// warps each take a token at a time.
// check: -DWARPS=32

enum Renorm { GLOBAL, CHANNEL, TEXT_CHANNEL };

#define FOR_TOKENS for (u64 first = threadIdx.x / 32 * width; first < count; first += WARPS * width)
#define FOR_CHANNELS for (u64 i = first + threadIdx.x % 32; i < first + width; i += 32)

// An image scale of 1 leaves `no_image` without effect.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
    classifier_free_guidance(const f32* conditional, const f32* no_text, const f32* no_image, f32* out, u64 count,
                             u64 width, f32 text_scale, f32 image_scale, f32 renorm_min, u32 renorm) {
    auto image_guided = [&](f32 y, u64 i) {
        return image_scale > 1.0f ? no_image[i] + image_scale * (y - no_image[i]) : y;
    };
    auto guided = [&](u64 i) {
        const f32 y = no_text[i] + text_scale * (conditional[i] - no_text[i]);
        return renorm == TEXT_CHANNEL ? y : image_guided(y, i);
    };
    auto squares = [&](u64 first) {
        float2 both = {};
        FOR_CHANNELS {
            both.x += conditional[i] * conditional[i];
            both.y += guided(i) * guided(i);
        }
        return make_float2(warp_sum<32>(both.x), warp_sum<32>(both.y));
    };
    float2 all = {};
    if (renorm == GLOBAL) {
        __shared__ float2 warp_squares[WARPS];
        FOR_TOKENS {
            const float2 token_squares = squares(first);
            all.x += token_squares.x;
            all.y += token_squares.y;
        }
        if (threadIdx.x % 32 == 0) warp_squares[threadIdx.x / 32] = all;
        __syncthreads();
        all = {};
        FOR_UNROLL(warp, WARPS) {
            all.x += warp_squares[warp].x;
            all.y += warp_squares[warp].y;
        }
    }
    FOR_TOKENS {
        const float2 both = renorm == GLOBAL ? all : squares(first);
        const f32 factor = fminf(fmaxf(sqrtf(both.x) / (sqrtf(both.y) + 1e-8f), renorm_min), 1.0f);
        FOR_CHANNELS out[i] = renorm == TEXT_CHANNEL ? image_guided(guided(i) * factor, i) : guided(i) * factor;
    }
}

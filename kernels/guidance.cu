// BAGEL's guidance, in one block of which each warp takes a token at a time. `plugins/families/bagel/src/guidance.rs` has the CPU twin.
// check: -DWARPS=32

enum Renorm { GLOBAL, CHANNEL, TEXT_CHANNEL };

#define EACH_TOKEN for (u64 first = threadIdx.x / 32 * width; first < count; first += WARPS * width)
#define EACH_FEATURE for (u64 i = first + threadIdx.x % 32; i < first + width; i += 32)

// An image scale of 1 leaves `no_image` without effect.
extern "C" __global__ void __launch_bounds__(32 * WARPS)
guide(const f32* plain, const f32* no_text, const f32* no_image, f32* out, u64 count, u64 width, f32 text_scale, f32 image_scale, f32 least, u32 renorm) {
    auto by_image = [&](f32 y, u64 i) { return image_scale > 1.0f ? no_image[i] + image_scale * (y - no_image[i]) : y; };
    auto measured = [&](u64 i) {
        const f32 y = no_text[i] + text_scale * (plain[i] - no_text[i]);
        return renorm == TEXT_CHANNEL ? y : by_image(y, i);
    };
    auto squares = [&](u64 first) {
        float2 both = {};
        EACH_FEATURE both.x += plain[i] * plain[i], both.y += measured(i) * measured(i);
        return make_float2(lanes_sum<32>(both.x), lanes_sum<32>(both.y));
    };
    float2 all = {};
    if (renorm == GLOBAL) {
        __shared__ float2 shares[WARPS];
        EACH_TOKEN {
            const float2 own = squares(first);
            all.x += own.x, all.y += own.y;
        }
        if (threadIdx.x % 32 == 0) shares[threadIdx.x / 32] = all;
        __syncthreads();
        all = {};
        EACH(warp, WARPS) all.x += shares[warp].x, all.y += shares[warp].y;
    }
    EACH_TOKEN {
        const float2 both = renorm == GLOBAL ? all : squares(first);
        const f32 factor = fminf(fmaxf(sqrtf(both.x) / (sqrtf(both.y) + 1e-8f), least), 1.0f);
        EACH_FEATURE out[i] = renorm == TEXT_CHANNEL ? by_image(measured(i) * factor, i) : measured(i) * factor;
    }
}

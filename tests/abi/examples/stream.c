// Streams a video as raw RGB:  stream MODEL PROMPT | ffplay -f rawvideo -pixel_format rgb24 -video_size 256x128 -
#include <rillet.h>
#include <stdio.h>
#include <stdlib.h>

static void check(rillet_error *error) {
    if (error) fprintf(stderr, "%s\n", rillet_error_message(error)), exit(1);
}

int main(int argc, char **argv) {
    rillet_runtime *runtime; rillet_model *model; rillet_options *request; rillet_sampler *sampler; rillet_decoder *decoder;
    if (argc != 3) return fprintf(stderr, "usage: %s MODEL PROMPT\n", argv[0]), 2;
    check(rillet_runtime_create(NULL, NULL, &runtime));
    check(rillet_model_load(runtime, argv[1], NULL, &model));
    check(rillet_options_create(&request));
    check(rillet_options_set_json(request, NULL, "{\"width\": 256, \"height\": 128, \"pixel_frames\": 61}"));
    check(rillet_options_set_string(request, "prompt", argv[2]));
    check(rillet_sampler_create(model, NULL, request, &sampler));
    check(rillet_decoder_create(model, NULL, &decoder));

    for (rillet_step step = {.size = sizeof step}; !step.done;) {
        check(rillet_sampler_step(sampler, &step));
        if (!step.ready) continue;
        rillet_tensor latents;
        rillet_frames frames = {.size = sizeof frames, .format = RILLET_FORMAT_RGB8};
        check(rillet_sampler_read(sampler, step.ready, RILLET_DEVICE_ANY, &latents));
        check(rillet_decoder_push(decoder, &latents));
        check(rillet_decoder_take(decoder, &frames));
        fwrite(frames.data, frames.row_pitch, frames.count * frames.height, stdout);
    }

    rillet_decoder_release(decoder); rillet_sampler_release(sampler); rillet_options_release(request);
    rillet_model_release(model); rillet_runtime_release(runtime);
    return 0;
}

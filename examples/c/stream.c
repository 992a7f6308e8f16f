// Streams a video as raw RGB, at the model's usual size:
//   stream examples/demo/model "a red circle moves left" | ffplay -f rawvideo -pixel_format rgb24 -video_size 128x128 -
#include <rillet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

static void check(rillet_error *error) {
    if (error) fprintf(stderr, "%s\n", rillet_error_message(error)), exit(1);
}

// With no log callback, warnings are read from a description. The runtime's has those of all its objects.
static void show_warnings(const rillet_runtime *runtime) {
    rillet_options *description; const char *warnings;
    check(rillet_runtime_describe(runtime, &description));
    check(rillet_options_get_json(description, "warnings", &warnings));
    if (strcmp(warnings, "[]")) fprintf(stderr, "warnings: %s\n", warnings);
    rillet_options_release(description);
}

int main(int argc, char **argv) {
    rillet_runtime *runtime; rillet_model *model; rillet_options *request; rillet_sampler *sampler; rillet_decoder *decoder;
    if (argc != 3) return fprintf(stderr, "usage: %s MODEL PROMPT\n", argv[0]), 2;
#ifdef _WIN32
    _setmode(_fileno(stdout), _O_BINARY);
#endif
    check(rillet_runtime_create(NULL, NULL, &runtime));
    check(rillet_model_load(runtime, argv[1], NULL, &model));
    check(rillet_options_create(&request));
    check(rillet_options_set_int(request, "pixel_frames", 61));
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
    show_warnings(runtime);

    rillet_decoder_release(decoder); rillet_sampler_release(sampler); rillet_options_release(request);
    rillet_model_release(model); rillet_runtime_release(runtime);
    return 0;
}

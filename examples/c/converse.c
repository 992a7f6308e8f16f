// Holds a conversation about an image, and then edits it:  converse MODEL IN.ppm OUT.ppm INSTRUCTION [QUESTION]...
#include <rillet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void fail(const char *message) { fprintf(stderr, "%s\n", message), exit(1); }

static void check(rillet_error *error) {
    if (error) fail(rillet_error_message(error));
}

// With no log callback, warnings are read from a description. The runtime's has those of all its objects.
static void show_warnings(const rillet_runtime *runtime) {
    rillet_options *description; const char *warnings;
    check(rillet_runtime_describe(runtime, &description));
    check(rillet_options_get_json(description, "warnings", &warnings));
    if (strcmp(warnings, "[]")) fprintf(stderr, "warnings: %s\n", warnings);
    rillet_options_release(description);
}

// A binary PPM file with no comments. `shape` must last as long as the tensor.
static rillet_tensor read_image(const char *path, int64_t shape[3]) {
    FILE *file = fopen(path, "rb");
    unsigned short width, height;
    if (!file || fscanf(file, "P6 %hu %hu 255%*c", &width, &height) != 2) fail("cannot read the image as a binary PPM");
    size_t bytes = (size_t)3 * width * height;
    void *data = malloc(bytes);
    if (!data || fread(data, 1, bytes, file) != bytes) fail("the image is cut short");
    fclose(file);
    shape[0] = height, shape[1] = width, shape[2] = 3;
    return (rillet_tensor){.data = data, .device = {RILLET_DEVICE_CPU, 0}, .ndim = 3, .dtype = {RILLET_DTYPE_UINT, 8, 1}, .shape = shape};
}

// Prints the reply as it comes, and replaces the conversation with one that has both the question and the reply.
static void ask(rillet_model *model, rillet_cache **conversation, const char *question) {
    rillet_options *request; rillet_sampler *sampler; rillet_tensor text;
    check(rillet_options_create(&request));
    check(rillet_options_set_cache(request, "context", *conversation));
    check(rillet_options_set_string(request, "prompt", question));
    check(rillet_options_set_int(request, "max_tokens", 200));
    check(rillet_sampler_create(model, "text", request, &sampler));
    printf("> %s\n", question);
    for (rillet_step step = {.size = sizeof step}; !step.done; fflush(stdout)) {
        check(rillet_sampler_step(sampler, &step));
        check(rillet_sampler_read(sampler, "text", RILLET_DEVICE_CPU, &text));
        fwrite(text.data, 1, text.shape[0], stdout);
    }
    printf("\n");
    rillet_cache_release(*conversation);
    check(rillet_sampler_fork_cache(sampler, "context", conversation));
    rillet_sampler_release(sampler); rillet_options_release(request);
}

// The conversation has an image, so the image that it asks for is an edit.
static void edit(rillet_model *model, rillet_cache *conversation, const char *instruction, const char *path) {
    rillet_options *request; rillet_sampler *sampler; rillet_decoder *decoder; rillet_tensor latents;
    check(rillet_options_create(&request));
    check(rillet_options_set_cache(request, "context", conversation));
    check(rillet_options_set_string(request, "prompt", instruction));
    check(rillet_sampler_create(model, "image", request, &sampler));
    for (rillet_step step = {.size = sizeof step}; !step.done;) check(rillet_sampler_step(sampler, &step));

    rillet_frames frames = {.size = sizeof frames, .format = RILLET_FORMAT_RGB8};
    check(rillet_decoder_create(model, NULL, &decoder));
    check(rillet_sampler_read(sampler, "latents", RILLET_DEVICE_ANY, &latents));
    check(rillet_decoder_push(decoder, &latents));
    check(rillet_decoder_take(decoder, &frames));
    FILE *file = fopen(path, "wb");
    if (!file || fprintf(file, "P6 %d %d 255\n", frames.width, frames.height) < 0 ||
        fwrite(frames.data, frames.row_pitch * frames.height, 1, file) != 1 || fclose(file)) fail("cannot write the image");
    rillet_decoder_release(decoder); rillet_sampler_release(sampler); rillet_options_release(request);
}

int main(int argc, char **argv) {
    rillet_runtime *runtime; rillet_model *model; rillet_cache *conversation; rillet_options *first;
    if (argc < 5) return fprintf(stderr, "usage: %s MODEL IN.ppm OUT.ppm INSTRUCTION [QUESTION]...\n", argv[0]), 2;
    int64_t shape[3];
    rillet_tensor image = read_image(argv[2], shape);
    check(rillet_runtime_create(NULL, NULL, &runtime));
    check(rillet_model_load(runtime, argv[1], NULL, &model));
    check(rillet_cache_create(model, NULL, &conversation));
    check(rillet_options_create(&first));
    check(rillet_options_set_tensor(first, "image", &image));
    check(rillet_cache_append(conversation, first));

    for (int question = 5; question < argc; question++) ask(model, &conversation, argv[question]);
    edit(model, conversation, argv[4], argv[3]);
    show_warnings(runtime);

    rillet_options_release(first); rillet_cache_release(conversation);
    rillet_model_release(model); rillet_runtime_release(runtime);
    free(image.data);
    return 0;
}

// A video family for the tests of the encoder, the player and the page. Its latents are the frames themselves.
//
// With an input, a block is the next four input frames. Without one, each pixel holds three bytes: the prompt's first, the
// frame's number and `level`. A block takes `steps` steps, each of which sleeps.
#define _POSIX_C_SOURCE 200809L
#include <math.h>
#include <rillet_plugin.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { BLOCK = 4 };

#define TEXT(...) #__VA_ARGS__
#define SIZE TEXT("width": {"type": "int", "default": 32}, "height": {"type": "int", "default": 16}, "inputs": {"type": "list"})
#define LEVEL TEXT("level": {"type": "int", "default": 0, "min": 0, "max": 100})
static const char SCHEMA[] =
    TEXT({"tasks": {"stream": {"kind": "sampler", "help": "", "outputs": {"latents": ""}, "options": {) SIZE "," LEVEL ","
    TEXT("prompt": {"type": "string", "required": true}, "pixel_frames": {"type": "int"}, "steps": {"type": "int", "default": 1},
         "step_ms": {"type": "int", "default": 0}, "failing_frame": {"type": "int"}, "grain": {"type": "int", "default": 0}},
         "updates": {"prompt": {"type": "string"}, "restart": {"type": "bool"}, "video_latents": {"type": "tensor"},) LEVEL
    TEXT(}}, "decoder": {"kind": "decoder", "help": "", "options": {"decode_ms": {"type": "int", "default": 0}}},
         "encoder": {"kind": "encoder", "help": "", "outputs": {"video_latents": ""}, "options": {) SIZE "}}}}";

typedef struct {
    int64_t shape[4], steps, sleep_ms, wanted, failing, grain, made, step, queued, level, block_level;
    int has_input;
    unsigned char prompt, block_prompt;
    float *latents, *queue;
} state;

static const rillet_value *option(const rillet_value *options, const char *name) {
    const rillet_value *all = options->data;
    for (size_t index = 0; index < options->count; index++)
        if (!strcmp(all[index].name, name)) return &all[index];
    return NULL;
}

static int64_t integer(const rillet_value *options, const char *name, int64_t absent) {
    return option(options, name) ? option(options, name)->integer : absent;
}

static size_t frame_values(const state *self) { return (size_t)(self->shape[1] * self->shape[2] * 3); }

static rillet_tensor on_host(float *data, const int64_t *shape) {
    return (rillet_tensor){.data = data, .device = {RILLET_DEVICE_CPU, 0}, .ndim = 4, .dtype = {RILLET_DTYPE_FLOAT, 32, 1}, .shape = shape};
}

static rillet_error *sleep_ms(rillet_context *context, int64_t count) {
    rillet_error *error = NULL;
    while (count-- > 0 && !(error = context->host->check_cancelled(context))) nanosleep(&(struct timespec){0, 1000000}, NULL);
    return error;
}

static uint32_t claim(rillet_context *context, const rillet_source *source, const rillet_value *options) {
    const char *file = context->host->source_file(source, 0);
    return file && !strcmp(file, "mirror.txt") ? 100 : 0;
}

static rillet_error *load(rillet_context *context, const rillet_source *source, const rillet_value *options, void **model) {
    static const rillet_value video = {.kind = RILLET_VALUE_STRING, .data = "video", .count = 5};
    const rillet_value entries[] = {
        {.name = "fps", .kind = RILLET_VALUE_INT, .integer = 24}, {.name = "inputs", .kind = RILLET_VALUE_LIST, .data = &video, .count = 1}};
    *model = (void *)SCHEMA;
    return context->host->set_result(context, &(rillet_value){.kind = RILLET_VALUE_MAP, .data = entries, .count = 2});
}

static rillet_error *update(rillet_context *context, void *object, const rillet_value *options) {
    state *self = object;
    const rillet_value *prompt = option(options, "prompt"), *frames = option(options, "video_latents");
    if (prompt && *(const char *)prompt->data == '!') return context->host->error_create(RILLET_ERROR_INVALID_ARGUMENT, "no shouting");
    if (prompt) self->prompt = *(const unsigned char *)prompt->data;
    if (option(options, "restart")) self->step = 0;
    self->level = integer(options, "level", self->level);
    if (!frames) return NULL;
    const rillet_tensor *tensor = frames->data;
    self->queue = realloc(self->queue, sizeof(float) * frame_values(self) * (size_t)(self->queued + tensor->shape[0]));
    const rillet_tensor end = on_host(self->queue + frame_values(self) * (size_t)self->queued, tensor->shape);
    self->queued += tensor->shape[0];
    return context->host->copy(context, tensor, &end);
}

static rillet_error *create(rillet_context *context, const void *model, const char *task, const rillet_value *options, void **made) {
    state *self = *made = calloc(1, sizeof *self);
    *self = (state){.shape = {BLOCK, integer(options, "height", 1), integer(options, "width", 1), 3},
                    .steps = integer(options, "steps", 1),
                    .sleep_ms = integer(options, "step_ms", 0) + integer(options, "decode_ms", 0),
                    .wanted = integer(options, "pixel_frames", INT64_MAX),
                    .failing = integer(options, "failing_frame", -1),
                    .grain = integer(options, "grain", 0),
                    .has_input = option(options, "inputs") && option(options, "inputs")->count};
    self->latents = malloc(sizeof(float) * BLOCK * frame_values(self));
    return update(context, self, options);
}

static void release(rillet_context *context, void *object) {
    state *self = object;
    free(self->latents), free(self->queue), free(self);
}

static int64_t frames_needed(const state *self) { return self->has_input && self->queued < BLOCK ? BLOCK - self->queued : 0; }

static rillet_error *describe(rillet_context *context, void *object) {
    const state *self = object;
    const rillet_value entries[] = {{.name = "height", .kind = RILLET_VALUE_INT, .integer = self->shape[1]},
                                    {.name = "width", .kind = RILLET_VALUE_INT, .integer = self->shape[2]},
                                    {.name = "frames_needed", .kind = RILLET_VALUE_INT, .integer = frames_needed(self)}};
    return context->host->set_result(context, &(rillet_value){.kind = RILLET_VALUE_MAP, .data = entries, .count = 3});
}

static rillet_error *step(rillet_context *context, void *object, rillet_step *report) {
    state *self = object;
    const size_t values = frame_values(self);
    if (frames_needed(self) || self->made >= self->wanted) return context->host->error_create(RILLET_ERROR_STATE, "not now");
    if (self->step == 0) self->block_prompt = self->prompt, self->block_level = self->level;
    rillet_error *error = sleep_ms(context, self->sleep_ms);
    if (error) return error;
    report->steps_left = (int32_t)(self->steps - ++self->step);
    if (report->steps_left) return NULL;
    if (self->has_input) {
        memcpy(self->latents, self->queue, sizeof(float) * BLOCK * values);
        memmove(self->queue, self->queue + BLOCK * values, sizeof(float) * values * (size_t)(self->queued -= BLOCK));
    }
    uint32_t random = (uint32_t)self->made;
    for (int64_t frame = 0; frame < BLOCK && !self->has_input; frame++) {
        const int64_t bytes[] = {self->block_prompt, (self->made + frame) % 256, self->block_level};
        for (size_t at = 0; at < values; at++) {
            random = random * 1664525 + 1013904223;
            self->latents[frame * values + at] = (float)(bytes[at % 3] + ((random >> 24) * self->grain >> 8)) / 127.5f - 1;
        }
    }
    if (self->made <= self->failing && self->failing < self->made + BLOCK) self->latents[(self->failing - self->made) * values] = NAN;
    report->ready = "latents", report->first = self->made, report->count = BLOCK;
    self->made += BLOCK, self->step = 0;
    report->done = self->made >= self->wanted, report->steps_left = report->done ? 0 : (int32_t)self->steps;
    return NULL;
}

static rillet_error *lend(rillet_context *context, void *object, const char *name, rillet_tensor *tensor) {
    *tensor = on_host(((state *)object)->latents, ((state *)object)->shape);
    return NULL;
}

static rillet_error *measure(rillet_context *context, void *decoder, const rillet_tensor *latents, size_t *shape) {
    if (latents->ndim != 4) return context->host->error_create(RILLET_ERROR_INVALID_ARGUMENT, "the latents must be frames");
    for (int axis = 0; axis < 3; axis++) shape[axis] = (size_t)latents->shape[axis];
    return NULL;
}

static rillet_error *decode(rillet_context *context, void *decoder, const rillet_tensor *latents, const rillet_tensor *frames) {
    rillet_error *error = sleep_ms(context, ((state *)decoder)->sleep_ms);
    return error ? error : context->host->copy(context, latents, frames);
}

static rillet_error *encode(rillet_context *context, void *encoder, const rillet_tensor *frames, const rillet_outputs *outputs) {
    return outputs->emit(outputs->user, "video_latents", frames);
}

static const void *extension(const char *name) {
    static const rillet_lifecycle life = {.size = sizeof life, .create = create, .release = release, .describe = describe};
    static const rillet_sampler_table samplers = {.size = sizeof samplers, .lifecycle = &life, .step = step, .read = lend, .update = update};
    static const rillet_decoder_table decoders = {.size = sizeof decoders, .lifecycle = &life, .rounds_pixels = 1, .measure = measure, .decode = decode};
    static const rillet_encoder_table encoders = {.size = sizeof encoders, .lifecycle = &life, .encode = encode};
    if (!strcmp(name, "rillet.sampler/1")) return &samplers;
    if (!strcmp(name, "rillet.encoder/1")) return &encoders;
    return strcmp(name, "rillet.decoder/1") ? NULL : &decoders;
}

const rillet_plugin *rillet_plugin_entry(const rillet_host *host) {
    static const rillet_family family = {.size = sizeof family, .name = "mirror", .schema = SCHEMA, .claim = claim, .load = load, .extension = extension};
    static const rillet_family *const families[] = {&family};
    static const rillet_plugin plugin = {.size = sizeof plugin, .abi = RILLET_PLUGIN_ABI, .host_size = sizeof *host, .families = families, .family_count = 1};
    return &plugin;
}

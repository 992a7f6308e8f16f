// A whole family in C: heat spreads round a ring of cells, a step at a time, by three weights from a file.
#include <rillet_plugin.h>
#include <stdlib.h>
#include <string.h>

#define WEIGHTS "heat.safetensors"
#define THREADS 256

static const char SCHEMA[] =
    "{\"tasks\": {\"spread\": {\"kind\": \"sampler\", \"help\": \"heat that starts in the first cell\","
    "  \"options\": {\"cells\": {\"type\": \"int\", \"default\": 1000, \"min\": 1, \"max\": 1000000, \"help\": \"in the ring\"},"
    "                \"steps\": {\"type\": \"int\", \"default\": 16, \"min\": 1, \"help\": \"to take\"}},"
    "  \"outputs\": {\"heat\": \"f32 [cells]\"}}}}";

static const char KERNEL[] =
#include "spread.inc"
    ;

static const rillet_dtype F32 = {RILLET_DTYPE_FLOAT, 32, 1};

typedef struct {
    rillet_buffer *buffer;
    void *taps;
} model;

typedef struct {
    const model *model;
    int64_t cells, steps, taken;
    rillet_buffer *buffer;
    // Two rings: a step reads one and writes the other.
    void *rings;
} sampler;

// The core has checked the options against the schema, and filled in the defaults.
static int64_t integer(const rillet_value *options, const char *name) {
    const rillet_value *option = options->data;
    while (strcmp(option->name, name)) option++;
    return option->integer;
}

static rillet_error *out_of_memory(rillet_context *context) {
    return context->host->error_create(RILLET_ERROR_OUT_OF_MEMORY, "the host has no memory left");
}

static uint32_t claim(rillet_context *context, const rillet_source *source, const rillet_value *options) {
    const char *file;
    (void)options;
    for (size_t index = 0; (file = context->host->source_file(source, index)); index++)
        if (!strcmp(file, WEIGHTS)) return 100;
    return 0;
}

static rillet_error *load(rillet_context *context, const rillet_source *source, const rillet_value *options, void **loaded) {
    const int64_t shape[] = {3};
    const rillet_weight_request request = {.size = sizeof request, .name = "taps", .shape = shape, .ndim = 1, .dtype = F32};
    rillet_weights *file = NULL;
    rillet_dtype dtype;
    model *self = calloc(1, sizeof *self);
    (void)options;
    rillet_error *error = self ? context->host->weights_open(source, WEIGHTS, &file) : out_of_memory(context);
    if (!error) error = context->host->weights_read(context, file, &request, &self->buffer, &self->taps, &dtype);
    if (file) context->host->weights_release(file);
    if (error) free(self);
    else *loaded = self;
    return error;
}

static void model_release(rillet_context *context, void *object) {
    context->host->buffer_release(((model *)object)->buffer);
    free(object);
}

static rillet_tensor ring_after(const rillet_context *context, const sampler *self, int64_t steps) {
    float *data = (float *)self->rings + steps % 2 * self->cells;
    return (rillet_tensor){.data = data, .device = context->device, .ndim = 1, .dtype = F32, .shape = &self->cells};
}

static rillet_error *reset(rillet_context *context, void *object) {
    sampler *self = object;
    float hot = 1.0f;
    const int64_t one[] = {1};
    const rillet_tensor spark = {.data = &hot, .device = {RILLET_DEVICE_CPU, 0}, .ndim = 1, .dtype = F32, .shape = one};
    rillet_tensor ring = ring_after(context, self, self->taken = 0);
    rillet_error *error = context->host->zero(context, &ring);
    ring.shape = one;
    return error ? error : context->host->copy(context, &spark, &ring);
}

static void release(rillet_context *context, void *object) {
    if (((sampler *)object)->buffer) context->host->buffer_release(((sampler *)object)->buffer);
    free(object);
}

static rillet_error *create(rillet_context *context, const void *model, const char *task, const rillet_value *options, void **made) {
    sampler *self = malloc(sizeof *self);
    (void)task;
    if (!self) return out_of_memory(context);
    *self = (sampler){.model = model, .cells = integer(options, "cells"), .steps = integer(options, "steps")};
    const size_t bytes = 2 * (size_t)self->cells * sizeof(float);
    rillet_error *error = context->host->allocate(context, bytes, RILLET_MEMORY_OWNED, &self->buffer, &self->rings);
    if (!error) error = reset(context, self);
    if (error) release(context, self);
    else *made = self;
    return error;
}

static rillet_error *spread(rillet_context *context, const float *taps, const float *from, float *to, int cells) {
    if (context->device.kind == RILLET_DEVICE_CUDA) {
        // The core compiles the kernel, caches it, and queues it on this sampler's stream.
        void *arguments[] = {&taps, &from, &to, &cells};
        const uint32_t blocks = (uint32_t)(cells + THREADS - 1) / THREADS;
        const rillet_launch launch = {
            .size = sizeof launch, .source = KERNEL, .entry = "spread", .grid = {blocks, 1, 1}, .block = {THREADS, 1, 1}, .arguments = arguments};
        return context->host->launch(context, &launch);
    }
    for (int cell = 0; cell < cells; cell++)
        to[cell] = taps[0] * from[(cell + cells - 1) % cells] + taps[1] * from[cell] + taps[2] * from[(cell + 1) % cells];
    return NULL;
}

static rillet_error *step(rillet_context *context, void *object, rillet_step *report) {
    sampler *self = object;
    if (self->taken == self->steps) return context->host->error_create(RILLET_ERROR_STATE, "the request has finished");
    const rillet_tensor from = ring_after(context, self, self->taken), to = ring_after(context, self, self->taken + 1);
    rillet_error *error = spread(context, self->model->taps, from.data, to.data, (int)self->cells);
    if (error) return error;
    report->ready = "heat", report->first = self->taken++, report->count = 1, report->done = self->taken == self->steps;
    return NULL;
}

// The core has checked the name, and there is only one.
static rillet_error *lend(rillet_context *context, void *object, const char *name, rillet_tensor *tensor) {
    (void)name;
    *tensor = ring_after(context, object, ((sampler *)object)->taken);
    return NULL;
}

static const void *extension(const char *name) {
    static const rillet_lifecycle lifecycle = {.size = sizeof lifecycle, .create = create, .release = release, .reset = reset};
    static const rillet_sampler_table samplers = {.size = sizeof samplers, .lifecycle = &lifecycle, .step = step, .read = lend};
    return strcmp(name, "rillet.sampler/1") ? NULL : &samplers;
}

const rillet_plugin *rillet_plugin_entry(const rillet_host *host) {
    static const rillet_family family = {
        .size = sizeof family, .name = "heat", .schema = SCHEMA, .claim = claim, .load = load, .model_release = model_release, .extension = extension};
    static const rillet_family *const families[] = {&family};
    static const rillet_plugin plugin = {
        .size = sizeof plugin, .abi = RILLET_PLUGIN_ABI, .host_size = sizeof *host, .families = families, .family_count = 1};
    (void)host;
    return &plugin;
}

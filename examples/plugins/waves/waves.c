// A video family in C, with the `stream` and `decoder` interfaces of docs/interfaces.md and nothing else.
//
// It has no network. The sampler draws travelling waves at an eighth of the size, and the decoder scales them up. The
// prompt picks the waves' direction and colours, and the seed picks their phase. Both work on the host: the core moves the
// tensors, so the family also runs with a GPU. ../heat shows weights and a CUDA kernel.
#include <math.h>
#include <rillet_plugin.h>
#include <stdlib.h>
#include <string.h>

// A latent frame is [3, height / STRIDE, width / STRIDE], and decodes to one frame. A step generates BLOCK of them.
enum { STRIDE = 8, BLOCK = 4 };

static const char SCHEMA[] =
    "{\"unsupported\": [\"tensor_ranks\", \"ulysses_ranks\", \"ring_ranks\", \"guidance_ranks\", \"split_experts\", \"split_weights\", \"across_ranks\"],"
    " \"tasks\": {"
    "  \"stream\": {\"kind\": \"sampler\", \"help\": \"travelling waves, four frames at a time\","
    "   \"options\": {"
    "    \"prompt\": {\"type\": \"string\", \"required\": true, \"help\": \"picks the direction and the colours\"},"
    "    \"seed\": {\"type\": \"int\", \"default\": 0, \"help\": \"picks the phase\"},"
    "    \"width\": {\"type\": \"int\", \"default\": 256, \"min\": 8, \"max\": 4096, \"help\": \"in pixels, a multiple of 8\"},"
    "    \"height\": {\"type\": \"int\", \"default\": 128, \"min\": 8, \"max\": 4096, \"help\": \"in pixels, a multiple of 8\"},"
    "    \"pixel_frames\": {\"type\": \"int\", \"min\": 1, \"help\": \"the fewest frames to generate; endless unless given\"}},"
    "   \"updates\": {\"prompt\": {\"type\": \"string\", \"help\": \"the prompt from the next block on\"}},"
    "   \"outputs\": {\"latents\": \"f32 [4, 3, height / 8, width / 8]: the latest block\"}},"
    "  \"decoder\": {\"kind\": \"decoder\", \"help\": \"a frame from each latent frame\"}}}";

static const rillet_dtype F32 = {RILLET_DTYPE_FLOAT, 32, 1};

static rillet_error *out_of_memory(rillet_context *context) {
    return context->host->error_create(RILLET_ERROR_OUT_OF_MEMORY, "the host has no memory left");
}

// The core has checked the options against the schema, and filled in the defaults. NULL is an option that was not given.
static const rillet_value *option(const rillet_value *options, const char *name) {
    const rillet_value *all = options->data;
    for (size_t index = 0; index < options->count; index++)
        if (!strcmp(all[index].name, name)) return &all[index];
    return NULL;
}

// Returns a description of two integers from the current call.
static rillet_error *describe_two(rillet_context *context, const char *name, int64_t value, const char *other, int64_t other_value) {
    const rillet_value entries[] = {
        {.name = name, .kind = RILLET_VALUE_INT, .integer = value}, {.name = other, .kind = RILLET_VALUE_INT, .integer = other_value}};
    return context->host->set_result(context, &(rillet_value){.kind = RILLET_VALUE_MAP, .data = entries, .count = 2});
}

static rillet_tensor host_tensor(float *data, const int64_t shape[4]) {
    return (rillet_tensor){.data = data, .device = {RILLET_DEVICE_CPU, 0}, .ndim = 4, .dtype = F32, .shape = shape};
}

// The model ---------------------------------------------------------------------------------------------------------

static uint32_t claim(rillet_context *context, const rillet_source *source, const rillet_value *options) {
    const char *file;
    (void)options;
    for (size_t index = 0; (file = context->host->source_file(source, index)); index++)
        if (!strcmp(file, "waves.txt")) return 100;
    return 0;
}

// The model and the decoder have no state, so this one address stands for each of them.
static char stateless;

static void release_nothing(rillet_context *context, void *object) { (void)context, (void)object; }

static rillet_error *load(rillet_context *context, const rillet_source *source, const rillet_value *options, void **model) {
    (void)source, (void)options;
    *model = &stateless;
    // A video family must give its frame rate. `pixel_frames` is the length of a video when the user gives none.
    return describe_two(context, "fps", 16, "pixel_frames", 48);
}

// The sampler -------------------------------------------------------------------------------------------------------

typedef struct {
    uint32_t prompt_hash;
    double phase;
    int64_t generated, wanted, shape[4];
    float latents[];
} sampler;

static rillet_error *update(rillet_context *context, void *object, const rillet_value *options) {
    sampler *self = object;
    const rillet_value *prompt = option(options, "prompt");
    (void)context;
    if (!prompt) return NULL;
    // FNV-1a
    self->prompt_hash = 2166136261u;
    for (size_t index = 0; index < prompt->count; index++)
        self->prompt_hash = (self->prompt_hash ^ ((const uint8_t *)prompt->data)[index]) * 16777619u;
    return NULL;
}

static rillet_error *create_sampler(rillet_context *context, const void *model, const char *task, const rillet_value *options, void **made) {
    const int64_t width = option(options, "width")->integer, height = option(options, "height")->integer;
    const rillet_value *length = option(options, "pixel_frames");
    (void)model, (void)task;
    if (width % STRIDE || height % STRIDE)
        return context->host->error_create(RILLET_ERROR_INVALID_ARGUMENT, "`width` and `height` must be multiples of 8");
    sampler *self = calloc(1, sizeof *self + sizeof(float) * BLOCK * 3 * (size_t)(height / STRIDE * width / STRIDE));
    if (!self) return out_of_memory(context);
    *self = (sampler){.phase = (double)(option(options, "seed")->integer % 1000003),
                      .wanted = length ? length->integer : INT64_MAX,
                      .shape = {BLOCK, 3, height / STRIDE, width / STRIDE}};
    *made = self;
    return update(context, self, options);
}

static void release_sampler(rillet_context *context, void *object) { (void)context, free(object); }

static rillet_error *describe_sampler(rillet_context *context, void *object) {
    const sampler *self = object;
    return describe_two(context, "height", self->shape[2] * STRIDE, "width", self->shape[3] * STRIDE);
}

static rillet_error *reset_sampler(rillet_context *context, void *object) {
    (void)context;
    ((sampler *)object)->generated = 0;
    return NULL;
}

// A diffusion model would take several steps for a block, and report `ready` only at the last.
static rillet_error *step(rillet_context *context, void *object, rillet_step *report) {
    sampler *self = object;
    if (self->generated >= self->wanted) return context->host->error_create(RILLET_ERROR_STATE, "the request has finished");
    const double direction = self->prompt_hash % 360 * 0.01745, colour_shift = 0.5 + self->prompt_hash / 360 % 100 * 0.02;
    float *latent = self->latents;
    for (int64_t frame = self->generated; frame < self->generated + BLOCK; frame++)
        for (int channel = 0; channel < 3; channel++)
            for (int64_t y = 0; y < self->shape[2]; y++)
                for (int64_t x = 0; x < self->shape[3]; x++) {
                    const double distance = (double)x * cos(direction) + (double)y * sin(direction);
                    *latent++ = (float)sin(0.5 * distance - 0.3 * (double)frame + colour_shift * channel + self->phase);
                }
    report->ready = "latents", report->first = self->generated, report->count = BLOCK;
    self->generated += BLOCK;
    report->done = self->generated >= self->wanted, report->steps_left = !report->done;
    return NULL;
}

// The core has checked the output's name, and there is only one.
static rillet_error *lend(rillet_context *context, void *object, const char *name, rillet_tensor *tensor) {
    sampler *self = object;
    (void)context, (void)name;
    *tensor = host_tensor(self->latents, self->shape);
    return NULL;
}

// The decoder -------------------------------------------------------------------------------------------------------

static rillet_error *create_decoder(rillet_context *context, const void *model, const char *task, const rillet_value *options, void **made) {
    (void)context, (void)model, (void)task, (void)options;
    *made = &stateless;
    return NULL;
}

static rillet_error *reset_decoder(rillet_context *context, void *object) {
    (void)context, (void)object;
    return NULL;
}

// Checks the latents, and gives the count, the height and the width of their frames, for which the core makes room.
static rillet_error *measure(rillet_context *context, void *decoder, const rillet_tensor *latents, size_t *shape) {
    (void)decoder;
    if (latents->ndim != 4 || latents->shape[0] < 1 || latents->shape[1] != 3 || latents->shape[2] < 1 || latents->shape[3] < 1)
        return context->host->error_create(RILLET_ERROR_INVALID_ARGUMENT, "the latents must be [frames, 3, H, W]");
    shape[0] = (size_t)latents->shape[0], shape[1] = (size_t)latents->shape[2] * STRIDE, shape[2] = (size_t)latents->shape[3] * STRIDE;
    return NULL;
}

// Nearest-neighbour upsampling. `copy` moves tensors between the device and the host, and converts their type.
static rillet_error *decode(rillet_context *context, void *decoder, const rillet_tensor *latents, const rillet_tensor *frames) {
    const int64_t count = latents->shape[0], rows = latents->shape[2], columns = latents->shape[3], values = count * 3 * rows * columns;
    float *small = malloc(sizeof(float) * (size_t)values * (1 + STRIDE * STRIDE));
    (void)decoder;
    if (!small) return out_of_memory(context);
    float *pixel = small + values;
    const rillet_tensor input = host_tensor(small, latents->shape), output = host_tensor(pixel, frames->shape);
    rillet_error *error = context->host->copy(context, latents, &input);
    for (int64_t frame = 0; frame < count && !error; frame++)
        for (int64_t y = 0; y < rows * STRIDE; y++)
            for (int64_t x = 0; x < columns * STRIDE; x++)
                for (int channel = 0; channel < 3; channel++)
                    *pixel++ = small[((frame * 3 + channel) * rows + y / STRIDE) * columns + x / STRIDE];
    if (!error) error = context->host->copy(context, &output, frames);
    free(small);
    return error;
}

// The tables --------------------------------------------------------------------------------------------------------

static const void *extension(const char *name) {
    static const rillet_lifecycle sampler_life = {
        .size = sizeof sampler_life, .create = create_sampler, .release = release_sampler, .describe = describe_sampler, .reset = reset_sampler};
    static const rillet_sampler_table samplers = {.size = sizeof samplers, .lifecycle = &sampler_life, .step = step, .read = lend, .update = update};
    static const rillet_lifecycle decoder_life = {
        .size = sizeof decoder_life, .create = create_decoder, .release = release_nothing, .reset = reset_decoder};
    static const rillet_decoder_table decoders = {
        .size = sizeof decoders, .lifecycle = &decoder_life, .rounds_pixels = 1, .measure = measure, .decode = decode};
    if (!strcmp(name, "rillet.sampler/1")) return &samplers;
    return strcmp(name, "rillet.decoder/1") ? NULL : &decoders;
}

const rillet_plugin *rillet_plugin_entry(const rillet_host *host) {
    static const rillet_family family = {
        .size = sizeof family, .name = "waves", .schema = SCHEMA, .claim = claim, .load = load, .model_release = release_nothing, .extension = extension};
    static const rillet_family *const families[] = {&family};
    static const rillet_plugin plugin = {
        .size = sizeof plugin, .abi = RILLET_PLUGIN_ABI, .host_size = sizeof *host, .families = families, .family_count = 1};
    (void)host;
    return &plugin;
}

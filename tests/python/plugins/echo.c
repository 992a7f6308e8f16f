// A family for the tests of the `text`, `motion` and `cache` interfaces. Its reply is its context and its prompt, a byte at
// a time. Its motion is the number of the frame, the prompt's length and the guidance scale.
#include <rillet_plugin.h>
#include <stdlib.h>
#include <string.h>

static const char SCHEMA[] =
    "{\"tasks\": {"
    " \"text\": {\"kind\": \"sampler\", \"help\": \"an echo\", \"options\": {\"prompt\": {\"type\": \"string\", \"required\": true},"
    "   \"context\": {\"type\": \"cache\"}, \"limit\": {\"type\": \"int\", \"role\": \"max_tokens\", \"default\": 99, \"min\": 1}},"
    "  \"outputs\": {\"text\": \"u8\"}},"
    " \"motion\": {\"kind\": \"sampler\", \"help\": \"a count\", \"options\": {\"prompt\": {\"type\": \"string\", \"default\": \"\"},"
    "   \"strength\": {\"type\": \"float\", \"role\": \"guidance\", \"default\": 1}},"
    "  \"outputs\": {\"frame\": \"f32 [1, 3]\"}},"
    " \"cache\": {\"kind\": \"cache\", \"help\": \"a text\", \"options\": {\"text\": {\"type\": \"string\"}},"
    "  \"updates\": {\"text\": {\"type\": \"string\"}}}}}";

// A sampler or a cache.
typedef struct {
    char text[256];
    int64_t length, steps, limit, shape[2];
    int is_motion;
    float frame[3];
} object;

static const rillet_value *option(const rillet_value *options, const char *name) {
    const rillet_value *all = options->data;
    for (size_t index = 0; index < options->count; index++)
        if (!strcmp(all[index].name, name)) return &all[index];
    return NULL;
}

static rillet_error *give(rillet_context *context, rillet_value entry) {
    return context->host->set_result(context, &(rillet_value){.kind = RILLET_VALUE_MAP, .data = &entry, .count = 1});
}

static rillet_error *add(rillet_context *context, object *self, const rillet_value *text) {
    if (!text) return NULL;
    if (text->count >= sizeof self->text - (size_t)self->length)
        return context->host->error_create(RILLET_ERROR_INVALID_ARGUMENT, "the text is too long");
    memcpy(self->text + self->length, text->data, text->count);
    self->text[self->length += (int64_t)text->count] = 0;
    return NULL;
}

static rillet_error *copy(rillet_context *context, const object *source, void **made) {
    if (!(*made = malloc(sizeof *source))) return context->host->error_create(RILLET_ERROR_OUT_OF_MEMORY, "no memory");
    memcpy(*made, source, sizeof *source);
    return NULL;
}

static uint32_t claim(rillet_context *context, const rillet_source *source, const rillet_value *options) {
    const char *file = context->host->source_file(source, 0);
    (void)options;
    return file && !strcmp(file, "echo.txt") ? 100 : 0;
}

static void release(rillet_context *context, void *self) { (void)context, free(self); }

static rillet_error *load(rillet_context *context, const rillet_source *source, const rillet_value *options, void **model) {
    (void)source, (void)options;
    rillet_error *error = give(context, (rillet_value){.name = "motion_fps", .kind = RILLET_VALUE_INT, .integer = 20});
    return error ? error : copy(context, &(object){.length = 0}, model);
}

static rillet_error *create(rillet_context *context, const void *model, const char *task, const rillet_value *options, void **made) {
    const rillet_value *cache = option(options, "context"), *limit = option(options, "limit"), *strength = option(options, "strength");
    object self = *(const object *)(cache ? cache->data : model);
    rillet_error *error = add(context, &self, option(options, strcmp(task, "cache") ? "prompt" : "text"));
    self.is_motion = !strcmp(task, "motion");
    self.limit = limit && limit->integer < self.length ? limit->integer : self.length;
    self.frame[1] = (float)self.length, self.frame[2] = strength ? (float)strength->number : 0;
    return error ? error : copy(context, &self, made);
}

static rillet_error *step(rillet_context *context, void *sampler, rillet_step *report) {
    object *self = sampler;
    if (!self->is_motion && self->steps >= self->limit) return context->host->error_create(RILLET_ERROR_STATE, "it has finished");
    self->frame[0] = (float)self->steps;
    report->ready = self->is_motion ? "frame" : "text", report->first = self->steps++, report->count = 1;
    report->done = !self->is_motion && self->steps == self->limit, report->steps_left = !report->done;
    return NULL;
}

static rillet_error *lend(rillet_context *context, void *sampler, const char *name, rillet_tensor *tensor) {
    object *self = sampler;
    (void)context, (void)name;
    self->shape[0] = self->steps > 0, self->shape[1] = 3;
    *tensor = (rillet_tensor){.data = self->frame, .device = {RILLET_DEVICE_CPU, 0}, .ndim = 2, .dtype = {RILLET_DTYPE_FLOAT, 32, 1}, .shape = self->shape};
    if (!self->is_motion) tensor->data = self->text + self->steps - self->shape[0], tensor->ndim = 1, tensor->dtype = (rillet_dtype){RILLET_DTYPE_UINT, 8, 1};
    return NULL;
}

static rillet_error *describe(rillet_context *context, void *cache) {
    return give(context, (rillet_value){.name = "length", .kind = RILLET_VALUE_INT, .integer = ((object *)cache)->length});
}

static rillet_error *append(rillet_context *context, void *cache, const rillet_value *options) {
    return add(context, cache, option(options, "text"));
}

static rillet_error *fork_cache(rillet_context *context, void *cache, void **fork) { return copy(context, cache, fork); }

static rillet_error *cut(rillet_context *context, void *cache, size_t length) {
    object *self = cache;
    if (length > (size_t)self->length) return context->host->error_create(RILLET_ERROR_INVALID_ARGUMENT, "it is shorter");
    self->text[self->length = (int64_t)length] = 0;
    return NULL;
}

static rillet_error *export_text(rillet_context *context, void *cache) {
    const object *self = cache;
    return give(context, (rillet_value){.name = "text", .kind = RILLET_VALUE_STRING, .data = self->text, .count = (size_t)self->length});
}

static rillet_error *restore(
    rillet_context *context, const void *model, const char *task, const rillet_value *options, const rillet_value *state, void **made) {
    (void)options;
    return create(context, model, task, state, made);
}

static const void *extension(const char *name) {
    static const rillet_lifecycle sampler_life = {.size = sizeof sampler_life, .create = create, .release = release};
    static const rillet_sampler_table samplers = {.size = sizeof samplers, .lifecycle = &sampler_life, .step = step, .read = lend};
    static const rillet_lifecycle cache_life = {
        .size = sizeof cache_life, .create = create, .release = release, .describe = describe, .save = export_text, .restore = restore};
    static const rillet_cache_table caches = {
        .size = sizeof caches, .lifecycle = &cache_life, .append = append, .fork = fork_cache, .truncate = cut, .export_contents = export_text};
    if (!strcmp(name, "rillet.sampler/1")) return &samplers;
    return strcmp(name, "rillet.cache/1") ? NULL : &caches;
}

const rillet_plugin *rillet_plugin_entry(const rillet_host *host) {
    static const rillet_family family = {
        .size = sizeof family, .name = "echo", .schema = SCHEMA, .claim = claim, .load = load, .model_release = release, .extension = extension};
    static const rillet_family *const families[] = {&family};
    static const rillet_plugin plugin = {
        .size = sizeof plugin, .abi = RILLET_PLUGIN_ABI, .host_size = sizeof *host, .families = families, .family_count = 1};
    (void)host;
    return &plugin;
}

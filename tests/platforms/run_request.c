// Runs a request to its end, and prints an f32 output. It reads its arguments from standard input, a line each, since Windows gives
// `main` no UTF-8:  RUNTIME_OPTIONS MODEL OPTIONS OUTPUT STATE_TO_LOAD STATE_TO_SAVE.  The last two may be empty. It saves after one step.
#include <rillet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { RUNTIME_OPTIONS, MODEL, OPTIONS, OUTPUT, STATE_TO_LOAD, STATE_TO_SAVE, LINES };

static void check(rillet_error *error) {
    if (error) fprintf(stderr, "%s\n", rillet_error_message(error)), exit(1);
}

static rillet_options *parse(const char *json) {
    rillet_options *options;
    check(rillet_options_create(&options));
    check(rillet_options_set_json(options, NULL, json));
    return options;
}

int main(void) {
    static char lines[LINES][4096];
    for (int index = 0; index < LINES && fgets(lines[index], sizeof *lines, stdin); index++) lines[index][strcspn(lines[index], "\n")] = 0;
    rillet_runtime *runtime;
    rillet_model *model;
    rillet_sampler *sampler;
    rillet_storage from = {.size = sizeof from, .path = lines[STATE_TO_LOAD]}, to = {.size = sizeof to, .path = lines[STATE_TO_SAVE]};
    check(rillet_runtime_create(parse(lines[RUNTIME_OPTIONS]), NULL, &runtime));
    check(rillet_model_load(runtime, lines[MODEL], NULL, &model));
    check(*from.path ? rillet_sampler_load(model, &from, &sampler) : rillet_sampler_create(model, NULL, parse(lines[OPTIONS]), &sampler));

    rillet_step step = {.size = sizeof step};
    check(rillet_sampler_step(sampler, &step));
    if (*to.path) check(rillet_sampler_save(sampler, &to));
    while (!step.done) check(rillet_sampler_step(sampler, &step));

    rillet_tensor output;
    check(rillet_sampler_read(sampler, lines[OUTPUT], RILLET_DEVICE_CPU, &output));
    int64_t count = 1;
    for (int axis = 0; axis < output.ndim; axis++) count *= output.shape[axis];
    for (int64_t index = 0; index < count; index++) printf("%.9g\n", ((const float *)output.data)[index]);
    rillet_sampler_release(sampler), rillet_model_release(model), rillet_runtime_release(runtime);
    return 0;
}

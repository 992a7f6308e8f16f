// Runs a request and writes its outputs:  strict_thread MODEL TASK OPTIONS [STACK_KIB]
// With a stack size it runs on a thread that has only so much, traps on floating-point faults, and rounds upwards.
#define _GNU_SOURCE
#include <assert.h>
#include <fenv.h>
#include <pthread.h>
#include <rillet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// A request may be endless.
enum { MOST_STEPS = 40 };

static char **arguments;
static pthread_t caller;
static int traps, rounding = FE_TONEAREST, callbacks_made;

static void check_thread(void) {
    assert(pthread_equal(pthread_self(), caller) && fegetexcept() == traps && fegetround() == rounding);
}

static void check(rillet_error *error) {
    if (error) fputs(rillet_error_message(error), stderr), exit(1);
    check_thread();
}

static void on_log(void *user, int32_t level, const char *message) {
    (void)user, (void)level, (void)message;
    check_thread(), callbacks_made++;
}

static int32_t on_progress(void *user, const char *stage, uint64_t done, uint64_t total) {
    (void)user, (void)stage, (void)done, (void)total;
    check_thread(), callbacks_made++;
    return 0;
}

static void write_tensor(const rillet_tensor *tensor) {
    size_t count = 1;
    for (int axis = 0; axis < tensor->ndim; axis++) count *= tensor->shape[axis];
    fwrite(tensor->data, tensor->dtype.bits / 8, count, stdout);
}

static void write_decoded(rillet_model *model, const rillet_tensor *latents) {
    rillet_decoder *decoder;
    rillet_frames frames = {.size = sizeof frames};
    check(rillet_decoder_create(model, NULL, &decoder));
    check(rillet_decoder_push(decoder, latents));
    check(rillet_decoder_take(decoder, &frames));
    fwrite(frames.data, frames.row_pitch, frames.count * frames.height, stdout);
    rillet_decoder_release(decoder);
}

static void *run(void *unused) {
    rillet_callbacks callbacks = {.size = sizeof callbacks, .log = on_log, .progress = on_progress};
    rillet_runtime *runtime; rillet_model *model; rillet_options *request; rillet_sampler *sampler; rillet_tensor output;
    caller = pthread_self();
    feenableexcept(traps), fesetround(rounding);
    check(rillet_runtime_create(NULL, &callbacks, &runtime));
    check(rillet_model_load(runtime, arguments[1], NULL, &model));
    check(rillet_options_create(&request));
    check(rillet_options_set_json(request, NULL, arguments[3]));
    check(rillet_sampler_create(model, arguments[2], request, &sampler));
    rillet_step step = {.size = sizeof step};
    for (int taken = 0; taken < MOST_STEPS && !step.done; taken++) {
        check(rillet_sampler_step(sampler, &step));
        if (!step.ready) continue;
        check(rillet_sampler_read(sampler, step.ready, RILLET_DEVICE_CPU, &output));
        write_tensor(&output);
        if (!strcmp(step.ready, "latents")) write_decoded(model, &output);
    }
    rillet_sampler_release(sampler); rillet_options_release(request);
    rillet_model_release(model); rillet_runtime_release(runtime);
    check_thread();
    assert(callbacks_made > 0);
    return unused;
}

int main(int count, char **values) {
    pthread_attr_t attributes;
    pthread_t thread;
    arguments = values;
    if (count == 4) return run(NULL) != NULL;
    traps = FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW | FE_UNDERFLOW, rounding = FE_UPWARD;
    return count != 5 || pthread_attr_init(&attributes) || pthread_attr_setstacksize(&attributes, atoi(values[4]) << 10) ||
           pthread_create(&thread, &attributes, run, NULL) || pthread_join(thread, NULL);
}

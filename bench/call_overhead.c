// The time of a step that does next to nothing: one cell of the example family `heat`. It bounds what the C API adds to a step.
#define _POSIX_C_SOURCE 199309L
#include <rillet.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

// A burst is short enough to fit the GPU's queue, so the host never waits within one.
enum { BURSTS = 501, STEPS = 200 };

static void check(rillet_error *error) {
    if (error) fprintf(stderr, "%s\n", rillet_error_message(error)), exit(1);
}

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return 1e6 * now.tv_sec + 1e-3 * now.tv_nsec;
}

static int ascending(const void *left, const void *right) {
    const double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

int main(int argc, char **argv) {
    rillet_options *settings, *request;
    rillet_runtime *runtime;
    rillet_model *model;
    rillet_sampler *sampler;
    double times[BURSTS];
    if (argc != 3) return fprintf(stderr, "usage: RILLET_PLUGIN_PATH=HEAT %s HEAT/model DEVICE\n", argv[0]), 2;
    check(rillet_options_create(&settings));
    check(rillet_options_set_string(settings, "device", argv[2]));
    check(rillet_runtime_create(settings, NULL, &runtime));
    check(rillet_model_load(runtime, argv[1], NULL, &model));
    check(rillet_options_create(&request));
    check(rillet_options_set_int(request, "cells", 1));
    check(rillet_options_set_int(request, "steps", BURSTS * STEPS));
    check(rillet_sampler_create(model, NULL, request, &sampler));

    for (int burst = 0; burst < BURSTS; burst++) {
        rillet_step step = {.size = sizeof step};
        const double start = microseconds();
        for (int index = 0; index < STEPS; index++) check(rillet_sampler_step(sampler, &step));
        times[burst] = (microseconds() - start) / STEPS;
        check(rillet_sampler_wait(sampler));
    }
    qsort(times, BURSTS, sizeof *times, ascending);
    printf("%s: %.2f microseconds a step, the median of %d bursts of %d\n", argv[2], times[BURSTS / 2], BURSTS, STEPS);

    rillet_sampler_release(sampler);
    rillet_model_release(model);
    rillet_runtime_release(runtime);
    rillet_options_release(request);
    rillet_options_release(settings);
    return 0;
}

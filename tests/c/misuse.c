// Every function of rillet.h, given what it must refuse. The argument is a Wan model that streams, and the
// conformance plugin must be in RILLET_PLUGIN_PATH.
#define _POSIX_C_SOURCE 200809L
#include <rillet.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define OK(call) expect(call, 0, #call)
#define BAD(call) expect(call, RILLET_ERROR_INVALID_ARGUMENT, #call)
#define NOT_NOW(call) expect(call, RILLET_ERROR_STATE, #call)

static rillet_runtime *runtime;
static rillet_options *request, *empty, *no_options;
static rillet_model *model, *no_model;
static rillet_sampler *sampler, *no_sampler;
static rillet_cache *cache, *no_cache;
static rillet_decoder *decoder, *no_decoder;
static rillet_encoder *encoder, *no_encoder;
static rillet_player *player, *no_player;
static rillet_array *array, *no_array;

static rillet_step step = {.size = sizeof step};
static rillet_frames frames = {.size = sizeof frames};
static rillet_player_frame shown = {.size = sizeof shown};
static rillet_pixels pixels = {.size = sizeof pixels, .data = "rgb", .width = 1, .height = 1, .count = 1};
static rillet_storage storage = {.size = sizeof storage};
static rillet_tensor latents;
static int faults;

static void require(int holds, const char *what) {
    if (!holds) faults++, fprintf(stderr, "wrong: %s\n", what);
}

static void expect(rillet_error *error, int32_t code, const char *call) {
    require(rillet_error_code(error) == code, call);
    if (rillet_error_code(error) != code) fprintf(stderr, "  code %d: %s\n", rillet_error_code(error), rillet_error_message(error));
    rillet_error_release(error);
}

static void give_as_options(void *wrong) {
    int64_t whole;
    double number;
    const char *text;
    BAD(rillet_options_set_bool(wrong, "a", 1));
    BAD(rillet_options_set_int(wrong, "a", 1));
    BAD(rillet_options_set_float(wrong, "a", 1));
    BAD(rillet_options_set_string(wrong, "a", "b"));
    BAD(rillet_options_set_bytes(wrong, "a", "b", 1));
    BAD(rillet_options_set_json(wrong, "a", "1"));
    BAD(rillet_options_set_tensor(wrong, "a", &latents));
    BAD(rillet_options_set_cache(wrong, "a", cache));
    BAD(rillet_options_set_map(wrong, "a", empty));
    BAD(rillet_options_append_map(wrong, "a", empty));
    BAD(rillet_options_get_int(wrong, "a", &whole));
    BAD(rillet_options_get_float(wrong, "a", &number));
    BAD(rillet_options_get_string(wrong, "a", &text));
    BAD(rillet_options_get_tensor(wrong, "a", &latents));
    BAD(rillet_options_get_json(wrong, "a", &text));
    if (wrong) BAD(rillet_sampler_create(model, NULL, wrong, &no_sampler));
    rillet_options_release(wrong);
}

static void give_as_runtime(void *wrong) {
    BAD(rillet_runtime_describe(wrong, &no_options));
    BAD(rillet_model_load(wrong, ".", NULL, &no_model));
    BAD(rillet_model_pack(wrong, ".", NULL, "packed"));
    BAD(rillet_array_create(wrong, &latents, &no_array));
    rillet_runtime_release(wrong);
}

static void give_as_model(void *wrong) {
    BAD(rillet_model_describe(wrong, &no_options));
    BAD(rillet_model_derive(wrong, NULL, &no_model));
    BAD(rillet_model_run(wrong, "forward", NULL, &no_options));
    BAD(rillet_sampler_create(wrong, NULL, request, &no_sampler));
    BAD(rillet_sampler_load(wrong, &storage, &no_sampler));
    BAD(rillet_cache_create(wrong, NULL, &no_cache));
    BAD(rillet_cache_load(wrong, &storage, &no_cache));
    BAD(rillet_decoder_create(wrong, NULL, &no_decoder));
    BAD(rillet_decoder_load(wrong, &storage, &no_decoder));
    BAD(rillet_encoder_create(wrong, NULL, &no_encoder));
    BAD(rillet_encoder_load(wrong, &storage, &no_encoder));
    BAD(rillet_player_create(wrong, request, NULL, &no_player));
    rillet_model_release(wrong);
}

static void give_as_sampler(void *wrong) {
    rillet_sampler *batch[] = {wrong};
    rillet_error *errors[1];
    int32_t idle;
    BAD(rillet_sampler_step(wrong, &step));
    BAD(rillet_sampler_step_batch(batch, 1, &step, errors));
    BAD(rillet_sampler_update(wrong, NULL));
    BAD(rillet_sampler_read(wrong, "latents", RILLET_DEVICE_ANY, &latents));
    BAD(rillet_sampler_poll(wrong, &idle));
    BAD(rillet_sampler_wait(wrong));
    BAD(rillet_sampler_reset(wrong));
    BAD(rillet_sampler_fork_cache(wrong, "cache", &no_cache));
    BAD(rillet_sampler_fork(wrong, &no_sampler));
    BAD(rillet_sampler_save(wrong, &storage));
    BAD(rillet_sampler_describe(wrong, &no_options));
    rillet_sampler_cancel(wrong);
    rillet_sampler_release(wrong);
}

static void give_as_cache(void *wrong) {
    BAD(rillet_cache_append(wrong, NULL));
    BAD(rillet_cache_fork(wrong, &no_cache));
    BAD(rillet_cache_truncate(wrong, 0));
    BAD(rillet_cache_export(wrong, &no_options));
    BAD(rillet_cache_save(wrong, &storage));
    BAD(rillet_cache_describe(wrong, &no_options));
    BAD(rillet_options_set_cache(empty, "cache", wrong));
    rillet_cache_release(wrong);
}

static void give_as_decoder(void *wrong) {
    int64_t ready;
    BAD(rillet_decoder_push(wrong, &latents));
    BAD(rillet_decoder_poll(wrong, &ready));
    BAD(rillet_decoder_take(wrong, &frames));
    BAD(rillet_decoder_reset(wrong));
    BAD(rillet_decoder_fork(wrong, &no_decoder));
    BAD(rillet_decoder_save(wrong, &storage));
    BAD(rillet_decoder_describe(wrong, &no_options));
    rillet_decoder_cancel(wrong);
    rillet_decoder_release(wrong);
}

static void give_as_encoder(void *wrong) {
    BAD(rillet_encoder_push(wrong, &pixels));
    BAD(rillet_encoder_finish(wrong));
    BAD(rillet_encoder_take(wrong, RILLET_DEVICE_ANY, &no_options));
    BAD(rillet_encoder_reset(wrong));
    BAD(rillet_encoder_fork(wrong, &no_encoder));
    BAD(rillet_encoder_save(wrong, &storage));
    BAD(rillet_encoder_describe(wrong, &no_options));
    rillet_encoder_cancel(wrong);
    rillet_encoder_release(wrong);
}

static void give_as_player(void *wrong) {
    BAD(rillet_player_take(wrong, &shown));
    BAD(rillet_player_wait(wrong, 0));
    BAD(rillet_player_steer(wrong, NULL, NULL));
    BAD(rillet_player_input(wrong, &pixels));
    BAD(rillet_player_snapshot(wrong, 0, &no_options));
    BAD(rillet_player_describe(wrong, &no_options));
    rillet_player_release(wrong);
}

static void give_as_array(void *wrong) {
    BAD(rillet_array_read(wrong, NULL, &latents));
    rillet_array_release(wrong);
}

static void give_wrong_handles(void) {
    void (*const givers[])(void *) = {give_as_options, give_as_runtime, give_as_model, give_as_sampler, give_as_cache,
                                      give_as_decoder, give_as_encoder, give_as_player, give_as_array};
    rillet_error *error = rillet_options_create(NULL);
    void *handles[] = {empty, runtime, model, sampler, cache, decoder, encoder, player, array, error, NULL};
    for (size_t kind = 0; kind < sizeof givers / sizeof *givers; kind++) {
        for (size_t other = 0; other < sizeof handles / sizeof *handles; other++) {
            if (other != kind) givers[kind](handles[other]);
        }
        require(*rillet_error_message(handles[kind]) != 0, "the message of a handle that is no error");
        BAD(handles[kind]);
    }
    BAD(error);
}

static void give_null_arguments(const char *path) {
    rillet_error *errors[1];
    BAD(rillet_probe(NULL, NULL));
    BAD(rillet_ranks_id(NULL));
    BAD(rillet_runtime_create(NULL, NULL, NULL));
    BAD(rillet_runtime_describe(runtime, NULL));
    BAD(rillet_model_load(runtime, NULL, NULL, &no_model));
    BAD(rillet_model_load(runtime, path, NULL, NULL));
    BAD(rillet_model_pack(runtime, NULL, NULL, "packed"));
    BAD(rillet_model_pack(runtime, path, NULL, NULL));
    BAD(rillet_model_derive(model, NULL, NULL));
    BAD(rillet_model_describe(model, NULL));
    BAD(rillet_model_run(model, NULL, NULL, &no_options));
    BAD(rillet_model_run(model, "encode_text", NULL, NULL));
    BAD(rillet_options_set_int(empty, NULL, 1));
    BAD(rillet_options_set_string(empty, "a", NULL));
    BAD(rillet_options_set_string(empty, "a", "\xff"));
    BAD(rillet_options_set_bytes(empty, "a", NULL, 1));
    BAD(rillet_options_set_json(empty, "a", NULL));
    BAD(rillet_options_set_tensor(empty, "a", NULL));
    BAD(rillet_options_get_int(request, "width", NULL));
    BAD(rillet_options_get_float(request, "width", NULL));
    BAD(rillet_options_get_string(request, "prompt", NULL));
    BAD(rillet_options_get_tensor(request, NULL, &latents));
    BAD(rillet_options_get_json(request, NULL, NULL));
    BAD(rillet_options_get_map(request, "prompt", NULL));
    BAD(rillet_sampler_create(model, NULL, request, NULL));
    BAD(rillet_sampler_step_batch(NULL, 1, &step, errors));
    BAD(rillet_sampler_step_batch(&sampler, 1, NULL, errors));
    BAD(rillet_sampler_step_batch(&sampler, 1, &step, NULL));
    BAD(rillet_sampler_read(sampler, NULL, RILLET_DEVICE_ANY, &latents));
    BAD(rillet_sampler_read(sampler, "latents", RILLET_DEVICE_ANY, NULL));
    BAD(rillet_sampler_poll(sampler, NULL));
    BAD(rillet_sampler_fork_cache(sampler, NULL, &no_cache));
    BAD(rillet_sampler_fork_cache(sampler, "cache", NULL));
    BAD(rillet_sampler_fork(sampler, NULL));
    BAD(rillet_sampler_save(sampler, NULL));
    BAD(rillet_sampler_load(model, NULL, &no_sampler));
    BAD(rillet_sampler_load(model, &storage, &no_sampler));
    BAD(rillet_sampler_describe(sampler, NULL));
    BAD(rillet_cache_create(model, NULL, NULL));
    BAD(rillet_cache_fork(cache, NULL));
    BAD(rillet_cache_export(cache, NULL));
    BAD(rillet_cache_save(cache, NULL));
    BAD(rillet_cache_load(model, NULL, &no_cache));
    BAD(rillet_cache_describe(cache, NULL));
    BAD(rillet_decoder_create(model, NULL, NULL));
    BAD(rillet_decoder_push(decoder, NULL));
    BAD(rillet_decoder_poll(decoder, NULL));
    BAD(rillet_decoder_take(decoder, NULL));
    BAD(rillet_decoder_fork(decoder, NULL));
    BAD(rillet_decoder_save(decoder, NULL));
    BAD(rillet_decoder_load(model, NULL, &no_decoder));
    BAD(rillet_decoder_describe(decoder, NULL));
    BAD(rillet_encoder_create(model, NULL, NULL));
    BAD(rillet_encoder_push(encoder, NULL));
    BAD(rillet_encoder_take(encoder, RILLET_DEVICE_ANY, NULL));
    BAD(rillet_encoder_take(encoder, 99, &no_options));
    BAD(rillet_player_create(model, request, NULL, NULL));
    BAD(rillet_player_take(player, NULL));
    BAD(rillet_player_wait(player, -1));
    BAD(rillet_player_input(player, NULL));
    BAD(rillet_player_snapshot(player, 0, NULL));
    BAD(rillet_array_create(runtime, NULL, &no_array));
    BAD(rillet_array_create(runtime, &latents, NULL));
    BAD(rillet_array_read(array, NULL, NULL));
}

static void give_short_structs(void) {
    // It is on the heap, so that a checker sees any access beyond it.
    size_t *size = malloc(sizeof *size);
    void *structure = size;
    rillet_runtime *no_runtime;
    rillet_error *errors[1];
    for (*size = 0; *size <= sizeof *size; *size += sizeof *size) {
        BAD(rillet_runtime_create(NULL, structure, &no_runtime));
        BAD(rillet_sampler_step(sampler, structure));
        BAD(rillet_sampler_step_batch(&sampler, 1, structure, errors));
        BAD(rillet_sampler_save(sampler, structure));
        BAD(rillet_sampler_load(model, structure, &no_sampler));
        BAD(rillet_cache_save(cache, structure));
        BAD(rillet_cache_load(model, structure, &no_cache));
        BAD(rillet_decoder_take(decoder, structure));
        BAD(rillet_decoder_save(decoder, structure));
        BAD(rillet_decoder_load(model, structure, &no_decoder));
        BAD(rillet_encoder_push(encoder, structure));
        BAD(rillet_player_take(player, structure));
        BAD(rillet_player_input(player, structure));
    }
    free(size);
}

static void give_broken_tensors(void) {
    const int64_t negative[] = {-1, 48, 2, 2}, huge[] = {INT64_MAX, INT64_MAX, 2, 2};
    rillet_tensor broken[] = {latents, latents, latents, latents, latents, latents, latents, latents, latents};
    broken[0].data = NULL, broken[1].shape = NULL, broken[2].shape = negative, broken[3].shape = huge;
    broken[4].ndim = -1, broken[5].ndim = 9, broken[6].dtype.bits = 7, broken[7].device.kind = 99, broken[8].byte_offset = 1;
    for (size_t index = 0; index < sizeof broken / sizeof *broken; index++) {
        rillet_error *error = rillet_decoder_push(decoder, &broken[index]);
        require(error && rillet_error_code(error) != RILLET_ERROR_INTERNAL, "a broken tensor was not refused");
        rillet_error_release(error);
    }
}

static void give_broken_pixels(void) {
    rillet_pixels broken[] = {pixels, pixels, pixels, pixels, pixels, pixels, pixels, pixels, pixels};
    broken[0].data = NULL, broken[1].format = 9, broken[2].device = 99, broken[3].width = -1, broken[4].height = INT32_MAX;
    broken[5].count = 0, broken[6].count = INT64_MAX, broken[7].row_pitch = 2, broken[8].row_pitch = SIZE_MAX;
    for (size_t index = 0; index < sizeof broken / sizeof *broken; index++) {
        BAD(rillet_encoder_push(encoder, &broken[index]));
        BAD(rillet_player_input(player, &broken[index]));
    }
}

static void call_after_fork(void) {
    int status;
    pid_t child = fork();
    if (child == 0) {
        NOT_NOW(rillet_sampler_step(sampler, &step));
        NOT_NOW(rillet_decoder_create(model, NULL, &no_decoder));
        rillet_sampler_release(sampler);
        rillet_runtime_release(runtime);
        // Its memory belongs to threads that it lacks, so it leaves before a leak checker looks.
        execlp(faults ? "false" : "true", "child", (char *)NULL);
        _exit(1);
    }
    require(waitpid(child, &status, 0) == child && status == 0, "the child's calls");
}

// It releases the model whose part is loading, if `user` points to one.
static int32_t meddle(void *user, const char *stage, uint64_t done, uint64_t total) {
    rillet_model **doomed = user;
    (void)stage, (void)done, (void)total;
    NOT_NOW(rillet_runtime_describe(runtime, &no_options));
    rillet_model_release(*doomed);
    *doomed = NULL;
    return 0;
}

static void run_a_plugin_that_panics(void) {
    rillet_options *settings;
    rillet_model *panicky;
    OK(rillet_options_create(&settings));
    OK(rillet_options_set_string(settings, "family", "conformance"));
    OK(rillet_model_load(runtime, ".", settings, &panicky));
    expect(rillet_model_run(panicky, "panic", NULL, &no_options), RILLET_ERROR_INTERNAL, "a panic");
    rillet_model_release(panicky);
    rillet_options_release(settings);
}

int main(int count, char **arguments) {
    rillet_model *doomed = NULL;
    rillet_callbacks callbacks = {.size = sizeof callbacks, .user = &doomed, .progress = meddle};
    rillet_options *settings;
    if (count != 2) return 2;
    OK(rillet_options_create(&settings));
    OK(rillet_options_create(&request));
    OK(rillet_options_create(&empty));
    OK(rillet_options_set_string(settings, "device", "cpu"));
    OK(rillet_runtime_create(settings, &callbacks, &runtime));
    OK(rillet_options_set_json(settings, NULL, "{\"device\": null, \"parts\": []}"));
    OK(rillet_model_load(runtime, arguments[1], settings, &model));
    OK(rillet_options_set_json(request, NULL, "{\"prompt\": \"a\", \"width\": 32, \"height\": 32, \"num_frame_per_block\": 1, \"sampling_steps\": 1}"));
    OK(rillet_sampler_create(model, NULL, request, &sampler));
    OK(rillet_sampler_step(sampler, &step));
    OK(rillet_sampler_fork_cache(sampler, "cache", &cache));
    OK(rillet_sampler_read(sampler, "latents", RILLET_DEVICE_ANY, &latents));
    OK(rillet_decoder_create(model, NULL, &decoder));
    OK(rillet_array_create(runtime, &latents, &array));
    OK(rillet_encoder_create(model, NULL, &encoder));
    OK(rillet_options_set_json(request, "inputs", "[\"video\"]"));
    OK(rillet_player_create(model, request, NULL, &player));
    OK(rillet_player_input(player, &pixels));

    give_wrong_handles();
    give_null_arguments(arguments[1]);
    give_short_structs();
    give_broken_tensors();
    give_broken_pixels();
    rillet_player_release(player);
    rillet_encoder_release(encoder);
    call_after_fork();
    run_a_plugin_that_panics();
    require(!no_options && !no_model && !no_sampler && !no_cache && !no_decoder && !no_encoder && !no_player && !no_array, "a refused call wrote its output");
    OK(rillet_sampler_step(sampler, &step));
    require(step.first == 1, "a refused call took a step");

    rillet_decoder_release(decoder);
    OK(rillet_model_load(runtime, arguments[1], settings, &no_model));
    OK(rillet_decoder_create(doomed = no_model, NULL, &decoder));
    require(!doomed, "the callback never ran");
    OK(rillet_sampler_read(sampler, "latents", RILLET_DEVICE_ANY, &latents));
    OK(rillet_decoder_push(decoder, &latents));
    OK(rillet_decoder_take(decoder, &frames));
    require(frames.count == 1, "the decoder outlives its model's handle");

    rillet_runtime_release(runtime);
    rillet_model_release(model);
    rillet_sampler_release(sampler);
    rillet_cache_release(cache);
    rillet_decoder_release(decoder);
    OK(rillet_array_read(array, NULL, &latents));
    require(latents.ndim == 4 && latents.shape[1] == 48, "an array outlives what it was copied from");
    rillet_array_release(array);
    rillet_options_release(settings);
    rillet_options_release(request);
    rillet_options_release(empty);
    return faults != 0;
}

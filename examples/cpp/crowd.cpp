// A game loop: characters that step as one batch while the game does its other work. Usage: crowd MODEL [CHARACTERS] [TICKS]
#include <rillet.h>

#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <vector>

static void check(rillet_error *error) {
    if (!error) return;
    std::fprintf(stderr, "error: %s\n", rillet_error_message(error));
    std::exit(1);
}

static rillet_options *with_prompt(const char *prompt) {
    rillet_options *options;
    check(rillet_options_create(&options));
    check(rillet_options_set_string(options, "prompt", prompt));
    return options;
}

// The next 30 root rows: a turn in radians, then metres to the left and ahead. The pending frames take them too, so the
// character answers at once.
static void steer(rillet_sampler *character, float turn, float metres_a_second, const char *prompt) {
    float rows[30][3];
    for (auto &row : rows) row[0] = turn, row[1] = 0.0f, row[2] = metres_a_second / 30.0f;
    const int64_t shape[] = {30, 3};
    const rillet_tensor path = {rows, {RILLET_DEVICE_CPU, 0}, 2, {RILLET_DTYPE_FLOAT, 32, 1}, shape, nullptr, 0};
    rillet_options *updates = with_prompt(prompt);
    check(rillet_options_set_tensor(updates, "path", &path));
    check(rillet_options_set_bool(updates, "replan_text", 1));
    check(rillet_sampler_update(character, updates));
    rillet_options_release(updates);
}

int main(int argc, char **argv) {
    if (argc < 2) return std::fprintf(stderr, "usage: %s MODEL [CHARACTERS] [TICKS]\n", argv[0]), 2;
    const size_t count = argc > 2 ? std::strtoul(argv[2], nullptr, 10) : 8;
    const int ticks = argc > 3 ? std::atoi(argv[3]) : 120;
    rillet_runtime *runtime;
    rillet_model *model;
    check(rillet_runtime_create(nullptr, nullptr, &runtime));
    check(rillet_model_load(runtime, argv[1], nullptr, &model));

    const char *walk = "a person walks", *run = "a person runs";
    std::vector<rillet_sampler *> characters(count);
    for (size_t index = 0; index < count; index++) {
        rillet_options *options = with_prompt(walk);
        check(rillet_options_set_int(options, "seed", (int64_t)index));
        check(rillet_sampler_create(model, "motion", options, &characters[index]));
        rillet_options_release(options);
    }

    // Encoding is slow, so it has a thread of its own. The model keeps the result.
    auto encoded = std::async(std::launch::async, [&] {
        rillet_options *options = with_prompt(run), *outputs;
        check(rillet_model_run(model, "encode_text", options, &outputs));
        rillet_options_release(options), rillet_options_release(outputs);
    });

    std::vector<rillet_step> steps(count);
    std::vector<rillet_error *> errors(count);
    for (auto &step : steps) step.size = sizeof step;
    for (int tick = 0; tick < ticks; tick++) {
        const bool running = tick >= 60 && encoded.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
        for (size_t index = 0; index < count; index++)
            steer(characters[index], 0.02f * std::sin(tick / 30.0f + index), running ? 3.0f : 1.2f, running ? run : walk);
        check(rillet_sampler_step_batch(characters.data(), count, steps.data(), errors.data()));

        // On a GPU the step is only queued. Physics, sound and the rest of the frame go here.

        for (size_t index = 0; index < count; index++) {
            check(errors[index]);
            if (!steps[index].ready) continue;
            rillet_tensor joints;
            check(rillet_sampler_read(characters[index], "joints", RILLET_DEVICE_CPU, &joints));
            const float *pelvis = (const float *)joints.data;
            if (steps[index].first % 30 == 0)
                std::printf("frame %d: character %zu is at %.2f, %.2f\n", (int)steps[index].first, index, pelvis[0], pelvis[2]);
        }
    }

    encoded.wait();
    for (rillet_sampler *character : characters) rillet_sampler_release(character);
    rillet_model_release(model);
    rillet_runtime_release(runtime);
}

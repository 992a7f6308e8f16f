// A game loop: characters that step as one batch while the game does its other work. Usage: crowd MODEL [CHARACTERS] [TICKS]
#include <rillet.hpp>

#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <vector>

using rillet::Options;

// The next 30 root rows: a turn in radians, then metres to the left and ahead. The pending frames take them too, so the
// character answers at once.
static void steer(rillet::Sampler &character, float turn, float metres_a_second, const char *prompt) {
    float rows[30][3];
    for (auto &row : rows) row[0] = turn, row[1] = 0.0f, row[2] = metres_a_second / 30.0f;
    const int64_t shape[] = {30, 3};
    const rillet_tensor path = {rows, {RILLET_DEVICE_CPU, 0}, 2, {RILLET_DTYPE_FLOAT, 32, 1}, shape, nullptr, 0};
    character.update(Options().set("prompt", prompt).set("path", path).set("replan_text", true));
}

int main(int argc, char **argv) try {
    if (argc < 2) return std::fprintf(stderr, "usage: %s MODEL [CHARACTERS] [TICKS]\n", argv[0]), 2;
    const size_t count = argc > 2 ? std::strtoul(argv[2], nullptr, 10) : 8;
    const int ticks = argc > 3 ? std::atoi(argv[3]) : 120;
    const auto runtime = rillet::Runtime::create();
    const auto model = runtime.load(argv[1]);

    const char *walk = "a person walks", *run = "a person runs";
    std::vector<rillet::Sampler> characters;
    for (size_t index = 0; index < count; index++)
        characters.push_back(model.sampler("motion", Options().set("prompt", walk).set("seed", index)));

    // Encoding is slow, so it has a thread of its own. The model keeps the result.
    auto encoded = std::async(std::launch::async, [&] { model.run("encode_text", Options().set("prompt", run)); });

    for (int tick = 0; tick < ticks; tick++) {
        const bool running = tick >= 60 && encoded.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
        for (size_t index = 0; index < count; index++)
            steer(characters[index], 0.02f * std::sin(tick / 30.0f + index), running ? 3.0f : 1.2f, running ? run : walk);
        const auto outcomes = rillet::step_batch(characters);

        // On a GPU the step is only queued. Physics, sound and the rest of the frame go here.

        for (size_t index = 0; index < count; index++) {
            const auto &[step, error] = outcomes[index];
            if (error) throw *error;
            if (!step.ready) continue;
            const auto *pelvis = static_cast<const float *>(characters[index].read("joints", RILLET_DEVICE_CPU).data);
            if (step.first % 30 == 0)
                std::printf("frame %d: character %zu is at %.2f, %.2f\n", (int)step.first, index, pelvis[0], pelvis[2]);
        }
    }
    encoded.get();
    if (const auto warnings = runtime.describe().get_json("warnings"); warnings != "[]")
        std::fprintf(stderr, "warnings: %s\n", warnings.c_str());
} catch (const rillet::Error &error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
}

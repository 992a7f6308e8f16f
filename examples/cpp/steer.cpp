// Streams raw RGB at the model's usual size, with a block for each prompt:
//   steer examples/demo/model "a red circle moves left" "a red circle moves up" |
//     ffplay -f rawvideo -pixel_format rgb24 -video_size 128x128 -
#include <rillet.hpp>

#include <cstdio>
#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

int main(int argc, char **argv) try {
    if (argc < 3) return std::fprintf(stderr, "usage: %s MODEL PROMPT...\n", argv[0]), 2;
#ifdef _WIN32
    _setmode(_fileno(stdout), _O_BINARY);
#endif
    auto runtime = rillet::Runtime::create();
    auto model = runtime.load(argv[1]);
    auto sampler = model.sampler(rillet::Options().set("prompt", argv[2]));
    auto decoder = model.decoder();

    for (int prompt = 2; prompt < argc; prompt++) {
        if (prompt > 2) sampler.update(rillet::Options().set("prompt", argv[prompt]));
        rillet_step step = sampler.step();
        while (!step.ready) step = sampler.step();
        decoder.push(sampler.read(step.ready));
        const rillet_frames frames = decoder.take();
        std::fwrite(frames.data, frames.row_pitch, frames.count * frames.height, stdout);
    }
    if (const auto warnings = runtime.describe().get_json("warnings"); warnings != "[]")
        std::fprintf(stderr, "warnings: %s\n", warnings.c_str());
} catch (const rillet::Error &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}

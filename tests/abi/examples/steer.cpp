// Streams raw RGB, with a block for each prompt:
//   steer MODEL PROMPT... | ffplay -f rawvideo -pixel_format rgb24 -video_size 256x128 -
#include <rillet.hpp>

#include <cstdio>

int main(int argc, char **argv) try {
    if (argc < 3) return std::fprintf(stderr, "usage: %s MODEL PROMPT...\n", argv[0]), 2;
    auto model = rillet::Runtime::create().load(argv[1]);
    auto sampler = model.sampler(rillet::Options().set("prompt", argv[2]).set("width", 256).set("height", 128));
    auto decoder = model.decoder();

    for (int prompt = 2; prompt < argc; prompt++) {
        if (prompt > 2) sampler.update(rillet::Options().set("prompt", argv[prompt]));
        rillet_step step = sampler.step();
        while (!step.ready) step = sampler.step();
        decoder.push(sampler.read(step.ready));
        const rillet_frames frames = decoder.take();
        std::fwrite(frames.data, frames.row_pitch, frames.count * frames.height, stdout);
    }
} catch (const rillet::Error &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}

// The encoder and the player through rillet.hpp. The argument is a model of the test family `mirror`.
#undef NDEBUG
#include <cassert>
#include <rillet.hpp>

using namespace rillet;

int main(int, char **argv) {
    const Model model = Runtime::create(Options().set("device", "cpu")).load(argv[1]);
    const Options request = Options().set("prompt", "a").set_json("inputs", "[\"video\"]");
    // Four frames of one red pixel.
    const unsigned char red[] = {255, 0, 0, 255, 0, 0, 255, 0, 0, 255, 0, 0};
    const rillet_pixels pixels = {0, RILLET_FORMAT_RGB8, RILLET_DEVICE_CPU, red, 0, 1, 1, 4};

    Encoder encoder = model.encoder();
    Sampler sampler = model.sampler("stream", request);
    assert(!encoder.take());
    encoder.push(pixels);
    encoder.finish();
    sampler.update(encoder.take());
    assert(sampler.step().count == 4 && encoder.describe().get_int("pixel_frames") == 4);

    Player player = model.player(request, Options().set("format", "bgra8").set("paced", false));
    assert(!player.take().data && player.steer(Options().set("level", 1)) == 1);
    player.input(pixels);
    player.wait(60);
    const rillet_player_frame frame = player.take();
    const auto *bytes = static_cast<const unsigned char *>(frame.data);
    assert(frame.is_new && frame.index == 0 && frame.change == 1 && frame.row_pitch == 4 * 32 && bytes[0] == 0 && bytes[2] == 255);
    assert(player.describe().get_int("given_inputs") == 4);
}

// A render loop at 60 Hz that shows a stream's frames and steers it, with no thread of its own. Each line that you type is a new prompt:
//   play examples/demo/model "a red circle moves left" | ffplay -f rawvideo -pixel_format rgb24 -video_size 128x128 -framerate 60 -
#define _POSIX_C_SOURCE 200809L
#include <poll.h>
#include <rillet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void check(rillet_error *error) {
    if (error) fprintf(stderr, "%s\n", rillet_error_message(error)), exit(1);
}

int main(int argc, char **argv) {
    rillet_runtime *runtime; rillet_model *model; rillet_options *request; rillet_player *player;
    if (argc != 3) return fprintf(stderr, "usage: %s MODEL PROMPT\n", argv[0]), 2;
    check(rillet_runtime_create(NULL, NULL, &runtime));
    check(rillet_model_load(runtime, argv[1], NULL, &model));
    check(rillet_options_create(&request));
    check(rillet_options_set_string(request, "prompt", argv[2]));
    check(rillet_player_create(model, request, NULL, &player));

    for (rillet_player_frame frame = {.size = sizeof frame}; !frame.done;) {
        check(rillet_player_take(player, &frame));  // the frame that is due, at once
        if (frame.data) fwrite(frame.data, frame.row_pitch, frame.height, stdout);
        char line[1024];
        if (poll(&(struct pollfd){.fd = 0, .events = POLLIN}, 1, 1000 / 60) <= 0) continue;  // the UI's events, or the next tick
        if (!fgets(line, sizeof line, stdin)) break;
        line[strcspn(line, "\n")] = 0;
        check(rillet_options_set_string(request, "prompt", line));
        check(rillet_player_steer(player, request, NULL));
    }

    rillet_player_release(player); rillet_options_release(request); rillet_model_release(model); rillet_runtime_release(runtime);
    return 0;
}

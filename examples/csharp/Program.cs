// A frame loop at 60 Hz that writes each new frame as raw RGBA, and changes the prompt after the first:
//   mono play.exe examples/demo/model "a red circle moves left" "a blue circle moves up" |
//     ffplay -f rawvideo -pixel_format rgba -video_size 128x128 -
using System;
using System.Threading;
using Rillet;

static class Program
{
    static int Main(string[] arguments)
    {
        if (arguments.Length != 3)
        {
            Console.Error.WriteLine("usage: play MODEL PROMPT NEXT_PROMPT");
            return 2;
        }
        try
        {
            using (var video = new LiveVideo(arguments[0], arguments[1], streamOptions: "{\"pixel_frames\": 45}"))
            using (var screen = Console.OpenStandardOutput())
            {
                for (int shown = 0; !video.IsDone; Thread.Sleep(1000 / 60))
                {
                    if (!video.Update()) continue;
                    screen.Write(video.Pixels, 0, video.Pixels.Length);
                    if (++shown == 1) video.Steer(arguments[2]);
                }
            }
            return 0;
        }
        catch (RilletException error)
        {
            Console.Error.WriteLine(error.Message);
            return 1;
        }
    }
}

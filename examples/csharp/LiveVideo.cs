// A video stream for a game's frame loop. Paste it, with bindings/csharp/Native.cs, into a Unity, Godot or .NET project.
using System;
using System.Runtime.InteropServices;
using static Rillet.Native;

namespace Rillet
{
    public sealed class RilletException : Exception
    {
        /// <summary>A RILLET_ERROR_* value.</summary>
        public readonly int Code;

        public RilletException(int code, string message) : base(message) { Code = code; }
    }

    /// <summary>Plays a model's stream on a thread of the library's. Use it from one thread at a time, and dispose of it before
    /// the program ends.</summary>
    public sealed class LiveVideo : IDisposable
    {
        IntPtr player;

        /// <summary>The frame on show as RGBA bytes, top row first. It is null until Update first gives true.</summary>
        public byte[] Pixels { get; private set; }
        public int Width { get; private set; }
        public int Height { get; private set; }
        /// <summary>Whether a video of a fixed length has ended.</summary>
        public bool IsDone { get; private set; }

        /// <summary>Loading a large model takes seconds, so construct this in Task.Run. The options are JSON objects.</summary>
        public LiveVideo(string modelPath, string prompt, string loadOptions = "{}", string streamOptions = "{}")
        {
            IntPtr runtime = IntPtr.Zero, model = IntPtr.Zero;
            try
            {
                using (var load = new Options(loadOptions))
                using (var request = new Options(streamOptions))
                using (var playing = new Options("{\"format\": \"rgba8\"}"))
                {
                    Check(rillet_options_set_string(request.Handle, "prompt", prompt));
                    Check(rillet_runtime_create(IntPtr.Zero, IntPtr.Zero, out runtime));
                    Check(rillet_model_load(runtime, modelPath, load.Handle, out model));
                    Check(rillet_player_create(model, request.Handle, playing.Handle, out player));
                }
            }
            finally
            {
                // The player keeps both alive.
                rillet_model_release(model);
                rillet_runtime_release(runtime);
            }
        }

        /// <summary>Call it once a frame. It never waits, and gives true when Pixels has a new frame.</summary>
        public bool Update()
        {
            var frame = new rillet_player_frame { size = (UIntPtr)Marshal.SizeOf<rillet_player_frame>() };
            Check(rillet_player_take(player, ref frame));
            IsDone = frame.done != 0;
            if (frame.is_new == 0) return false;
            Width = frame.width;
            Height = frame.height;
            if (Pixels == null || Pixels.Length != 4 * Width * Height) Pixels = new byte[4 * Width * Height];
            for (int row = 0; row < Height; row++)
                Marshal.Copy(frame.data + row * (int)frame.row_pitch, Pixels, row * 4 * Width, 4 * Width);
            return true;
        }

        /// <summary>Changes the prompt from the next block on. It never waits.</summary>
        public void Steer(string prompt)
        {
            using (var updates = new Options("{}"))
            {
                Check(rillet_options_set_string(updates.Handle, "prompt", prompt));
                Check(rillet_player_steer(player, updates.Handle, out _));
            }
        }

        public void Dispose()
        {
            rillet_player_release(player);
            player = IntPtr.Zero;
        }

        static void Check(IntPtr error)
        {
            if (error == IntPtr.Zero) return;
            var exception = new RilletException(rillet_error_code(error), Marshal.PtrToStringUTF8(rillet_error_message(error)));
            rillet_error_release(error);
            throw exception;
        }

        sealed class Options : IDisposable
        {
            public readonly IntPtr Handle;

            public Options(string json)
            {
                Check(rillet_options_create(out Handle));
                IntPtr error = rillet_options_set_json(Handle, null, json);
                if (error != IntPtr.Zero) Dispose();
                Check(error);
            }

            public void Dispose() { rillet_options_release(Handle); }
        }
    }
}

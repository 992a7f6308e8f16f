"""Streams raw RGB, at the model's usual size:

python stream.py examples/demo/model "a red circle moves left" | ffplay -f rawvideo -pixel_format rgb24 -video_size 128x128 -
"""

import sys

import rillet

model = rillet.load(sys.argv[1])
for frames in model.stream(sys.argv[2], pixel_frames=61):
    sys.stdout.buffer.write(frames.tobytes())

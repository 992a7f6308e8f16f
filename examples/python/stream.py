"""Streams raw RGB:  python stream.py MODEL PROMPT | ffplay -f rawvideo -pixel_format rgb24 -video_size 256x128 -"""

import sys

import rillet

model = rillet.load(sys.argv[1])
for frames in model.stream(sys.argv[2], width=256, height=128, pixel_frames=61):
    sys.stdout.buffer.write(frames.tobytes())

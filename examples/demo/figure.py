"""Draws the README's figure: a clip of a red circle, what video to video makes of it, and a transition between two prompts."""

import argparse
import subprocess
from pathlib import Path

import numpy as np
import rillet
import torch
from measure import MODEL, Frames
from PIL import Image
from scenes import PROMPTS, SIDE, Clips, draw

COLUMNS = 8
GAP = 2


def red_circle(frames: int) -> Frames:
    """It sinks as it moves right, which no prompt asks for, so a path of the model's own would not match."""
    prompts = torch.full((1, frames), PROMPTS.index("a red circle moves right"))
    drawn = draw(Clips(prompts, SIDE / 2 + torch.arange(frames)[None, :, None] * torch.tensor([1.6, 0.8])))
    return ((drawn[0].movedim(0, -1) + 1) * 127.5).round().byte().numpy()


def transition(model: rillet.Model, blocks: int) -> list[Frames]:
    """The blocks of a stream whose prompt goes from red to blue at the second, with `blocks` blocks in between."""
    prompts = ["a red circle moves up", "a blue circle moves up"]
    return list(model.stream(prompts=prompts, transition_blocks=blocks, pixel_frames=8 * COLUMNS - 3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a PNG file")
    parser.add_argument("--clip", type=Path, help="also write the red circle to this video file, with FFmpeg")
    arguments = parser.parse_args()

    model, red = rillet.load(MODEL, device="cpu"), red_circle(29)
    if arguments.clip:
        raw = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{SIDE}x{SIDE}", "-r", "16", "-i", "-"]
        subprocess.run(["ffmpeg", "-y", *raw, "-pix_fmt", "yuv420p", arguments.clip], input=red.tobytes(), check=True)
    video = red.transpose(0, 3, 1, 2).astype(np.float32) / 127.5 - 1
    green = np.concatenate(list(model.stream("a green circle moves right", video=video, pixel_frames=len(red))))
    rows = [red[::4], green[::4], np.stack([block[-1] for block in transition(model, 5)])]
    tiles = np.pad(np.stack(rows), [(0, 0), (0, 0), (GAP, GAP), (GAP, GAP), (0, 0)], constant_values=255)
    figure = Image.fromarray(np.concatenate([np.concatenate(list(row), 1) for row in tiles]))
    figure.reduce(2).quantize(128).save(arguments.output, optimize=True)


if __name__ == "__main__":
    main()

"""Measures from the pixels whether the demo model draws what it is asked for."""

import argparse
import random
from collections.abc import Mapping
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import rillet
from numpy.typing import NDArray
from scenes import BACKGROUND, COLOURS, DIRECTIONS, PIXELS_PER_FRAME, PROMPTS, RADIUS, SIDE

Frames = NDArray[np.uint8]

MODEL = Path(__file__).parent / "model"
# Of three blocks.
CLIP_FRAMES = 21
BLOCKS_PER_PROMPT = 2
EARLY_BLOCKS, LATE_BLOCKS = 200, 60


def seen(frames: Frames) -> tuple[str, str] | None:
    """The colour and the direction, if the frames show one shape of about the right size, colour and speed."""
    shape = np.abs(frames.astype(float) - BACKGROUND).max(-1) > 100
    areas = shape.sum((1, 2))
    if areas.min() < 1.5 * RADIUS**2 or areas.max() > 4.5 * RADIUS**2:
        return None
    # The edges join, so a place is an angle. Scattered pixels would cancel out.
    turns = np.exp(2j * np.pi * np.arange(SIDE) / SIDE)
    places = np.stack([shape.sum(1) @ turns, shape.sum(2) @ turns], 1) / areas[:, None]
    if np.abs(places).min() < 0.8:
        return None
    velocity = np.angle(places[1:] / places[:-1]).mean(0) * SIDE / (2 * np.pi * PIXELS_PER_FRAME)
    colour = nearest(np.median(frames[shape], 0), COLOURS, within=50)
    direction = nearest(velocity, DIRECTIONS, within=0.5)
    return (colour, direction) if colour and direction else None


def nearest(value: NDArray[np.float64], choices: Mapping[str, tuple[int, ...]], within: float) -> str | None:
    distance, name = min((float(np.linalg.norm(value - point)), name) for name, point in choices.items())
    return name if distance < within else None


def shows(frames: Frames, prompt: str) -> bool:
    _, colour, _, _, direction = prompt.split()
    return seen(frames) == (colour, direction)


def clips(model: rillet.Model, skip_clean_pass: bool = False) -> list[Frames]:
    """One for each prompt."""
    stream = partial(model.stream, pixel_frames=CLIP_FRAMES, skip_clean_pass=skip_clean_pass)
    videos = (stream(prompt, seed=seed) for seed, prompt in enumerate(PROMPTS))
    return [np.concatenate(list(video)) for video in videos]


def changes_followed(model: rillet.Model, skip_clean_pass: bool = False) -> tuple[list[bool], list[bool]]:
    """For each change of prompt in one stream, whether its last block shows it: in the early blocks, and after them."""
    prompts = random.Random(0).choices(PROMPTS, k=(EARLY_BLOCKS + LATE_BLOCKS) // BLOCKS_PER_PROMPT)
    video = model.stream(
        prompts=[prompt for prompt in prompts for _ in range(BLOCKS_PER_PROMPT)], skip_clean_pass=skip_clean_pass
    )
    last_blocks = islice(video, BLOCKS_PER_PROMPT - 1, None, BLOCKS_PER_PROMPT)
    followed = [shows(frames, prompt) for prompt, frames in zip(prompts, last_blocks, strict=False)]
    return followed[1 : EARLY_BLOCKS // BLOCKS_PER_PROMPT], followed[EARLY_BLOCKS // BLOCKS_PER_PROMPT :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precisions", nargs="+", help="later ones are compared with the first")
    parser.add_argument("--model", type=Path, default=MODEL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--skip-clean-pass", action="store_true", help="stream with the option skip_clean_pass")
    arguments = parser.parse_args()

    first: Frames | None = None
    for precision in arguments.precisions:
        model = rillet.load(arguments.model, device=arguments.device, precision=precision)
        frames = np.stack(clips(model, arguments.skip_clean_pass))
        results = [list(map(shows, frames, PROMPTS)), *changes_followed(model, arguments.skip_clean_pass)]
        for name, passes in zip(["prompts", "early changes", "late changes"], results, strict=True):
            print(f"{precision}: {sum(passes)} of {len(passes)} {name}")
        if first is None:
            first = frames
        else:
            error = np.mean(np.square(frames.astype(np.float32) - first))
            print(f"{precision}: {10 * np.log10(255**2 / error):.1f} dB from {arguments.precisions[0]}")


if __name__ == "__main__":
    main()

"""Streams video for minutes, with a new prompt every few blocks, and reports the speed and the memory of each period."""

import argparse
import itertools
import resource
import time
from pathlib import Path

import rillet

MODEL = Path(__file__).parent.parent / "bench/recipes/full-longlive2-5b"
BLOCKS_A_PROMPT = 5
PROMPTS_A_SHOT = 3


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def prompt(number: int) -> str:
    """No two are the same, and their lengths vary."""
    return f"Scene {number}. " + "A red fox runs through snow. " * (1 + number % 4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, default=MODEL, help="made-up weights of the 5B shapes unless given")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--precision", default="fp8")
    parser.add_argument("--periods", type=int, default=10)
    parser.add_argument("--period-seconds", type=float, default=30)
    arguments = parser.parse_args()
    runtime = rillet.Runtime(device=arguments.device)
    video = runtime.load(arguments.model, precision=arguments.precision).stream(prompt(0))
    # The first block loads the decoder.
    next(video)
    blocks = itertools.count(1)
    print(f"{'period':>6}{'prompts':>9}{'frames a second':>19}{'allocated, GB':>15}{'on the GPU, GB':>16}{'resident, GB':>14}")
    for period in range(1, 1 + arguments.periods):
        start, frames, prompts = time.perf_counter(), 0, 0
        while (seconds := time.perf_counter() - start) < arguments.period_seconds:
            number, within = divmod(next(blocks), BLOCKS_A_PROMPT)
            if within == 0:
                video.update(prompt=prompt(number), cut=number % PROMPTS_A_SHOT == 0)
                prompts += 1
            frames += len(next(video))
        description = runtime.describe()
        allocated, taken = description["memory"]["used_bytes"], (description["gpu"] or {}).get("memory_taken_bytes", 0)
        memory = f"{allocated / 1e9:15.3f}{taken / 1e9:16.3f}{resident_bytes() / 1e9:14.3f}"
        print(f"{period:6}{prompts:9}{frames / seconds:19.1f}{memory}", flush=True)


if __name__ == "__main__":
    main()

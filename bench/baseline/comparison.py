"""Running one request in rillet and in a baseline, to compare their times and their outputs."""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import rillet
import torch
from torch import Tensor

from .timing import median_seconds

# The most that an output may differ from the baseline's, relative to its norm. On a GPU the baseline rounds to bf16 too.
# Unrelated outputs differ by 1.4.
LIMITS = {"f32": 1e-4, "bf16": 0.1, "fp8": 0.25, "int8": 0.25}


@dataclass
class Result:
    seconds: float
    output: Tensor


# By the name of a piece of work.
Results = dict[str, Result]


def parse(parser: argparse.ArgumentParser, model: Path) -> argparse.Namespace:
    """Adds the flags that every comparison has. The result also has the baseline's `dtype`."""
    parser.add_argument("--model", type=Path, default=model, help="a folder with a recipe")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--precisions", help="rillet's, with commas between; bf16,int8 on CUDA and f32 on the CPU unless given")
    parser.add_argument("--size", help="WIDTHxHEIGHT, in place of the usual size")
    parser.add_argument("--samples", type=int, default=3, help="the timed steps, which follow one that is not timed")
    arguments = parser.parse_args()
    usual, arguments.dtype = ("f32", torch.float32) if arguments.device == "cpu" else ("bf16,int8", torch.bfloat16)
    arguments.precisions = (arguments.precisions or usual).split(",")
    return arguments


def size_options(size: str) -> dict[str, Any]:
    return dict(zip(["width", "height"], map(int, size.split("x")), strict=True))


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def time_steps(sampler: rillet.Sampler, samples: int, output: str) -> Result:
    """The output of the first step, and the median time of those after it."""
    sampler.step()
    first, seconds = torch.tensor(sampler.read(output)), []
    for _ in range(samples):
        start = time.perf_counter()
        sampler.step()
        sampler.wait()
        seconds.append(time.perf_counter() - start)
    return Result(statistics.median(seconds), first)


def time_baseline(work: Callable[[], Tensor], samples: int) -> Result:
    """As `time_steps`, for work that gives the same output each time."""
    first = work().cpu()
    return Result(median_seconds(work, 0, samples), first)


def report(device: str, baseline: str, theirs: Results, ours: dict[str, Results]) -> None:
    """Prints each precision beside the baseline, and exits with a failure if an output differs."""
    print(f"{torch.cuda.get_device_name() if device == 'cuda' else 'The CPU'}, against {baseline}")
    print(f"{'work':28}{'precision':>10}{'baseline, ms':>14}{'rillet, ms':>12}{'speed':>8}{'difference':>12}")
    wrong = []
    for name, expected in theirs.items():
        for precision, results in ours.items():
            own, reference = results[name], expected.output.cpu().double()
            error = float((own.output.double().reshape(reference.shape) - reference).norm() / reference.norm())
            times = f"{1000 * expected.seconds:14.1f}{1000 * own.seconds:12.1f}{expected.seconds / own.seconds:7.2f}x"
            print(f"{name:28}{precision:>10}{times}{error:12.1e}")
            if not error <= LIMITS[precision]:
                wrong.append(f"{name} in {precision} differs from the baseline by more than {LIMITS[precision]}")
    if wrong:
        raise SystemExit("\n".join(wrong))

"""Runs one request with and without a memory budget, and compares its peak, its steps' time and its frames.

On CUDA it needs PyTorch, to measure the rate of copies to the device."""

import argparse
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import rillet
from numpy.typing import NDArray

RECIPES = Path(__file__).parent / "recipes"
PROMPT = "A red fox runs through snow."
NEW_PROMPT = "The fox stops, and looks at the sky."


@dataclass
class Case:
    model: Path
    precision: str
    budget_gb: float
    request: dict[str, Any]
    warm_up_steps: int
    timed_steps: int
    new_prompt_step: int | None = None


CASES = {
    # Four steps to a block, and four blocks fill the cache. The peak comes when a prompt is encoded beside all that.
    "wan": Case(RECIPES / "full-longlive2-5b", "fp8", 12, {}, 20, 12, new_prompt_step=16),
    "bagel": Case(RECIPES / "full-bagel-7b-mot", "bf16", 16, {"steps": 9, "cfg_interval": [0, 1]}, 2, 6),
}


@dataclass
class Run:
    seconds: list[float] = field(default_factory=list)
    fetched_bytes: list[int] = field(default_factory=list)
    decode_seconds: float = 0
    allocated_peak: int = 0
    pool_peak: int = 0
    beside_pool: int = 0
    frames: NDArray[Any] = field(default_factory=lambda: np.empty(0))
    plan: object = None

    def note_memory(self, runtime: rillet.Runtime) -> int:
        """Gives the bytes that have been fetched so far."""
        description = runtime.describe()
        self.allocated_peak = description["memory"]["peak_bytes"]
        gpu = description["gpu"] or {}
        self.pool_peak = gpu.get("pool_peak_bytes", 0)
        self.beside_pool = max(self.beside_pool, gpu.get("memory_taken_bytes", 0) - gpu.get("pool_bytes", 0))
        return int(description["memory"]["fetched_bytes"])


def measure(case: Case, device: str, act_as: str | None, budget: int | None) -> Run:
    run = Run()
    with (
        rillet.Runtime(device=device, act_as=act_as, memory_budget=budget) as runtime,
        runtime.load(case.model, precision=case.precision, parts=[]) as model,
        model.sampler(prompt=PROMPT, **case.request) as sampler,
        model.decoder() as decoder,
    ):
        for index in range(case.warm_up_steps + case.timed_steps):
            if index == case.new_prompt_step:
                sampler.update(prompt=NEW_PROMPT)
            fetched, start = run.note_memory(runtime), time.perf_counter()
            step = sampler.step()
            sampler.wait()
            if index >= case.warm_up_steps:
                run.seconds.append(time.perf_counter() - start)
                run.fetched_bytes.append(run.note_memory(runtime) - fetched)
            if step.ready:
                start = time.perf_counter()
                decoder.push(sampler.view("latents"))
                run.frames = np.asarray(decoder.take())
                run.decode_seconds = time.perf_counter() - start
        run.note_memory(runtime)
        run.plan = sampler.describe()["plan"]
    return run


def bytes_a_second_to(device: str) -> float:
    import torch

    source = torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True).random_()
    target, seconds = source.to(device), []
    for _ in range(5):
        start = time.perf_counter()
        target.copy_(source)
        torch.cuda.synchronize(device)
        seconds.append(time.perf_counter() - start)
    return len(source) / statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=CASES)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--model", type=Path, help="made-up weights of the released shapes unless given")
    parser.add_argument("--precision")
    parser.add_argument("--act-as", help="run the kernels of a lesser card, such as sm_86")
    parser.add_argument("--budget-gb", type=float)
    parser.add_argument("--size", type=int, nargs=2, metavar=("WIDTH", "HEIGHT"))
    arguments = parser.parse_args()
    case = CASES[arguments.family]
    case.model, case.precision = arguments.model or case.model, arguments.precision or case.precision
    case.request |= dict(zip(("width", "height"), arguments.size or (), strict=False))
    budget = round(1e9 * (arguments.budget_gb or case.budget_gb))

    free, bound = (measure(case, arguments.device, arguments.act_as, limit) for limit in (None, budget))
    print("budget, GB   step, s  decode, s  allocated, GB  pool, GB  on the GPU, GB  fetched a step, GB")
    for name, run in ("none", free), (f"{budget / 1e9:g}", bound):
        step, fetched = statistics.mean(run.seconds), statistics.mean(run.fetched_bytes) / 1e9
        peaks = f"{run.allocated_peak / 1e9:15.3f}{run.pool_peak / 1e9:10.3f}{(run.pool_peak + run.beside_pool) / 1e9:16.3f}"
        print(f"{name:>10}{step:10.4f}{run.decode_seconds:11.3f}{peaks}{fetched:20.3f}")
    difference = np.abs(free.frames.astype(int) - bound.frames)
    print(f"plan: {bound.plan}")
    print(f"a step takes {sum(bound.seconds) / sum(free.seconds):.2f} times as long")
    print(f"the last frames' bytes differ by {difference.mean():.3f} on average, and by {difference.max()} at most")
    if arguments.device != "cpu":
        rate = bytes_a_second_to(arguments.device)
        print(f"at {rate / 1e9:.1f} GB/s, a step's fetches take {statistics.mean(bound.fetched_bytes) / rate:.4f} s")


if __name__ == "__main__":
    main()

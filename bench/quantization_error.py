"""Measures the error of 8 bits on a GPU: in a block of LongLive 2.0 at its real size, and in attention on hard data."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import rillet
import torch
from numpy.typing import NDArray

ROOT = Path(__file__).parent.parent
Floats = NDArray[np.float32]


def relative_error(got: Floats, exact: Floats) -> float:
    return float(np.linalg.norm(got - exact) / np.linalg.norm(exact))


def attention_error(operations: rillet.Model, q: Floats, k: Floats, v: Floats) -> float:
    """Of the conformance plugin's attention on `[tokens, heads, 128]`, against f64 on the same bf16 inputs."""
    rounded = [torch.from_numpy(x).bfloat16() for x in (q, k, v)]
    query, key, value = (x.double().transpose(0, 1) for x in rounded)
    exact = torch.nn.functional.scaled_dot_product_attention(query, key, value, enable_gqa=True)
    got = operations.run("attention", **{name: x.float().numpy() for name, x in zip("qkv", rounded, strict=True)})["out"]
    return relative_error(got, exact.transpose(0, 1).numpy())


def sweep_attention(build: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        operations = rillet.load(folder, plugins=[str(build / "libconformance.so")], family="conformance", device="cuda")
    random, one_channel = np.random.default_rng(0), np.eye(128)[5]

    def report(title: str, keys: int = 28160, **changes: NDArray[np.float64]) -> None:
        """`changes` may have a `scale` and a `mean` for each operand, such as `k_mean`."""
        operands = (
            random.standard_normal((count, 1, 128)) * changes.get(f"{name}_scale", 1) + changes.get(f"{name}_mean", 0)
            for name, count in [("q", 256), ("k", keys), ("v", keys)]
        )
        print(f"{title}: {attention_error(operations, *(x.astype(np.float32) for x in operands)):.4f}", flush=True)

    for keys in 1024, 28160, 160000:
        report(f"{keys} keys", keys)
    for factor in 3, 10, 30:
        report(f"a key mean of {factor} times the spread", k_mean=factor * random.standard_normal(128))
    report("160000 keys with a mean of 30 times the spread", 160000, k_mean=30 * random.standard_normal(128))
    for factor in 10, 100, 1000:
        larger = np.where(one_channel, float(factor), 1.0)
        report(f"a key channel with a mean of {factor}", k_mean=factor * one_channel)
        report(f"a value channel {factor} times larger", v_scale=larger)
        report(f"a key channel {factor} times larger", k_scale=larger)
        report(f"a key channel {factor} times larger, and the query's as much smaller", k_scale=larger, q_scale=1 / larger)


def compare_block() -> None:
    embeds = np.random.default_rng(0).standard_normal((128, 4096), np.float32)

    def first_block(precision: str) -> Floats:
        model = rillet.load(ROOT / "bench/recipes/full-longlive2-5b", device="cuda", precision=precision, parts=[])
        sampler = model.sampler(prompt_embeds=embeds)
        return next(sampler.read("latents") for step in sampler if step.ready)

    exact = first_block("f32")
    for precision in "bf16", "int8", "fp8":
        print(f"the first block in {precision}: {relative_error(first_block(precision), exact):.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["block", "attention"])
    parser.add_argument("--build", type=Path, default=ROOT / "target/release", help="the folder that has libconformance.so")
    arguments = parser.parse_args()
    if arguments.what == "block":
        compare_block()
    else:
        sweep_attention(arguments.build)


if __name__ == "__main__":
    main()

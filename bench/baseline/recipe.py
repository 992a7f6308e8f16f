"""The weights of a recipe, by the rule in tests/golden/README.md."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

Weights = dict[str, Tensor]


def signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def shifted(z: Tensor, bits: int) -> Tensor:
    return (z >> bits) & ((1 << (64 - bits)) - 1)


def values(salt: str, row: list[Any], device: str) -> Tensor:
    name, _, shape, center, log2_spread = row
    seed = 0xCBF29CE484222325
    for byte in f"{salt}/{name}".encode():
        seed = (seed ^ byte) * 0x100000001B3 % 2**64
    z = torch.arange(1, math.prod(shape) + 1, device=device) * signed(0x9E3779B97F4A7C15) + signed(seed)
    z = (z ^ shifted(z, 30)) * signed(0xBF58476D1CE4E5B9)
    z = (z ^ shifted(z, 27)) * signed(0x94D049BB133111EB)
    unit: Tensor = shifted(z ^ shifted(z, 31), 40).float() * 2.0**-23 - 1
    result: Tensor = center + unit * 2.0**log2_spread
    return result.bfloat16().reshape(shape)


def load(folder: Path, file: str, device: str, dtype: torch.dtype) -> Weights:
    """`file` may also be a folder of shards."""
    recipe = json.loads((folder / "recipe.json").read_text())
    rows = [row for entry in recipe["weights"] if Path(entry["path"]).is_relative_to(file) for row in entry["tensors"]]
    return {row[0].removeprefix("model."): values(recipe["salt"], row, device).to(dtype) for row in rows}

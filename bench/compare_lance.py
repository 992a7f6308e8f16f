"""Times a guided step of Lance's usual image and of its usual video in rillet and in plain PyTorch, one after the other."""

import argparse
import json
import math
import subprocess
from pathlib import Path

import torch
from baseline import recipe
from baseline.bagel import guide
from baseline.lance import Lance
from baseline.timing import median_seconds

ROOT = Path(__file__).parent.parent
MODEL = ROOT / "bench/recipes/full-lance-3b-video"
# For each stage of `rillet bench lance`: its label, its grid of latent tokens, and the tokens of its template.
STAGES = {"denoise": ("768x768", (1, 48, 48), 42), "clip": ("121 of 848x480", (31, 30, 53), 64)}
PROMPT_TOKENS = 50


def time_pytorch(weights: recipe.Weights, stage: str, samples: int) -> float:
    _, grid, template = STAGES[stage]
    lance = Lance(weights, json.loads((MODEL / "files/Lance_3B_Video/llm_config.json").read_text()), grid)
    contexts = [lance.context(list(range(rows)), list(range(rows)), rows) for rows in (template + PROMPT_TOKENS, template)]
    latent, places = torch.randn(math.prod(grid), 48).cuda(), torch.arange(math.prod(grid)).cuda()
    return median_seconds(lambda: latent - 0.02 * guide(lance.velocities(contexts, [0, 1], latent, places, 0.5), 4), 2, samples)


def time_rillet(rillet: Path, precision: str, stages: list[str], samples: int) -> dict[str, float]:
    flags = ["--device", "cuda", "--precision", precision, "--samples", str(samples), "--stages", ",".join(stages)]
    report = json.loads(subprocess.check_output([str(rillet), "bench", "lance", "--json", *flags]))
    return {name: stage["median_seconds"] for name, stage in report["stages"].items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rillet", type=Path, default=ROOT / "target/release/rillet")
    parser.add_argument("--precisions", default="bf16,int8", help="rillet's, with commas between")
    parser.add_argument("--stages", default=",".join(STAGES), help="denoise is the image, and clip the video")
    parser.add_argument("--samples", type=int, default=3)
    arguments = parser.parse_args()
    stages, samples = arguments.stages.split(","), arguments.samples
    ours = {name: time_rillet(arguments.rillet, name, stages, samples) for name in arguments.precisions.split(",")}
    with torch.inference_mode():
        weights = recipe.load(MODEL, "Lance_3B_Video/model.safetensors", "cuda", torch.bfloat16)
        theirs = {stage: time_pytorch(weights, stage, samples) for stage in stages}

    print(f"{torch.cuda.get_device_name()}, against PyTorch {torch.__version__}")
    print(f"{'ms a step':16}{'PyTorch bf16':>14}" + "".join(f"{'rillet ' + name:>22}" for name in ours))
    for stage, seconds in theirs.items():
        cells = (f"{1000 * own[stage]:13.1f} ({seconds / own[stage]:5.2f}x)" for own in ours.values())
        print(f"{STAGES[stage][0]:16}{1000 * seconds:14.1f}" + "".join(cells))


if __name__ == "__main__":
    main()

"""Times a guided step of Lance's usual image and video in rillet and in plain PyTorch, and compares the velocities."""

import argparse
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import rillet
import torch
from baseline import comparison, recipe
from baseline.bagel import guide
from baseline.comparison import Result, Results
from baseline.lance import Lance
from torch import Tensor

MODEL = Path(__file__).parent / "recipes/full-lance-3b-video"
FOLDER = "Lance_3B_Video"
SIZES = {"image": "768x768", "video": "848x480"}
# A digit is always one token.
PROMPT = "0123456789" * 5
GUIDANCE = 4


@dataclass
class Request:
    task: str
    options: dict[str, Any]
    # The tokens and positions of both branches, from the task `sequence`.
    sequence: dict[str, Any]
    noise: Tensor


def make_requests(arguments: argparse.Namespace) -> dict[str, Request]:
    model, requests = rillet.load(arguments.model, device="cpu", parts=[]), {}
    for task in arguments.tasks.split(","):
        size, length = arguments.size or SIZES[task], {"pixel_frames": arguments.frames} if task == "video" else {}
        options = {"prompt": PROMPT} | comparison.size_options(size) | length
        sequence = model.run("sequence", for_task=task, **options)
        noise = comparison.noise(math.prod(sequence["grids"][0].tolist()), 48)
        requests[f"{arguments.frames} frames of {size}" if length else size] = Request(task, options, sequence, noise)
    return requests


def run_rillet(arguments: argparse.Namespace, precision: str, requests: dict[str, Request]) -> Results:
    guided = {"steps": arguments.samples + 1, "cfg_text_scale": GUIDANCE, "cfg_interval": [0, 1]}
    results = {}
    with rillet.load(arguments.model, device=arguments.device, precision=precision, parts=[]) as model:
        for name, request in requests.items():
            with model.sampler(request.task, noise=request.noise.numpy(), **request.options, **guided) as sampler:
                results[name] = comparison.time_steps(sampler, arguments.samples, "velocity")
    return results


def run_pytorch(arguments: argparse.Namespace, weights: recipe.Weights, request: Request) -> Result:
    config = json.loads((arguments.model / "files" / FOLDER / "llm_config.json").read_text())
    lance = Lance(weights, config, tuple(request.sequence["grids"][0].tolist()))
    latent, contexts = request.noise.to(arguments.device), []
    # The target is the latent tokens between two delimiters.
    target, places = -len(latent) - 2, torch.arange(len(latent), device=arguments.device)
    for branch in "", "no_text_":
        ids, positions = request.sequence[f"{branch}ids"].tolist(), request.sequence[f"{branch}positions"][0].tolist()
        contexts.append(lance.context(ids[:target], positions[:target], positions[target]))
    return comparison.time_baseline(
        lambda: guide(lance.velocities(contexts, [ids[target], ids[-1]], latent, places, 1.0), GUIDANCE), arguments.samples
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", default=",".join(SIZES), help="with commas between")
    parser.add_argument("--frames", type=int, default=121, help="the video's")
    arguments = comparison.parse(parser, MODEL)
    requests = make_requests(arguments)
    ours = {precision: run_rillet(arguments, precision, requests) for precision in arguments.precisions}
    with torch.inference_mode():
        weights = recipe.load(arguments.model, f"{FOLDER}/model.safetensors", arguments.device, arguments.dtype)
        theirs = {name: run_pytorch(arguments, weights, request) for name, request in requests.items()}
    comparison.report(arguments.device, f"PyTorch {torch.__version__} in {arguments.dtype}", theirs, ours)


if __name__ == "__main__":
    main()

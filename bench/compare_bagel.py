"""Times a step of BAGEL's image and a token of its text in rillet and in plain PyTorch, and compares their outputs."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import rillet
import torch
from baseline import comparison, recipe
from baseline.bagel import Transformer, guide
from baseline.comparison import Result, Results
from baseline.timing import median_seconds
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

MODEL = Path(__file__).parent / "recipes/full-bagel-7b-mot"
# A digit is always one token.
PROMPT = "01234567" * 16
GUIDANCE, TEMPERATURE = 4, 0.3
# The pixels a side of a latent token, and its values.
STRIDE, TOKEN_WIDTH = 16, 64
TOKENS_PER_SAMPLE = 8
STEP, TOKEN = "a step with two branches", "a token"


def run_rillet(arguments: argparse.Namespace, precision: str, noise: Tensor) -> Results:
    image: dict[str, Any] = {"noise": noise.numpy(), "steps": arguments.samples + 2} | comparison.size_options(arguments.size)
    guided: dict[str, Any] = {"cfg_text_scale": GUIDANCE, "cfg_img_scale": 1, "cfg_interval": [0, 1]}
    tokens = TOKENS_PER_SAMPLE * arguments.samples
    # Forced tokens are still sampled, and keep the reply from ending early.
    text: dict[str, Any] = {"temperature": TEMPERATURE, "forced_tokens": [7] * (tokens + 1), "max_tokens": tokens + 1}
    with rillet.load(arguments.model, device=arguments.device, precision=precision, parts=[]) as model:
        with model.sampler("image", prompt=PROMPT, **image, **guided) as sampler:
            step = comparison.time_steps(sampler, arguments.samples, "velocity")
        with model.sampler("text", prompt=PROMPT, keep_logits=True) as sampler:
            sampler.step()
            logits = torch.tensor(sampler.read("logits"))
        with model.sampler("text", prompt=PROMPT, **text) as sampler:
            return {STEP: step, TOKEN: Result(comparison.time_steps(sampler, tokens, "tokens").seconds, logits)}


def run_pytorch(arguments: argparse.Namespace, grid: list[int], noise: Tensor) -> Results:
    tokenizer = rillet.load(arguments.model, device="cpu", parts=[])
    ids, marks = (
        tokenizer.run("tokenize", text=text)["ids"].tolist()
        for text in [f"<|im_start|>{PROMPT}<|im_end|>", "<|vision_start|><|vision_end|>"]
    )
    weights = recipe.load(arguments.model, "ema.safetensors", arguments.device, arguments.dtype)
    transformer = Transformer(weights, json.loads((arguments.model / "files/llm_config.json").read_text()))
    contexts = [transformer.empty(), transformer.empty()]
    transformer.append(contexts[0], ids)
    (columns, rows), table_side = grid, math.isqrt(len(weights["latent_pos_embed.pos_embed"]))
    places = (table_side * torch.arange(rows)[:, None] + torch.arange(columns)).flatten().to(arguments.device)
    latent = noise.to(arguments.device)
    step = comparison.time_baseline(
        lambda: guide(transformer.velocities(contexts, marks, latent, places, 1.0), GUIDANCE), arguments.samples
    )

    def token() -> Tensor:
        chosen = int((logits / TEMPERATURE).softmax(0).multinomial(1))
        return logits.copy_(transformer.append(contexts[0], [chosen]))[:1]

    # cuDNN would make a plan for each new length.
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        first = transformer.append(contexts[0], ids[:1])
        logits = first.clone()
        return {STEP: step, TOKEN: Result(median_seconds(token, 4, TOKENS_PER_SAMPLE * arguments.samples), first)}


def main() -> None:
    arguments = comparison.parse(argparse.ArgumentParser(description=__doc__), MODEL)
    arguments.size = arguments.size or "1024x1024"
    grid = [side // STRIDE for side in comparison.size_options(arguments.size).values()]
    noise = comparison.noise(math.prod(grid), TOKEN_WIDTH)
    ours = {precision: run_rillet(arguments, precision, noise) for precision in arguments.precisions}
    with torch.inference_mode():
        theirs = run_pytorch(arguments, grid, noise)
    comparison.report(arguments.device, f"PyTorch {torch.__version__} in {arguments.dtype}", theirs, ours)


if __name__ == "__main__":
    main()

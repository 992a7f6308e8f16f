"""Times an unguided step of Wan 2.2 A14B's clip in rillet and in diffusers, and compares the velocities. It needs diffusers."""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import rillet
import torch
from baseline import comparison, recipe
from baseline.comparison import Result
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from diffusers.models.transformers.transformer_wan import WanRotaryPosEmbed, WanTransformer3DModel
from torch import Tensor

MODEL = Path(__file__).parent / "recipes/full-wan22-i2v-a14b"
EXPERT = "high_noise_model"
# The VAE's pixels to a latent pixel, and its video frames to a latent frame.
STRIDE, TIME_STRIDE = 8, 4
PROMPT_TOKENS = 128


@dataclass
class Inputs:
    # Both are [latent frames, channels, H, W]. A text-to-video model's conditioning has no channels.
    noise: Tensor
    conditioning: Tensor
    prompt: Tensor


def make_inputs(arguments: argparse.Namespace, config: dict[str, Any], size: str) -> Inputs:
    width, height = (side // STRIDE for side in comparison.size_options(size).values())
    channels = comparison.noise((arguments.frames - 1) // TIME_STRIDE + 1, config["in_dim"], height, width)
    noise, conditioning = (part.contiguous() for part in channels.tensor_split([config["out_dim"]], 1))
    return Inputs(noise, conditioning, comparison.noise(PROMPT_TOKENS, config["text_dim"]))


def run_rillet(arguments: argparse.Namespace, precision: str, requests: dict[str, Inputs]) -> comparison.Results:
    # The high-noise expert takes every step. The first has a noise level of 1, so its estimate of the clip is noise - velocity.
    steps: dict[str, Any] = {
        "sample_solver": "euler",
        "sampling_steps": arguments.samples + 2,
        "guidance_scale": 1,
        "boundary_ratio": 0,
    }
    results = {}
    with rillet.load(arguments.model, device=arguments.device, precision=precision, parts=[]) as model:
        for name, inputs in requests.items():
            tensors = {"noise": inputs.noise, "conditioning": inputs.conditioning, "prompt_embeds": inputs.prompt}
            given: dict[str, Any] = {option: tensor.numpy() for option, tensor in tensors.items() if tensor.numel()}
            with model.sampler("generate", **steps, **given) as sampler:
                timed = comparison.time_steps(sampler, arguments.samples, "preview")
            results[name] = Result(timed.seconds, inputs.noise - timed.output)
    return results


def load_diffusers(arguments: argparse.Namespace, config: dict[str, Any]) -> Any:
    with torch.device("meta"):
        network: Any = WanTransformer3DModel(
            num_attention_heads=config["num_heads"],
            attention_head_dim=config["dim"] // config["num_heads"],
            in_channels=config["in_dim"],
            out_channels=config["out_dim"],
            text_dim=config["text_dim"],
            freq_dim=config["freq_dim"],
            ffn_dim=config["ffn_dim"],
            num_layers=config["num_layers"],
        )
    stored = recipe.load(arguments.model, EXPERT, arguments.device, arguments.dtype)
    weights = convert_wan_transformer_to_diffusers(stored)  # type: ignore[no-untyped-call]
    # As `from_pretrained` does.
    for name in weights:
        if set(name.split(".")) & set(network._keep_in_fp32_modules):
            weights[name] = weights[name].float()
    network.load_state_dict(weights, assign=True)
    sizes = network.config
    network.rope = WanRotaryPosEmbed(sizes.attention_head_dim, sizes.patch_size, sizes.rope_max_seq_len).to(arguments.device)
    return network.eval()


def run_diffusers(arguments: argparse.Namespace, network: Any, text_len: int, inputs: Inputs) -> Result:
    latents = torch.cat([inputs.noise, inputs.conditioning], 1).transpose(0, 1)[None].to(arguments.device, arguments.dtype)
    prompt = torch.nn.functional.pad(inputs.prompt, (0, 0, 0, text_len - PROMPT_TOKENS))[None].to(latents)
    timestep = torch.tensor([1000.0], device=arguments.device)
    return comparison.time_baseline(lambda: network(latents, timestep, prompt).sample[0].transpose(0, 1), arguments.samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=81)
    arguments = comparison.parse(parser, MODEL)
    described = rillet.load(arguments.model, device="cpu", parts=[]).describe()
    config = json.loads((arguments.model / "files" / EXPERT / "config.json").read_text())
    config["text_dim"], size = described["network"]["text_width"], arguments.size or "832x480"
    requests = {f"{arguments.frames} frames of {size}": make_inputs(arguments, config, size)}
    ours = {precision: run_rillet(arguments, precision, requests) for precision in arguments.precisions}
    with torch.inference_mode():
        network = load_diffusers(arguments, config)
        theirs = {name: run_diffusers(arguments, network, config["text_len"], inputs) for name, inputs in requests.items()}
    comparison.report(arguments.device, f"diffusers {diffusers.__version__} in {arguments.dtype}", theirs, ours)


if __name__ == "__main__":
    main()

"""Trains one part of the demo model. The two parts can be trained at the same time."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import torch
from autoencoder import Autoencoder
from network import Network
from release import write_autoencoder, write_network
from torch import nn

REPORTS = 20


def fit(model: nn.Module, clips: int, seconds: float, save: Callable[[], None]) -> None:
    """The learning rate follows the clock, so that the time given is always a whole schedule."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, betas=(0.9, 0.98), weight_decay=0.01, fused=True)
    start, steps, losses, reports = time.monotonic(), 0, [], 0
    while reports < REPORTS:
        done = min((time.monotonic() - start) / seconds, 1)
        steps += 1
        optimizer.param_groups[0]["lr"] = 2e-3 * min(steps / 100, 1, 2 * (1 - done))
        loss = model(clips)
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
        if done * REPORTS >= reports + 1:
            print(f"{done:4.0%}  step {steps}  loss {torch.stack(losses).mean():.5f}", flush=True)
            losses, reports = [], int(done * REPORTS)
            save()


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["vae", "network"])
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "model", help="the model's folder")
    parser.add_argument("--minutes", type=float, default=4 if on_gpu else 45)
    parser.add_argument("--clips", type=int, default=64 if on_gpu else 4, help="in each step")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    torch.set_default_device("cuda" if on_gpu else "cpu")
    torch.set_float32_matmul_precision("high" if on_gpu else "highest")
    folder, clips, seconds = arguments.output, arguments.clips, 60 * arguments.minutes
    folder.mkdir(parents=True, exist_ok=True)
    if arguments.part == "vae":
        autoencoder = Autoencoder()
        fit(autoencoder, clips, seconds, lambda: write_autoencoder(autoencoder, folder))
    else:
        network = Network()
        fit(network, clips, seconds, lambda: write_network(network, folder))


if __name__ == "__main__":
    main()

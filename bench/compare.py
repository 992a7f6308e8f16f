"""Times a block of LongLive 2.0 and its decoding in rillet and in plain PyTorch, one after the other."""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from baseline import recipe
from baseline.decoder import Decoder
from baseline.network import Stream

ROOT = Path(__file__).parent.parent
MODEL = ROOT / "tests/golden/wan/checkpoints/full-longlive2-5b"
BLOCK, WINDOW, SINK, PROMPT_TOKENS = 8, 32, 8, 128


def write_model(folder: Path, layers: int) -> None:
    """The 5B recipe, with only its first layers."""
    book = json.loads((MODEL / "recipe.json").read_text())
    network = book["weights"][0]
    network["tensors"] = [row for row in network["tensors"] if ".blocks." not in row[0] or int(row[0].split(".")[2]) < layers]
    (folder / "recipe.json").write_text(json.dumps(book))


def time_blocks(block: Callable[[], torch.Tensor], warm_up: int, samples: int) -> float:
    seconds = []
    for _ in range(warm_up + samples):
        start = time.perf_counter()
        block().cpu()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[warm_up:])


def time_pytorch(folder: Path, device: str, size: tuple[int, int], vae_file: str, samples: int) -> dict[str, float]:
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    noise = torch.randn(BLOCK, 48, *size, device=device)
    weights = recipe.load(folder, "model_bf16.pt", device, dtype)
    stream = Stream(weights, torch.randn(PROMPT_TOKENS, 4096), size, BLOCK, WINDOW, SINK)
    seconds = {"denoise": time_blocks(lambda: stream.next_block(noise), WINDOW // BLOCK, samples)}

    def decode(layout: torch.memory_format) -> float:
        decoder = Decoder(recipe.load(folder, vae_file, device, dtype), layout)
        return time_blocks(lambda: ((decoder.decode(noise) + 1) * 127.5).byte(), 1, samples)

    # PyTorch gets whichever layout suits it better.
    return seconds | {"decode": min(map(decode, [torch.contiguous_format, torch.channels_last_3d]))}


def time_rillet(program: Path, folder: Path, arguments: argparse.Namespace) -> Any:
    flags = ["--device", arguments.device, "--size", arguments.size, "--samples", str(arguments.samples)]
    flags += ["--stages", "denoise,decode", "--prompt-tokens", str(PROMPT_TOKENS), "--set", f"vae_file={arguments.vae_file}"]
    return json.loads(subprocess.check_output([str(program), "bench", "wan", "--json", "-m", str(folder), *flags]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rillet", type=Path, default=ROOT / "target/release/rillet")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--size", help="WxH; 1280x704 on CUDA and 128x128 on the CPU")
    parser.add_argument("--layers", type=int, help="30 on CUDA and 2 on the CPU")
    parser.add_argument("--vae-file", help="Wan2.2_VAE.pth on CUDA and MG-LightVAE.pth on the CPU")
    parser.add_argument("--samples", type=int, default=3)
    defaults = {"cuda": ("1280x704", 30, "Wan2.2_VAE.pth"), "cpu": ("128x128", 2, "MG-LightVAE.pth")}
    parser.set_defaults(**dict(zip(["size", "layers", "vae_file"], defaults[parser.parse_args().device], strict=True)))
    arguments = parser.parse_args()
    width, height = map(int, arguments.size.split("x"))
    with tempfile.TemporaryDirectory() as name, torch.inference_mode():
        write_model(Path(name), arguments.layers)
        ours = time_rillet(arguments.rillet, Path(name), arguments)
        theirs = time_pytorch(Path(name), arguments.device, (height // 16, width // 16), arguments.vae_file, arguments.samples)
    print(f"{ours['work']}, {arguments.layers} layers, {arguments.vae_file}, on {ours['hardware']['device']}")
    print(f"{'s a block':10}{'rillet':>10}{'PyTorch ' + torch.__version__:>24}")
    for stage, seconds in theirs.items():
        print(f"{stage:10}{ours['stages'][stage]['median_seconds']:10.3f}{seconds:24.3f}")


if __name__ == "__main__":
    main()

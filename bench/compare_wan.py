"""Times a block of LongLive and its decoding in rillet and in plain PyTorch, one after the other."""

import argparse
import json
import subprocess
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from baseline import recipe
from baseline.decoder import Decoder
from baseline.network import Stream
from baseline.timing import median_seconds

ROOT = Path(__file__).parent.parent
PROMPT_TOKENS = 128


@dataclass
class Work:
    checkpoint: str
    size: str
    stride: int
    block: int
    window: int
    # The baseline has no Wan 2.1 decoder.
    vae_file: str | None
    layers: int = 30


FULL = Work("full-longlive2-5b", "1280x704", 16, 8, 32, "Wan2.2_VAE.pth")
WORKS = {
    "5b": FULL,
    "1.3b": Work("full-longlive1-1.3b", "832x480", 8, 3, 12, None),
    "small": replace(FULL, size="128x128", vae_file="MG-LightVAE.pth", layers=2),
}


def write_model(folder: Path, work: Work) -> str:
    """Writes the recipe with only its first layers, and gives the name of the network's file."""
    book = json.loads((ROOT / "bench/recipes" / work.checkpoint / "recipe.json").read_text())
    book["weights"] = [file for file in book["weights"] if file["path"] != "lora.pt"]
    network = book["weights"][0]
    network["tensors"] = [
        row for row in network["tensors"] if ".blocks." not in row[0] or int(row[0].split(".")[2]) < work.layers
    ]
    (folder / "recipe.json").write_text(json.dumps(book))
    return str(network["path"])


def time_pytorch(folder: Path, network_file: str, work: Work, device: str, samples: int) -> dict[str, float]:
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    width, height = (int(side) // work.stride for side in work.size.split("x"))
    weights = recipe.load(folder, network_file, device, dtype)
    noise = torch.randn(work.block, weights["patch_embedding.weight"].shape[1], height, width, device=device)
    stream = Stream(weights, torch.randn(PROMPT_TOKENS, 4096), (height, width), work.block, work.window, work.block)
    seconds = {"denoise": median_seconds(lambda: stream.next_block(noise), work.window // work.block, samples)}

    def decode(file: str, layout: torch.memory_format) -> float:
        decoder = Decoder(recipe.load(folder, file, device, dtype), layout)
        return median_seconds(lambda: ((decoder.decode(noise) + 1) * 127.5).byte(), 1, samples)

    if work.vae_file:
        # PyTorch gets whichever layout suits it better.
        seconds["decode"] = min(decode(work.vae_file, layout) for layout in [torch.contiguous_format, torch.channels_last_3d])
    return seconds


def time_rillet(folder: Path, work: Work, precision: str, arguments: argparse.Namespace) -> Any:
    flags = ["--device", arguments.device, "--size", work.size, "--samples", str(arguments.samples), "--precision", precision]
    flags += ["--prompt-tokens", str(PROMPT_TOKENS), "--set", "released_lora=false", "--stages"]
    flags += ["denoise,decode", "--set", f"vae_file={work.vae_file}"] if work.vae_file else ["denoise"]
    return json.loads(subprocess.check_output([str(arguments.rillet), "bench", "wan", "--json", "-m", str(folder), *flags]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="?", choices=WORKS, help="5b on CUDA and small on the CPU unless given")
    parser.add_argument("--rillet", type=Path, default=ROOT / "target/release/rillet")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--precisions", help="rillet's, with commas between; that of the baseline unless given")
    parser.add_argument("--samples", type=int, default=20)
    parser.add_argument("--baseline-samples", type=int, default=3)
    arguments = parser.parse_args()
    usual_work, own_precision = ("small", "f32") if arguments.device == "cpu" else ("5b", "bf16")
    work = WORKS[arguments.work or usual_work]

    with tempfile.TemporaryDirectory() as name, torch.inference_mode():
        network_file = write_model(Path(name), work)
        precisions = (arguments.precisions or own_precision).split(",")
        ours = {precision: time_rillet(Path(name), work, precision, arguments) for precision in precisions}
        theirs = time_pytorch(Path(name), network_file, work, arguments.device, arguments.baseline_samples)

    print(f"{work} on {ours[precisions[0]]['hardware']['device']}, against PyTorch {torch.__version__}")
    print(f"{'s a block':10}" + "".join(f"{'rillet ' + name:>14}" for name in ours) + f"{'PyTorch ' + own_precision:>14}")
    for stage, seconds in theirs.items():
        row = [*(report["stages"][stage]["median_seconds"] for report in ours.values()), seconds]
        print(f"{stage:10}" + "".join(f"{seconds:14.3f}" for seconds in row))


if __name__ == "__main__":
    main()

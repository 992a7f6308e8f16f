"""Times a step of BAGEL's image and a token of its text in rillet and in plain PyTorch, one after the other."""

import argparse
import json
import subprocess
from pathlib import Path

import torch
from baseline import recipe
from baseline.bagel import Transformer, guide
from baseline.timing import median_seconds
from torch.nn.attention import SDPBackend, sdpa_kernel

ROOT = Path(__file__).parent.parent
MODEL = ROOT / "bench/recipes/full-bagel-7b-mot"
PROMPT_ROWS = 130
TOKENS = 64 * 64


def time_pytorch(samples: int) -> dict[str, float]:
    config = json.loads((MODEL / "files/llm_config.json").read_text())
    transformer = Transformer(recipe.load(MODEL, "ema.safetensors", "cuda", torch.bfloat16), config)
    contexts, latent, places = (
        [transformer.empty(), transformer.empty()],
        torch.randn(TOKENS, 64).cuda(),
        torch.arange(TOKENS).cuda(),
    )
    logits = transformer.append(contexts[0], list(range(PROMPT_ROWS)))
    step = median_seconds(
        lambda: latent - 0.02 * guide(transformer.velocities(contexts, [0, 1], latent, places, 0.5), 4), 2, samples
    )

    def token() -> torch.Tensor:
        return logits.copy_(transformer.append(contexts[0], [int((logits / 0.3).softmax(0).multinomial(1))]))[:1]

    # cuDNN would make a plan for each new length.
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return {"denoise": step, "text": median_seconds(token, 4, 8 * samples)}


def time_rillet(rillet: Path, precision: str, samples: int) -> dict[str, float]:
    flags = ["--device", "cuda", "--precision", precision, "--samples", str(samples), "--stages", "denoise,text"]
    stages = json.loads(subprocess.check_output([str(rillet), "bench", "bagel", "--json", *flags]))["stages"]
    return {name: stage["median_seconds"] / stage["count"] for name, stage in stages.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rillet", type=Path, default=ROOT / "target/release/rillet")
    parser.add_argument("--precisions", default="bf16,fp8", help="rillet's, with commas between")
    parser.add_argument("--samples", type=int, default=5)
    arguments = parser.parse_args()
    columns = {
        f"rillet {name}": time_rillet(arguments.rillet, name, arguments.samples) for name in arguments.precisions.split(",")
    }
    with torch.inference_mode():
        columns["PyTorch bf16"] = time_pytorch(arguments.samples)

    print(f"{torch.cuda.get_device_name()}, against PyTorch {torch.__version__}")
    print(f"{'':18}" + "".join(f"{name:>14}" for name in columns))
    print(f"{'ms a step':18}" + "".join(f"{1000 * seconds['denoise']:14.1f}" for seconds in columns.values()))
    print(f"{'tokens a second':18}" + "".join(f"{1 / seconds['text']:14.1f}" for seconds in columns.values()))


if __name__ == "__main__":
    main()

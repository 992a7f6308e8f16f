"""Times `rillet video` from the start of its process to its first picture, on real files of the released 5B shapes.

The files take 24 GB of disk, and are written first, which leaves them in the page cache."""

import argparse
import json
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from baseline import recipe

ROOT = Path(__file__).parent.parent
MODEL = ROOT / "tests/golden/wan/checkpoints/full-longlive2-5b"
PARTS = ("model_bf16.pt", "models_t5_umt5-xxl-enc-bf16.pth", "Wan2.2_VAE.pth")


def write_model(folder: Path) -> None:
    book = json.loads((MODEL / "recipe.json").read_text())
    shutil.copytree(MODEL / "files", folder, dirs_exist_ok=True)
    for file in (file for file in book["weights"] if file["path"] in PARTS):
        types = {"BF16": torch.bfloat16, "F32": torch.float32}
        state = {row[0]: recipe.values(book["salt"], row, "cuda").to(types[row[1]]) for row in file["tensors"]}
        torch.save({file["nest"][0]: state} if file.get("nest") else state, folder / file["path"])
    torch.cuda.empty_cache()


def seconds_to_first_picture(command: list[str]) -> float:
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        process.stdout.readline()
        if process.stdout.readline() != b"FRAME\n":
            raise SystemExit("rillet gave no picture")
        seconds = time.perf_counter() - start
        process.kill()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rillet", default=str(ROOT / "target/release/rillet"))
    parser.add_argument("--precision", default="fp8")
    parser.add_argument("--samples", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder))
        command = [arguments.rillet, "video", "-m", folder, "-p", "A red fox runs through snow.", "--device", "cuda"]
        command += ["--precision", arguments.precision, "--endless", "-o", "-"]
        first, *rest = (seconds_to_first_picture(command) for _ in range(1 + arguments.samples))
    print(f"first picture after {', '.join(f'{seconds:.2f}' for seconds in rest)} s; {first:.2f} s in the run that may compile")


if __name__ == "__main__":
    main()

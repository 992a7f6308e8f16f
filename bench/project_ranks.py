"""Projects a denoising run on several GPUs from one: rank 0's share is timed alone, and what it would send is counted."""

import argparse
import json
import subprocess
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
# NVIDIA's figure for an H100 SXM, in each direction.
NVLINK_BYTES_A_SECOND = 450e9


def measure(rillet: Path, family: str, ranks: int, flags: list[str]) -> Any:
    command = [str(rillet), "bench", family, "--json", "--stages", "denoise", "--ranks", str(ranks), "--set", "alone=true"]
    return json.loads(subprocess.check_output([*command, *flags]))["stages"]["denoise"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `rillet bench`.")
    parser.add_argument("family", choices=["wan", "bagel", "hunyuan"])
    parser.add_argument("--rillet", type=Path, default=ROOT / "target/release/rillet")
    arguments, flags = parser.parse_known_args()
    print(f"{'ranks':>5}{'share, s':>10}{'of whole':>10}{'sent, GB':>10}{'projected, s':>14}{'peak, GB':>10}")
    whole = None
    for ranks in [1, 2, 4, 8]:
        stage = measure(arguments.rillet, arguments.family, ranks, flags)
        seconds, sent = stage["median_seconds"], stage.get("sent_bytes", 0)
        whole = whole or seconds
        projected = seconds + sent / NVLINK_BYTES_A_SECOND
        print(
            f"{ranks:5}{seconds:10.4f}{seconds / whole:10.3f}{sent / 1e9:10.3f}{projected:14.4f}{stage['peak_bytes'] / 1e9:10.1f}"
        )


if __name__ == "__main__":
    main()

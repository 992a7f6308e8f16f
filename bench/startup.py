"""Times `rillet video` on LongLive 2.0 from the start of its process to the first and the last frame in its MP4.

Each layout's files take up to 24 GB of disk, and are written first, which leaves them in the page cache."""

import argparse
import os
import struct
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import downloads
import torch

ROOT = Path(__file__).parent.parent
# As many as the publisher's inference.yaml asks for.
FRAMES = 509
# The last frame of the fourth block, which fills the KV cache. Earlier blocks are quicker.
CACHE_FULL = 125
LAYOUTS: dict[str, Callable[[Path], list[str]]] = {
    "publisher": downloads.write_publishers,
    "comfyui": lambda folder: downloads.write_comfyui(folder, scaled_fp8=False),
    "comfyui-fp8": lambda folder: downloads.write_comfyui(folder, scaled_fp8=True),
}


def fragments(video: Path, process: subprocess.Popen[bytes]) -> Iterator[int]:
    """The frames of each fragment of a growing MP4, once it is whole; and 0 while there is no new one."""
    place, frames = 0, 0
    while True:
        has_ended, length = process.poll() is not None, video.stat().st_size if video.exists() else 0
        if place + 8 <= length:
            with video.open("rb") as file:
                file.seek(place)
                size, kind = struct.unpack(">I4s", file.read(8))
                if place + size <= length:
                    place += size
                    if kind == b"moof":
                        box = file.read(size - 8)
                        (frames,) = struct.unpack_from(">I", box, box.index(b"trun") + 8)
                    yield frames if kind == b"mdat" else 0
                    continue
        if has_ended:
            return
        time.sleep(0.01)
        yield 0


def measure(command: list[str], video: Path) -> str:
    video.unlink(missing_ok=True)
    arrivals, total, idle = [], 0, torch.cuda.mem_get_info()[0]
    least_free, start = idle, time.perf_counter()
    with subprocess.Popen([*command, "-o", str(video)]) as process:
        for frames in fragments(video, process):
            least_free, total = min(least_free, torch.cuda.mem_get_info()[0]), total + frames
            if frames:
                arrivals.append((time.perf_counter() - start, total))
    if process.returncode or total != FRAMES:
        raise SystemExit(f"rillet ended with the status {process.returncode}, after {total} frames")
    (first, _), (last, _) = arrivals[0], arrivals[-1]
    full, early = next(arrival for arrival in arrivals if arrival[1] >= CACHE_FULL)
    rate, peak = (total - early) / (last - full), (idle - least_free) / 1e9
    return f"first frame at {first:.2f} s, last at {last:.2f} s; {rate:.1f} frames a second with the cache full; {peak:.1f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layouts", nargs="*", default=list(LAYOUTS), help=", ".join(LAYOUTS))
    parser.add_argument("--config", help="LongLive's configs/inference.yaml, for the publisher's layout")
    parser.add_argument("--rillet", default=str(ROOT / "target/release/rillet"))
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--samples", type=int, default=2, help="runs of each layout; the very first may compile kernels")
    arguments, more_flags = parser.parse_known_args()
    for layout in arguments.layouts:
        with tempfile.TemporaryDirectory() as folder:
            command = [arguments.rillet, "video", *LAYOUTS[layout](Path(folder)), "-p", "A red fox runs through fresh snow."]
            command += ["--config", arguments.config] if layout == "publisher" and arguments.config else [f"--frames={FRAMES}"]
            command += [f"--precision={arguments.precision}", *more_flags]
            torch.cuda.empty_cache()
            # Else the MP4's own sync waits for the weights that were just written.
            os.sync()
            for _ in range(arguments.samples):
                print(f"{layout}: {measure(command, Path(folder, 'fox.mp4'))}", flush=True)


if __name__ == "__main__":
    main()

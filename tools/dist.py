"""Writes an archive and a wheel for each platform, from the builds of `make build cross`."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
# For each platform, Cargo's folder and the wheel's tag.
PLATFORMS = {
    "linux-x86_64": ("", "linux_x86_64"),
    "linux-aarch64": ("aarch64-unknown-linux-gnu", "linux_aarch64"),
    "windows-x86_64": ("x86_64-pc-windows-gnu", "win_amd64"),
}


def write(platform: str, builds: Path, out: Path) -> None:
    target, tag = PLATFORMS[platform]
    build = builds / target / "release"
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
    with tempfile.TemporaryDirectory() as scratch:
        tree = Path(scratch, f"rillet-{version}-{platform}")
        subprocess.run([builds / "release/rillet-tools", "install", build, tree], check=True)
        pip = [
            sys.executable,
            "-m",
            "pip",
            "wheel",
            "--quiet",
            "--disable-pip-version-check",
            "--no-deps",
            "--no-build-isolation",
        ]
        prebuilt = {"RILLET_WHEEL_TREE": str(tree), "RILLET_WHEEL_PLATFORM": tag}
        subprocess.run([*pip, "--wheel-dir", str(out), str(ROOT)], env=os.environ | prebuilt, check=True)
        for name in "LICENSE", "README.md":
            shutil.copy(ROOT / name, tree)
        shutil.copytree(ROOT / "docs", tree / "docs")
        shutil.copytree(ROOT / "examples/demo/model", tree / "examples/demo/model")
        shutil.make_archive(str(out / tree.name), "zip" if "windows" in platform else "gztar", scratch, tree.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("builds", type=Path, help="Cargo's target folder")
    parser.add_argument("out", type=Path)
    parser.add_argument("--platform", choices=PLATFORMS, action="append", help="all unless given")
    arguments = parser.parse_args()
    for platform in arguments.platform or PLATFORMS:
        write(platform, arguments.builds, arguments.out.resolve())


if __name__ == "__main__":
    main()

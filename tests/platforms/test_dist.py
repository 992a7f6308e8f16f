"""What `make dist` writes, and the other ways to get rillet, each outside the checkout."""

import os
import shutil
import sys
import zipfile

import pytest
from support import ROOT, run
from systems import DEMO

DIST, PROMPT = ROOT / "dist", "a red circle moves left"
VIDEO = ["video", "-m", "examples/demo/model", "-p", PROMPT, "--frames=5", "--device=cpu", "-o", "-"]
PLATFORMS = {"linux": "linux-x86_64", "arm": "linux-aarch64", "windows": "windows-x86_64"}


def unpacked(platform, folder):
    (archive,) = DIST.glob(f"rillet-*-{platform}.*")
    shutil.unpack_archive(archive, folder)
    return next(folder.glob("rillet-*"))


def assert_streams_once_installed(requirement, folder):
    run(sys.executable, "-m", "venv", folder / "venv")
    run(folder / "venv/bin/pip", "install", requirement)
    pixels = run(
        folder / "venv/bin/python", ROOT / "examples/python/stream.py", DEMO, PROMPT, cwd=folder, env={"PATH": os.defpath}
    )
    assert len(pixels) == 61 * 128 * 128 * 3 and len(set(pixels)) > 100


@pytest.mark.parametrize("name", PLATFORMS)
def test_an_archive_streams_a_video(name, request, tmp_path):
    system, tree = request.getfixturevalue(name), unpacked(PLATFORMS[name], tmp_path)
    video = system.run(tree / "bin" / system.program("rillet").name, *VIDEO, cwd=tree, env={"WINEPATH": ""})
    assert video.startswith(b"YUV4MPEG2 W128 H128") and video.count(b"FRAME\n") == 5 and len(set(video)) > 100


def test_cmake_links_the_windows_archive(windows, tmp_path):
    tree = unpacked(PLATFORMS["windows"], tmp_path)
    cross = ["-DCMAKE_SYSTEM_NAME=Windows", f"-DCMAKE_C_COMPILER={windows.compiler}", f"-DCMAKE_PREFIX_PATH={tree}"]
    run("cmake", "-S", ROOT / "examples/c", "-B", tmp_path / "build", *cross)
    run("cmake", "--build", tmp_path / "build")
    assert len(windows.run(tmp_path / "build/stream.exe", DEMO, PROMPT, env={"WINEPATH": f"{tree}/bin"})) == 61 * 128 * 128 * 3


@pytest.mark.parametrize(("tag", "library"), [("win_amd64", "bin/rillet.dll"), ("linux_aarch64", "lib/librillet.so.1")])
def test_a_wheel_holds_its_platform_s_library(tag, library, tmp_path):
    tree = unpacked(PLATFORMS["windows" if "win" in tag else "arm"], tmp_path)
    (wheel,) = DIST.glob(f"rillet-*-py3-none-{tag}.whl")
    assert zipfile.ZipFile(wheel).read(f"rillet/native/{library}") == (tree / library).read_bytes()


def test_the_linux_wheel_streams_a_video(tmp_path):
    assert_streams_once_installed(*DIST.glob("rillet-*-linux_x86_64.whl"), tmp_path)


def test_a_git_url_streams_a_video(tmp_path):
    """pip builds the last commit from nothing."""
    assert_streams_once_installed(f"git+{ROOT.as_uri()}", tmp_path)


@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba, to fetch Python for Windows")
def test_the_windows_wheel_streams_a_video_and_starts_the_program(windows, tmp_path):
    run(
        "micromamba",
        "create",
        "--yes",
        "--prefix",
        tmp_path / "python",
        "--platform=win-64",
        "--channel=conda-forge",
        "python=3.11",
    )
    foreign = [
        "--platform=win_amd64",
        "--python-version=3.11",
        "--only-binary=:all:",
        "--target",
        tmp_path / "python/Lib/site-packages",
    ]
    run(sys.executable, "-m", "pip", "install", *foreign, *DIST.glob("rillet-*-win_amd64.whl"))
    # NumPy needs functions that Wine's own C library lacks.
    python, place = tmp_path / "python/python.exe", {"env": {"WINEPATH": "", "WINEDLLOVERRIDES": "ucrtbase=n,b"}}
    pixels = windows.run(python, ROOT / "examples/python/stream.py", DEMO, PROMPT, **place)
    assert len(pixels) == 61 * 128 * 128 * 3 and len(set(pixels)) > 100
    status, _, said = windows.attempt(python, "-m", "rillet", "info", "no model", **place)
    assert status == 1 and "no model" in said

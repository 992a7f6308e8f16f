"""The `rillet` program under Wine and under qemu."""

import json
import os
import signal
import sys
import time
import zipfile

import numpy as np
import pytest
from measure import shows
from support import CHECKPOINTS, GOLDEN, ROOT, run, write_checkpoint
from systems import AWKWARD_FOLDER, DEMO

TINY = ["-p", "A fox.", "--device=cpu", "--size=32x32", "--steps=1"]
WAN = CHECKPOINTS / "longlive2-tiny"


def frames_of(file, side):
    return np.frombuffer(run("ffmpeg", "-i", file, "-f", "rawvideo", "-pix_fmt", "rgb24", "-"), np.uint8).reshape(
        -1, side, side, 3
    )


def assert_alike(found, expected):
    """Systems round differently."""
    assert len(found) == len(expected) and np.abs(np.subtract(list(found), list(expected))).max() <= 1


@pytest.fixture
def rillet(windows, tmp_path):
    return lambda *arguments, **options: windows.run(windows.program("rillet"), *arguments, cwd=tmp_path, **options)


def test_the_demo_is_written_as_mp4(other, tmp_path):
    tour = ["--prompts", ROOT / "examples/demo/tour.jsonl", "--frames=13", "--device=cpu"]
    other.run(other.program("rillet"), "video", "-m", DEMO, *tour, "-o", "demo.mp4", cwd=tmp_path)
    frames = frames_of(tmp_path / "demo.mp4", 128)
    assert len(frames) == 13 and shows(frames[:5], "a red circle moves left")


def test_standard_input_and_output_are_binary(rillet, linux):
    expected = linux.run(linux.program("rillet"), "video", "-m", WAN, *TINY, "--frames=5", "-o", "-")
    assert_alike(rillet("video", "-m", WAN, *TINY[2:], "-p", "-", "--frames=5", "-o", "-", input=b"A fox.\r\n"), expected)


def test_a_file_with_a_long_unicode_path_is_replaced(rillet, tmp_path):
    (tmp_path / AWKWARD_FOLDER).mkdir(parents=True)
    out = AWKWARD_FOLDER / "狐.mp4"
    for count in 5, 9:
        rillet("video", "-m", WAN, *TINY, f"--frames={count}", "-o", str(out).replace("/", "\\"))
        assert len(frames_of(tmp_path / out, 32)) == count and list((tmp_path / AWKWARD_FOLDER).iterdir()) == [tmp_path / out]


def test_a_file_that_another_program_holds_is_kept_and_so_is_the_result(windows, tmp_path):
    (tmp_path / "out.mp4").write_text("earlier")
    (tmp_path / "hold.c").write_text(
        '#include <stdio.h>\nint main(void) { fopen("out.mp4", "rb"); puts(""); fflush(stdout); getchar(); }'
    )
    with windows.start(windows.compile(tmp_path / "hold.c", tmp_path), cwd=tmp_path) as holder:
        holder.stdout.readline()
        status, _, said = windows.attempt(
            windows.program("rillet"), "video", "-m", WAN, *TINY, "--frames=5", "-o", "out.mp4", cwd=tmp_path
        )
    assert status == 1 and "out-interrupted-1.mp4" in said.split("the result is in")[1]
    assert (tmp_path / "out.mp4").read_text() == "earlier" and len(frames_of(tmp_path / "out-interrupted-1.mp4", 32)) == 5


def test_ctrl_c_leaves_a_video_that_plays(windows, tmp_path):
    out = tmp_path / "out.mp4"
    command = [windows.program("rillet"), "video", "-m", WAN, *TINY, "--frames=100000", "-o", out]
    with windows.start(*command, start_new_session=True) as process:
        while process.poll() is None and not (out.exists() and out.stat().st_size > 2000):
            time.sleep(0.05)
        # A terminal sends Ctrl-C to the whole process group. The program is a child of Wine's start.exe.
        os.killpg(process.pid, signal.SIGINT)
        _, said = process.communicate(timeout=120)
    assert process.returncode == 130 and b"interrupted" in said and len(frames_of(out, 32)) > 0


def test_windows_fetches_a_model_from_the_hub_once(rillet, hub):
    flags = [*TINY, "--frames=5", "-o", "-"]
    expected = rillet("video", "-m", hub.publish("some/model", "wan22-tiny-diffusers"), *flags)
    variables = {name: str(value) for name, value in hub.variables().items()}
    assert rillet("video", "-m", "some/model", *flags, env=variables) == expected
    assert rillet("video", "-m", "some/model", *flags, env=variables | {"HF_HUB_OFFLINE": "1"}) == expected


def test_a_pack_from_windows_runs_on_linux(rillet, linux, tmp_path):
    write_checkpoint(GOLDEN / "wan/checkpoints/wan22-tiny-diffusers", tmp_path / "model")
    (tmp_path / AWKWARD_FOLDER).mkdir(parents=True)
    rillet("pack", "-m", "model", "--device=cpu", "--precision=int8", "-o", AWKWARD_FOLDER / "packed")
    video = [linux.program("rillet"), "video", *TINY, "--frames=5", "-o", "-", "--precision=int8", "-m"]
    assert_alike(linux.run(*video, tmp_path / AWKWARD_FOLDER / "packed"), linux.run(*video, tmp_path / "model"))


def test_nvidia_s_wheel_is_found_and_several_gpus_are_refused(rillet, tmp_path):
    (pinned,) = (line for line in (ROOT / "requirements.txt").read_text().split() if line.startswith("nvidia-cuda-nvrtc=="))
    run(sys.executable, "-m", "pip", "download", "--platform=win_amd64", "--only-binary=:all:", "--dest", tmp_path, pinned)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "venv/Lib/site-packages")
    report = json.loads(rillet("doctor", "--json", env={"VIRTUAL_ENV": f"Z:{tmp_path}/venv"}))
    libraries = {library["name"]: library for library in report["libraries"]}
    assert libraries["nvrtc"]["version"] == "13.0" and "site-packages\\nvidia" in libraries["nvrtc"]["path"]
    assert "nvcuda.dll" in libraries["cuda"]["problem"] and "Windows does not have" in libraries["nccl"]["problem"]

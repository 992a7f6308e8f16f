"""Video files, read back by FFmpeg."""

import functools
import json
import resource
import shutil
import signal
import subprocess
import time

import pytest
import torch
from safetensors.torch import load_file
from support import BUILD, CHECKPOINTS, run

pytestmark = pytest.mark.skipif(not shutil.which("ffprobe"), reason="needs FFmpeg")

SMALL = "-p fox --steps 1 --device cpu --set vae_file=MG-LightVAE.pth".split()
LUMA_WEIGHTS = {"bt709": [0.2126, 0.7152, 0.0722], "smpte170m": [0.299, 0.587, 0.114]}
FRAME_BYTES = 32 * 32 * 3 // 2


def make(path):
    flags = "-p fox --size 96x64 --frames 53 --steps 1 --device cpu --set vae_file=MG-LightVAE.pth".split()
    run(BUILD / "rillet", "video", "-m", CHECKPOINTS / "longlive2-tiny", *flags, "-o", path)
    return path


@pytest.mark.parametrize(("ending", "codec"), [("mp4", "h264"), ("y4m", "rawvideo")])
def test_a_file_holds_the_pictures(tmp_path, ending, codec):
    path = make(tmp_path / f"out.{ending}")
    [stream] = json.loads(run("ffprobe", "-of", "json", "-show_streams", "-count_frames", path))["streams"]
    facts = [stream[key] for key in ["codec_name", "pix_fmt", "width", "height", "r_frame_rate", "nb_read_frames"]]
    assert facts == [codec, "yuv420p", 96, 64, "24/1", "53"]

    raw = run("ffmpeg", "-xerror", "-i", path, "-f", "rawvideo", "-pix_fmt", "rgb24", "-")
    decoded = torch.frombuffer(bytearray(raw), dtype=torch.uint8).view(53, 64, 96, 3).permute(0, 3, 1, 2).float()
    exact = (load_file(make(tmp_path / "out.safetensors"))["video"] + 1) * 127.5
    # The files keep colour at half the size, and these pictures are noise.
    coarse = [torch.nn.functional.avg_pool2d(video, 8) for video in (decoded, exact)]
    assert (coarse[0] - coarse[1]).abs().mean() < 0.15 * (coarse[1] - coarse[1].roll(1, 0)).abs().mean() + 1


@pytest.mark.parametrize(
    ("model", "frames", "from_a_picture", "rate"),
    [
        ("longlive2-tiny", 147, False, 24),
        ("longlive2-tiny", 33, True, 24),
        ("wan22-tiny", 33, True, 24),
        ("longlive1-tiny", 14, False, 16),
    ],
)
def test_a_file_has_the_length_asked_for_and_the_model_s_rate(tmp_path, model, frames, from_a_picture, rate):
    picture, video = tmp_path / "start.png", tmp_path / "out.mp4"
    run("ffmpeg", "-f", "lavfi", "-i", "testsrc=size=32x32", "-frames:v", 1, picture)
    flags = f"-p fox --size 32x32 --frames {frames} --device cpu".split() + ["--image", picture] * from_a_picture
    run(BUILD / "rillet", "video", "-m", CHECKPOINTS / model, *flags, *["--steps", 2] * (model == "wan22-tiny"), "-o", video)
    [stream] = json.loads(run("ffprobe", "-of", "json", "-show_streams", "-count_frames", video))["streams"]
    assert (stream["nb_read_frames"], stream["r_frame_rate"]) == (str(frames), f"{rate}/1")


def command(path, *flags):
    flags += () if any(flag.startswith("--size") for flag in flags) else ("--size=32x32",)
    return [BUILD / "rillet", "video", "-m", CHECKPOINTS / "longlive2-tiny", *SMALL, *flags, "-o", path]


def frames(path):
    """Each frame's bytes. Any damage fails the test."""
    result = subprocess.run(["ffmpeg", "-v", "warning", "-xerror", "-i", path, "-f", "rawvideo", "-"], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
    return [result.stdout[start : start + FRAME_BYTES] for start in range(0, len(result.stdout), FRAME_BYTES)]


def boxes(path):
    """The kinds of an MP4's outer boxes, as far as they are whole."""
    data, start, kinds = path.read_bytes() if path.exists() else b"", 0, []
    while start + 8 <= len(data) and start + (size := int.from_bytes(data[start : start + 4])) <= len(data):
        kinds.append(data[start + 4 : start + 8].decode())
        start += size
    return kinds


def wait_for_frames(process, path, count):
    while boxes(path).count("mdat") < count:
        assert process.poll() is None
        time.sleep(0.01)


def test_an_mp4_plays_however_the_program_ends(tmp_path):
    out, kept = tmp_path / "out.mp4", {}
    for name, ending in (
        ("out.mp4", signal.SIGKILL),
        ("out-interrupted-1.mp4", signal.SIGHUP),
        ("out-interrupted-2.mp4", signal.SIGKILL),
    ):
        default = functools.partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)
        with subprocess.Popen(command(out, "--frames=1000000"), preexec_fn=default) as process:
            # The whole first block, which is no whole number of seconds.
            wait_for_frames(process, tmp_path / name, 29)
            process.send_signal(ending)
        assert process.returncode == (129 if ending == signal.SIGHUP else -9)
        kept[name] = (tmp_path / name).read_bytes()
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == kept
    played = [frames(tmp_path / name)[:29] for name in kept]
    run(*command(out, "--frames=29"))
    assert played == [frames(out)] * 3 and len(played[0]) == 29 and len(list(tmp_path.iterdir())) == 3
    assert boxes(out) == ["ftyp", "moov", *["moof", "mdat"] * 29, "mfra"]


def test_nohup_keeps_its_meaning(tmp_path):
    with subprocess.Popen(["nohup", *command(tmp_path / "out.mp4", "--frames=125")], stdout=subprocess.PIPE) as process:
        wait_for_frames(process, tmp_path / "out.mp4", 1)
        process.send_signal(signal.SIGHUP)
    assert process.returncode == 0 and len(frames(tmp_path / "out.mp4")) == 125


@pytest.mark.parametrize("ending", ["mp4", "y4m"])
def test_a_full_disk_leaves_the_frames_that_fitted_and_the_earlier_file(tmp_path, ending):
    out = tmp_path / f"out.{ending}"
    run(*command(out, "--frames=29"))
    whole, room = frames(out), out.stat().st_size // 2
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (room, room))
    result = subprocess.run(command(out, "--frames=29"), capture_output=True, text=True, preexec_fn=limit)
    part = frames(tmp_path / f"out-interrupted-1.{ending}")
    assert result.returncode == 1 and f"the first {len(part)} frames" in result.stderr and "cannot write" in result.stderr
    assert len(part) > 8 and part == whole[: len(part)] and frames(out) == whole


@pytest.mark.parametrize(("height", "tag"), [(704, "bt709"), (32, "smpte170m")])
def test_colours_are_in_the_matrix_that_players_assume_for_the_size(tmp_path, height, tag):
    def error(path, matrix):
        luma = torch.frombuffer(bytearray(run("ffmpeg", "-i", path, "-f", "rawvideo", "-")), dtype=torch.uint8)[: 32 * height]
        return (luma - 16.0 - 219 * torch.tensor(LUMA_WEIGHTS[matrix]) @ exact).abs().mean()

    paths = [tmp_path / f"out.{ending}" for ending in ("safetensors", "y4m", "mp4")]
    for path in paths:
        run(*command(path, "--frames=1", f"--size=32x{height}"))
    exact, [other] = (load_file(paths[0])["video"].view(3, -1) + 1) / 2, LUMA_WEIGHTS.keys() - {tag}
    assert error(paths[1], tag) < 0.5 < 2 < error(paths[1], other) and error(paths[2], tag) < 0.7 * error(paths[2], other)
    [stream] = json.loads(run("ffprobe", "-of", "json", "-show_streams", paths[2]))["streams"]
    assert (stream["color_space"], stream["color_range"]) == (tag, "tv")

"""Video files, read back by FFmpeg."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from support import BUILD, CHECKPOINTS, run

pytestmark = pytest.mark.skipif(not shutil.which("ffprobe"), reason="needs FFmpeg")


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

"""What every video family gets from rillet, when its only options are `prompt`, `seed`, `width`, `height` and `pixel_frames`."""

import io
import json
import os
import shutil
import subprocess
import sys

import numpy as np
from live_client import pixels, serving
from PIL import Image
from safetensors.numpy import load_file
from support import BUILD, ROOT, run

PROMPT, OTHER_PROMPT, SEED = "a red circle", "a blue square", 3
SOURCES = {path.stem: path for path in [ROOT / "examples/plugins/waves/waves.c", *ROOT.glob("tests/python/plugins/*.c")]}

PYTHON_CLIENT = """
import json, sys
import numpy as np
import rillet

model, out, prompt, frames, options = json.loads(sys.argv[1])
model = rillet.load(model, device="cpu")
video = np.concatenate(list(model.stream(prompt, pixel_frames=frames, **options)))
with model.stream(prompt, **options) as endless:
    first_block = next(endless)
np.savez(out, video=video, first_block=first_block, image=model.image(prompt, **options))
"""


class Family:
    """A plugin and one of its models, installed where the programs find them."""

    def __init__(self, plugin, model, folder):
        self.model, self.folder = model, folder
        (folder / "installed").mkdir(exist_ok=True)
        self.plugin = shutil.copy(plugin, folder / "installed")
        self.env = os.environ | {
            "RILLET_PLUGIN_PATH": str(folder / "installed"),
            "RILLET_LIBRARY": str(BUILD / "librillet.so"),
            "PYTHONPATH": str(ROOT / "bindings/python"),
        }

    def attempt(self, command, *flags):
        arguments = [BUILD / "rillet", command, "-m", self.model, "--device=cpu", *flags]
        return subprocess.run([str(word) for word in arguments], capture_output=True, cwd=self.folder, env=self.env)

    def run(self, command, *flags):
        result = self.attempt(command, *flags)
        assert result.returncode == 0, (result.stdout + result.stderr).decode(errors="replace")
        return result

    def refusal(self, command, *flags):
        result = self.attempt(command, *flags)
        assert result.returncode == 1, result
        return (result.stdout + result.stderr).decode()

    def video(self, *flags):
        """The frames of `rillet video`, as [count, height, width, 3] from 0 to 255."""
        self.run("video", "-o", "video.safetensors", *flags)
        return (load_file(self.folder / "video.safetensors")["video"].transpose(0, 2, 3, 1) + 1) * 127.5

    def image(self, *flags):
        self.run("image", "-o", "image.png", *flags)
        return np.asarray(Image.open(self.folder / "image.png"))

    def python(self, prompt, frames, **options):
        request = json.dumps([str(self.model), str(self.folder / "python.npz"), prompt, frames, options])
        run(sys.executable, "-c", PYTHON_CLIENT, request, env=self.env)
        return np.load(self.folder / "python.npz")

    def live(self, *flags):
        return serving(self.model, *flags, env=self.env)


def build_family(name, folder, *edits):
    """One of the C families, after each `(old, new)` replacement."""
    source = SOURCES[name].read_text()
    for old, new in edits:
        assert old in source, old
        source = source.replace(old, new)
    (folder / "plugin.c").write_text(source)
    run("cc", "-std=c99", "-shared", "-fPIC", f"-I{ROOT}/include", folder / "plugin.c", "-lm", "-o", folder / f"{name}.so")
    (folder / "model").mkdir()
    (folder / f"model/{name}.txt").write_text(name)
    return Family(folder / f"{name}.so", folder / "model", folder)


def assert_same_pixels(found, expected):
    """Bytes are the floats, rounded one way or the other."""
    assert found.shape == expected.shape and np.abs(found - expected.astype(float)).max() <= 1.001


def as_jpeg(frames):
    """What `rillet live` should show of some frames, but for the differences between two JPEG encoders."""
    files = [io.BytesIO() for _ in frames]
    for frame, file in zip(frames, files, strict=True):
        Image.fromarray(frame).save(file, "JPEG", quality=88, subsampling=0)
    return np.stack([Image.open(file) for file in files]).astype(float)


def assert_serves_video_and_images(plugin, model, folder, size=(64, 32), frames=9):
    family, (width, height) = Family(plugin, model, folder), size
    settings = [f"--set={name}={value}" for name, value in [("width", width), ("height", height), ("pixel_frames", frames)]]
    report = family.run("check-plugin", family.plugin, *settings).stdout.decode()
    for check in "stream declares its interface", "stream behaves as its interface says", "decoder gives the frames of stream":
        assert any(line.startswith("ok") and line.endswith(check) for line in report.splitlines()), report

    def request(prompt=PROMPT, seed=SEED):
        return ["-p", prompt, f"--seed={seed}", f"--size={width}x{height}"]

    video = family.video(*request(), f"--frames={frames}")
    assert video.shape == (frames, height, width, 3) and video.std() > 1
    for other in request(prompt=OTHER_PROMPT), request(seed=SEED + 1):
        assert not np.array_equal(family.video(*other, f"--frames={frames}"), video)
    family.run("video", *request(), f"--frames={frames}", "-o", "video.mp4")
    played = run("ffmpeg", "-i", folder / "video.mp4", "-f", "rawvideo", "-pix_fmt", "rgb24", "-")
    assert len(played) == video.size

    image = family.image(*request())
    assert_same_pixels(image, video[0])

    python = family.python(PROMPT, frames, seed=SEED, width=width, height=height)
    assert_same_pixels(python["video"], video)
    assert np.array_equal(python["image"], image) and np.array_equal(python["first_block"][0], image)

    with family.live(*request()) as server:
        (first,) = server.frames(1)
        assert server.send("status")["prompts"] == [[0, PROMPT]]
    shown, expected = pixels(first), as_jpeg(python["first_block"])[first["index"]]
    assert shown.shape == expected.shape and np.abs(shown - expected).mean() < expected.std() / 4

    for flag, role in ("--steps=2", "steps"), ("--guidance=2", "guidance"):
        for command, output in ("video", "refused.mp4"), ("image", "refused.png"):
            assert f"has no option with the role `{role}`" in family.refusal(command, *request(), flag, "-o", output)

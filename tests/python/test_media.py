"""The Python package's files, hub names, progress bars, notebook displays and typed options."""

import base64
import io
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import rillet
from PIL import ExifTags, Image
from support import BUILD, GOLDEN, ROOT, run

pytestmark = pytest.mark.usefixtures("built_library")

DEMO, BAGEL = ROOT / "examples/demo/model", GOLDEN / "bagel/checkpoints/tiny"
PROMPT, SMALL = "a red circle moves left", {"width": 64, "height": 64}
PHOTO = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
PICTURE = {"steps": 2, "vae_size": [64, 32], "vit_size": [56, 28]}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def demo(built_library):
    return rillet.load(DEMO, device="cpu")


@pytest.fixture(scope="module")
def bagel(built_library):
    return rillet.load(BAGEL, device="cpu")


def record_of(file):
    return json.loads(run(BUILD / "rillet", "info", file, "--json"))


def made_again(file, model):
    arguments = [f"--model={model}" if word.startswith("--model=") else word for word in record_of(file)["arguments"]]
    run(BUILD / "rillet", *arguments, "--device=cpu", "-o", again := f"again{os.path.splitext(file)[1]}")
    return again


@pytest.mark.parametrize("format", ["rgb8", "bgra8"])
def test_a_saved_video_is_the_command_s(demo, format):
    saved = demo.stream(PROMPT, pixel_frames=9, seed=np.int64(2), format=format, **SMALL).save("a.mp4")
    assert np.array_equal(rillet.read_video(saved), rillet.read_video(made_again(saved, DEMO)))
    assert (
        str(ROOT).encode() not in saved.path.read_bytes()
        and base64.b64encode(saved.path.read_bytes()).decode() in saved._repr_html_()
    )


def test_a_video_is_saved_in_parts_and_resumed_in_another_process(demo, tmp_path):
    whole = np.concatenate(list(demo.stream(PROMPT, pixel_frames=29, **SMALL)))
    video = demo.stream(PROMPT, **SMALL)
    for path, frames, error in ("a.mp4", None, "endless"), ("a.gif", 7, r"must end in \.mp4"), ("no/a.mp4", 7, "no folder"):
        with pytest.raises(rillet.Error, match=error):
            video.save(path, frames=frames)
    video.save("first.y4m", frames=7)
    video.save_state("a.state")
    assert np.array_equal(np.concatenate([next(video), next(video)]), whole[7:21])
    assert record_of(video.save("later.mp4", frames=1))["arguments"] is None
    script = "import itertools, sys, numpy, rillet; video = rillet.load(sys.argv[1], device='cpu').resume('a.state')\n"
    script += "numpy.save('rest.npy', numpy.concatenate(list(itertools.islice(video, 3))))"
    run(sys.executable, "-c", script, DEMO, env=os.environ | {"PYTHONPATH": str(ROOT / "bindings/python")})
    assert np.array_equal(np.load("rest.npy"), whole[7:])
    run(BUILD / "rillet", "video", "-m", DEMO, "--device=cpu", "--resume=a.state", "--frames=22", "-o", "rest.y4m")
    for name, frames in ("first.y4m", whole[:7]), ("rest.y4m", whole[7:]):
        assert rillet.save_video("expected.y4m", frames, video.fps).path.read_bytes() == (tmp_path / name).read_bytes()
    (tmp_path / "a.state").write_bytes((tmp_path / "a.state").read_bytes()[:-40])
    with pytest.raises(rillet.BadFileError, match="damaged"):
        demo.resume("a.state")


def test_a_resumed_video_keeps_its_length(demo):
    video = demo.stream(PROMPT, pixel_frames=10, **SMALL)
    for lengths in [5, 5], [5], []:
        video.save_state("a.state")
        assert [len(block) for block in demo.resume("a.state")] == lengths
        next(video, None)


def test_frames_go_back_into_encode_video(demo):
    frames = next(demo.stream(PROMPT, **SMALL))
    expected = demo.run("encode_video", video=frames.transpose(0, 3, 1, 2) / np.float32(127.5) - 1)["latents"]
    assert np.allclose(demo.run("encode_video", video=frames)["latents"], expected, atol=1e-5)
    file = rillet.save_video("a.y4m", [frames], 24)
    assert np.array_equal(*(demo.run("encode_video", video=video)["latents"] for video in (file, rillet.read_video(file))))


def test_an_image_goes_to_files_pillow_and_notebooks(bagel):
    image = bagel.image("A fox.", width=64, height=32, seed=3, steps=2)
    image.save("a.png")
    for copy in (
        image.to_pillow(),
        Image.open("a.png"),
        Image.open(io.BytesIO(image._repr_png_())),
        Image.open(made_again("a.png", BAGEL)),
    ):
        assert np.array_equal(copy, image)
    for format in "bgra8", "rgb32f":
        other = bagel.image("A fox.", width=64, height=32, seed=3, steps=2, format=format)
        assert np.abs(np.asarray(other[:8].to_pillow(), int) - image[:8]).max() <= 1
    assert type(image + 1) is np.ndarray and isinstance(image.max(), np.uint8) and image[0]._repr_png_() is None
    image[:8].save("part.png")
    assert not Image.open("part.png").text


def test_an_input_may_be_a_path(bagel, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(PHOTO).save("photo.png", exif=exif)
    expected = bagel.image("Winter.", image=np.rot90(PHOTO, -1).copy(), **PICTURE)
    for inputs in {"image": "photo.png"}, {"items": [{"image": tmp_path / "photo.png"}]}:
        edited = bagel.image("Winter.", **inputs, **PICTURE)
        assert np.array_equal(edited, expected)
    edited.save("edited.png")
    assert record_of("edited.png")["arguments"] is None and str(tmp_path).encode() not in (tmp_path / "edited.png").read_bytes()
    (tmp_path / "cut.png").write_bytes((tmp_path / "photo.png").read_bytes()[:200])
    for path, error in ("none.png", rillet.NotFoundError), ("cut.png", rillet.BadFileError):
        with pytest.raises(error, match=path):
            bagel.cache().append(image=path)


def test_a_model_from_the_hub(hub, monkeypatch):
    folder = hub.publish("someone/tiny", BAGEL)
    for name, value in hub.variables().items():
        monkeypatch.setenv(name, str(value))
    image = rillet.load("someone/tiny", device="cpu").image("A fox.", steps=2, **SMALL)
    assert np.array_equal(image, rillet.load(folder, device="cpu").image("A fox.", steps=2, **SMALL))
    image.save("a.png")
    assert record_of("a.png")["model"] == "someone/tiny"
    model = rillet.load(folder, device="cpu", weights="hf://someone/tiny")
    assert model.describe()["options"]["weights"].startswith(str(hub.variables()["HF_HOME"]))
    with pytest.raises(rillet.NotFoundError, match="someone/else"):
        rillet.load("someone/else", device="cpu")


def test_a_progress_bar_shows_when_it_is_asked_for_or_watched(demo, bagel, capsys, monkeypatch):
    def shown(**options):
        list(demo.stream(PROMPT, pixel_frames=9, **SMALL, **options))
        bagel.image("A fox.", steps=4, **SMALL, **options)
        bars = capsys.readouterr().err
        return ["/9 " in bars and "frame" in bars, "/3 " in bars and "step" in bars]

    assert shown() == [False, False] and shown(progress_bar=True) == [True, True]
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    assert shown() == [True, True] and shown(progress_bar=False) == [False, False]


def test_mypy_catches_a_misspelt_or_mistyped_option(tmp_path):
    lines = [
        "import rillet",
        'model = rillet.load("a", device="cpu", precision="int8")',
        'model.stream("a", width=64, seed=None)',
    ]
    wrong = [
        'model.stream("a", widht=64)',
        'model.image("a", steps="8")',
        'model.text("a", width=8)',
        'rillet.load("a", precison="int8")',
    ]
    (tmp_path / "script.py").write_text("\n".join(lines + wrong))
    command = [
        sys.executable,
        "-m",
        "mypy",
        f"--config-file={ROOT}/pyproject.toml",
        f"--cache-dir={ROOT}/.mypy_cache",
        "script.py",
    ]
    report = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"MYPYPATH": str(ROOT / "bindings/python")}
    ).stdout
    assert [line.split(":")[1] for line in report.splitlines() if ": error:" in line] == ["4", "5", "6", "7"], report
    assert 'did you mean "width"' in report

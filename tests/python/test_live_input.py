"""Video to video and mixed prompts: from the demo model's pixels, through `rillet video`, and against the golden probes."""

import json
import os
import shutil
import subprocess

import measure
import numpy as np
import pytest
import rillet
import scenes
import torch
from figure import red_circle, transition
from safetensors.torch import load_file
from support import BUILD, GOLDEN, refusal, relative_error, replay_folder, run

pytestmark = pytest.mark.usefixtures("built_library")

CASES, CHECKPOINTS = GOLDEN / "wan-live/cases", GOLDEN / "wan-live/checkpoints"
VIDEO = ["video", "-m", measure.MODEL, "--device", "cpu", "-p", "a green circle moves right"]
RAW = ["-f", "rawvideo", "-pix_fmt", "rgb24"]


def write(path, frames, *flags):
    run("ffmpeg", *RAW, "-s", "128x128", "-r", "30", "-i", "-", *flags, path, input=frames.tobytes())
    return path


def transformed(source, *flags, **options):
    y4m = run(BUILD / "rillet", *VIDEO, "--video", source, "-o", "-", *flags, **options)
    assert y4m.startswith(b"YUV4MPEG2 W128 H128 F30:1")
    return np.frombuffer(run("ffmpeg", "-i", "-", *RAW, "-", input=y4m), np.uint8).reshape(-1, 128, 128, 3)


def shape_of(frames):
    return np.abs(frames.astype(float) - scenes.BACKGROUND).max(-1) > 100


def overlaps(frames, others):
    one, other = shape_of(frames), shape_of(others)
    return (one & other).sum((1, 2)) / (one | other).sum((1, 2))


def colour_of(frames):
    return np.median(frames[shape_of(frames)], 0)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """Its last block is not full."""
    return write(tmp_path_factory.mktemp("clip") / "red.y4m", red_circle(19), "-pix_fmt", "yuv420p")


@pytest.fixture(scope="module")
def green(clip):
    return transformed(clip)


def test_a_red_circle_keeps_its_path_and_turns_green(clip, green):
    source = red_circle(19)
    assert measure.seen(source) == ("red", "right") and measure.seen(green) == ("green", "right")
    assert overlaps(green, source).min() > 0.65
    assert overlaps(transformed(clip, "--set", "strength=1"), source)[-1] < 0.45


def test_a_transition_passes_through_both_prompts():
    model = rillet.load(measure.MODEL, device="cpu")
    sudden, gradual = (np.stack([colour_of(block[-1:]) for block in transition(model, blocks)]) for blocks in (0, 5))
    for colours in sudden, gradual:
        assert [measure.nearest(colour, scenes.COLOURS, within=50) for colour in colours[[0, -1]]] == ["red", "blue"]
    # Purple has the red of the one prompt and the blue of the other.
    purple = [(colours[:, 0] > 120) & (colours[:, 2] > 150) for colours in (sudden, gradual)]
    assert purple[1].any() and not purple[0].any() and sudden[1, 0] < 120 < gradual[1, 0]


def test_every_format_and_a_pipe_give_the_same_frames(tmp_path):
    source = red_circle(2)
    for name, *flags in [
        ["full.y4m", "-pix_fmt", "yuvj444p"],
        ["deep.y4m", "-pix_fmt", "yuv422p10le", "-strict", "-1"],
        ["narrow.y4m", "-vf", "scale=64:128,setsar=2", "-pix_fmt", "yuv420p"],
        ["-a: b.mkv", "-c:v", "ffv1"],
        ["tall.mp4", "-vf", "scale=640:640:out_color_matrix=bt709", "-colorspace", "bt709", "-pix_fmt", "yuv420p"],
    ]:
        path = write(tmp_path / name, source, *flags)
        kept = transformed(path, "--set", "strength=0")
        assert overlaps(kept, source).min() > 0.8 and np.abs(colour_of(kept) - scenes.COLOURS["red"]).max() < 12, name
        if path.suffix == ".mkv" or name == "full.y4m":
            assert np.array_equal(transformed("-", "--set", "strength=0", input=path.read_bytes()), kept)


def test_frames_and_ranks_change_no_frame(clip, green):
    assert np.array_equal(transformed(clip, "--frames", "6"), green[:6])
    assert np.abs(transformed(clip, "--ranks", "2", "--frames", "99") - green.astype(int)).mean() < 0.5


def test_a_bad_video_is_refused_with_its_cause(clip, tmp_path):
    whole, bad, out = clip.read_bytes(), tmp_path / "bad", tmp_path / "out.y4m"
    for content, cause in [
        (b"", "it is empty"),
        (b"no video at all", "ffmpeg ended"),
        (whole[: whole.index(b"FRAME")], "no frames"),
        (whole.replace(b"C420jpeg", b"C411"), "colour space"),
        (whole.replace(b"W128 H128", b"W4294967296 H4294967296"), "256 MiB"),
        (whole.replace(b"W128 H128", b"W16385 H2"), "longest side"),
        (whole[:50000], "cut short after 2 whole frames"),
    ]:
        bad.write_bytes(content)
        assert cause in refusal(*VIDEO, "--video", bad, "-o", out) and not out.exists()
    assert "also an input" in refusal(*VIDEO, "--video", clip, "-o", clip)
    assert "`vace_file`" in refusal(*VIDEO, "--control", clip, "-o", out)
    assert "can serve one" in refusal(*VIDEO, "--video", "-", "--control", "-", "-o", out)
    bad.write_bytes(b"another format")
    command = [BUILD / "rillet", *VIDEO, "--video", bad, "-o", out]
    assert (
        "need the program `ffmpeg`"
        in subprocess.run(command, env=os.environ | {"PATH": ""}, capture_output=True, text=True).stderr
    )


def test_a_control_video_steers_a_packed_model_too(clip, tmp_path):
    folder, tiny = shutil.copytree(CHECKPOINTS / "longlive1-vace-tiny", tmp_path / "model"), "lighttaew2_1.safetensors"
    recipe, other = (json.loads((each / "recipe.json").read_text()) for each in (folder, CHECKPOINTS / "causal-forcing-tiny"))
    recipe["weights"] += [file for file in other["weights"] if file["path"] == tiny]
    (folder / "recipe.json").write_text(json.dumps(recipe))
    files = {"vace_file": "Wan2_1-VACE_module_1_3B_bf16.safetensors", "vae_file": tiny, "vae_encoder_file": tiny}
    load = [word for name, value in (files | {"released_lora": "false"}).items() for word in ("--set", f"{name}={value}")]
    run(BUILD / "rillet", "pack", folder, "--device", "cpu", "--precision", "int8", *load, "-o", tmp_path / "packed")

    def made(model, *flags):
        request = ["-p", "a", "--size", "32x16", "--frames", "9", "--device", "cpu", "--precision", "int8", "--control", clip]
        run(BUILD / "rillet", "video", "-m", model, *request, *flags, "-o", tmp_path / "out.safetensors")
        return {name: tensor.clone() for name, tensor in load_file(tmp_path / "out.safetensors").items()}

    steered, packed = made(folder, *load), made(tmp_path / "packed", "--set", "stream_layers=true")
    assert len(steered) == 2 and all(torch.equal(packed[name], tensor) for name, tensor in steered.items())
    assert relative_error(made(folder, *load, "--set", "control_scale=0")["latents"], steered["latents"]) > 0.1


@pytest.mark.parametrize(
    ("case", "checkpoint", "probes"),
    [
        ("video-renoise-adaptive", "causal-forcing-tiny", ["strengths", "video_latents"]),
        ("prompts-linear", "causal-forcing-tiny", ["block_embeds"]),
        ("prompts-slerp", "longlive2-tae-tiny", ["block_embeds"]),
        ("control-masked", "longlive1-vace-tiny", ["control"]),
    ],
)
def test_the_probes_agree(case, checkpoint, probes):
    out, expected = replay_folder(CASES / case, CHECKPOINTS / checkpoint), load_file(CASES / case / "expected.safetensors")
    assert all(relative_error(out[f"probe.{name}"], expected[f"probe.{name}"]) < 1e-4 for name in probes)


def test_causal_forcing_s_config_and_taehv_s_variants(tmp_path):
    folder = shutil.copytree(CHECKPOINTS / "causal-forcing-tiny", tmp_path / "model")
    steps = {"denoising_step_list": [1000, 400], "denoising_step_list_first_chunk": [1000, 700, 300]}
    (tmp_path / "train.yaml").write_text(json.dumps(steps | {"distribution_loss": "dmd", "guidance_scale": 3}))
    defaults = rillet.load(folder, device="cpu", parts=[], config=str(tmp_path / "train.yaml")).describe()["defaults"]["stream"]
    assert (steps | {"guidance_scale": 1}).items() <= defaults.items()

    recipe = json.loads((folder / "recipe.json").read_text())
    network, *_, tiny, _ = recipe["weights"]
    other = json.loads((CHECKPOINTS / "longlive2-tae-tiny/recipe.json").read_text())["weights"][3]
    variant = {"path": "taew2_2_super.pth", "tensors": [*tiny["tensors"], ["decoder.0.weight", "F16", [1], 0, 0]]}
    recipe["weights"] += [other, variant]
    (folder / "recipe.json").write_text(json.dumps(recipe))
    with pytest.raises(rillet.UnsupportedError, match="taew2_2_super, whose"):
        rillet.load(folder, device="cpu", vae_file=variant["path"])
    with pytest.raises(rillet.BadFileError, match="48 channels"):
        rillet.load(folder, device="cpu", vae_file=other["path"])
    recipe["weights"].remove(network)
    (folder / "recipe.json").write_text(json.dumps(recipe))
    with pytest.raises(rillet.NotFoundError, match="no network"):
        rillet.load(folder, device="cpu")

"""Video to video and mixed prompts: from the demo model's pixels, through `rillet video`, and against the golden probes."""

import os
import subprocess

import measure
import numpy as np
import pytest
import rillet
import scenes
import torch
from safetensors.torch import load_file, save_file
from support import BUILD, GOLDEN, refusal, relative_error, replay_folder, run, write_checkpoint

pytestmark = pytest.mark.usefixtures("built_library")

CASES, CHECKPOINTS = GOLDEN / "wan-live/cases", GOLDEN / "wan-live/checkpoints"
VIDEO = ["video", "-m", measure.MODEL, "--device", "cpu", "-p", "a green circle moves right"]
RAW = ["-f", "rawvideo", "-pix_fmt", "rgb24"]


def red_circle(frames):
    """It starts away from the middle, so that a path of the model's own would not match."""
    prompts = torch.full((1, 1 + frames // 4), scenes.PROMPTS.index("a red circle moves right"))
    drawn = scenes.draw(scenes.follow(prompts, torch.tensor([[30.0, 90.0]])))
    return ((drawn[0].movedim(0, -1) + 1) * 127.5).round().byte().numpy()[:frames]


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
    return write(tmp_path_factory.mktemp("clip") / "red.y4m", red_circle(27), "-pix_fmt", "yuv420p")


def test_a_red_circle_keeps_its_path_and_turns_green(clip):
    source, green = red_circle(27), transformed(clip, "--set", "strength=STRENGTH")
    assert measure.seen(source) == ("red", "right") and measure.seen(green) == ("green", "right")
    assert overlaps(green, source).min() > 0.7
    assert overlaps(transformed(clip, "--set", "strength=1"), source).mean() < 0.4


def test_a_transition_passes_through_both_prompts():
    model = rillet.load(measure.MODEL, device="cpu")
    prompts = ["a red circle moves right"] * 2 + ["a blue circle moves right"]
    [sudden, gradual] = [
        np.stack([colour_of(block) for block in model.stream(prompts=prompts, transition_blocks=blocks, pixel_frames=69)])
        for blocks in (0, 5)
    ]
    names = [[measure.nearest(colour, scenes.COLOURS, within=50) for colour in colours] for colours in (sudden, gradual)]
    assert names[0][1] == names[1][1] == "red" and names[0][3] == names[1][-1] == "blue"
    # Early in the transition the old prompt still weighs most.
    assert names[1][2] == "red" and names[1][3] != "blue"


def test_every_format_and_a_pipe_give_the_same_frames(tmp_path):
    source = red_circle(6)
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


def test_frames_and_ranks_change_no_frame(clip):
    whole = transformed(clip).astype(int)
    assert np.array_equal(transformed(clip, "--frames", "13"), whole[:13])
    assert np.abs(transformed(clip, "--ranks", "2", "--frames", "99") - whole).mean() < 0.5


def test_a_bad_video_is_refused_with_its_cause(clip, tmp_path):
    whole, bad, out = clip.read_bytes(), tmp_path / "bad", tmp_path / "out.y4m"
    for content, cause in [
        (b"", "it is empty"),
        (b"no video at all", "ffmpeg ended"),
        (whole[: whole.index(b"FRAME")], "no frames"),
        (whole.replace(b"C420jpeg", b"C411"), "colour space"),
        (whole.replace(b"W128 H128", b"W4294967296 H4294967296"), "longest side"),
        (whole[:50000], "cut short after 2 whole frames"),
    ]:
        bad.write_bytes(content)
        assert cause in refusal(*VIDEO, "--video", bad, "-o", out) and not out.exists()
    assert "also an input" in refusal(*VIDEO, "--video", clip, "-o", clip)
    assert "`vace_file`" in refusal(*VIDEO, "--control", clip, "-o", out)
    assert "can serve one" in refusal(*VIDEO, "--video", "-", "--control", "-", "-o", out)
    bad.write_bytes(b"another format")
    command = [BUILD / "rillet", *VIDEO, "--video", bad, "-o", out]
    assert "need the program `ffmpeg`" in subprocess.run(command, env=os.environ | {"PATH": ""}, capture_output=True, text=True).stderr


def test_a_control_video_steers_a_packed_model_too(clip, tmp_path):
    folder = write_checkpoint(CHECKPOINTS / "longlive1-vace-tiny", tmp_path / "model")
    tiny = write_checkpoint(CHECKPOINTS / "causal-forcing-tiny", tmp_path / "other") / "lighttaew2_1.safetensors"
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


def test_causal_forcing_s_files_and_config(tmp_path):
    folder = write_checkpoint(CHECKPOINTS / "causal-forcing-tiny", tmp_path)

    def stream(**options):
        described = rillet.load(folder, device="cpu", parts=[], **options).describe()
        assert described["parts"]["decoder"]["file"] == "Wan2.1_VAE.pth"
        return described["preset"], described["defaults"]["stream"]

    network = folder / "causal-forcing++/framewise-2step.pt"
    for path, preset, block in [
        ("causal-forcing++/framewise-1step.pt", "causal_forcing_1step", 1),
        ("framewise/causal_forcing.pt", "causal_forcing", 1),
        ("chunkwise/causal_forcing.pt", "self_forcing", 3),
    ]:
        (folder / path).parent.mkdir(exist_ok=True)
        network = network.rename(folder / path)
        found, defaults = stream()
        assert (found, defaults["num_frame_per_block"], defaults["local_attn_size"]) == (preset, block, 21)

    (folder / "train.yaml").write_text(
        "distribution_loss: dmd\nguidance_scale: 3\ndenoising_step_list: [1000, 400]\ndenoising_step_list_first_chunk: [1000, 700, 300]"
    )
    _, defaults = stream(config="train.yaml")
    assert (defaults["denoising_step_list_first_chunk"], defaults["guidance_scale"]) == ([1000, 700, 300], 1)

    tiny = torch.load(folder / "taew2_1.pth")
    save_file(tiny | {"decoder.0.weight": torch.ones(1)}, folder / "taew2_2_super.safetensors")
    with pytest.raises(rillet.UnsupportedError, match="taew2_2_super, whose"):
        rillet.load(folder, device="cpu", vae_file="taew2_2_super.safetensors")
    with pytest.raises(rillet.BadFileError, match="16 channels"):
        rillet.load(CHECKPOINTS / "longlive2-tae-tiny", device="cpu", vae_file=str(folder / "taew2_1.pth"))
    network.unlink()
    with pytest.raises(rillet.NotFoundError, match="no network"):
        rillet.load(folder, device="cpu")

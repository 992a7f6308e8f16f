"""The commands' shots, saved videos, extended videos, conversations and metadata."""

import json
import re
import signal
import subprocess

import numpy as np
import pytest
import rillet
import torch
from any_family import build_family
from PIL import Image
from safetensors.numpy import load_file
from safetensors.torch import save_file
from serve_client import until
from support import BUILD, CHECKPOINTS, GOLDEN, ROOT, run

pytestmark = pytest.mark.usefixtures("built_library")

WAN, DEMO = CHECKPOINTS / "longlive2-tiny", ROOT / "examples/demo/model"
BAGEL, LANCE = (GOLDEN / family / "checkpoints/tiny" for family in ("bagel", "lance"))
# Blocks of 5 frames, and then of 8.
STREAM = {"width": 32, "height": 32, "num_frame_per_block": 2, "local_attn_size": 6, "sink_size": 2}
SMALL = [f"--set={name}={value}" for name, value in STREAM.items()]
PHOTO = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def attempt(command, model, *flags, **options):
    return subprocess.run([BUILD / "rillet", command, "-m", model, "--device=cpu", *flags], capture_output=True, **options)


def said(command, model, *flags, code=0):
    result = attempt(command, model, *flags)
    assert result.returncode == code, result.stderr
    return result.stderr.decode()


def video(*flags, model=WAN):
    said("video", model, *flags, "-o", "video.safetensors")
    return load_file("video.safetensors")


def assert_joined(whole, *parts):
    for name in "latents", "video":
        assert np.array_equal(np.concatenate([part[name] for part in parts]), whole[name]), name


def test_each_prompt_is_a_shot_of_its_length():
    prompts = ["A fox.", "A fox.", "The scene transitions. A wolf.", "The scene transitions. A bear.", "A bear."]
    expected = video(*SMALL, f"--set=prompts={json.dumps(prompts)}", "--frames=37")
    shots = [*SMALL, "-p", "A fox.", "-p", "A wolf.", "-p", "A bear."]
    assert_joined(expected, video(*shots, "--frames=13,8,16"))
    assert "shot 2 starts 2 frames early" in said("video", WAN, *shots, "--frames=15,6,16", "-o", "video.safetensors")
    assert_joined(expected, load_file("video.safetensors"))
    assert_joined(expected, video(*shots, "--frames=37"))
    assert np.allclose(video(*shots, "--frames=37", "--ranks=2")["latents"], expected["latents"], atol=1e-3)
    assert "ended before shot 3" in said("video", WAN, *shots, "--frames=9", "-o", "a.y4m")
    assert "2 numbers for 3 -p" in said("video", WAN, *shots, "--frames=9,9", "-o", "a.y4m", code=1)
    assert "needs a model that streams" in said("video", CHECKPOINTS / "wan22-tiny", "-pa", "-pb", "-o", "a.y4m", code=1)


def test_a_resumed_stream_is_one_that_was_not_stopped():
    whole = video(*SMALL, "-p", "A fox.", "--frames=45")
    first = video(*SMALL, "-p", "A fox.", "--frames=10", "--save-state=fox.state")
    steered = video("--resume=fox.state", "-p", "A wolf.", "--frames=8")
    second = video("--resume=fox.state", "--save-state=fox.state", "--frames=16")
    assert len(first["video"]) == 13
    assert_joined(whole, first, second, video("--resume=fox.state", "--frames=16"))
    assert_joined(video(*SMALL, '--set=prompts=["A fox.", "A fox.", "A wolf."]', "--frames=21"), first, steered)
    with rillet.load(WAN, device="cpu").resume("fox.state", format="rgb32f") as resumed:
        assert np.array_equal(next(resumed).transpose(0, 3, 1, 2), whole["video"][29:37])


def interrupted(model, *flags, is_under_way):
    command = [
        BUILD / "rillet",
        "video",
        "-m",
        model,
        "--device=cpu",
        *flags,
        "--save-state=fox.state",
        "-o",
        "first.safetensors",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        assert any(line.startswith(b"model: ") for line in process.stderr)
        until(is_under_way)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130 and b"give it to --resume" in process.stderr.read()


def test_ctrl_c_saves_a_stream_with_its_shots_and_a_clip(tmp_path):
    flags = [*SMALL, "-p", "A fox.", "-p", "A wolf.", "--frames=229,16"]
    interrupted(WAN, *flags, is_under_way=lambda: any(file.stat().st_size > 50000 for file in tmp_path.glob("*.partial")))
    assert_joined(video(*flags), load_file("first.safetensors"), video("--resume=fox.state"))
    model, flags = CHECKPOINTS / "wan22-tiny", ["-p", "A fox.", "--size=32x32", "--frames=5", "--steps=150"]
    interrupted(model, *flags, is_under_way=lambda: True)
    assert "takes no -p" in said("video", model, "--resume=fox.state", "-pa", "-o", "a.y4m", code=1)
    assert_joined(video(*flags, model=model), video("--resume=fox.state", model=model))


def test_a_stranger_s_stream_names_what_it_lacks(tmp_path):
    waves = build_family("waves", tmp_path)
    assert "takes one -p" in waves.refusal("video", "-pa", "-pb", "-o", "a.mp4")
    assert "has no option `initial_latents`" in waves.refusal(
        "video", "-pa", f"--extend={ROOT}/examples/demo/red.mp4", "-o", "a.mp4"
    )


def test_a_bad_state_is_refused_and_nothing_is_lost(tmp_path):
    video(*SMALL, "-p", "A fox.", "--frames=5", "--save-state=fox.state")
    state = (tmp_path / "fox.state").read_bytes()
    middle = len(state) // 2
    for content, cause in (
        (state[:middle], "cut short"),
        (state[:middle] + bytes([~state[middle] & 255]) + state[middle + 1 :], "damaged"),
    ):
        (tmp_path / "bad.state").write_bytes(content)
        assert cause in said("video", WAN, "--resume=bad.state", "--save-state=fox.state", "-o", "a.mp4", code=1)
    assert "cannot resume" in said("video", DEMO, "--resume=fox.state", "-o", "a.mp4", code=1)
    assert "that it was saved with" in said("video", WAN, "--resume=fox.state", "--set=seed=1", "-o", "a.mp4", code=1)
    assert "one rank" in said("video", WAN, "--resume=fox.state", "--ranks=2", "-o", "a.mp4", code=1)
    assert "named like a video" in said("video", WAN, "-pa", "--save-state=a.mp4", "-o", "a.mp4", code=1)
    assert (tmp_path / "fox.state").read_bytes() == state and not [*tmp_path.glob("*.mp4"), *tmp_path.glob("*.partial")]


def test_a_state_of_format_1_resumes():
    model, window = (
        CHECKPOINTS / "longlive1-tiny",
        ["--set=num_frame_per_block=1", "--set=local_attn_size=2", "--set=sink_size=0"],
    )
    resumed = video(f"--resume={ROOT}/tests/formats/video-state-1/stream.state", "--frames=8", model=model)
    expected = video(*window, "--size=16x16", "-p", "A fox.", "--frames=9", model=model)
    assert np.allclose(resumed["latents"], expected["latents"][1:], atol=1e-3)


def test_an_extended_video_is_the_file_and_then_what_follows_its_last_blocks():
    said("video", DEMO, "-p", "a red circle moves left", "--frames=17", "--size=64x64", "-o", "start.y4m")
    extended = video("--extend=start.y4m", "-p", "a red circle moves up", "--frames=10", model=DEMO)["video"].transpose(
        0, 2, 3, 1
    )
    model, start = rillet.load(DEMO, device="cpu"), rillet.read_video("start.y4m")
    latents = model.run("encode_video", video=start[-13:])["latents"]
    expected = np.concatenate(
        list(model.stream("a red circle moves up", initial_latents=latents, pixel_frames=23, format="rgb32f"))
    )
    assert np.allclose(extended[:17], start / 127.5 - 1, atol=1e-6) and np.array_equal(extended[17:], expected[13:])
    assert video("--extend=start.y4m", "-pa", "--frames=1", "--size=32x64", model=DEMO)["video"].shape == (18, 3, 64, 32)
    rillet.save_video("short.y4m", start[:4], 24)
    assert "has 4 frames, and this model needs 5" in said("video", DEMO, "--extend=short.y4m", "-pa", "-o", "a.mp4", code=1)
    assert "also an input" in said("video", DEMO, "--extend=short.y4m", "-pa", "-o", "short.y4m", code=1)


AWKWARD = "-A 'fox', \"$HOME\" `id` \\ 狐\nand\x1b[2J more"
OUTPUTS = {
    "png": (
        "image",
        BAGEL,
        "-p",
        AWKWARD,
        "--image=inputs/photo.png",
        "--steps=2",
        "--negative=snow",
        "--set=vae_size=[64,32]",
        "--set=vit_size=[56,28]",
    ),
    "jpg": ("image", WAN, "-p", "A fox. " * 10000, "--size=32x32", "--set=num_frame_per_block=1"),
    "mp4": (
        "video",
        WAN,
        "-p",
        AWKWARD,
        "-p",
        "A wolf.",
        "--frames=5,8",
        "--steps=2",
        "--lora=inputs/style.safetensors:0.5",
        *SMALL,
    ),
    "safetensors": ("video", WAN, "-pA fox.", "--frames=5", "--guidance=2", "--negative=snow", "--precision=bf16", *SMALL),
    "motion.mp4": (
        "motion",
        GOLDEN / "flood/checkpoints/flood-tiny",
        "-pa person walks",
        "--frames=2",
        "--speed=1.5",
        "--size=64x48",
    ),
}


@pytest.mark.parametrize("ending", OUTPUTS)
def test_an_output_s_stored_settings_make_it_again(tmp_path, ending):
    (command, model, *flags), inputs = OUTPUTS[ending], tmp_path / "inputs"
    inputs.mkdir()
    Image.fromarray(PHOTO).save(inputs / "photo.png")
    width = rillet.load(WAN, device="cpu", parts=[]).describe()["network"]["width"]
    factors = {"lora_A": torch.ones(2, width) / width, "lora_B": torch.ones(width, 2)}
    save_file({f"blocks.0.self_attn.q.{key}.weight": factor for key, factor in factors.items()}, inputs / "style.safetensors")
    (seed,) = re.findall(r"seed: (\d+)", said(command, model, *flags, "--seed=random", "-o", f"first.{ending}"))
    content, report = (tmp_path / f"first.{ending}").read_bytes(), run(BUILD / "rillet", "info", f"first.{ending}").decode()
    assert not any(str(path).encode() in content for path in (tmp_path, ROOT, "inputs/"))
    assert re.search(rf"^seed +{seed}$", report, re.MULTILINE) and re.search(rf"^model +{model.name}$", report, re.MULTILINE)
    assert "fox" in report or "walks" in report
    assert "\x1b" not in report

    (inputs / model.name).symlink_to(model)
    run("bash", "-c", f"{BUILD}/{report.splitlines()[-1].strip()} --device=cpu", cwd=inputs)
    assert next(inputs.glob("again.*")).read_bytes() == content


def test_other_programs_read_the_metadata_and_it_can_be_left_out():
    flags = ["-p", "A secret.", "--frames=5", *SMALL]
    said("video", WAN, *flags, "-o", "a.mp4")
    said("image", WAN, "-p", "A secret.", *SMALL, "-o", "a.png")
    tags = json.loads(run("ffprobe", "-show_format", "-of", "json", "a.mp4"))["format"]["tags"]
    run("ffmpeg", "-i", "a.mp4", "-c", "copy", "plain.mp4")
    for record in tags["description"], Image.open("a.png").text["rillet"], run(BUILD / "rillet", "info", "plain.mp4", "--json"):
        assert json.loads(record)["options"]["prompt"] == "A secret."
    said("video", WAN, *flags, "--no-metadata", "-o", "a.mp4")
    assert b"secret" not in open("a.mp4", "rb").read() and "has no metadata" in said("info", "a.mp4", code=1)


@pytest.mark.parametrize(
    ("model", "sizes"), [(BAGEL, {"vit_size": [56, 28]}), (LANCE, {"vit_resolution": 64})], ids=["bagel", "lance"]
)
def test_a_chat_remembers_its_turns(model, sizes):
    Image.fromarray(PHOTO).save("a photo.png")
    loaded, options = rillet.load(model, device="cpu"), {"system": "Be brief.", "max_tokens": 6, **sizes}
    first = "".join(loaded.text("What\nis it?", image=PHOTO, **options))
    earlier = [{"image": PHOTO}, {"text": "What\nis it?"}, {"text": first, "role": "assistant"}]
    second, fresh = ("".join(loaded.text("Why?", items=items, **options)) for items in (earlier, None))
    assert second != fresh
    lines = "\ufeff/image 'a photo.png'\r\nWhat\\\r\nis it?\r\n\r\nWhy?\r\n/undo\rWhy?\r\n/reset\r\nWhy?"
    flags = ["--system=Be brief.", "--max-tokens=6", *(f"--set={name}={value}" for name, value in sizes.items())]
    for ranks in 1, 2:
        result = attempt("chat", model, *flags, f"--ranks={ranks}", input=lines.encode())
        assert (result.returncode, result.stdout.decode()) == (
            0,
            "".join(f"{reply}\n" for reply in (first, second, second, fresh)),
        )
    assert b"is no command" in attempt("chat", model, input=b"/imgae a.png").stderr


def test_lance_reads_an_assistant_s_item_as_it_reads_its_own_reply():
    model, options = rillet.load(LANCE, device="cpu"), {"max_tokens": 4, "keep_logits": True}
    reply = model.run("tokenize", text="A fox.")["ids"].tolist()
    first = model.sampler("text", prompt="What?", forced_tokens=reply, max_tokens=len(reply))
    list(first)
    items = [{"text": "What?"}, {"text": "A fox.", "role": "assistant"}]
    samplers = [
        model.sampler("text", prompt="Why?", **options | own)
        for own in ({"items": items}, {"context": first.fork_cache("context")})
    ]
    assert [len(list(sampler)) for sampler in samplers] == [4, 4]
    assert np.allclose(samplers[0].read("logits"), samplers[1].read("logits"), atol=1e-4)


def test_completions():
    script = f"source <({BUILD}/rillet completions bash); COMP_WORDS=(rillet video --sav); COMP_CWORD=2; "
    script += '_rillet rillet --sav video; echo "${COMPREPLY[@]}"'
    assert run("bash", "-c", script) == b"--save-state\n"

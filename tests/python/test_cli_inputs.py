"""What the commands take in: pipes, pictures and prompt files; what they say that they took; and that no input is lost."""

import io
import json
import os
import re
import struct
import subprocess

import pytest
from PIL import Image, ImageCms
from safetensors.torch import load_file
from support import BUILD, CHECKPOINTS, GOLDEN, refusal, relative_error, run, write_checkpoint

WAN, BAGEL, HUNYUAN = CHECKPOINTS / "longlive2-tiny", GOLDEN / "bagel/checkpoints/tiny", GOLDEN / "hunyuan/checkpoints/tiny"
SMALL = ["--device=cpu", "--size=32x32", "--steps=1"]
VIDEO = [BUILD / "rillet", "video", "-m", WAN, *SMALL, "--frames=5"]


def photo(kind, **options):
    file = io.BytesIO()
    Image.effect_mandelbrot((64, 64), (-2, -1, 1, 1), 30).convert("RGB").save(file, kind, **options)
    return file.getvalue()


def said(*arguments):
    result = subprocess.run([BUILD / "rillet", *map(str, arguments)], capture_output=True)
    assert result.returncode == 0, result.stderr
    return result.stderr.decode()


def test_a_prompt_may_be_standard_input():
    expected = run(*VIDEO, "-p", "A red\nfox.", "-o", "-")
    for typed in b"A red\nfox.\n", "A red\r\nfox.\r\n".encode("utf-16"):
        assert run(*VIDEO, "-p", "-", "-o", "-", input=typed) == expected
    text = [BUILD / "rillet", "text", "-m", BAGEL, "--device=cpu", "--max-tokens=6", "-p"]
    assert run(*text, "-", input=b"What is a fox?") == run(*text, "What is a fox?") != run(*text, " -")
    for flags, typed, cause in ([], b"", b"empty"), ([], b" \n", b"no prompt"), (["--image=-"], b"A fox.", b"can serve one"):
        result = subprocess.run([*VIDEO, "-p", "-", *flags, "-o", "-"], input=typed, capture_output=True)
        assert result.returncode == 1 and cause in result.stderr


@pytest.mark.parametrize("ranks", [1, 2])
def test_any_input_may_be_a_pipe(tmp_path, ranks):
    model = write_checkpoint("longlive2-tiny", tmp_path / "model")
    files = {
        "image": tmp_path / "fox.png",
        "prompts": tmp_path / "p.txt",
        "config": tmp_path / "c.yaml",
        "lora": model / "lora.pt",
    }
    files["image"].write_bytes(photo("PNG"))
    files["prompts"].write_text("A fox.\n")
    files["config"].write_text("seed: 5\n")
    command = [BUILD / "rillet", "video", "-m", model, *SMALL, "--frames=5", f"--ranks={ranks}", "-o", "-"]
    piped = " ".join(f"--{flag} <(cat ${flag})" for flag in files)
    expected = run(*command, *(f"--{flag}={path}" for flag, path in files.items()))
    assert run("bash", "-c", f'"$@" {piped}', "bash", *command, env=os.environ | files) == expected


@pytest.mark.parametrize(("kind", "options"), [("JPEG", {}), ("JPEG", {"progressive": True}), ("PNG", {}), ("WEBP", {})])
def test_a_truncated_picture_is_refused(tmp_path, kind, options):
    whole, path = photo(kind, **options), tmp_path / "picture"
    path.write_bytes(whole)
    run(*VIDEO, "-p", "a", "--image", path, "-o", "-")
    for share in 0.5, 0.9:
        path.write_bytes(whole[: int(share * len(whole))])
        assert f"cannot read {path}" in refusal(*VIDEO[1:], "-p", "a", "--image", path, "-o", tmp_path / "out.y4m")


def printer_profile():
    """An ICC profile of CMYK: a table of the Lab colours where each ink is absent or full, which are duller than ideal ones."""
    corners = [[(corner >> bit) & 1 for bit in (3, 2, 1, 0)] for corner in range(16)]
    lab = [[255 - 50 * c - 60 * m - 10 * y - 130 * k, 128 - 20 * c + 40 * m, 128 - 25 * c + 45 * y] for c, m, y, k in corners]
    identity, curve = struct.pack(">9i", *(65536 * (place % 4 == 0) for place in range(9))), bytes(range(256))
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + curve * 4 + b"".join(map(bytes, lab)) + curve * 3
    header = struct.pack(">I4xI12s12x4s28x3i48x", 144 + len(table), 0x02100000, b"prtrCMYKLab ", b"acsp", 63190, 65536, 54061)
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


def test_a_cmyk_photo_is_its_srgb_picture(tmp_path):
    def encoded(picture, name, **options):
        picture.save(tmp_path / name, **options)
        run(*VIDEO, "-p", "a", "--image", tmp_path / name, "-o", tmp_path / "out.safetensors")
        return load_file(tmp_path / "out.safetensors")["latents"][0]

    red, profile = Image.new("CMYK", (32, 32), (0, 255, 255, 0)), printer_profile()
    printed = ImageCms.profileToProfile(red, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
    ideal, dull = encoded(red.convert("RGB"), "ideal.png"), encoded(printed, "dull.png")
    assert relative_error(encoded(red, "a.jpg", quality=100), ideal) < relative_error(dull, ideal) / 20
    assert relative_error(encoded(red, "b.jpg", quality=100, icc_profile=profile), dull) < relative_error(ideal, dull) / 20


def test_each_command_says_what_it_took(tmp_path):
    def line(*arguments):
        [found] = re.findall(r"^model: .*", said(*arguments, "-p", "a", "--device=cpu"), re.MULTILINE)
        return found

    video = line("video", "-m", WAN, "--size=32x32", "--frames=1", "--lora=lora.pt", "-o", tmp_path / "a.y4m")
    assert "preset longlive2, 4 steps, guidance 1; from model_bf16.pt, lora.pt, " in video and "Wan2.2_VAE.pth" in video
    assert "3 steps, guidance 2.5;" in line("image", "-m", HUNYUAN, "--steps=3", "--guidance=2.5", "-o", tmp_path / "a.png")
    assert "guidance 4; from ema.safetensors" in line("image", "-m", BAGEL, "--steps=2", "--size=32x32", "-o", tmp_path / "a.png")
    assert "steps" not in line("text", "-m", BAGEL, "--max-tokens=1")


@pytest.mark.parametrize("model", [BAGEL, HUNYUAN])
def test_a_reply_that_is_cut_gets_a_warning(model):
    flags = ["--set=system_prompt="] if model == HUNYUAN else []
    assert "raise --max-tokens" in said("text", "-m", model, *flags, "--device=cpu", "-p", "a", "--max-tokens=2")


def test_shots_give_a_video_its_length(tmp_path):
    (shots := tmp_path / "caption/fox").mkdir(parents=True)
    for index in range(3):
        (shots / f"{index}.json").write_text(json.dumps({"caption": f"Shot {index}."}))
    (shots / "shot_durations.txt").write_text("1 2 1")
    for flags, frames in ([], 29), (["--frames=9"], 9):
        said(
            "video",
            "-m",
            WAN,
            *SMALL,
            "--set=num_frame_per_block=2",
            "--prompts",
            tmp_path,
            *flags,
            "-o",
            tmp_path / "a.safetensors",
        )
        assert len(load_file(tmp_path / "a.safetensors")["video"]) == frames


def test_an_output_that_is_an_input_is_refused(tmp_path):
    model, picture = write_checkpoint(BAGEL, tmp_path / "model"), tmp_path / "fox.png"
    for path in picture, tmp_path / "take-1.png":
        path.write_bytes(photo("PNG"))
    (tmp_path / "link.png").symlink_to(picture)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for flags in (
        ["--image", picture, "-o", picture],
        ["--image", picture, "-o", model / "../link.png"],
        ["--image", tmp_path / "take-1.png", "--count=2", "-o", tmp_path / "take.png"],
        ["-o", model / "ae.safetensors"],
    ):
        assert "is also an input" in refusal("image", "-m", model, *SMALL, "-p", "a", *flags)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before
    (prompts := tmp_path / "prompts.y4m").write_text("A fox.")
    assert "is also an input" in refusal(*VIDEO[1:], "--prompts", prompts, "-o", prompts)


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_replaced_output_keeps_its_mode(tmp_path, mode):
    (out := tmp_path / "out.mp4").write_text("earlier")
    out.chmod(mode)
    run(*VIDEO, "-p", "a", "-o", out, umask=0o022)
    assert (out.stat().st_mode & 0o777, out.read_bytes()[4:8], list(tmp_path.iterdir())) == (mode, b"ftyp", [out])

"""What the tests share: the built programs, the golden data, and real checkpoint files made from recipes."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from baseline import recipe
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("RILLET_TEST_BUILD", ROOT / "target/release"))
GOLDEN = ROOT / "tests/golden"
CHECKPOINTS, CASES = GOLDEN / "wan/checkpoints", GOLDEN / "wan/cases"
DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


def run(*command, **options):
    result = subprocess.run([str(word) for word in command], capture_output=True, **options)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout


def refusal(*arguments):
    """The message of a rillet command that must fail."""
    result = subprocess.run([BUILD / "rillet", *arguments], capture_output=True, text=True)
    assert result.returncode == 1, result
    return result.stderr


def build_client(source, prefix, folder, *more_flags):
    if not shutil.which("pkg-config"):
        pytest.skip("needs pkg-config")
    flags = run("pkg-config", "--cflags", "--libs", "rillet", env=os.environ | {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig"})
    compiler = ["cc", "-std=c99"] if source.suffix == ".c" else ["c++", "-std=c++17", "-pthread"]
    strict = ["-pedantic", "-Wall", "-Wextra", "-Werror"]
    run(*compiler, *strict, *more_flags, source, *flags.decode().split(), f"-Wl,-rpath,{prefix}/lib", "-o", folder / source.stem)
    return folder / source.stem


def snippets(page, language):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    return [text for marked, text in blocks if marked == language]


def replay_folder(case, model):
    with tempfile.NamedTemporaryFile() as out:
        run(BUILD / "rillet-replay", case, "--model", model, "--out", out.name, "--device", "cpu", "--precision", "f32")
        return load_file(out.name)


def replay(model, task, params, inputs, family="wan"):
    with tempfile.TemporaryDirectory() as case:
        Path(case, "case.json").write_text(json.dumps({"family": family, "task": task, "params": params}))
        save_file({name: tensor.contiguous() for name, tensor in inputs.items()}, Path(case, "inputs.safetensors"))
        return replay_folder(case, model)


def relative_error(out, expected):
    assert out.shape == expected.shape
    return float((out.double() - expected.double()).norm() / expected.double().norm())


def standing_model(folder):
    """The tiny FloodDiffusion, with statistics that make every frame the rest pose, its pelvis 0.95 m above the root."""
    (file,) = write_checkpoint(GOLDEN / "flood/checkpoints/flood-tiny", folder).rglob("model.ckpt")
    state, unturned = torch.load(file)["state_dict"], [1.0, 0, 0, 0, 1, 0]
    pose = {"mean": torch.tensor([*unturned, 0, 0.95, 0, *unturned * 21]), "std": torch.full([135], 1e-6)}
    torch.save({"state_dict": state | pose}, file)
    return folder


def write_checkpoint(name, folder):
    """Writes a golden checkpoint, given by its path or by its name among Wan's, with the publishers' own writers."""
    book = json.loads((CHECKPOINTS / name / "recipe.json").read_text())
    shutil.copytree(CHECKPOINTS / name / "files", folder, dirs_exist_ok=True)
    for file in book["weights"]:
        path = folder / file["path"]
        path.parent.mkdir(parents=True, exist_ok=True)
        state = {row[0]: recipe.values(book["salt"], row, "cpu").to(DTYPES[row[1]]) for row in file["tensors"]}
        if path.suffix == ".safetensors":
            save_file(state, path)
            continue
        for key in reversed(file.get("nest", [])):
            state = {key: state}
        torch.save(state, path)
    return folder


def write_gguf(path, tensors, add_metadata=lambda writer: None):
    """Each tensor is its data, and its type unless that is the array's own."""
    writer = gguf.GGUFWriter(path, "wan")
    add_metadata(writer)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def wan_velocity(model, channels=48):
    """One pass of a tiny network, on fixed inputs."""
    latents, text = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in [(2, channels, 2, 4), (3, 128)])
    return model.run("forward", latents=latents, timesteps=np.float32([900, 400]), prompt_embeds=text)["velocity"]

"""Which files are a model's: its folder, recipes, pipes, and what is refused for being there twice or unread."""

import json
import os
import shutil
import threading

import numpy as np
import pytest
import rillet
import torch
from safetensors.torch import load_file, save_file
from support import CHECKPOINTS, GOLDEN, wan_velocity, write_checkpoint

pytestmark = pytest.mark.usefixtures("built_library")

RECIPE = CHECKPOINTS / "longlive2-tiny"


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return write_checkpoint(RECIPE, tmp_path_factory.mktemp("wan"))


@pytest.fixture(scope="module")
def bagel(tmp_path_factory):
    return write_checkpoint(GOLDEN / "bagel/checkpoints/tiny", tmp_path_factory.mktemp("bagel"))


def load(path, **options):
    return rillet.load(path, device="cpu", **options)


def linked(original, folder):
    return shutil.copytree(original, folder, copy_function=os.symlink)


def files_of(model):
    return {name: part.get("file") for name, part in model.describe()["parts"].items()}


@pytest.mark.parametrize("network", ["diffusion_models/model_bf16.pt", "unet/video/model_bf16.pt"])
def test_a_network_among_comfyui_s_finds_the_folders_beside_its_own(wan, tmp_path, network):
    """The network's folder and each file are links."""
    models, encoder = tmp_path / "models", "models_t5_umt5-xxl-enc-bf16.pth"
    (tmp_path / "another disk").mkdir()
    models.mkdir()
    (models / network.split("/")[0]).symlink_to(tmp_path / "another disk")
    places = {network: "model_bf16.pt", "vae/Wan2.2_VAE.pth": "Wan2.2_VAE.pth", f"text_encoders/{encoder}": encoder}
    for place, file in (places | {"text_encoders/tokenizer.json": "google/umt5-xxl/tokenizer.json"}).items():
        (models / place).parent.mkdir(exist_ok=True)
        (models / place).symlink_to(wan / file)
    found = files_of(load(models / network))
    assert {found[part] for part in ("network", "decoder", "text_encoder")} == set(places)


def test_a_whole_release_among_comfyui_s_networks_keeps_its_own_folder(wan, tmp_path):
    folder = linked(wan, tmp_path / "diffusion_models/release")
    assert files_of(load(folder / "model_bf16.pt")) == files_of(load(wan))


def test_made_up_weights_are_announced_and_real_files_win(wan, tmp_path):
    def made_up(model):
        return sum("made up" in warning for warning in model.describe()["warnings"])

    assert made_up(load(RECIPE)) == 1
    other_recipe = json.dumps(json.loads((RECIPE / "recipe.json").read_text()) | {"salt": "another"})
    real, expected = linked(wan, tmp_path / "real"), wan_velocity(load(wan))
    for text in other_recipe, '{"of": "another program"}':
        (real / "recipe.json").write_text(text)
        assert made_up(model := load(real)) == 0 and np.array_equal(wan_velocity(model), expected)
    mixed = shutil.copytree(RECIPE, tmp_path / "mixed")
    (mixed / "recipe.json").write_text(other_recipe)
    (mixed / "files/model_bf16.pt").symlink_to(wan / "model_bf16.pt")
    assert made_up(model := load(mixed)) == 1 and np.array_equal(wan_velocity(model), expected)


def test_a_config_may_be_a_pipe(wan, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=["inference:\n  sampling_steps: 3\n"], daemon=True).start()
    assert load(wan, config=str(pipe)).describe()["defaults"]["stream"]["sampling_steps"] == 3
    with pytest.raises(rillet.BadFileError, match="the most is 268435456 bytes"):
        load(wan, config="/dev/zero")


def test_json_is_read_as_python_writes_it(bagel, tmp_path):
    config = linked(bagel, tmp_path / "model") / "llm_config.json"
    original = json.loads(config.read_text())
    config.unlink()
    config.write_text(json.dumps(original | {"unused": [-np.inf, np.inf, np.nan, 2**70]}))
    assert load(config.parent).run("identity") == load(bagel).run("identity")
    for text, cause in [(json.dumps(original | {"rope_theta": np.nan}), '`rope_theta` is "NaN"'), ("[" * 10**5, "recursion")]:
        config.write_text(text)
        with pytest.raises(rillet.BadFileError, match=cause):
            load(config.parent)


def test_two_networks_in_different_folders_are_both_named(bagel, tmp_path):
    folder = linked(bagel, tmp_path / "model")
    (folder / "tuned").mkdir()
    (folder / "tuned/model.safetensors").symlink_to(bagel / "ema.safetensors")
    with pytest.raises(rillet.InvalidArgumentError, match=r"network: ema\.safetensors and tuned/model\.safetensors"):
        load(folder, parts=["network"])
    assert files_of(load(folder, weights="tuned/model.safetensors"))["network"] == "tuned/model.safetensors"


@pytest.mark.parametrize(
    ("tensor", "shape", "module"),
    [
        ("audio_tower.layers.0.proj.weight", (2, 2), "audio_tower"),
        ("language_model.model.layers.1.extra_norm.weight", (2,), "language_model.model.layers.1.extra_norm"),
    ],
)
def test_a_module_that_would_not_be_read_is_refused(bagel, tmp_path, tensor, shape, module):
    save_file(load_file(bagel / "ema.safetensors") | {tensor: torch.ones(shape)}, tmp_path / "a.safetensors")
    with pytest.raises(rillet.UnsupportedError, match=f"would run without: `{module}`;"):
        load(bagel, weights=str(tmp_path / "a.safetensors"), parts=["network"])

"""YAML configs: a publisher's whole file means what it means to their code, and any other is laid over the preset."""

import json
import shutil

import pytest
import rillet
import torch
from support import BUILD, CHECKPOINTS, ROOT, refusal, run, write_checkpoint

pytestmark = pytest.mark.usefixtures("built_library")

FIRST, SECOND = CHECKPOINTS / "longlive1-tiny", CHECKPOINTS / "longlive2-tiny-4heads"
WINDOW = ["num_frame_per_block", "local_attn_size", "sink_size", "recache", "guidance_scale"]
# Each has the keys that decide how its publisher's code reads a file, with values of our own.
TRAINING = {
    "distribution_loss": "dmd",
    "generator_ckpt": "checkpoints/ode_init.pt",
    "denoising_step_list": [1000, 500],
    "warp_denoising_step": True,
    "guidance_scale": 3.0,
    "negative_prompt": "blurry",
    "timestep_shift": 2.0,
    "data_path": "prompts/training.txt",
    "seed": 7,
    "num_frame_per_block": 2,
    "model_kwargs": {"timestep_shift": 3.0},
}
LONGLIVE_1 = {
    "denoising_step_list": [1000, 500],
    "warp_denoising_step": True,
    "num_frame_per_block": 3,
    "model_kwargs": {"local_attn_size": 9, "timestep_shift": 3.0, "sink_size": 3},
    "global_sink": True,
    "num_output_frames": 3,
    "data_path": "longlive_models/prompts/some.txt",
    "generator_ckpt": "longlive_models/models/longlive_base.pt",
    "lora_ckpt": "longlive_models/models/lora.pt",
    "adapter": {"type": "lora", "rank": 16, "alpha": 16},
}
LONGLIVE_2 = {
    "model_kwargs": {"num_frame_per_block": 2, "local_attn_size": 8},
    "data": {"data_path": "/path/to/prompts", "image_or_video_shape": [1, 2, 48, 2, 4]},
    "inference": {"sampling_steps": 2, "sink_size": 2, "vae_device": "cuda:2"},
    "checkpoints": {"generator_ckpt": "/path/to/generator.pt", "lora_ckpt": "/path/to/lora.pt"},
    "adapter": {"type": "lora", "rank": 128, "alpha": 128},
}


@pytest.fixture
def config(tmp_path):
    def write(settings):
        (tmp_path / "config.yaml").write_text(json.dumps(settings))
        return str(tmp_path / "config.yaml")

    return write


@pytest.fixture
def warnings(caplog):
    return lambda: [record.message for record in caplog.records if "config.yaml" in record.message]


def load(path, **options):
    return rillet.load(path, device="cpu", parts=["network"], **options)


def request(model):
    return model.sampler(model.describe()["default_task"], prompt="a", width=32, height=32).describe()


def test_a_training_config_gives_only_what_inference_reads(config, warnings, tmp_path):
    folder = write_checkpoint("longlive1-tiny", tmp_path / "model")
    (folder / "longlive_base.pt").rename(folder / "self_forcing_dmd.pt")
    shutil.copy(folder / "self_forcing_dmd.pt", folder / "ode_init.pt")
    model = load(folder, config=config(TRAINING))
    stream = request(model)
    assert [stream["options"][name] for name in WINDOW] == [2, 21, 0, "none", 1]
    assert (stream["timesteps"], stream["options"]["seed"]) == ([1000, 750], 0)
    assert model.describe()["parts"]["network"]["file"] == "self_forcing_dmd.pt" and not warnings()

    unwarped = {key: value for key, value in TRAINING.items() if key not in ("warp_denoising_step", "distribution_loss")}
    causvid = unwarped | {"distillation_loss": "dmd", "denoising_step_list": [1000, 757, 0]}
    assert request(load(folder, config=config(causvid)))["timesteps"] == pytest.approx([1000, 757])


@pytest.mark.parametrize("settings", [TRAINING, LONGLIVE_2])
def test_a_config_that_names_no_network_does_not_stream_wans_own(config, settings):
    assert "`weights`" in refusal("info", CHECKPOINTS / "wan22-tiny", "--config", config(settings))


@pytest.mark.parametrize("settings", [{"logging": {"seed": 3}}, {"inference": {"seed": 3}}, {"seed": 3}])
def test_a_few_keys_are_laid_over_the_preset(config, warnings, settings):
    for folder in FIRST, SECOND, CHECKPOINTS / "wan22-tiny", ROOT / "examples/demo/model":
        plain, laid = load(folder), load(folder, config=config(settings))
        assert request(laid)["options"] == request(plain)["options"] | {"seed": 3}
        assert laid.describe()["network"] == plain.describe()["network"]
    assert load(FIRST, config=config(settings)).describe()["network"]["lora"] == ["lora.pt"] and not warnings()


def test_every_key_is_used_or_reported(config, warnings):
    keys = {"ranking": 1, "type_of_shot": "wide", "rank": 4, "save_me": True, "inference": {"sinc_size": 1}, "extra": {"seed": 1}}
    load(SECOND, config=config(keys))
    (warning,) = warnings()
    assert set(warning.split("not used: ")[1].split(", ")) == {"inference.sinc_size", *keys} - {"inference"}

    second = CHECKPOINTS / "longlive2-tiny"
    assert load(second, config=config({"lora_ckpt": "lora.pt"})).describe()["network"]["lora"] == ["lora.pt"]
    whole = {key: value for key, value in LONGLIVE_1.items() if key != "adapter"}
    assert load(FIRST, config=config(whole)).describe()["network"]["lora"] == []
    assert warnings()[-1].endswith("not used: lora_ckpt")


def test_longlive_2s_placeholders_are_left_to_the_command(config, warnings, tmp_path):
    folder = write_checkpoint("longlive2-tiny", tmp_path / "model")
    for options in {}, {"weights": "model_bf16.pt"}:
        model = load(folder, config=config(LONGLIVE_2), **options)
        assert [request(model)["options"][name] for name in WINDOW] == [2, 8, 2, "none", 1]
        assert model.describe()["network"]["lora"] == [] and not warnings()
    assert "give a prompt" in refusal("video", "-m", folder, "--config", config(LONGLIVE_2), "-o", tmp_path / "out.mp4")
    lost = LONGLIVE_2 | {"checkpoints": {"lora_ckpt": "runs/mine.pt"}}
    assert "runs/mine.pt" in refusal("info", folder, "--config", config(lost))
    assert "48 channels" in refusal("info", FIRST, "--config", config(LONGLIVE_2))


def test_longlive_1s_paths_are_found_in_the_models_folder(config, warnings, tmp_path):
    folder = write_checkpoint("longlive1-tiny", tmp_path / "model")
    for name in "models", "prompts", "style":
        (folder / name).mkdir()
    for name in "longlive_base.pt", "lora.pt":
        (folder / name).rename(folder / "models" / name)
    torch.save({}, folder / "style/lora.pt")
    (folder / "prompts/some.txt").write_text("A fox.\n")
    model = load(folder, config=config(LONGLIVE_1))
    assert [request(model)["options"][name] for name in WINDOW] == [3, 9, 3, "keep_sink", 1]
    assert model.describe()["network"]["lora"] == ["models/lora.pt"] and not warnings()
    video = [BUILD / "rillet", "video", "-m", folder, "--config", config(LONGLIVE_1), "--size=32x32", "--device=cpu", "-o", "-"]
    assert run(*video) == run(*video, "-p", "A fox.")

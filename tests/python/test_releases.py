"""A download runs with its publisher's settings or is refused by name, and two candidates are never settled by order."""

import json
import shutil

import numpy as np
import pytest
import rillet
import torch
from safetensors.torch import save_file
from support import BUILD, refusal, run, wan_velocity, write_checkpoint

pytestmark = pytest.mark.usefixtures("built_library")

ENCODER = "models_t5_umt5-xxl-enc-bf16.pth"
VIDEO = ["-p", "A fox.", "--size=32x32", "--frames=1", "--device=cpu"]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    names = ["longlive1-tiny", "longlive2-tiny", "wan22-tiny", "wan22-tiny-diffusers"]
    return {name: write_checkpoint(name, tmp_path_factory.mktemp("original")) for name in names}


@pytest.fixture
def copy(originals, tmp_path):
    """A folder of links to a checkpoint's weights, less some files."""

    def link_weights(source, link):
        shutil.copy(source, link) if source.endswith(".json") else (tmp_path / link).symlink_to(source)

    def copy(name, *left_out, to="model"):
        ignore = shutil.ignore_patterns(*left_out)
        return shutil.copytree(originals[name], tmp_path / to, copy_function=link_weights, ignore=ignore, dirs_exist_ok=True)

    return copy


@pytest.fixture(scope="module")
def small(originals):
    """The tensors of a network with Wan 2.1's latents, under Wan's own names."""
    state = torch.load(originals["longlive1-tiny"] / "longlive_base.pt")["generator"]
    return {name.removeprefix("model."): tensor for name, tensor in state.items()}


@pytest.fixture(scope="module")
def large(originals):
    """The same for Wan 2.2's."""
    state = torch.load(originals["longlive2-tiny"] / "model_bf16.pt")["generator"]
    return {name.removeprefix("model."): tensor for name, tensor in state.items()}


@pytest.fixture
def parts(copy):
    """Wan 2.1's folder without a network."""
    return copy("longlive1-tiny", "*.pt")


def write(path, tensors, nest=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    if nest:
        torch.save({nest: {f"model.{name}": tensor for name, tensor in tensors.items()}}, path)
    else:
        save_file(tensors, path) if path.suffix == ".safetensors" else torch.save(tensors, path)
    return path


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load(path, **options):
    return rillet.load(path, device="cpu", **{"parts": ["network"], **options})


def settings(model):
    """The default task, its solver, its timesteps or their number, and its guidance."""
    task = model.describe()["default_task"]
    request = model.sampler(task, prompt="a", width=32, height=32).describe()
    steps = [round(step) for step in request["timesteps"]]
    return (
        task,
        request["options"]["sample_solver"],
        steps if len(steps) < 5 else len(steps),
        request["options"]["guidance_scale"],
    )


WAN = ("generate", "unipc", 50, 5)
LONGLIVE_2 = ("stream", "unipc", [999, 937, 833, 624], 1)
SELF_FORCING = ("stream", "renoise", [1000, 938, 833, 625], 1)


@pytest.mark.parametrize(
    ("file", "nest", "preset", "expected"),
    [
        ("checkpoints/self_forcing_dmd.pt", "generator_ema", "self_forcing", SELF_FORCING),
        ("Wan2.1-T2V-1.3B-Self-Forcing-DMD-FP16.safetensors", None, "self_forcing", SELF_FORCING),
        ("LongLive-1.3B_bf16.safetensors", None, "longlive1", SELF_FORCING),
        ("chunkwise/causal_forcing.pt", "generator", "self_forcing", SELF_FORCING),
        ("framewise/causal_forcing.pt", "generator_ema", "causal_forcing", SELF_FORCING),
        ("causal-forcing++/framewise-2step.pt", "generator_ema", "causal_forcing_2step", ("stream", "renoise", [1000, 833], 1)),
        ("causal-forcing++/framewise-1step.pt", "generator_ema", "causal_forcing_1step", ("stream", "renoise", [1000], 1)),
        ("autoregressive_checkpoint/model.pt", "generator", "causvid", ("stream", "renoise", [1000, 757, 522], 1)),
        ("bidirectional_checkpoint2/model.pt", "generator", "fastwan", ("generate", "renoise", [1000, 757, 522], 1)),
        ("wan2.1_t2v_1.3B_fp16.safetensors", None, "wan", WAN),
        ("my_style.safetensors", None, "wan", WAN),
    ],
)
def test_a_release_has_its_own_preset(parts, small, file, nest, preset, expected):
    write(parts / file, small, nest)
    model = load(parts)
    assert (model.describe()["preset"], settings(model)) == (preset, expected)


@pytest.mark.parametrize("file", ["LongLive-2.0-5B_bf16.safetensors", "model_bf16.safetensors", "longlive_fp8.safetensors"])
def test_a_repackaged_longlive_streams(copy, large, file):
    model = load(write(copy("longlive2-tiny", "*.pt") / file, large))
    assert (model.describe()["release"], settings(model)) == ("LongLive 2.0", LONGLIVE_2)


@pytest.mark.parametrize(
    ("file", "nest", "name"),
    [
        ("krea-realtime-video-14b.safetensors", None, "Krea Realtime"),
        ("causal_forcing.pt", "generator", "Causal Forcing out of its folder"),
        ("chunkwise/longvideo.pt", "generator_ema", "Causal Forcing for long videos"),
        ("rolling_forcing_dmd.pt", "generator_ema", "Rolling Forcing"),
        ("rewardforcing.pt", None, "Reward Forcing"),
        ("wan_causal_dmd_v2v/model.pt", "generator", "StreamDiffusionV2"),
        ("ode_init.pt", "generator", "a stage of training"),
        ("Wan2.1-T2V-14B-StepDistill-CfgDistill.safetensors", None, "another distilled Wan"),
    ],
)
def test_a_release_that_cannot_run_is_refused_by_name(parts, small, tmp_path, file, nest, name):
    path = write(parts / file, small, nest)
    assert name in refusal("video", "-m", parts, *VIDEO, "-o", tmp_path / "out.mp4")
    with pytest.raises(rillet.UnsupportedError, match=name):
        load(path)


def test_a_preset_runs_what_only_its_name_refuses(parts, small, caplog):
    write(parts / "causal_forcing.pt", small, "generator")
    assert settings(load(parts, preset="self_forcing")) == SELF_FORCING
    assert "Causal Forcing" in caplog.text


def test_a_diffusers_folder_with_a_boundary_needs_both_experts(copy):
    folder = copy("wan22-tiny-diffusers", to="diffusers")
    edit(folder / "model_index.json", boundary_ratio=None, transformer_2=[None, None])
    assert settings(load(folder)) == WAN
    edit(folder / "model_index.json", boundary_ratio=0.5)
    models = folder, folder / "transformer/diffusion_pytorch_model.safetensors.index.json"
    assert all("the low-noise expert is missing" in refusal("info", model) for model in models)
    shutil.copytree(folder / "transformer", folder / "transformer_2")
    for model in models:
        assert load(model).describe()["defaults"]["generate"]["boundary_ratio"] == 0.5


@pytest.mark.parametrize(
    ("tensor", "name"),
    [
        ("vace_blocks.0.after_proj.weight", "vace_blocks"),
        ("img_emb.proj.1.weight", "I2V"),
        ("blocks.0.to_gate_compress.weight", "sparse attention"),
        ("audio_injector.0.q.weight", "audio_injector"),
    ],
)
def test_a_module_that_is_not_read_is_refused_with_any_preset(parts, small, tensor, name):
    write(parts / "diffusion_pytorch_model.safetensors", small | {tensor: torch.ones(4, 4)})
    with pytest.raises(rillet.UnsupportedError, match=name):
        load(parts, preset="wan")


@pytest.mark.parametrize(
    ("pipeline", "expected"),
    [("WanDMDPipeline", ("generate", "renoise", [1000, 757, 522], 1)), ("WanCausalDMDPipeline", SELF_FORCING)],
)
def test_a_pipelines_class_decides_its_preset(copy, pipeline, expected):
    folder = copy("wan22-tiny-diffusers")
    edit(folder / "model_index.json", _class_name=pipeline)
    assert settings(load(folder)) == expected


def test_an_unknown_release_asks_for_a_preset(parts, small, copy):
    path = write(parts / "checkpoint_003000.pt", small, "generator")
    assert "`preset`" in refusal("info", parts)
    assert settings(load(parts, preset="self_forcing")) == SELF_FORCING
    assert "`preset`" in refusal("info", copy("longlive1-tiny", to="longlive"), "--weights", path)
    write(path, {f"model.{name}": tensor for name, tensor in small.items()})
    assert "`preset`" in refusal("info", parts)

    folder = copy("wan22-tiny-diffusers", to="diffusers")
    edit(folder / "model_index.json", _class_name="WanSomethingPipeline")
    message = refusal("info", folder)
    assert "WanSomethingPipeline" in message and "`preset`" in message


def test_a_release_replaces_the_network_of_wans_folder(parts, small):
    write(parts / "diffusion_pytorch_model.safetensors", small)
    write(parts / "checkpoints/ode_init.pt", small, "generator")
    write(parts / "style.safetensors", {"blocks.0.ffn.0.lora_A.weight": torch.ones(1, 1)})
    assert settings(load(parts)) == WAN
    path = parts / "checkpoints/self_forcing_dmd.pt"
    torch.save({"generator": {}, "critic": small, "generator_ema": small}, path)
    model = load(parts)
    assert (model.describe()["parts"]["network"]["file"], settings(model)) == (str(path.relative_to(parts)), SELF_FORCING)
    write(parts / "my_style.safetensors", small)
    message = refusal("info", parts)
    assert all(name in message for name in ["self_forcing_dmd.pt", "my_style", "diffusion_pytorch_model", "`weights`"])


def test_self_forcing_runs_its_averaged_weights(parts, small):
    expected = load(write(parts / "plain.safetensors", small))
    path = parts / "self_forcing_dmd.pt"
    torch.save({"generator": {name: -tensor for name, tensor in small.items()}, "generator_ema": small}, path)
    assert np.array_equal(wan_velocity(load(path), 16), wan_velocity(expected, 16))
    with pytest.raises(rillet.InvalidArgumentError, match=r"`use_ema`.*plain\.safetensors has no averaged weights"):
        load(parts / "plain.safetensors", use_ema=True)


def test_a_folder_of_two_models_lists_both(copy, tmp_path):
    copy("longlive2-tiny", to="all/b")
    copy("wan22-tiny-diffusers", to="all/a")
    message = refusal("info", tmp_path / "all")
    assert "a/transformer/diffusion_pytorch_model" in message and "b/model_bf16.pt" in message
    chosen = load(tmp_path / "all", weights="b/model_bf16.pt").describe()["parts"]
    assert all(part["file"].startswith("b/") for part in chosen.values()), chosen


def test_two_downloads_side_by_side_make_one_model(copy, originals, tmp_path):
    copy("wan22-tiny", to="all/Wan2.2-TI2V-5B")
    (tmp_path / "all/LongLive-2.0-5B").mkdir()
    shutil.copy(originals["longlive2-tiny"] / "model_bf16.pt", tmp_path / "all/LongLive-2.0-5B")
    shutil.copy(originals["longlive2-tiny"] / "config.json", tmp_path / "all/Wan2.2-TI2V-5B")
    assert settings(load(tmp_path / "all")) == LONGLIVE_2


@pytest.mark.parametrize(("file", "twin"), [(ENCODER, "umt5_xxl_fp16.safetensors"), ("Wan2.2_VAE.pth", "wan2.2_vae.safetensors")])
def test_two_files_for_one_part_are_both_listed(copy, tmp_path, file, twin):
    folder = copy("longlive2-tiny")
    save_file(torch.load(folder / file), folder / twin)
    message = refusal("video", "-m", folder, *VIDEO, "-o", tmp_path / "out.mp4")
    assert file in message and twin in message


@pytest.mark.parametrize("more", [[], ["--lora", "style.safetensors"]])
def test_longlive_1_needs_its_lora(copy, small, more):
    folder = copy("longlive1-tiny", "lora.pt")
    width = small["blocks.0.self_attn.q.weight"].shape[0]
    factors = {"lora_A": torch.ones(1, width), "lora_B": torch.ones(width, 1)}
    save_file({f"blocks.0.self_attn.q.{key}.weight": factor for key, factor in factors.items()}, folder / "style.safetensors")
    message = refusal("info", folder, *more)
    assert "lora.pt" in message and "`released_lora`" in message
    run(BUILD / "rillet", "info", folder, *more, "--set", "released_lora=false")


def test_a_scheduler_is_honoured_or_refused_by_name(copy):
    folder = copy("wan22-tiny-diffusers")
    path = folder / "scheduler/scheduler_config.json"
    original = path.read_text()
    edit(
        path, _class_name="DPMSolverMultistepScheduler", solver_type="midpoint", lambda_min_clipped=-float("inf"), flow_shift=2.5
    )
    assert "-Infinity" in path.read_text()
    model = load(folder)
    assert settings(model) == ("generate", "dpm++", 50, 5)
    assert model.describe()["defaults"]["generate"]["timestep_shift"] == 2.5
    for key, value, name in [
        ("_class_name", "FlowMatchEulerDiscreteScheduler", "FlowMatchEulerDiscreteScheduler"),
        ("solver_order", 3, "`solver_order`"),
        ("use_karras_sigmas", True, "`use_karras_sigmas`"),
    ]:
        path.write_text(original)
        edit(path, **{key: value})
        message = refusal("info", folder)
        assert "scheduler_config.json" in message and name in message
        assert settings(load(folder, preset="wan")) == WAN


@pytest.mark.parametrize(("key", "value"), [("dim", 1536), ("ffn_dim", 8960), ("num_layers", 1), ("in_dim", 16)])
def test_a_config_of_other_sizes_is_named(copy, key, value):
    folder = copy("longlive2-tiny")
    edit(folder / "config.json", **{key: value})
    message = refusal("info", folder)
    assert "config.json" in message and f"`{key}` is {value}" in message and "model_bf16.pt" in message


def test_a_comfyui_network_finds_its_parts_among_other_models(originals, large, small, tmp_path):
    original, models = originals["longlive2-tiny"], tmp_path / "models"
    network = write(models / "diffusion_models/LongLive-2.0-5B_bf16.safetensors", large)
    write(models / "diffusion_models/wan2.1_t2v_1.3B_fp16.safetensors", small)
    write(models / "text_encoders/umt5_xxl_fp16.safetensors", torch.load(original / ENCODER))
    write(models / "vae/wan2.2_vae.safetensors", torch.load(original / "Wan2.2_VAE.pth"))
    write(models / "vae/wan_2.1_vae.safetensors", torch.load(originals["longlive1-tiny"] / "Wan2.1_VAE.pth"))
    for other in "text_encoders/clip_l", "vae/ae", "loras/style":
        write(models / f"{other}.safetensors", {"weight": torch.ones(2)})
    (models / "LLM/qwen").mkdir(parents=True)
    (models / "LLM/qwen/tokenizer.json").write_text("{}")
    shutil.copy(original / "google/umt5-xxl/tokenizer.json", models / "text_encoders")
    shutil.copy(original / "config.json", models)
    got, expected = (next(load(path).stream("A fox.", width=32, height=32)) for path in (network, original))
    assert np.array_equal(got, expected)

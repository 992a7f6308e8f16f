"""Checkpoints as PyTorch and safetensors write them."""

import collections
import functools
import json
import logging
import os
import shutil

import numpy as np
import pytest
import rillet
import torch
from safetensors.torch import load_file
from support import CASES, GOLDEN, refusal, relative_error, replay_folder, wan_velocity, write_checkpoint


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda name: write_checkpoint(name, tmp_path_factory.mktemp(name)))


def assert_passes(case, model):
    outputs, expected = replay_folder(case, model), load_file(case / "expected.safetensors")
    for name, limits in json.loads((case / "case.json").read_text())["outputs"].items():
        assert relative_error(outputs[name], expected[name]) <= (limits["f32"] or 0), name


@pytest.mark.parametrize("case", sorted(CASES.iterdir()), ids=lambda case: case.name)
def test_golden_case(case, checkpoint):
    assert_passes(case, checkpoint(json.loads((case / "case.json").read_text())["checkpoint"]))


@pytest.fixture
def network(tmp_path):
    """The network's file in a folder of its own, and its tensors."""
    path = write_checkpoint("longlive2-tiny", tmp_path / "model") / "model_bf16.pt"
    return path, torch.load(path)["generator"]


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_training_checkpoint_loads_and_nothing_in_it_runs(network, tmp_path, protocol):
    class Command:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path, state = network
    flat = torch.cat([tensor.flatten() for tensor in state.values()])
    views = flat.split([tensor.numel() for tensor in state.values()])
    wrapped = collections.OrderedDict(
        (name.replace("model.", "model._fsdp_wrapped_module."), torch.nn.Parameter(view.view(tensor.shape)))
        for (name, tensor), view in zip(state.items(), views, strict=True)
    )
    name = "model._fsdp_wrapped_module.blocks.0.ffn.0.weight"
    wrapped[name] = wrapped[name].detach().float().T.contiguous().T
    extras = {"step": 7, "note": "x", "hook": Command(), "optimizer": {"state": {0: {"mean": torch.ones(3)}}, "betas": (0.9, 1)}}
    torch.save(
        {"critic": {"model.head.head.bias": torch.ones(1)}, "generator": wrapped, **extras}, path, pickle_protocol=protocol
    )
    assert_passes(CASES / "stream-window", path.parent)
    assert not (tmp_path / "ran").exists()


def test_damaged_files_are_named(network):
    path, state = network
    whole = path.read_bytes()
    for content, cause in [
        (whole[: len(whole) // 2], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
        (b"", "empty"),
    ]:
        path.write_bytes(content)
        message = refusal("info", path.parent)
        assert "model_bf16.pt" in message and cause in message
    torch.save(state, path, _use_new_zipfile_serialization=False)
    assert "before 1.6" in refusal("info", path.parent)


@pytest.mark.parametrize(
    ("nests", "options", "chosen"),
    [
        (["model"], {}, "model"),
        (["generator_ema", "model"], {}, "generator_ema"),
        (["generator", "generator_ema"], {}, "generator"),
        (["generator", "generator_ema"], {"use_ema": True}, "generator_ema"),
    ],
)
def test_the_nest_that_is_used_is_named(network, built_library, caplog, nests, options, chosen):
    path, state = network
    expected = wan_velocity(rillet.load(path.parent, device="cpu"))
    other = {name: 2 * tensor for name, tensor in state.items()}
    torch.save({nest: state if nest == chosen else other for nest in nests}, path)
    with caplog.at_level(logging.INFO, "rillet"):
        assert np.array_equal(wan_velocity(rillet.load(path.parent, device="cpu", **options)), expected)
    assert f"under `{chosen}`" in caplog.text


def test_unused_tensors_are_reported(network, built_library, caplog):
    path, state = network
    rillet.load(path.parent, device="cpu")
    assert not caplog.records
    torch.save({"generator": state | {"model.extra.weight": torch.ones(2), "model.extra.bias": torch.ones(2)}}, path)
    rillet.load(path.parent, device="cpu")
    (record,) = caplog.records
    assert "model_bf16.pt: 2 tensors are not used, such as `extra." in record.message


@pytest.mark.parametrize(
    ("file", "name", "stage"),
    [("model_bf16.pt", "blocks.1.ffn.0.weight", "network"), ("Wan2.2_VAE.pth", "decoder.conv1.weight", "decoded frames")],
)
def test_one_nan_weight_is_an_error_and_no_video(network, tmp_path, file, name, stage):
    path = network[0].with_name(file)
    content = torch.load(path)
    (tensor,) = (tensor for key, tensor in content.get("generator", content).items() if key.endswith(name))
    tensor.view(-1)[-1] = torch.nan
    torch.save(content, path)
    message = refusal("video", "-m", path.parent, *"-p fox --size 32x32 --frames 1 --device cpu -o".split(), tmp_path / "out.mp4")
    assert "NaN" in message and stage in message and not list(tmp_path.glob("out*"))


@pytest.mark.parametrize(
    ("family", "name"), [("wan", "wan22-tiny"), ("bagel", "tiny"), ("hunyuan", "tiny"), ("flood", "flood-tiny")]
)
def test_the_contents_decide_the_family_and_links_are_followed(tmp_path, built_library, family, name):
    files, folder = (
        write_checkpoint(GOLDEN / family / "checkpoints" / name, tmp_path / "files"),
        tmp_path / "Wan-BAGEL-3.0.safetensors",
    )
    shutil.copytree(files, folder, copy_function=os.symlink)
    plain, linked = (rillet.load(path, device="cpu").describe() for path in (files, folder))
    assert (linked["family"], linked["fingerprint"]) == (family, plain["fingerprint"])


def test_an_incomplete_shard_is_named(tmp_path):
    shard = sorted(write_checkpoint("wan22-tiny", tmp_path).glob("diffusion_pytorch_model*.safetensors"))[-1]
    shard.write_bytes(shard.read_bytes()[:-100])
    message = refusal("info", tmp_path)
    assert shard.name in message and "100 bytes are missing" in message
    shard.unlink()
    assert shard.name in refusal("info", tmp_path)
    shard.symlink_to("gone")
    message = refusal("info", tmp_path)
    assert shard.name in message and "link" in message

"""The precision int8 on trained networks' tensors, and with LoRAs, packing, offloading, ranks and `rillet compare`."""

import json
import shlex
import subprocess

import numpy as np
import pytest
import rillet
import torch
from safetensors.numpy import load_file
from safetensors.torch import save_file
from support import BUILD, CHECKPOINTS, GOLDEN, run

WAN, BAGEL = CHECKPOINTS / "longlive2-tiny-4heads", GOLDEN / "bagel/checkpoints/tiny"


def latents(folder, *flags, model=WAN):
    out = folder / "video.safetensors"
    run(BUILD / "rillet", "video", "-m", model, "-p", "a", "--size=64x64", "--frames=5", "--device=cpu", "-o", out, *flags)
    return load_file(out)["latents"]


def error(found, expected):
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    path, random = tmp_path_factory.mktemp("lora") / "style.safetensors", torch.Generator().manual_seed(0)
    factors = {"lora_A": torch.randn(2, 512, generator=random) / 4, "lora_B": torch.randn(512, 2, generator=random) / 4}
    save_file({f"blocks.0.self_attn.v.{key}.weight": factor for key, factor in factors.items()}, path)
    return path


def test_a_lora_is_merged_before_the_rotation(tmp_path, lora):
    merged = latents(tmp_path, "--precision=bf16", "--lora", lora)
    assert error(latents(tmp_path, "--precision=int8", "--lora", lora), merged) < 0.04 < error(latents(tmp_path), merged) / 3


def test_a_pack_and_offloaded_layers_give_the_same_bits(tmp_path, lora):
    flags = ["--precision=int8", "--lora", lora]
    expected = latents(tmp_path, *flags)
    assert np.array_equal(latents(tmp_path, *flags, "--set=stream_layers=true"), expected)
    run(BUILD / "rillet", "pack", WAN, "-o", tmp_path / "packed", "--device=cpu", *flags)
    assert np.array_equal(latents(tmp_path, model=tmp_path / "packed"), expected)
    stored = [load_keys(path) for path in (tmp_path / "packed").glob("*.safetensors")]
    assert any(name.startswith("packed/int8-128") for names in stored for name in names)


def load_keys(path):
    with path.open("rb") as file:
        return list(json.loads(file.read(int.from_bytes(file.read(8), "little"))))


def test_ranks_agree_with_one(tmp_path):
    assert error(latents(tmp_path, "--precision=int8", "--ranks=2"), latents(tmp_path, "--precision=int8")) < 0.02

    def image(*flags):
        out = tmp_path / "image.safetensors"
        run(BUILD / "rillet", "image", "-m", BAGEL, "-p", "a", "--size=64x64", "--steps=3", "--device=cpu", "-o", out, *flags)
        return load_file(out)["latents"]

    assert 0.002 < error(image("--precision=int8", "--ranks=2", "--set=tensor_ranks=2"), image("--precision=bf16")) < 0.05


def test_the_text_encoder_takes_half_of_its_memory(built_library):
    def encoder(precision):
        model = rillet.load(WAN, device="cpu", precision=precision, stream_text_encoder=False, parts=["text_encoder"])
        return model.describe()["parts"]["text_encoder"]["bytes"], model.run("encode_text", prompt="a red fox")["embeds"]

    (wide_bytes, wide), (narrow_bytes, narrow) = encoder("bf16"), encoder("int8")
    assert narrow_bytes < 0.6 * wide_bytes and 0.002 < error(narrow, wide) < 0.04


def test_a_nan_is_not_rounded_away(built_library):
    model = rillet.load(BAGEL, device="cpu", precision="int8")
    # The weights are finite, and their products are not.
    weight = np.full((512, 512), 1e38, np.float32)
    damaged = model.derive(tensors={"language_model.model.layers.0.self_attn.o_proj.weight": weight})
    with pytest.raises(rillet.NotFiniteError):
        damaged.sampler("text", prompt="a " * 20).step()


@pytest.mark.parametrize(("model", "flags"), [(WAN, ["--size=64x64"]), (BAGEL, ["--task=image", "--size=128x128"])])
def test_compare_lists_each_layer_and_its_option_keeps_the_worst(model, flags):
    command = [BUILD / "rillet", "compare", "-m", model, "--device=cpu", "--first-steps=1", *flags]
    int8, fp8 = (json.loads(run(*command, f"--precision={name}", "--json"))["layer_errors"] for name in ("int8", "fp8"))
    assert int8.keys() == fp8.keys() and len(int8) >= 12
    assert all(0.003 < int8[layer] < 0.55 * fp8[layer] for layer in int8), (int8, fp8)

    lines = run(*command, "--precision=int8", "--keep=2").decode().splitlines()
    worst = sorted(int8, key=int8.get, reverse=True)
    assert [line.split()[1] for line in lines[1 : len(int8) + 1]] == worst
    rest = json.loads(run(*command, "--precision=int8", "--json", *shlex.split(lines[-1].split(": ")[1])))["layer_errors"]
    assert rest == {layer: int8[layer] for layer in worst[2:]}


def test_compare_needs_8_bits_and_a_misspelt_layer_gets_a_warning(built_library):
    result = subprocess.run([BUILD / "rillet", "compare", "-m", WAN, "--device=cpu"], capture_output=True, text=True)
    assert result.returncode == 1 and "give --precision fp8 or int8" in result.stderr
    model = rillet.load(WAN, device="cpu", precision="int8", parts=[], bf16_layers=["blocks.0", "block.1"])
    [warning] = [warning for warning in model.describe()["warnings"] if "bf16_layers" in warning]
    assert warning.startswith("`block.1`")


def test_a_pack_loads_on_tensor_ranks_that_do_not_divide_the_rotated_blocks(tmp_path):
    run(BUILD / "rillet", "pack", BAGEL, "-o", tmp_path / "packed", "--device=cpu", "--precision=int8")

    def image(*flags):
        out, request = tmp_path / "image.safetensors", ["-p", "a", "--size=64x64", "--steps=3", "--device=cpu"]
        run(BUILD / "rillet", "image", "-m", tmp_path / "packed", *request, "-o", out, *flags)
        return load_file(out)["latents"]

    assert error(image("--ranks=4", "--set=tensor_ranks=4"), image()) < 0.04


def test_a_model_that_compares_layers_derives_no_other(built_library):
    with pytest.raises(rillet.UnsupportedError, match="compare_layers"):
        rillet.load(BAGEL, device="cpu", precision="int8", compare_layers=True).derive(lora=[])

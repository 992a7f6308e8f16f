"""Weights as other tools store them give what the same values give in a plain file."""

import functools
import json
import os
import shutil

import gguf
import numpy as np
import pytest
import rillet
import torch
from safetensors.torch import load_file, save_file
from support import wan_velocity, write_checkpoint, write_gguf

pytestmark = pytest.mark.usefixtures("built_library")

Kind = gguf.GGMLQuantizationType
ENCODER = "models_t5_umt5-xxl-enc-bf16.pth"
# Where a block's factors are, as f16.
K_FACTORS = {Kind.Q2_K: [80, 82], Kind.Q3_K: [108], Kind.Q4_K: [0, 2], Kind.Q5_K: [0, 2], Kind.Q6_K: [208]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint("longlive2-tiny", tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def network(folder):
    return {name.removeprefix("model."): tensor for name, tensor in torch.load(folder / "model_bf16.pt")["generator"].items()}


def load(folder, **options):
    return rillet.load(folder, device="cpu", **{"parts": ["network"], **options})


def assert_gives(folder, file, values, tolerance=1e-5):
    plain = file.with_name("plain.safetensors")
    save_file(values, plain)
    got, expected = (wan_velocity(load(folder, weights=str(path))) for path in (file, plain))
    assert np.linalg.norm(got - expected) <= tolerance * np.linalg.norm(expected)


def is_linear(name, tensor):
    return name.startswith("blocks.") and tensor.ndim == 2


@pytest.mark.parametrize(
    ("scale_name", "dtype", "block", "scale_shape"),
    [
        ("scale_weight", torch.float8_e4m3fn, None, ()),
        ("scale_weight", torch.float8_e5m2, None, (1,)),
        ("weight_scale", torch.float8_e4m3fn, (1, None), (-1,)),
        ("weight_scale", torch.float8_e4m3fn, (1, None), (-1, 1)),
        ("weight_scale_inv", torch.float8_e4m3fn, (128, 128), None),
    ],
)
def test_fp8_scales_are_applied(folder, network, tmp_path, scale_name, dtype, block, scale_shape):
    stored, values = {**network, "scaled_fp8": torch.zeros(2).to(dtype)}, dict(network)
    for name, weight in network.items():
        if is_linear(name, weight):
            height, width = (side or whole for side, whole in zip(block or (None, None), weight.shape, strict=True))
            blocks = weight.float().unflatten(1, (-1, width)).unflatten(0, (-1, height))
            scale = blocks.abs().amax((1, 3), keepdim=True) / 400
            stored[name] = (blocks / scale).to(dtype).reshape(weight.shape)
            values[name] = (stored[name].float().view(blocks.shape) * scale).reshape(weight.shape)
            scales = scale[:, 0, :, 0]
            stored[name.removesuffix("weight") + scale_name] = scales if scale_shape is None else scales.reshape(scale_shape)
    save_file(stored, tmp_path / "fp8.safetensors")
    assert_gives(folder, tmp_path / "fp8.safetensors", values)

    del stored[f"blocks.1.ffn.0.{scale_name}"]
    save_file(stored, tmp_path / "unscaled.safetensors")
    with pytest.raises(rillet.BadFileError, match=r"`blocks\.1\.ffn\.0\.weight` is in FP8, and lacks"):
        load(folder, weights=str(tmp_path / "unscaled.safetensors"))


INT8 = {"format": "int8_tensorwise"}
ROTATED = INT8 | {"convrot": True}
LAYER = "blocks.0.ffn.0"


def as_bytes(description):
    return torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)


def rotated(weight, group):
    """ConvRot as a dense product. Its matrix is its own inverse."""
    if group is None:
        return weight
    matrix = functools.reduce(torch.kron, [0.5 - torch.eye(4).flip(0)] * (group.bit_length() // 2))
    return (weight.unflatten(1, (-1, group)) @ matrix).flatten(1)


def in_int8(state, description, group=None, scale_shape=(-1, 1), is_quantized=is_linear):
    """The tensors of ComfyUI's INT8 file, and the floats that they stand for."""
    stored, values = dict(state), dict(state)
    for name, weight in state.items():
        if is_quantized(name, weight):
            weight = rotated(weight.float(), group)
            scale = (weight.abs().amax(1, keepdim=True) if scale_shape else weight.abs().max()) / 127
            stored[name], stored[f"{name}_scale"] = (weight / scale).round().to(torch.int8), scale.reshape(scale_shape)
            stored[name.removesuffix("weight") + "comfy_quant"] = as_bytes(description)
            values[name] = rotated(stored[name] * scale, group)
    return stored, values


@pytest.mark.parametrize(
    ("description", "group", "scale_shape"),
    [
        (INT8, None, ()),
        (INT8 | {"convrot": False, "convrot_groupsize": 256, "full_precision_matrix_mult": True}, None, (-1,)),
        (ROTATED, 256, (-1, 1)),
        (ROTATED | {"convrot_groupsize": 4, "per_row": True, "orig_dtype": "torch.bfloat16"}, 4, (-1, 1)),
        (INT8 | {"params": {"convrot": True, "convrot_groupsize": 64}}, 64, (-1, 1)),
    ],
)
def test_comfyui_int8_is_scaled_and_rotated_back(folder, network, tmp_path, description, group, scale_shape):
    stored, values = in_int8(network, description, group, scale_shape)
    save_file(stored, tmp_path / "int8.safetensors")
    assert_gives(folder, tmp_path / "int8.safetensors", values)


@pytest.mark.parametrize(("prefix", "shards"), [("", 1), ("model.diffusion_model.", 1), ("", 2)])
def test_a_header_may_describe_the_int8_layers(folder, network, tmp_path, prefix, shards):
    stored, values = in_int8(network, ROTATED, 256)
    layers = {name.removesuffix(".comfy_quant"): ROTATED for name in stored if name.endswith(".comfy_quant")}
    header = {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": layers})}
    tensors = [(prefix + name, tensor) for name, tensor in stored.items() if not name.endswith(".comfy_quant")]
    for index in range(shards):
        path = tmp_path / (f"wan-0000{index + 1}-of-00002.safetensors" if shards > 1 else "wan.safetensors")
        save_file(dict(tensors[index::shards]), path, None if index else header)
    assert_gives(folder, path, values)


@pytest.mark.parametrize(
    ("description", "block"),
    [
        ({"format": "float8_e4m3fn", "full_precision_matrix_mult": True}, None),
        ({"format": "float8_e4m3fn_blockwise", "group_size": 64}, 64),
    ],
)
def test_comfyui_fp8_may_have_a_description(folder, network, tmp_path, description, block):
    weight = (network[f"{LAYER}.weight"] * 4).to(torch.float8_e4m3fn)
    scale = torch.full([side // block for side in weight.shape] if block else [], 0.25)
    layer = {f"{LAYER}.weight": weight, f"{LAYER}.weight_scale": scale, f"{LAYER}.comfy_quant": as_bytes(description)}
    save_file(network | layer, tmp_path / "fp8.safetensors")
    assert_gives(folder, tmp_path / "fp8.safetensors", network | {f"{LAYER}.weight": weight.float() / 4})


def test_a_rotated_weight_takes_a_lora_and_packs(folder, network, tmp_path):
    for name, state in zip(["int8", "plain"], in_int8(network, ROTATED, 256), strict=True):
        save_file(state, tmp_path / f"{name}.safetensors")
    factors = {"A": torch.linspace(-1, 1, 256)[None], "B": torch.linspace(-0.1, 0.1, 256)[:, None]}
    save_file({f"blocks.0.self_attn.v.lora_{half}.weight": factors[half] for half in factors}, tmp_path / "lora.safetensors")
    int8, plain = (
        {"weights": str(tmp_path / f"{name}.safetensors"), "lora": [{"file": str(tmp_path / "lora.safetensors")}]}
        for name in ("int8", "plain")
    )
    rillet.Runtime(device="cpu").pack(folder, tmp_path / "packed", **int8)
    expected = wan_velocity(load(folder, **plain))
    for model in load(folder, **int8), load(tmp_path / "packed"):
        assert np.linalg.norm(wan_velocity(model) - expected) <= 1e-5 * np.linalg.norm(expected)


def test_a_rotated_embedding_is_read_by_rows(folder, tmp_path):
    states = in_int8(
        torch.load(folder / ENCODER),
        ROTATED | {"convrot_groupsize": 16},
        16,
        is_quantized=lambda name, tensor: tensor.ndim == 2 and tensor.shape[1] % 16 == 0,
    )
    assert states[0]["token_embedding.weight"].dtype == torch.int8
    embeds = []
    for name, state in zip(["int8", "plain"], states, strict=True):
        save_file(state, tmp_path / f"{name}.safetensors")
        model = load(folder, parts=[], text_encoder_file=str(tmp_path / f"{name}.safetensors"))
        embeds.append(model.run("encode_text", prompt="A red fox.")["embeds"])
    assert np.linalg.norm(embeds[0] - embeds[1]) <= 1e-5 * np.linalg.norm(embeds[1])


def test_the_rotation_is_part_of_a_models_identity(folder, network, tmp_path):
    stored, models = in_int8(network, ROTATED, 256)[0], []
    for index, description in enumerate(
        [ROTATED, ROTATED | {"convrot_groupsize": 256}, ROTATED | {"convrot_groupsize": 64}, INT8]
    ):
        save_file(stored | {f"{LAYER}.comfy_quant": as_bytes(description)}, tmp_path / f"{index}.safetensors")
        models.append(load(folder, weights=str(tmp_path / f"{index}.safetensors"), preset="longlive2"))
    first, same, *others = models
    saved = first.sampler(prompt_embeds=np.ones((3, 128), np.float32), width=32, height=32).to_bytes()
    same.load_sampler(saved)
    for other in others:
        with pytest.raises(rillet.InvalidArgumentError, match=r"another model.*network"):
            other.load_sampler(saved)


@pytest.mark.parametrize(
    ("changes", "header", "cause"),
    [
        ({"comfy_quant": as_bytes({"format": "convrot_w4a4"})}, None, "the format `convrot_w4a4`"),
        ({"comfy_quant": as_bytes({"convrot": True})}, None, "names no `format`"),
        ({"comfy_quant": as_bytes(ROTATED | {"signs": 7})}, None, "the key `signs`"),
        ({"comfy_quant": as_bytes(INT8 | {"params": {"quarot": True}})}, None, "the key `quarot`"),
        ({"comfy_quant": as_bytes(INT8 | {"params": "convrot"})}, None, "the key `params`"),
        ({"comfy_quant": as_bytes({"format": "float8_e4m3fn", "convrot": True})}, None, "the key `convrot`"),
        ({"comfy_quant": as_bytes({"format": "float8_e4m3fn"})}, None, "no factors of FP8"),
        ({"comfy_quant": as_bytes({"format": "float8_e4m3fn_blockwise", "group_size": 96})}, None, "`group_size`, 96"),
        ({"comfy_quant": as_bytes(INT8 | {"convrot": "yes"})}, None, "not true or false"),
        ({"comfy_quant": as_bytes(ROTATED | {"convrot_groupsize": 128})}, None, "is 128.*power of 4"),
        ({"comfy_quant": as_bytes(ROTATED | {"convrot_groupsize": -4})}, None, "not a size"),
        ({"comfy_quant": as_bytes(ROTATED | {"convrot_groupsize": 4**31})}, None, "columns fill groups"),
        ({"comfy_quant": as_bytes(ROTATED)[:-1]}, None, "not JSON"),
        ({"comfy_quant": torch.ones(4)}, None, "not a tensor of bytes"),
        ({"comfy_quant": None}, None, "says whether it is rotated"),
        ({"weight_scale": None}, None, "lacks its `weight_scale`"),
        ({"weight_scale": torch.ones(1, 256)}, None, "one for each row"),
        ({"weight": torch.ones(4, 256)}, None, "described as INT8"),
        ({"pre_quant_scale": torch.ones(256)}, None, "AWQ-smoothed"),
        ({}, {"layers": {LAYER: INT8}}, "disagree"),
        ({}, {"layers": {LAYER: "mxfp8"}}, "the format `mxfp8`"),
        ({}, {"layers": []}, "`_quantization_metadata` in its header is damaged"),
    ],
)
def test_a_comfyui_layer_that_is_not_understood_is_refused(folder, network, tmp_path, changes, header, cause):
    stored = in_int8(network, ROTATED, 256)[0] | {f"{LAYER}.{name}": tensor for name, tensor in changes.items()}
    stored = {name: tensor for name, tensor in stored.items() if tensor is not None}
    save_file(stored, tmp_path / "other.safetensors", header and {"_quantization_metadata": json.dumps(header)})
    with pytest.raises((rillet.UnsupportedError, rillet.BadFileError), match=f"other.safetensors.*{cause}"):
        load(folder, weights=str(tmp_path / "other.safetensors"))


def quantized(weight, kind, random):
    if kind not in K_FACTORS:
        return gguf.quantize(weight.float().numpy(), kind)
    # The package writes no K-quants, but any bytes with finite factors are one.
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (weight.numel() // elements, size), np.uint8)
    for place in K_FACTORS[kind]:
        blocks[:, place : place + 2] = random.uniform(2e-5, 1e-4, (len(blocks), 1)).astype(np.float16).view(np.uint8)
    return blocks.reshape(len(weight), -1)


@pytest.mark.parametrize("kind", [Kind.F16, Kind.BF16, Kind.Q8_0, Kind.Q4_0, Kind.Q4_1, Kind.Q5_0, Kind.Q5_1, *K_FACTORS])
def test_a_gguf_network_is_what_the_gguf_package_reads(folder, network, tmp_path, kind):
    random = np.random.default_rng(0)
    coded = {name: (quantized(tensor, kind, random), kind) for name, tensor in network.items() if is_linear(name, tensor)}
    write_gguf(tmp_path / "wan.gguf", {name: (tensor.float().numpy(), None) for name, tensor in network.items()} | coded)
    values = {name: torch.from_numpy(gguf.dequantize(data, kind).copy()) for name, (data, _) in coded.items()}
    assert_gives(folder, tmp_path / "wan.gguf", network | values)


def test_a_gguf_encoder_has_the_names_that_llama_cpp_gives(tmp_path):
    folder = write_checkpoint("wan22-tiny-diffusers", tmp_path / "model")
    state = {name: tensor for shard in folder.glob("text_encoder/*.safetensors") for name, tensor in load_file(shard).items()}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5ENCODER, 2)
    tensors = {names.get_name(name, try_suffixes=[".weight"]): tensor.float().numpy() for name, tensor in state.items()}
    kinds = {name: Kind.Q8_0 if values.shape[-1] % 32 == 0 and values.ndim == 2 else Kind.F32 for name, values in tensors.items()}
    write_gguf(tmp_path / "t5.gguf", {name: (gguf.quantize(tensors[name], kind), kind) for name, kind in kinds.items()})
    got, expected = (
        load(folder, parts=[], text_encoder_file=file).run("encode_text", prompt="A red fox.")["embeds"]
        for file in (str(tmp_path / "t5.gguf"), None)
    )
    assert 0 < np.linalg.norm(got - expected) < 0.03 * np.linalg.norm(expected)


def test_a_comfyui_folder_gives_the_same_video(folder, network, tmp_path):
    files = {
        "diffusion_models/wan2.2_ti2v_5B_fp16": {f"model.diffusion_model.{name}": tensor for name, tensor in network.items()},
        "text_encoders/umt5_xxl_fp16": torch.load(folder / ENCODER) | {"spiece_model": torch.zeros(9, dtype=torch.uint8)},
        "vae/wan2.2_vae": torch.load(folder / "Wan2.2_VAE.pth"),
    }
    for name, state in files.items():
        (tmp_path / name).parent.mkdir()
        save_file(state, tmp_path / f"{name}.safetensors")
    for file in "config.json", "google/umt5-xxl/tokenizer.json":
        shutil.copy(folder / file, tmp_path)
    got, expected = (next(load(path, preset="longlive2").stream("A fox.", width=32, height=32)) for path in (tmp_path, folder))
    assert np.array_equal(got, expected)


def test_shards_are_found_by_their_names(folder, network, tmp_path):
    paths = [tmp_path / f"wan-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
    for index, path in enumerate(paths):
        save_file(dict(list(network.items())[index::3]), path)
    paths[0].rename(tmp_path / "blob")
    paths[0].symlink_to("blob")
    assert_gives(folder, paths[1], network, 0)
    for lost, cause in (paths[2], "00003-of-00003"), (tmp_path / "blob", "00001-of-00003.safetensors is a link"):
        lost.unlink()
        with pytest.raises(rillet.NotFoundError, match=cause):
            load(folder, weights=str(paths[1]))


@pytest.mark.parametrize(
    ("mark", "format"),
    [("weight.absmax", "NF4"), ("weight_scale_2", "NVFP4"), ("quantized_weight_values", "NVFP4"), ("qweight", "GPTQ")],
)
def test_other_quantisations_are_named(folder, network, tmp_path, mark, format):
    save_file(network | {f"blocks.0.ffn.0.{mark}": torch.ones(4)}, tmp_path / "other.safetensors")
    with pytest.raises(rillet.UnsupportedError, match=f"other.safetensors.*{format}.*use a file in BF16"):
        load(folder, weights=str(tmp_path / "other.safetensors"))


def test_a_file_that_changes_in_use_gives_the_old_result_or_an_error(folder, network, tmp_path):
    path, other = tmp_path / "wan.safetensors", tmp_path / "other.safetensors"
    expected = wan_velocity(load(folder))
    save_file({name: -tensor for name, tensor in network.items()}, other)
    for change, is_noticed in [
        (lambda: os.truncate(path, 4096), True),
        (lambda: shutil.copyfile(other, path), True),
        (path.unlink, False),
        (lambda: other.rename(path), False),
    ]:
        save_file(network, path)
        os.utime(path, (0, 0))
        loaded, unread = load(folder, weights=str(path)), load(folder, weights=str(path), parts=[])
        change()
        assert np.array_equal(wan_velocity(loaded), expected)
        if is_noticed:
            with pytest.raises(rillet.BadFileError, match=r"wan\.safetensors.*has changed since it was opened"):
                wan_velocity(unread)
        else:
            assert np.array_equal(wan_velocity(unread), expected)

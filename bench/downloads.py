"""LongLive 2.0 as its users have it: real files of the released names and sizes, with made-up weights and vocabulary."""

import json
import random
import shutil
import string
import struct
from pathlib import Path
from typing import Any

import torch
from baseline import recipe
from baseline.recipe import Weights
from safetensors.torch import save_file

RECIPE = Path(__file__).parent.parent / "bench/recipes/full-longlive2-5b"
NETWORK, ENCODER, VAE = "model_bf16.pt", "models_t5_umt5-xxl-enc-bf16.pth", "Wan2.2_VAE.pth"
TOKENIZER = "google/umt5-xxl/tokenizer.json"
PIECES = 256_000
# ComfyUI's encoder has the tensor names of `transformers`.
TRANSFORMERS_NAMES = {
    "blocks.": "encoder.block.",
    ".norm1.": ".layer.0.layer_norm.",
    ".norm2.": ".layer.1.layer_norm.",
    ".attn.": ".layer.0.SelfAttention.",
    ".pos_embedding.embedding.": ".layer.0.SelfAttention.relative_attention_bias.",
    ".ffn.gate.0.": ".layer.1.DenseReluDense.wi_0.",
    ".ffn.fc1.": ".layer.1.DenseReluDense.wi_1.",
    ".ffn.fc2.": ".layer.1.DenseReluDense.wo.",
    "token_embedding.": "shared.",
}


def tensors(file: str) -> Weights:
    book = json.loads((RECIPE / "recipe.json").read_text())
    rows = next(entry["tensors"] for entry in book["weights"] if entry["path"] == file)
    types = {"BF16": torch.bfloat16, "F32": torch.float32}
    return {row[0]: recipe.values(book["salt"], row, "cuda").to(types[row[1]]) for row in rows}


def tokenizer() -> dict[str, Any]:
    """The recipe's, grown to umT5's size, since building a tokenizer is part of a start."""
    document: dict[str, Any] = json.loads((RECIPE / "files" / TOKENIZER).read_text())
    scores, draw = dict(document["model"]["vocab"]), random.Random(0)
    while len(scores) < PIECES:
        word = "".join(draw.choices(string.ascii_lowercase, k=draw.randint(3, 8)))
        scores.setdefault(draw.choice(["", "▁"]) + word, -13.0)
    document["model"]["vocab"] = list(scores.items())
    return document


def spiece_model() -> torch.Tensor:
    """The pieces as SentencePiece's protocol buffer. The first four are three control tokens and the unknown one."""
    message = bytearray()
    for number, (piece, score) in enumerate(tokenizer()["model"]["vocab"]):
        text, kind = piece.encode(), [3, 3, 3, 2, 1][min(number, 4)]
        fields = bytes([0x0A, len(text)]) + text + struct.pack("<BfBB", 0x15, score, 0x18, kind)
        message += bytes([0x0A, len(fields)]) + fields
    return torch.frombuffer(message, dtype=torch.uint8)


def write_publishers(folder: Path) -> list[str]:
    """Gives the flags that name the model."""
    wan, network = folder / "Wan2.2-TI2V-5B", folder / "LongLive-2.0-5B" / NETWORK
    shutil.copytree(RECIPE / "files", wan)
    network.parent.mkdir()
    (wan / TOKENIZER).write_text(json.dumps(tokenizer(), indent=2))
    torch.save({"generator": tensors(NETWORK)}, network)
    for file in ENCODER, VAE:
        torch.save(tensors(file), wan / file)
    return ["-m", str(wan), "--weights", str(network)]


def comfyui_encoder(scaled_fp8: bool) -> Weights:
    state = {"spiece_model": spiece_model()}
    for name, tensor in tensors(ENCODER).items():
        is_linear = ".attn." in name or ".ffn." in name
        name = "encoder.final_layer_norm.weight" if name == "norm.weight" else name
        for old, new in TRANSFORMERS_NAMES.items():
            name = name.replace(old, new)
        if scaled_fp8 and is_linear:
            scale = tensor.abs().max().float() / 448
            state |= {name: (tensor / scale).to(torch.float8_e4m3fn), name.removesuffix("weight") + "scale_weight": scale}
        else:
            state[name] = tensor.half()
    return state | ({"scaled_fp8": torch.zeros(2).to(torch.float8_e4m3fn)} if scaled_fp8 else {})


def write_comfyui(folder: Path, scaled_fp8: bool) -> list[str]:
    network = folder / "diffusion_models/LongLive-2.0-5B_bf16.safetensors"
    encoder = folder / f"text_encoders/umt5_xxl_{'fp8_e4m3fn_scaled' if scaled_fp8 else 'fp16'}.safetensors"
    vae = folder / "vae/wan2.2_vae.safetensors"
    for path in network, encoder, vae:
        path.parent.mkdir()
    save_file({name.removeprefix("model."): tensor for name, tensor in tensors(NETWORK).items()}, network)
    save_file(comfyui_encoder(scaled_fp8), encoder)
    save_file({name: tensor.half() for name, tensor in tensors(VAE).items()}, vae)
    return ["-m", str(network)]

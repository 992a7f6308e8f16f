"""Writes trained parts in the layout of a LongLive release, with Wan's tensor names."""

import json
import re
from pathlib import Path

import torch
from autoencoder import Autoencoder
from network import BLOCK, FFN_WIDTH, FREQUENCIES, HEAD_SIZE, HEADS, LAYERS, TEXT_LENGTH, Network
from scenes import LATENT_CHANNELS, SIDE
from torch import Tensor

NETWORK_NAMES = {
    r"condition_embedder\.(text|time)_embedder\.linear_1": r"\1_embedding.0",
    r"condition_embedder\.(text|time)_embedder\.linear_2": r"\1_embedding.2",
    r"condition_embedder\.time_proj": "time_projection.1",
    r"^scale_shift_table": "head.modulation",
    r"scale_shift_table": "modulation",
    r"proj_out": "head.head",
    r"attn1": "self_attn",
    r"attn2": "cross_attn",
    r"to_out\.0": "o",
    r"to_([qkv])": r"\1",
    r"norm2": "norm3",
    r"net\.0\.proj": "0",
    r"net\.2": "2",
    r"^": "model.",
}
TEXT_NAMES = {
    r"shared": "token_embedding",
    r"encoder\.final_layer_norm": "norm",
    r"encoder\.block\.(\d+)\.layer": r"blocks.\1",
    r"0\.layer_norm": "norm1",
    r"1\.layer_norm": "norm2",
    r"0\.SelfAttention\.relative_attention_bias": "pos_embedding.embedding",
    r"0\.SelfAttention": "attn",
    r"1\.DenseReluDense\.wi_0": "ffn.gate.0",
    r"1\.DenseReluDense\.wi_1": "ffn.fc1",
    r"1\.DenseReluDense\.wo": "ffn.fc2",
}
VAE_NAMES = {
    r"\.norm1": ".residual.0",
    r"\.conv1": ".residual.2",
    r"\.norm2": ".residual.3",
    r"\.conv2": ".residual.6",
    r"conv_shortcut": "shortcut",
    r"^quant_conv": "conv1",
    r"^post_quant_conv": "conv2",
    r"conv_in": "conv1",
    r"norm_out": "head.0",
    r"conv_out": "head.2",
    r"mid_block\.resnets\.0": "middle.0",
    r"mid_block\.attentions\.0": "middle.1",
    r"mid_block\.resnets\.1": "middle.2",
    r"downsampler": "resnets.2",
    r"upsampler": "resnets.3",
    r"(up|down)_blocks\.(\d)\.resnets": r"\1samples.\2.\1samples",
}
CONFIG = {
    "_class_name": "WanModel",
    "dim": HEADS * HEAD_SIZE,
    "ffn_dim": FFN_WIDTH,
    "num_heads": HEADS,
    "num_layers": LAYERS,
    "in_dim": LATENT_CHANNELS,
    "out_dim": LATENT_CHANNELS,
    "freq_dim": FREQUENCIES,
    "text_len": TEXT_LENGTH,
    "eps": 1e-6,
    "latents_mean": [0] * LATENT_CHANNELS,
    "latents_std": [1] * LATENT_CHANNELS,
}
SETTINGS = f"""\
model_kwargs:
  timestep_shift: 1
  num_frame_per_block: {BLOCK}
  local_attn_size: {2 * BLOCK}
data:
  image_or_video_shape: [1, 16, {LATENT_CHANNELS}, {SIDE // 16}, {SIDE // 16}]
inference:
  sampling_steps: 4
  sink_size: 0
  # The model was not trained on shots.
  scene_cut_prefix: ""
  # With more noise than this, the model leaves an input video's path for its own.
  strength: 0.3
"""


def renamed(tensors: dict[str, Tensor], rules: dict[str, str]) -> dict[str, Tensor]:
    """In bf16, as views of one storage, which saves a record in the archive for each."""
    for pattern, replacement in rules.items():
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    storage = torch.cat([tensor.flatten() for tensor in tensors.values()]).to("cpu", torch.bfloat16)
    views = torch.split(storage, [tensor.numel() for tensor in tensors.values()])
    return {name: view.view(tensor.shape) for (name, tensor), view in zip(tensors.items(), views, strict=True)}


def write_autoencoder(autoencoder: Autoencoder, folder: Path) -> None:
    torch.save(renamed(autoencoder.tensors(), VAE_NAMES), folder / "Wan2.2_VAE.pth")


def write_network(network: Network, folder: Path) -> None:
    torch.save({"generator": renamed(network.transformer.state_dict(), NETWORK_NAMES)}, folder / "model_bf16.pt")
    text = {name: tensor for name, tensor in network.text_encoder.state_dict().items() if "embed_tokens" not in name}
    torch.save(renamed(text, TEXT_NAMES), folder / "models_t5_umt5-xxl-enc-bf16.pth")
    (folder / "google/umt5-xxl").mkdir(parents=True, exist_ok=True)
    network.tokenizer.save(str(folder / "google/umt5-xxl/tokenizer.json"), pretty=False)
    (folder / "config.json").write_text(json.dumps(CONFIG) + "\n")
    (folder / "rillet.yaml").write_text(SETTINGS)

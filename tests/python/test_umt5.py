"""The text encoder against `transformers`, on trained weights. Flan-T5 is umT5 with one bias table for all layers."""

import shutil

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file
from support import relative_error, replay
from tokenizers import Tokenizer
from transformers import T5EncoderModel

MODEL = "google/flan-t5-small"
PROMPTS = [
    "A red fox runs through fresh snow at dawn.",
    "Café, naïve résumé: 12.5% of 1,024!",
    "",
    # Long enough to reach the last bucket of distances.
    " ".join(f"Tram number {number} climbs through a busy market in the rain." for number in range(15)),
]


def test_matches_transformers(tmp_path):
    try:
        tokenizer = hf_hub_download(MODEL, "tokenizer.json")
        encoder = T5EncoderModel.from_pretrained(MODEL).eval()
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")
    state = {name: tensor.clone() for name, tensor in encoder.state_dict().items()}
    table = "encoder.block.{}.layer.0.SelfAttention.relative_attention_bias.weight"
    state |= {table.format(layer): state[table.format(0)].clone() for layer in range(encoder.config.num_layers)}
    (tmp_path / "text_encoder").mkdir()
    save_file(state, tmp_path / "text_encoder/model.safetensors")
    shutil.copyfile(tokenizer, tmp_path / "tokenizer.json")

    outputs = replay(tmp_path, "text_encode", {"prompts": PROMPTS}, {})
    for index, prompt in enumerate(PROMPTS):
        ids = Tokenizer.from_file(tokenizer).encode(prompt).ids
        assert outputs[f"ids.{index}"].tolist() == ids
        with torch.inference_mode():
            error = relative_error(outputs[f"embeds.{index}"], encoder(torch.tensor([ids])).last_hidden_state[0])
        print(f"{len(ids)} tokens: {error:.1e}")
        assert error < 1e-5

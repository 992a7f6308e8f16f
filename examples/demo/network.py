"""A small Wan network and its text encoder, taught to make a block from the block before it."""

from typing import Any

import torch
from diffusers.models.transformers.transformer_wan import WanTransformer3DModel
from scenes import LATENT_CHANNELS, PROMPTS, SIDE, draw, follow, latents_of, random_prompts
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from torch import Tensor, nn
from torch.nn import functional
from transformers import UMT5Config, UMT5EncoderModel

BLOCK = 2
HEADS, HEAD_SIZE, FFN_WIDTH, LAYERS, FREQUENCIES = 5, 32, 320, 4, 32
TEXT_WIDTH, TEXT_LENGTH = 32, 8
# A training clip is this many blocks, each of which but the first is denoised after the clean one before it.
CLIP_BLOCKS = 4


def make_tokenizer() -> Tokenizer:
    words = sorted({word for prompt in PROMPTS for word in prompt.split()})
    vocabulary = [(token, 0.0) for token in ("<pad>", "</s>", "<s>", "<unk>")] + [(f"▁{word}", -1.0) for word in words]
    tokenizer = Tokenizer(models.Unigram(vocabulary, unk_id=3))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), normalizers.Replace(".", "")])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return tokenizer


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    even, odd = torch.unflatten(heads, -1, (-1, 2)).unbind(-1)
    return heads * cos + torch.stack([-odd, even], -1).flatten(-2) * sin


class WindowAttention:
    """Self-attention for a batch of blocks, in which each also sees the one that a stream would have in its cache."""

    # For each block, its predecessor's place in the batch, or -1.
    previous: Tensor
    # RoPE's tables for a window, whose second half is the block's own.
    tables: tuple[Tensor, Tensor]

    def __call__(self, attention: Any, hidden_states: Tensor, *unused: object) -> Tensor:
        tokens = hidden_states.shape[1]
        queries = attention.norm_q(attention.to_q(hidden_states)).unflatten(2, (HEADS, -1))
        keys = attention.norm_k(attention.to_k(hidden_states)).unflatten(2, (HEADS, -1))
        values = attention.to_v(hidden_states).unflatten(2, (HEADS, -1))
        queries = rotate(queries, *(table[:, tokens:] for table in self.tables))
        keys = rotate(torch.cat([keys[self.previous], keys], 1), *self.tables)
        values = torch.cat([values[self.previous], values], 1)
        visible = (self.previous >= 0)[:, None, None, None] | (torch.arange(2 * tokens) >= tokens)
        mixed = functional.scaled_dot_product_attention(
            queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2), visible
        )
        output: Tensor = attention.to_out[0](mixed.transpose(1, 2).flatten(2))
        return output


def random_blocks(starts: Tensor, blocks: int) -> tuple[Tensor, Tensor]:
    """Prompts [blocks, clips] and latents [blocks, clips, channels, BLOCK, H, W]."""
    prompts = random_prompts(len(starts), blocks)
    latents = latents_of(draw(follow(prompts.repeat_interleave(BLOCK, dim=1), starts).latent_frames()))
    return prompts.T, torch.stack(torch.split(latents, BLOCK, dim=2))


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokenizer = make_tokenizer()
        self.token_ids = torch.tensor([self.tokenizer.encode(prompt).ids for prompt in PROMPTS])
        sizes = {"d_model": TEXT_WIDTH, "d_kv": 16, "num_heads": 2, "d_ff": 64, "num_layers": 1, "dropout_rate": 0.0}
        self.text_encoder = UMT5EncoderModel(UMT5Config.from_dict(sizes | {"vocab_size": self.tokenizer.get_vocab_size()}))
        self.transformer = WanTransformer3DModel(
            num_attention_heads=HEADS,
            attention_head_dim=HEAD_SIZE,
            in_channels=LATENT_CHANNELS,
            out_channels=LATENT_CHANNELS,
            text_dim=TEXT_WIDTH,
            freq_dim=FREQUENCIES,
            ffn_dim=FFN_WIDTH,
            num_layers=LAYERS,
        )
        self.window = WindowAttention()
        self.window.tables = self.transformer.rope(torch.empty(1, LATENT_CHANNELS, 2 * BLOCK, SIDE // 16, SIDE // 16))
        for block in self.transformer.blocks:
            block.attn1.set_processor(self.window)
            # Gates that start near zero would keep attention from learning.
            block.scale_shift_table.data[:, 2::3] += 0.5

    def velocity(self, latents: Tensor, sigmas: Tensor, prompts: Tensor, previous: Tensor) -> Tensor:
        text = self.text_encoder(self.token_ids).last_hidden_state
        text = functional.pad(text, (0, 0, 0, TEXT_LENGTH - text.shape[1]))
        self.window.previous = previous
        velocity: Tensor = self.transformer(latents, 1000 * sigmas, text[prompts]).sample
        return velocity

    def forward(self, clips: int) -> Tensor:
        """The loss on new clips, and on a video's first block, which starts in the middle."""
        prompts, latents = random_blocks(SIDE * torch.rand(clips, 2), CLIP_BLOCKS)
        first_prompts, first_latents = random_blocks(torch.full((clips // 4 + 1, 2), SIDE / 2), 1)
        context, clean = latents[:-1].flatten(0, 1), torch.cat([latents[1:].flatten(0, 1), first_latents[0]])
        cached = len(context)

        # A stream's cache holds the network's own results, so it must learn to see past their faults.
        faults = torch.rand(2, cached, 1, 1, 1, 1)
        context = context * (1.1 - 0.5 * faults[0].square()) + 0.3 * faults[1].square() * torch.randn_like(context)
        sigmas = (1.15 * torch.rand(len(clean)).pow(0.6)).clamp(max=1)
        noise = torch.randn_like(clean)

        places = torch.arange(cached)
        velocity = self.velocity(
            torch.cat([context, torch.lerp(clean, noise, sigmas[:, None, None, None, None])]),
            torch.cat([torch.zeros(cached), sigmas]),
            torch.cat([prompts[:-1].flatten(), prompts[1:].flatten(), first_prompts[0]]),
            torch.cat([(places - clips).clamp(min=-1), places, torch.full((len(clean) - cached,), -1)]),
        )
        return functional.mse_loss(velocity[cached:], noise - clean)

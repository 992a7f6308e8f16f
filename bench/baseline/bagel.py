"""BAGEL's transformer in plain PyTorch: text, and guided denoising of two branches."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .recipe import Weights

MODEL = "language_model.model"
GENERATION = "_moe_gen"
HEAD_SIZE = 128
# The cosines and the sines of RoPE.
Turns = tuple[Tensor, Tensor]


@dataclass
class Context:
    """Each layer's keys and values, as [heads, rows, head size], and the next position."""

    layers: list[tuple[Tensor, Tensor]]
    position: int = 0


class Transformer:
    def __init__(self, weights: Weights, config: dict[str, Any]):
        self.weights, self.config = weights, config
        self.embedding = weights[f"{MODEL}.embed_tokens.weight"]
        self.frequencies = config["rope_theta"] ** -(torch.arange(0, HEAD_SIZE, 2, device=self.embedding.device) / HEAD_SIZE)

    def empty(self) -> Context:
        nothing = self.embedding.new_empty(self.config["num_key_value_heads"], 0, HEAD_SIZE)
        return Context([(nothing, nothing)] * self.config["num_hidden_layers"])

    def linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def norm(self, name: str, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], self.config["rms_norm_eps"])

    def turns(self, positions: Tensor) -> Turns:
        angles = (positions[..., None, None] * self.frequencies).tile(2)
        return angles.cos().to(self.embedding.dtype), angles.sin().to(self.embedding.dtype)

    def project(self, layer: str, expert: str, x: Tensor, turns: Turns) -> list[Tensor]:
        """Queries, keys and values, as [..., rows, heads, head size]."""
        h = self.norm(f"{layer}.input_layernorm{expert}", x)
        q, k, v = (self.linear(f"{layer}.self_attn.{name}_proj{expert}", h).view(*x.shape[:-1], -1, HEAD_SIZE) for name in "qkv")
        q, k = self.norm(f"{layer}.self_attn.q_norm{expert}", q), self.norm(f"{layer}.self_attn.k_norm{expert}", k)
        half = HEAD_SIZE // 2
        return [*(y * turns[0] + torch.cat([-y[..., half:], y[..., :half]], -1) * turns[1] for y in (q, k)), v]

    def finish(self, layer: str, expert: str, x: Tensor, mixed: Tensor) -> Tensor:
        x = x + self.linear(f"{layer}.self_attn.o_proj{expert}", mixed)
        h, mlp = self.norm(f"{layer}.post_attention_layernorm{expert}", x), f"{layer}.mlp{expert}"
        return x + self.linear(f"{mlp}.down_proj", F.silu(self.linear(f"{mlp}.gate_proj", h)) * self.linear(f"{mlp}.up_proj", h))

    def append(self, context: Context, ids: list[int], positions: list[int] | None = None) -> Tensor:
        """Stores a first text or one later token, and gives the last row's logits."""
        x = self.embedding[ids]
        following = torch.arange(len(ids), device=x.device) + context.position
        turns = self.turns(following if positions is None else torch.tensor(positions, device=x.device))
        for index, past in enumerate(context.layers):
            layer = f"{MODEL}.layers.{index}"
            mixed, context.layers[index] = attend(self.project(layer, "", x, turns), past, causal=len(ids) > 1)
            x = self.finish(layer, "", x, mixed)
        context.position += len(ids)
        return self.linear("language_model.lm_head", self.norm(f"{MODEL}.norm", x[-1])).float()

    def position_rows(self, places: Tensor) -> Tensor:
        return self.weights["latent_pos_embed.pos_embed"][places]

    def block_turns(self, contexts: list[Context]) -> dict[str, Turns]:
        """For each expert's rows of a latent block after each context."""
        turns = self.turns(torch.tensor([[context.position] for context in contexts], device=self.embedding.device))
        return {"": turns, GENERATION: turns}

    def velocities(self, contexts: list[Context], marks: list[int], latent: Tensor, places: Tensor, time: float) -> Tensor:
        angles = time * 10000 ** -(torch.arange(128, device=latent.device) / 128)
        features = torch.cat([angles.cos(), angles.sin()]).to(self.embedding.dtype)
        rows = self.linear("vae2llm", latent.to(features.dtype)) + self.position_rows(places)
        rows = rows + self.linear("time_embedder.mlp.2", F.silu(self.linear("time_embedder.mlp.0", features)))
        experts = {"": self.embedding[marks].repeat(len(contexts), 1, 1), GENERATION: rows.repeat(len(contexts), 1, 1)}
        turns = self.block_turns(contexts)
        for index in range(self.config["num_hidden_layers"]):
            layer = f"{MODEL}.layers.{index}"
            projected = (self.project(layer, expert, x, turns[expert]) for expert, x in experts.items())
            heads = [torch.cat(parts, 1) for parts in zip(*projected, strict=True)]
            branches = (attend([x[branch] for x in heads], context.layers[index])[0] for branch, context in enumerate(contexts))
            mixed = dict(zip(experts, torch.stack(list(branches)).tensor_split([2], 1), strict=True))
            experts = {expert: self.finish(layer, expert, x, mixed[expert].contiguous()) for expert, x in experts.items()}
        return self.linear("llm2vae", self.norm(f"{MODEL}.norm{GENERATION}", experts[GENERATION])).float()


def attend(heads: list[Tensor], past: tuple[Tensor, Tensor], causal: bool = False) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    q, k, v = (x.transpose(0, 1) for x in heads)
    k, v = torch.cat([past[0], k], 1), torch.cat([past[1], v], 1)
    mixed = F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=causal, enable_gqa=True)
    return mixed[0].transpose(0, 1).flatten(1), (k, v)


def guide(velocities: Tensor, scale: float) -> Tensor:
    main, no_text = velocities
    guided = no_text + scale * (main - no_text)
    result: Tensor = guided * (main.norm() / (guided.norm() + 1e-8)).clamp(max=1)
    return result

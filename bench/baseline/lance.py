"""Lance's transformer in plain PyTorch: BAGEL's, with multimodal RoPE and a computed position table."""

from typing import Any

import torch
from torch import Tensor

from .bagel import GENERATION, Context, Transformer, Turns
from .recipe import Weights

TABLE_SIDE = 64


def sinusoids(positions: Tensor, width: int) -> Tensor:
    angles = positions[:, None] * 10000 ** -(torch.arange(0, width, 2, device=positions.device) / width)
    return torch.cat([angles.sin(), angles.cos()], 1)


class Lance(Transformer):
    """For one grid of latent tokens: its frames, rows and columns. All that depends on it alone is computed once."""

    def __init__(self, weights: Weights, config: dict[str, Any], grid: tuple[int, int, int]):
        super().__init__(weights, config)
        device, width = self.embedding.device, config["hidden_size"]
        self.frequencies = self.frequencies.bfloat16().float()
        self.axes = torch.arange(3).repeat_interleave(torch.tensor(config["rope_scaling"]["mrope_section"])).to(device)
        coordinates = torch.cartesian_prod(*(torch.arange(side, device=device) for side in grid))
        self.offsets = coordinates * torch.tensor([config["vision_config"]["tokens_per_second"], 1, 1], device=device)
        entries = (coordinates[:, 0] * TABLE_SIDE + coordinates[:, 1]) * TABLE_SIDE + coordinates[:, 2]
        third = width // 6 * 2
        parts = [entries // TABLE_SIDE**2, entries // TABLE_SIDE % TABLE_SIDE, entries % TABLE_SIDE]
        table = [sinusoids(part, size) for part, size in zip(parts, [third, third, width - 2 * third], strict=True)]
        self.table = torch.cat(table, 1).to(self.embedding.dtype)

    def context(self, ids: list[int], positions: list[int], target: int) -> Context:
        """A branch's text, and the position of the latent block that follows it."""
        context = self.empty()
        self.append(context, ids, positions)
        context.position = target
        return context

    def position_rows(self, places: Tensor) -> Tensor:
        return self.table

    def block_turns(self, contexts: list[Context]) -> dict[str, Turns]:
        starts = torch.tensor([[context.position] for context in contexts], device=self.offsets.device)
        angles = ((starts[..., None] + 1 + self.offsets)[..., None, self.axes] * self.frequencies).tile(2)
        return {
            "": self.turns(torch.cat([starts, starts + 2 + self.offsets.max()], 1)),
            GENERATION: (angles.cos().to(self.table.dtype), angles.sin().to(self.table.dtype)),
        }

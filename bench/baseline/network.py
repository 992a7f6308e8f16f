"""The network with a rolling cache, and the UniPC steps of one block."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .recipe import Weights

HEAD, TEXT_LEN, EPSILON = 128, 512, 1e-6


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.float().view(*x.shape[:-1], -1, HEAD // 2, 2))
    return torch.view_as_real(pairs * turns).flatten(-3).to(x.dtype)


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.reshape(1, -1, x.shape[-1] // HEAD, HEAD).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


class Stream:
    """The window and the sink are whole blocks, so a new block takes the place of the one that it evicts."""

    def __init__(self, weights: Weights, prompt: Tensor, size: tuple[int, int], block: int, window: int, sink: int):
        self.weights, self.size, self.block, self.window, self.sink = weights, size, block, window, sink
        self.layers = sum(name.endswith("ffn.0.bias") for name in weights)
        self.like = weights["head.head.weight"]
        self.cache = self.like.new_zeros(self.layers, 2, window, size[0] * size[1] // 4, self.like.shape[1])
        self.frames = 0
        padded = F.pad(prompt.to(self.like), (0, 0, 0, TEXT_LEN - len(prompt)))
        c = self.linear("text_embedding.2", F.gelu(self.linear("text_embedding.0", padded), approximate="tanh"))
        crosses = [f"blocks.{layer}.cross_attn" for layer in range(self.layers)]
        self.text = [(self.normed(cross, "k", c), self.linear(f"{cross}.v", c)) for cross in crosses]

    def linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def normed(self, module: str, which: str, x: Tensor) -> Tensor:
        y = self.linear(f"{module}.{which}", x)
        return F.rms_norm(y, y.shape[-1:], self.weights[f"{module}.norm_{which}.weight"], EPSILON)

    def turns(self) -> Tensor:
        places = [torch.arange(self.block) + self.frames, *(torch.arange(side // 2) for side in self.size)]
        rates = [10000 ** -(torch.arange(pairs, dtype=torch.float64) / pairs) for pairs in (22, 21, 21)]
        grids = torch.meshgrid(*places, indexing="ij")
        angles = torch.cat([grid[..., None] * rate for grid, rate in zip(grids, rates, strict=True)], -1)
        turns = torch.polar(torch.ones_like(angles), angles).to(self.like.device, torch.complex64)
        return turns.reshape(self.block, -1, 1, HEAD // 2)

    def velocity(self, latents: Tensor, timestep: float, turns: Tensor) -> Tensor:
        weights, width = self.weights, self.like.shape[1]
        patches = latents.to(self.like).transpose(0, 1)[None]
        x = F.conv3d(patches, weights["patch_embedding.weight"], weights["patch_embedding.bias"], stride=(1, 2, 2))
        x = x[0].flatten(2).permute(1, 2, 0).contiguous()
        angles = timestep * 10000 ** -(torch.arange(128, dtype=torch.float64, device=x.device) / 128)
        features = torch.cat([angles.cos(), angles.sin()]).to(x.dtype)
        e = self.linear("time_embedding.2", F.silu(self.linear("time_embedding.0", features)))
        time = self.linear("time_projection.1", F.silu(e)).view(6, width)
        slot = self.frames if self.frames < self.window else self.sink + (self.frames - self.sink) % (self.window - self.sink)
        seen = min(self.frames + self.block, self.window)

        for layer, (keys, values) in enumerate(self.cache):
            name = f"blocks.{layer}"
            m = weights[f"{name}.modulation"][0] + time
            h = F.layer_norm(x, (width,), eps=EPSILON) * (1 + m[1]) + m[0]
            keys[slot : slot + self.block] = rotate(self.normed(f"{name}.self_attn", "k", h), turns)
            values[slot : slot + self.block] = self.linear(f"{name}.self_attn.v", h)
            mixed = attend(rotate(self.normed(f"{name}.self_attn", "q", h), turns), keys[:seen], values[:seen])
            x = x + m[2] * self.linear(f"{name}.self_attn.o", mixed.view_as(x))
            h = F.layer_norm(x, (width,), weights[f"{name}.norm3.weight"], weights[f"{name}.norm3.bias"], EPSILON)
            mixed = attend(self.normed(f"{name}.cross_attn", "q", h), *self.text[layer])
            x = x + self.linear(f"{name}.cross_attn.o", mixed.view_as(x))
            h = F.layer_norm(x, (width,), eps=EPSILON) * (1 + m[4]) + m[3]
            x = x + m[5] * self.linear(f"{name}.ffn.2", F.gelu(self.linear(f"{name}.ffn.0", h), approximate="tanh"))

        shift, scale = weights["head.modulation"][0] + e
        y = self.linear("head.head", F.layer_norm(x, (width,), eps=EPSILON) * (1 + scale) + shift)
        y = y.view(self.block, self.size[0] // 2, self.size[1] // 2, 2, 2, -1)
        return y.permute(0, 5, 1, 3, 2, 4).reshape(latents.shape).float()

    def next_block(self, noise: Tensor, steps: int = 4, shift: float = 5) -> Tensor:
        levels = [float(torch.tensor(0.999)) * (1 - i / steps) for i in range(steps)]
        sigma = [shift * u / (1 + (shift - 1) * u) for u in levels]
        lam = [math.log((1 - s) / s) for s in sigma]
        x, corrected, turns = noise, noise, self.turns()
        m: list[Tensor] = []
        for i in range(steps):
            m.append(x - sigma[i] * self.velocity(x, int(1000 * sigma[i]), turns))
            if i + 1 == steps:
                break
            if i > 0:
                h = lam[i] - lam[i - 1]
                phi, c = math.expm1(-h), (m[i] - m[i - 1]) / 2
                if i > 1:
                    r, g1 = (lam[i - 2] - lam[i - 1]) / h, -phi / h - 1
                    b1, b2 = g1 / phi, 2 * (-g1 / h - 0.5) / phi
                    rho = (b1 - b2) / (1 - r)
                    c = rho * (m[i - 2] - m[i - 1]) / r + (b1 - rho) * (m[i] - m[i - 1])
                corrected = sigma[i] / sigma[i - 1] * corrected - (1 - sigma[i]) * phi * (m[i - 1] + c)
            h = lam[i + 1] - lam[i]
            d = (m[i - 1] - m[i]) * h / (lam[i - 1] - lam[i]) if i else 0
            x = sigma[i + 1] / sigma[i] * corrected - (1 - sigma[i + 1]) * math.expm1(-h) * (m[i] + d / 2)
        self.velocity(m[-1], 0, turns)
        self.frames += self.block
        return m[-1]

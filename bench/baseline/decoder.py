"""The Wan 2.2 decoder, a latent frame at a time. It takes latents that are already scaled by the VAE's statistics."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .recipe import Weights


class Decoder:
    def __init__(self, weights: Weights, layout: torch.memory_format):
        self.weights = {name: w.contiguous(memory_format=layout) if w.dim() == 5 else w for name, w in weights.items()}
        self.layout = layout
        self.history: dict[str, Tensor] = {}

    def conv(self, name: str, x: Tensor) -> Tensor:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        if weight.dim() == 4:
            weight = weight[:, :, None]
        if weight.shape[2] == 3:
            x = torch.cat([self.history[name], x], 2) if name in self.history else F.pad(x, (0, 0, 0, 0, 2, 0))
            self.history[name] = x[:, :, -2:].clone()
        border = weight.shape[3] // 2
        return F.conv3d(x.contiguous(memory_format=self.layout), weight, bias, padding=(0, border, border))

    def norm(self, name: str, x: Tensor) -> Tensor:
        scaled: Tensor = F.normalize(x, dim=1) * (self.weights[f"{name}.gamma"].view(-1, 1, 1, 1) * x.shape[1] ** 0.5)
        return scaled

    def res(self, name: str, x: Tensor) -> Tensor:
        h = self.conv(f"{name}.residual.2", F.silu(self.norm(f"{name}.residual.0", x)))
        h = self.conv(f"{name}.residual.6", F.silu(self.norm(f"{name}.residual.3", h)))
        return h + (self.conv(f"{name}.shortcut", x) if f"{name}.shortcut.bias" in self.weights else x)

    def attention(self, name: str, x: Tensor) -> Tensor:
        qkv = self.conv(f"{name}.to_qkv", self.norm(f"{name}.norm", x)).flatten(3).permute(0, 2, 3, 1).contiguous()
        q, k, v = qkv.chunk(3, -1)
        return x + self.conv(f"{name}.proj", F.scaled_dot_product_attention(q, k, v).permute(0, 3, 1, 2).reshape(x.shape))

    def stage(self, index: int, source: Tensor, first: bool) -> Tensor:
        name, x, factor = f"decoder.upsamples.{index}.upsamples", source, 2 if index < 2 else 1
        for block in range(3):
            x = self.res(f"{name}.{block}", x)
        if index == 3:
            return x
        if factor == 2 and not first:
            x = torch.stack(self.conv(f"{name}.3.time_conv", x).chunk(2, 1), 3).flatten(2, 3)
        x = self.conv(f"{name}.3.resample.1", F.interpolate(x, scale_factor=(1, 2, 2)))
        _, channels, frames, height, width = source.shape
        cells = source.repeat_interleave(4 * factor * x.shape[1] // channels, 1)
        cells = cells.reshape(-1, factor, 2, 2, frames, height, width).permute(0, 4, 1, 5, 2, 6, 3)
        return x + cells.reshape(1, -1, frames * factor, 2 * height, 2 * width)[:, :, -x.shape[2] :]

    def decode(self, latents: Tensor) -> Tensor:
        """From [frames, 48, H, W] to [pixel frames, 3, 16 H, 16 W]."""
        decoded = []
        for latent in latents.to(self.weights["conv2.weight"]):
            first = not self.history
            x = self.res("decoder.middle.0", self.conv("decoder.conv1", self.conv("conv2", latent[None, :, None])))
            x = self.res("decoder.middle.2", self.attention("decoder.middle.1", x))
            for index in range(4):
                x = self.stage(index, x, first)
            x = self.conv("decoder.head.2", F.silu(self.norm("decoder.head.0", x)))
            _, _, frames, height, width = x.shape
            points = x.reshape(3, 2, 2, frames, height, width).permute(3, 0, 4, 2, 5, 1)
            decoded.append(points.reshape(frames, 3, 2 * height, 2 * width).clamp(-1, 1))
        return torch.cat(decoded)

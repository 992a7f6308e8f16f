"""Trains the example's model by flow matching, in a minute or two on a CPU: stripes of a named colour, which drift right."""

import math
import random
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

CHANNELS, STRIDE, WIDTH, HEADS, LAYERS = 8, 8, 64, 2, 2
COLOURS = {"red": (1, 0.15, 0.1), "green": (0.1, 0.9, 0.2), "blue": (0.15, 0.3, 1), "yellow": (1, 0.9, 0.1)}
PHRASES = ["{}", "{} stripes", "a {} wave", "a {} circle", "a {} square"]
# In pixels: the distance between stripes, and how far they move in a frame.
PERIOD, SPEED = 64, 8
STEPS, BATCH = 2000, 16


def draw(colours: Tensor, shifts: Tensor, rows: int, columns: int) -> Tensor:
    """[batch, 3, height, width], from -1 to 1."""
    y, x = torch.arange(rows * STRIDE)[:, None], torch.arange(columns * STRIDE)
    brightness = 0.5 + 0.5 * torch.sin(2 * math.pi * (x + y / 2 - shifts[:, None, None]) / PERIOD)
    return 2 * colours[:, :, None, None] * brightness[:, None] - 1


def encode(frames: Tensor) -> Tensor:
    """[batch, tokens, CHANNELS]: the mean colour and brightness of the left and the right half of each square."""
    halves = functional.avg_pool2d(torch.cat([frames, frames.mean(1, keepdim=True)], 1), (STRIDE, STRIDE // 2))
    return halves.permute(0, 2, 3, 1).reshape(len(frames), -1, CHANNELS)


def rope(x: Tensor, angles: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)).flatten(-2)


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return functional.layer_norm(x, [WIDTH], eps=1e-6) * (1 + scale) + shift


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x: Tensor, context: Tensor, angles: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        q, k, v = (y.unflatten(-1, (HEADS, -1)).transpose(1, 2) for y in (self.q(x), self.k(context), self.v(context)))
        if angles is not None:
            q, k = rope(q, angles), rope(k, angles)
        out: Tensor = self.o(functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))
        return out


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.modulation = nn.Parameter(torch.zeros(1, 6, WIDTH))
        self.self_attn, self.cross_attn = Attention(), Attention()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU("tanh"), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, x: Tensor, time: Tensor, text: Tensor, mask: Tensor, angles: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = (self.modulation + time).chunk(6, 1)
        normed = modulate(x, shift, scale)
        x = x + gate * self.self_attn(normed, normed, angles)
        x = x + self.cross_attn(x, text, mask=mask)
        x = x + mlp_gate * self.mlp(modulate(x, mlp_shift, mlp_scale))
        return x


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.byte_embedding, self.latent_embedding = nn.Embedding(256, WIDTH), nn.Linear(2 * CHANNELS, WIDTH)
        self.time_embedding, self.time_projection = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 6 * WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head_modulation, self.head = nn.Parameter(torch.zeros(1, 2, WIDTH)), nn.Linear(WIDTH, CHANNELS)
        self.decoder = nn.Linear(CHANNELS, STRIDE * STRIDE * 3)

    def forward(self, noisy: Tensor, previous: Tensor, timesteps: Tensor, prompts: list[str], columns: int) -> Tensor:
        ids = nn.utils.rnn.pad_sequence([torch.tensor([*prompt.encode(), 0]) for prompt in prompts], True, -1)
        text, mask = self.byte_embedding(ids.clamp(min=0)), ids[:, None, None] >= 0
        tokens, frequencies = torch.arange(noisy.shape[1])[:, None], 2 * 0.5 ** torch.arange(WIDTH // HEADS // 4)
        angles = torch.cat([tokens // columns * frequencies, tokens % columns * frequencies], 1)
        phases = timesteps[:, None] * 10000 ** (-torch.arange(WIDTH // 2) / (WIDTH // 2))
        embedding = self.time_embedding(torch.cat([phases.cos(), phases.sin()], 1))[:, None]
        time = self.time_projection(functional.silu(embedding)).view(-1, 6, WIDTH)
        x = self.latent_embedding(torch.cat([noisy, previous], -1))
        for block in self.blocks:
            x = block(x, time, text, mask, angles)
        velocity: Tensor = self.head(modulate(x, *(self.head_modulation + embedding).chunk(2, 1)))
        return velocity


def loss_of_a_batch(network: Network) -> Tensor:
    names, rows, columns = random.choices(list(COLOURS), k=BATCH), random.randint(4, 8), random.randint(4, 8)
    colours, shifts = torch.tensor([COLOURS[name] for name in names]), PERIOD * torch.rand(BATCH)
    frames = draw(colours, shifts + SPEED, rows, columns)
    # The previous frame often has another colour, so that the prompt decides. It is noisy, as the model's own frames are.
    previous = encode(draw(torch.where(torch.rand(BATCH, 1) < 0.5, colours, colours.roll(1, 0)), shifts, rows, columns))
    previous = (previous + 0.1 * torch.randn_like(previous)) * (torch.rand(BATCH, 1, 1) > 0.4)
    clean, noise, sigma = encode(frames), torch.randn_like(previous), torch.rand(BATCH).sqrt()
    prompts = [random.choice(PHRASES).format(name) for name in names]
    velocity = network(torch.lerp(clean, noise, sigma[:, None, None]), previous, 1000 * sigma, prompts, columns)
    squares = frames.view(BATCH, 3, rows, STRIDE, columns, STRIDE).permute(0, 2, 4, 3, 5, 1).reshape(BATCH, rows * columns, -1)
    return functional.mse_loss(velocity, noise - clean) + functional.mse_loss(network.decoder(clean), squares)


def main() -> None:
    random.seed(0)
    torch.manual_seed(0)
    network = Network()
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=STEPS, pct_start=0.1)
    for step in range(1, STEPS + 1):
        loss = loss_of_a_batch(network)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        schedule.step()
        if step % 200 == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
    weights = {name: tensor.bfloat16() for name, tensor in network.state_dict().items()}
    save_file(weights, Path(__file__).parent / "model/tiny_dit.safetensors")


if __name__ == "__main__":
    main()

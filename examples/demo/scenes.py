"""Clips of one coloured shape that crosses a dark square, and their latents. What leaves one edge comes in at the other."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

COLOURS = {
    "red": (235, 60, 50),
    "green": (60, 205, 80),
    "blue": (60, 110, 250),
    "yellow": (245, 215, 50),
    "purple": (190, 75, 225),
    "white": (240, 240, 240),
}
SHAPES = ("circle", "square", "triangle")
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
BACKGROUND = (18, 20, 30)
PROMPTS = [f"a {colour} {shape} moves {direction}" for colour in COLOURS for shape in SHAPES for direction in DIRECTIONS]

SIDE = 128
RADIUS = 19
PIXELS_PER_FRAME = 2
FRAMES_PER_LATENT = 4
LATENT_CHANNELS = 24


@dataclass
class Clips:
    """For each frame, an index into PROMPTS, and where the shape is."""

    prompts: Tensor
    places: Tensor

    def latent_frames(self) -> "Clips":
        """The last frame of each latent frame."""
        return Clips(self.prompts[:, ::FRAMES_PER_LATENT], self.places[:, ::FRAMES_PER_LATENT])


def random_prompts(clips: int, length: int) -> Tensor:
    """At each place, half of the clips change their prompt."""
    prompts = torch.randint(len(PROMPTS), (clips, length))
    for index in range(1, length):
        prompts[:, index] = torch.where(torch.rand(clips) < 0.5, prompts[:, index - 1], prompts[:, index])
    return prompts


def follow(frame_prompts: Tensor, starts: Tensor) -> Clips:
    """From a prompt for each latent frame, of which the first is one frame."""
    prompts = frame_prompts.repeat_interleave(FRAMES_PER_LATENT, dim=1)[:, FRAMES_PER_LATENT - 1 :]
    moves = PIXELS_PER_FRAME * torch.tensor(list(DIRECTIONS.values()))[prompts % len(DIRECTIONS)]
    return Clips(prompts, starts[:, None] + moves.cumsum(1) - moves[:, :1])


def pixel_values(colours: object) -> Tensor:
    return torch.tensor(colours) / 127.5 - 1


def draw(clips: Clips) -> Tensor:
    """[clips, 3, frames, SIDE, SIDE], from -1 to 1."""
    offsets = (torch.arange(SIDE) + 0.5 - clips.places[..., None] + SIDE / 2) % SIDE - SIDE / 2
    x, y = offsets[:, :, 0, None, :], offsets[:, :, 1, :, None]
    circle = torch.hypot(x, y) - RADIUS
    square = torch.maximum(x.abs(), y.abs()) - 0.9 * RADIUS
    triangle = torch.maximum(0.866 * x.abs() - 0.5 * y, y) - 0.68 * RADIUS
    shape = (clips.prompts // len(DIRECTIONS) % len(SHAPES))[..., None, None]
    distance = torch.where(shape == 0, circle, torch.where(shape == 1, square, triangle))
    cover = (0.5 - distance / 1.5).clamp(0, 1)[:, None]
    colour = pixel_values(list(COLOURS.values()))[clips.prompts // (len(DIRECTIONS) * len(SHAPES))]
    return torch.lerp(pixel_values(BACKGROUND)[:, None, None, None], colour.movedim(2, 1)[..., None, None], cover)


def latents_of(frames: Tensor) -> Tensor:
    """[clips, LATENT_CHANNELS, frames, SIDE / 16, SIDE / 16]: brightness every 4 pixels, and two colour differences every 8.

    The code is fixed, and the VAE is taught it, so the VAE and the network can be trained at the same time.
    """
    red, green, blue = (frames - pixel_values(BACKGROUND)[:, None, None, None]).unbind(1)

    def cells(plane: Tensor, pixels: int) -> Tensor:
        return functional.pixel_unshuffle(functional.avg_pool2d(plane, pixels)[:, :, None], 16 // pixels)

    return torch.cat(
        [cells(0.7 * (red + green + blue), 4), cells(2 * (red - blue), 8), cells(2 * green - red - blue, 8)], 2
    ).movedim(2, 1)

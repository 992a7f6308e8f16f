"""A narrow Wan 2.2 VAE, taught the latent code of `scenes`."""

import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import AutoencoderKLWan, WanAttentionBlock, WanCausalConv3d
from scenes import FRAMES_PER_LATENT, LATENT_CHANNELS, SIDE, draw, follow, latents_of, random_prompts
from torch import Tensor, nn
from torch.nn import functional

# All that the decoder's first convolution sees at once.
FRAMES = 3


class PresentOnly(nn.Conv2d):
    """A causal convolution whose taps on earlier frames are zero, so that short clips teach all that a long one meets."""

    def forward(self, input: Tensor, earlier: Tensor | None = None) -> Tensor:
        frames = input.transpose(1, 2).flatten(0, 1).contiguous(memory_format=torch.channels_last)
        return torch.unflatten(super().forward(frames), 0, (len(input), -1)).transpose(1, 2)


def architecture() -> AutoencoderKLWan:
    vae: AutoencoderKLWan = AutoencoderKLWan(
        base_dim=8,
        decoder_base_dim=8,
        z_dim=LATENT_CHANNELS,
        is_residual=True,
        in_channels=12,
        out_channels=12,
        patch_size=2,
        latents_mean=[0.0] * LATENT_CHANNELS,
        latents_std=[1.0] * LATENT_CHANNELS,
    )
    return vae


class Autoencoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.vae = architecture()
        for name, module in list(self.vae.named_modules()):
            if isinstance(module, WanCausalConv3d) and module.kernel_size == (3, 3, 3) and name != "decoder.conv_in":
                self.vae.set_submodule(name, PresentOnly(module.in_channels, module.out_channels, 3, padding=1))
            # Without attention the VAE works at any size.
            if isinstance(module, WanAttentionBlock):
                module.requires_grad_(False)
                for parameter in module.proj.parameters():
                    nn.init.zeros_(parameter)

    def forward(self, clips: int) -> Tensor:
        """The loss on new clips."""
        frames = draw(follow(random_prompts(clips, FRAMES), SIDE * torch.rand(clips, 2)))
        latents = latents_of(frames[:, :, ::FRAMES_PER_LATENT])
        # The network's latents will not be exact.
        rough = latents + 0.15 * torch.rand(clips, 1, 1, 1, 1) * torch.randn_like(latents)
        error = self.vae.decode(rough).sample - frames
        encoded = self.vae.encode(frames[:, :, : 1 + FRAMES_PER_LATENT]).latent_dist.mean
        loss: Tensor = error.square().mean() + 0.1 * error.abs().mean() + 0.1 * functional.mse_loss(encoded, latents[:, :, :2])
        return loss

    def tensors(self) -> dict[str, Tensor]:
        """With every tap, as the architecture has them."""
        tensors: dict[str, Tensor] = self.vae.state_dict()
        for name, module in self.vae.named_modules():
            if isinstance(module, PresentOnly):
                tensors[f"{name}.weight"] = functional.pad(module.weight.detach()[:, :, None], (0, 0, 0, 0, 2, 0))
        return tensors

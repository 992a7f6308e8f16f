"""Tiny pipelines of diffusers, saved by diffusers, against its own results."""

import functools

import numpy as np
import pytest
import rillet
import torch
from diffusers import (
    AutoencoderKLWan,
    FlowMatchEulerDiscreteScheduler,
    UniPCMultistepScheduler,
    WanImageToVideoPipeline,
    WanPipeline,
    WanTransformer3DModel,
    WanVACEPipeline,
    WanVACETransformer3DModel,
    WanVideoToVideoPipeline,
)
from PIL import Image
from support import relative_error
from transformers import CLIPImageProcessor, CLIPVisionConfig, CLIPVisionModel

pytestmark = pytest.mark.usefixtures("built_library")

# The images need no resizing at this side, for the clip or for CLIP. diffusers resizes with other filters than Wan.
SIDE, FRAMES, STEPS = 112, 5, 4


def network(kind=WanTransformer3DModel, **sizes):
    return kind(num_attention_heads=1, text_dim=32, ffn_dim=64, num_layers=2, **sizes)


def pixels(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def pictures(video):
    return [Image.fromarray(frame.expand(-1, -1, 3).numpy()) for frame in video]


class FirstStepsResidual(torch.nn.Module):
    """TeaCache with a threshold that is never reached. The two guidance branches call it in turn."""

    def __init__(self, blocks):
        super().__init__()
        self.blocks, self.residuals = blocks, []

    def forward(self, x, *conditions):
        if len(self.residuals) < 2:
            self.residuals.append(functools.reduce(lambda y, block: block(y, *conditions), self.blocks, x) - x)
        else:
            self.residuals.reverse()
        return x + self.residuals[-1]


def build(kind):
    """The pipeline's class and its parts, and then the arguments of diffusers and those of rillet."""
    (first, last), video = (images := pixels(2, SIDE, SIDE, 3)), pixels(FRAMES, SIDE, SIDE, 3)
    ends = dict(zip(["image", "last_image"], pictures(images), strict=True))
    if kind == "t2v-a14b":
        parts = {"transformer": network(), "transformer_2": network(), "boundary_ratio": 0.875}
        return WanPipeline, parts, {"guidance_scale_2": 3}, {"guidance_scale_2": 3}
    if kind == "tea":
        return WanPipeline, {"transformer": network()}, {}, {"cache": {"kind": "tea", "threshold": 1e30}}
    if kind == "i2v-a14b":
        parts = {"transformer": network(in_channels=36), "transformer_2": network(in_channels=36), "boundary_ratio": 0.8}
        return WanImageToVideoPipeline, parts, ends, {"image": first, "last_image": last}
    if kind in ("i2v", "flf2v"):
        # FLF2V embeds the positions of both images' tokens.
        positions = 2 * (1 + (SIDE // 14) ** 2) if kind == "flf2v" else None
        sizes = {"hidden_size": 80, "intermediate_size": 64, "num_attention_heads": 1, "num_hidden_layers": 2}
        parts = {
            "transformer": network(in_channels=36, image_dim=80, added_kv_proj_dim=128, pos_embed_seq_len=positions),
            "image_encoder": CLIPVisionModel(CLIPVisionConfig(**sizes, image_size=SIDE, patch_size=14, hidden_act="gelu")),
            "image_processor": CLIPImageProcessor(do_resize=False, do_center_crop=False),
        }
        if positions:
            torch.nn.init.normal_(parts["transformer"].condition_embedder.image_embedder.pos_embed)
            return WanImageToVideoPipeline, parts, ends, {"image": first, "last_image": last}
        return WanImageToVideoPipeline, parts, {"image": ends["image"]}, {"image": first}
    if kind == "vace":
        mask = pixels(FRAMES, SIDE, SIDE, 1) // 128 * 255
        theirs = {"video": pictures(video), "mask": pictures(mask), "reference_images": [ends["image"]]}
        ours = {"control_video": video, "control_mask": mask, "reference_images": images[:1]}
        return WanVACEPipeline, {"transformer": network(WanVACETransformer3DModel, vace_layers=[0, 1])}, theirs, ours
    strength = {"strength": 0.5}
    return WanVideoToVideoPipeline, {"transformer": network()}, strength | {"video": pictures(video)}, strength | {"video": video}


@pytest.mark.parametrize("kind", ["t2v-a14b", "i2v-a14b", "i2v", "flf2v", "vace", "video", "tea"])
def test_a_saved_pipeline_gives_diffusers_latents(kind, tmp_path):
    torch.manual_seed(0)
    pipeline_class, parts, theirs, ours = build(kind)
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    pipeline = pipeline_class(tokenizer=None, text_encoder=None, vae=AutoencoderKLWan(base_dim=8), scheduler=scheduler, **parts)
    pipeline.save_pretrained(tmp_path)
    if kind == "tea":
        pipeline.transformer.blocks = torch.nn.ModuleList([FirstStepsResidual(pipeline.transformer.blocks)])
    # diffusers spaces its steps otherwise than Wan.
    euler = pipeline.scheduler = FlowMatchEulerDiscreteScheduler(shift=5)
    set_sigmas = euler.set_timesteps
    euler.set_timesteps = lambda *_, **__: set_sigmas(sigmas=1 - np.arange(STEPS) / STEPS)

    embeds, size = torch.randn(2, 1, 512, 32), {"height": SIDE, "width": SIDE, "guidance_scale": 2}
    theirs |= size | ({} if kind == "video" else {"num_frames": FRAMES})
    theirs |= {"prompt_embeds": embeds[0], "negative_prompt_embeds": embeds[1], "generator": torch.Generator().manual_seed(1)}
    references = int(kind == "vace")
    expected = pipeline(**theirs, num_inference_steps=STEPS, output_type="latent").frames[0].transpose(0, 1)

    noise = torch.randn(16, 2 + references, SIDE // 8, SIDE // 8, generator=torch.Generator().manual_seed(1))
    ours |= size | {"prompt_embeds": embeds[0, 0], "negative_embeds": embeds[1, 0], "noise": noise.transpose(0, 1)}
    model = rillet.load(tmp_path, device="cpu", precision="f32", parts=[])
    sampler = model.sampler("generate", **ours, sample_solver="euler", sampling_steps=STEPS, timestep_shift=5)
    while not sampler.step().done:
        pass
    assert relative_error(torch.from_dlpack(sampler.read("latents")), expected[references:]) < 1e-4


def test_a_sequence_that_the_feed_forward_layer_takes_in_parts(tmp_path):
    torch.manual_seed(0)
    theirs = WanTransformer3DModel(num_attention_heads=1, attention_head_dim=16, text_dim=32, ffn_dim=64, num_layers=1)
    theirs.save_pretrained(tmp_path / "transformer")
    # 32,825 tokens.
    latents, embeds = torch.randn(5, 16, 130, 202), torch.randn(512, 32)
    with torch.no_grad():
        expected = theirs(latents.transpose(0, 1)[None], torch.tensor([500]), embeds[None]).sample[0].transpose(0, 1)
    model = rillet.load(tmp_path, device="cpu", precision="f32", parts=[])
    ours = model.run("forward", latents=latents, timesteps=torch.full([5], 500.0), prompt_embeds=embeds)["velocity"]
    assert relative_error(torch.tensor(ours), expected) < 1e-4

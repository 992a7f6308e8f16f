"""The PyTorch baseline does the same work as rillet, so their times can be compared."""

import json

import pytest
import rillet
import torch
from baseline import recipe
from baseline.bagel import Transformer, guide
from baseline.decoder import Decoder
from baseline.lance import Lance
from baseline.network import Stream
from safetensors.torch import load_file
from support import CASES, CHECKPOINTS, GOLDEN, relative_error, replay

MODEL = CHECKPOINTS / "longlive2-tiny"


def test_stream():
    torch.manual_seed(0)
    noise, prompt = torch.randn(10, 48, 4, 6), torch.randn(9, 128)
    params = {"num_frame_per_block": 2, "local_attn_size": 6, "sink_size": 2}
    stream = Stream(recipe.load(MODEL, "model_bf16.pt", "cpu", torch.float32), prompt, (4, 6), 2, 6, 2)
    theirs = torch.cat([stream.next_block(block) for block in noise.split(2)])
    assert relative_error(theirs, replay(MODEL, "stream", params, {"noise": noise, "prompt_embeds": prompt})["latents"]) < 1e-4


def test_decoder():
    config = json.loads((CHECKPOINTS / "wan22-tiny-diffusers/files/vae/config.json").read_text())
    mean, std = (torch.tensor(config[key])[:, None, None] for key in ["latents_mean", "latents_std"])
    decoder = Decoder(recipe.load(MODEL, "Wan2.2_VAE.pth", "cpu", torch.float32), torch.channels_last_3d)
    video = decoder.decode(load_file(CASES / "vae22-decode/inputs.safetensors")["latents"] * std + mean)
    assert relative_error(video, load_file(CASES / "vae22-decode/expected.safetensors")["video"]) < 1e-4


def second_step(model, task, **options):
    """The latent and the time that a request's second step starts from, and its guided velocity."""
    sampler = model.sampler(task, **options)
    sampler.step()
    latent = torch.tensor(sampler.read("latent"))
    sampler.step()
    return latent, float(sampler.read("timesteps")[1]), torch.tensor(sampler.read("velocity"))


@pytest.mark.usefixtures("built_library")
def test_bagel():
    folder = GOLDEN / "bagel/checkpoints/tiny"
    model, config = rillet.load(folder, device="cpu"), json.loads((folder / "files/llm_config.json").read_text())
    theirs = Transformer(recipe.load(folder, "ema.safetensors", "cpu", torch.float32), config)
    ids, marks = (
        model.run("tokenize", text=text)["ids"].tolist()
        for text in ["<|im_start|>A fox.<|im_end|>", "<|vision_start|><|vision_end|>"]
    )
    contexts = [theirs.empty(), theirs.empty()]
    theirs.append(contexts[0], ids)
    latent, time, ours = second_step(model, "image", prompt="A fox.", width=48, height=32, cfg_img_scale=1)
    places = (12 * torch.arange(2)[:, None] + torch.arange(3)).flatten()
    assert relative_error(guide(theirs.velocities(contexts, marks, latent, places, time), 4), ours) < 1e-4

    reply = model.sampler("text", prompt="A fox.", keep_logits=True)
    reply.step()
    assert relative_error(theirs.append(contexts[0], ids[:1]), torch.tensor(reply.read("logits")[0])) < 1e-4


@pytest.mark.usefixtures("built_library")
def test_lance():
    folder, request = GOLDEN / "lance/checkpoints/tiny-video", {"prompt": "A fox.", "width": 48, "height": 32, "pixel_frames": 9}
    model, config = rillet.load(folder, device="cpu"), json.loads((folder / "files/Lance_3B_Video/llm_config.json").read_text())
    theirs = Lance(recipe.load(folder, "Lance_3B_Video/model.safetensors", "cpu", torch.float32), config, (3, 2, 3))
    sequence, contexts, block = model.run("sequence", for_task="video", **request), [], 3 * 2 * 3 + 2
    for branch in "", "no_text_":
        ids, positions = sequence[f"{branch}ids"].tolist(), sequence[f"{branch}positions"][0].tolist()
        contexts.append(theirs.context(ids[:-block], positions[:-block], positions[-block]))
    latent, time, ours = second_step(model, "video", **request)
    velocities = theirs.velocities(contexts, [ids[-block], ids[-1]], latent, torch.arange(len(latent)), time)
    assert relative_error(guide(velocities, 4), ours) < 1e-4

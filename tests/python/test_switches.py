"""The network's switches that no golden case has, against a plain version that a golden case vouches for."""

import json

import pytest
import torch
import torch.nn.functional as F
from baseline import recipe
from baseline.network import HEAD, attend, rotate
from safetensors.torch import load_file, save_file
from support import CASES, CHECKPOINTS, relative_error, replay

CASE = json.loads((CASES / "forward/case.json").read_text())
INPUTS = load_file(CASES / "forward/inputs.safetensors")


def golden_weights():
    folder = CHECKPOINTS / CASE["checkpoint"]
    return recipe.load(folder, json.loads((folder / "recipe.json").read_text())["weights"][0]["path"], "cpu", torch.float32)


def velocity(w, latents, timesteps, prompt_embeds, t_scale=1, temporal_offset=0, attention="full"):
    def linear(name, x):
        return F.linear(x, w[f"{name}.weight"], w[f"{name}.bias"])

    def normed(module, which, x):
        y, weight = linear(f"{module}.{which}", x), w.get(f"{module}.norm_{which}.weight")
        return y if weight is None else F.rms_norm(y, weight.shape, weight, 1e-6)

    def layer_norm(x):
        return F.layer_norm(x, x.shape[-1:], eps=1e-6)

    assert attention == "full"
    x = F.conv3d(latents.transpose(0, 1), w["patch_embedding.weight"], w["patch_embedding.bias"], stride=(1, 2, 2))
    _, frames, rows, columns = x.shape
    x = x.flatten(2).permute(1, 2, 0)
    places = [(torch.arange(frames) + temporal_offset) * t_scale, torch.arange(rows), torch.arange(columns)]
    grids = torch.meshgrid(*(place.double() for place in places), indexing="ij")
    angles = torch.cat([grid[..., None] * 1e4 ** -(torch.arange(n) / n) for grid, n in zip(grids, (22, 21, 21), strict=True)], -1)
    turns = torch.exp(1j * angles).reshape(frames, -1, 1, HEAD // 2)
    phases = timesteps.double()[:, None] * 1e4 ** -(torch.arange(128).double() / 128)
    e = linear("time_embedding.2", F.silu(linear("time_embedding.0", torch.cat([phases.cos(), phases.sin()], 1).float())))
    text = F.pad(prompt_embeds, (0, 0, 0, 512 - len(prompt_embeds)))
    c = linear("text_embedding.2", F.gelu(linear("text_embedding.0", text), approximate="tanh"))
    for block in [name.removesuffix(".modulation") for name in w if name.startswith("blocks.") and name.endswith("modulation")]:
        m = (w[f"{block}.modulation"] + linear("time_projection.1", F.silu(e)).view(frames, 6, -1)).split(1, 1)
        own, cross, h = f"{block}.self_attn", f"{block}.cross_attn", layer_norm(x) * (1 + m[1]) + m[0]
        q, k = (rotate(normed(own, which, h), turns) for which in "qk")
        x = x + m[2] * linear(f"{own}.o", attend(q, k, linear(f"{own}.v", h)).view(x.shape))
        h = layer_norm(x) * w[f"{block}.norm3.weight"] + w[f"{block}.norm3.bias"] if f"{block}.norm3.bias" in w else x
        x = x + linear(f"{cross}.o", attend(normed(cross, "q", h), normed(cross, "k", c), linear(f"{cross}.v", c)).view(x.shape))
        hidden = F.gelu(linear(f"{block}.ffn.0", layer_norm(x) * (1 + m[4]) + m[3]), approximate="tanh")
        x = x + m[5] * linear(f"{block}.ffn.2", hidden)
    shift, scale = (w["head.modulation"] + e[:, None]).split(1, 1)
    y = linear("head.head", layer_norm(x) * (1 + scale) + shift).view(frames, rows, columns, 2, 2, -1)
    return y.permute(0, 5, 1, 3, 2, 4).reshape(frames, -1, 2 * rows, 2 * columns)


def test_the_plain_version_passes_the_golden_case():
    expected = load_file(CASES / "forward/expected.safetensors")["velocity"]
    assert relative_error(velocity(golden_weights(), **INPUTS, **CASE["params"]), expected) < 1e-5


@pytest.mark.parametrize(("dropped", "extra_channels"), [((".norm_q.", ".norm_k."), 0), ((".norm3.",), 0), ((), 5)])
def test_switch(tmp_path, dropped, extra_channels):
    torch.manual_seed(0)
    weights = {name: tensor for name, tensor in golden_weights().items() if not any(part in name for part in dropped)}
    patches, (frames, _, height, width) = weights["patch_embedding.weight"], INPUTS["latents"].shape
    weights["patch_embedding.weight"] = torch.cat([patches, torch.randn(len(patches), extra_channels, 1, 2, 2) / 4], 1)
    save_file(weights, tmp_path / "diffusion_pytorch_model.safetensors")
    extra = torch.randn(frames, extra_channels, height, width)

    ours = replay(tmp_path, "dit_forward", CASE["params"], INPUTS | ({"conditioning": extra} if extra_channels else {}))
    expected = velocity(weights, **INPUTS | {"latents": torch.cat([INPUTS["latents"], extra], 1)}, **CASE["params"])
    assert relative_error(ours["velocity"], expected) < 1e-4
    assert relative_error(expected, velocity(golden_weights(), **INPUTS, **CASE["params"])) > 0.02

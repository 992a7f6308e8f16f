"""The PyTorch baseline does the same work as rillet, so their times can be compared."""

import json
from unittest import mock

import compare_bagel
import compare_lance
import compare_wan_clip
import pytest
import torch
from baseline import comparison, recipe
from baseline.decoder import Decoder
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


def compare(script, model, *flags):
    """Runs a comparison on the CPU, which exits if the outputs differ."""
    with mock.patch("sys.argv", ["", "--device=cpu", "--samples=1", "--size=48x32", f"--model={model}", *flags]):
        script.main()


@pytest.mark.usefixtures("built_library")
@pytest.mark.parametrize(
    ("script", "model", "flags"),
    [(compare_bagel, "bagel/checkpoints/tiny", []), (compare_lance, "lance/checkpoints/tiny-video", ["--frames=9"])],
)
def test_the_outputs_of_a_comparison_agree(script, model, flags, capsys):
    compare(script, GOLDEN / model, *flags)
    assert capsys.readouterr().out.count(" f32 ") == 2


@pytest.mark.parametrize("factor", [1.2, float("nan")])
def test_a_comparison_fails_if_the_outputs_differ(factor):
    theirs, ours = ({"step": comparison.Result(1, scale * torch.ones(4))} for scale in (1, factor))
    with pytest.raises(SystemExit, match="step in bf16 differs from the baseline"):
        comparison.report("cpu", "PyTorch", theirs, {"bf16": ours})


@pytest.mark.usefixtures("built_library")
def test_a_clips_step_is_that_of_diffusers(capsys):
    compare(compare_wan_clip, GOLDEN / "wan-clips/checkpoints/wan22-t2v-a14b-tiny", "--frames=5")
    assert " f32 " in capsys.readouterr().out

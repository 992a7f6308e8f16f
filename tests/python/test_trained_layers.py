"""The error of 8-bit linear layers on trained networks' weights, and on the activations that those networks really produce."""

import numpy as np
import pytest
import rillet
import torch
from PIL import Image
from support import BUILD, ROOT
from transformers import AutoModel, AutoTokenizer

TEXT = (
    "A red fox runs through fresh snow at dawn. It stops at the edge of a frozen lake, listens, and then leaps high to land "
    "nose first in a drift. In 1923, a survey counted 47 dens along this shore; today there are only 12."
)


def language_inputs(name):
    return AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt")


def vision_inputs(_name):
    pixels = np.asarray(Image.open(ROOT / "docs/demo.gif").convert("RGB").resize((168, 168)), np.float32)
    return {"pixel_values": torch.from_numpy((pixels / 255 - 0.45) / 0.226).permute(2, 0, 1)[None]}


def linear_layers(name, make_inputs):
    """The weight and the input of each."""
    try:
        network, inputs = AutoModel.from_pretrained(name, dtype=torch.float32), make_inputs(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    layers = []
    for module in (module for module in network.modules() if isinstance(module, torch.nn.Linear)):
        module.register_forward_pre_hook(
            lambda module, given: layers.append((module.weight.numpy(force=True), given[0][0].numpy()))
        )
    with torch.no_grad():
        network(**inputs)
    return layers


@pytest.mark.parametrize(
    ("name", "make_inputs", "count", "most"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", language_inputs, 210, 0.014), ("facebook/dinov2-small", vision_inputs, 72, 0.011)],
)
def test_int8_has_under_half_of_the_error_of_fp8(built_library, tmp_path, name, make_inputs, count, most):
    operations = rillet.load(
        tmp_path, plugins=[str(BUILD / "libconformance.so")], family="conformance", device="cpu", precision="f32"
    )

    def error(weight, x, format):
        exact = x.astype(np.float64) @ weight.T
        return np.linalg.norm(operations.run("linear", x=x, weight=weight, format=format)["out"] - exact) / np.linalg.norm(exact)

    layers = linear_layers(name, make_inputs)
    int8, fp8 = (np.array([error(*layer, format) for layer in layers]) for format in ("int8", "fp8"))
    print(f"{name}: int8 mean {int8.mean():.4f}, worst {int8.max():.4f}; fp8 mean {fp8.mean():.4f}, worst {fp8.max():.4f}")
    # The lower bound shows that the operands were rounded at all.
    assert len(layers) == count and 0.004 < int8.mean() < min(most, 0.45 * fp8.mean())

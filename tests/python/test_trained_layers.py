"""The error of 8-bit linear layers and attention on trained networks' weights, and on the activations that they produce."""

import numpy as np
import pytest
import rillet
import torch
from PIL import Image
from quantization_error import attention_error
from support import BUILD, ROOT
from transformers import AutoModel, AutoTokenizer

IS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
TEXT = (
    "A red fox runs through fresh snow at dawn. It stops at the edge of a frozen lake, listens, and then leaps high to land "
    "nose first in a drift. In 1923, a survey counted 47 dens along this shore; today there are only 12."
)


def language_inputs(name):
    return AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt")


def vision_inputs(_name):
    pixels = np.asarray(Image.open(ROOT / "docs/demo.gif").convert("RGB").resize((168, 168)), np.float32)
    return {"pixel_values": torch.from_numpy((pixels / 255 - 0.45) / 0.226).permute(2, 0, 1)[None]}


def pretrained(name, make_inputs):
    try:
        return AutoModel.from_pretrained(name, dtype=torch.float32, attn_implementation="sdpa"), make_inputs(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def linear_layers(name, make_inputs):
    """The weight and the input of each."""
    (network, inputs), layers = pretrained(name, make_inputs), []
    for module in (module for module in network.modules() if isinstance(module, torch.nn.Linear)):
        module.register_forward_pre_hook(
            lambda module, given: layers.append((module.weight.numpy(force=True), given[0][0].numpy()))
        )
    with torch.no_grad():
        network(**inputs)
    return layers


def attention_layers(name, make_inputs):
    """The queries, keys and values of each, as `[tokens, heads, head size]`."""
    (network, inputs), layers = pretrained(name, make_inputs), []
    attend = torch.nn.functional.scaled_dot_product_attention

    def record(*operands, **settings):
        layers.append([operand[0].transpose(0, 1).numpy() for operand in operands[:3]])
        return attend(*operands, **settings)

    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(torch.nn.functional, "scaled_dot_product_attention", record)
        network(**inputs)
    return layers


def operations_on(folder, device, precision):
    plugins = [str(BUILD / "libconformance.so")]
    return rillet.load(folder, plugins=plugins, family="conformance", device=device, precision=precision)


@pytest.mark.parametrize(
    ("name", "make_inputs", "count", "most"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", language_inputs, 210, 0.014), ("facebook/dinov2-small", vision_inputs, 72, 0.011)],
)
def test_int8_has_under_half_of_the_error_of_fp8(built_library, tmp_path, name, make_inputs, count, most):
    operations = operations_on(tmp_path, "cpu", "f32")

    def error(weight, x, format):
        exact = x.astype(np.float64) @ weight.T
        return np.linalg.norm(operations.run("linear", x=x, weight=weight, format=format)["out"] - exact) / np.linalg.norm(exact)

    layers = linear_layers(name, make_inputs)
    int8, fp8 = (np.array([error(*layer, format) for layer in layers]) for format in ("int8", "fp8"))
    print(f"{name}: int8 mean {int8.mean():.4f}, worst {int8.max():.4f}; fp8 mean {fp8.mean():.4f}, worst {fp8.max():.4f}")
    # The lower bound shows that the operands were rounded at all.
    assert len(layers) == count and 0.004 < int8.mean() < min(most, 0.45 * fp8.mean())


@pytest.mark.parametrize(
    ("device", "least"),
    [("cpu", 0), pytest.param("cuda", 0.005, marks=pytest.mark.skipif(not IS_HOPPER, reason="needs a Hopper GPU"))],
)
@pytest.mark.parametrize(
    ("name", "make_inputs", "count"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", language_inputs, 30), ("facebook/dinov2-small", vision_inputs, 12)],
)
def test_attention_stays_close(built_library, tmp_path, name, make_inputs, count, device, least):
    """Only Hopper attends in 8 bits. Each query sees every key, and heads are padded from 64 channels to its 128."""
    operations = operations_on(tmp_path, device, "bf16")

    def error(q, k, v):
        padded = (np.pad(x, [(0, 0), (0, 0), (0, 64)]) for x in (q * np.float32(2**0.5), k, v))
        return attention_error(operations, *padded)

    errors = np.array([error(*layer) for layer in attention_layers(name, make_inputs)])
    print(f"{name} on {device}: mean {errors.mean():.4f}, worst {errors.max():.4f}")
    assert len(errors) == count and least < errors.mean() < (0.05 if least else 0.004)

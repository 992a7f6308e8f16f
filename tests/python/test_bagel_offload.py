"""BAGEL offloads its layers for a request that needs it, and no longer."""

import json
import shutil
from pathlib import Path

import numpy as np
import rillet
from support import GOLDEN

LAYERS = 12
FIRST_LAYER = "language_model.model.layers.0."
IMAGE = {"prompt": "a", "width": 32, "height": 32, "steps": 2}


def deep_bagel(folder: Path) -> Path:
    """The tiny model with more layers, since offloading saves next to nothing on three."""
    shutil.copytree(GOLDEN / "bagel/checkpoints/tiny", folder)
    (folder / "files/llm_config.json").unlink()
    recipe, config = (json.loads((folder / name).read_text()) for name in ("recipe.json", "files/config.json"))
    tensors = recipe["weights"][0]["tensors"]
    first = [tensor for tensor in tensors if tensor[0].startswith(FIRST_LAYER)]
    for layer in range(config["llm_config"]["num_hidden_layers"], LAYERS):
        tensors += [[name.replace(".layers.0.", f".layers.{layer}."), *rest] for name, *rest in first]
    config["llm_config"]["num_hidden_layers"] = LAYERS
    (folder / "recipe.json").write_text(json.dumps(recipe))
    (folder / "files/config.json").write_text(json.dumps(config))
    return folder


def reply(model: rillet.Model) -> np.ndarray:
    sampler = model.sampler("text", prompt="a", max_tokens=3, keep_logits=True)
    list(sampler)
    return np.array(sampler.read("logits"))


def test_offloading_ends_with_the_request_that_needed_it(built_library: None, tmp_path: Path) -> None:
    folder = deep_bagel(tmp_path / "model")
    roomy = rillet.Runtime(device="cpu", prefix_cache_bytes=0).load(folder, parts=[])
    budget = roomy.sampler("image", **IMAGE).describe()["plan"]["peak_bytes"] * 9 // 10
    expected = reply(roomy)

    runtime = rillet.Runtime(device="cpu", prefix_cache_bytes=0, memory_budget=budget)
    model = runtime.load(folder, parts=[])

    def bytes_fetched_by_a_reply() -> int:
        before = runtime.describe()["memory"]["fetched_bytes"]
        assert np.array_equal(reply(model), expected)
        return runtime.describe()["memory"]["fetched_bytes"] - before

    with model.sampler("image", **IMAGE) as image:
        assert image.describe()["plan"]["stream_layers"]
        assert bytes_fetched_by_a_reply() > 0
    assert bytes_fetched_by_a_reply() == 0

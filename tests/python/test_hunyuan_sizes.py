"""HunyuanImage-3's `infer_align_image_size`: an edit that keeps its input's shape."""

import json

import numpy as np
import pytest
import rillet
from PIL import Image
from support import BUILD, GOLDEN, run

TINY = GOLDEN / "hunyuan/checkpoints/tiny"
BASE = json.loads((TINY / "files/config.json").read_text())["image_base_size"]
PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (100, 104, 3), np.uint8))
REQUEST = {"system_prompt": "", "bot_task": "image", "steps": 1, "infer_align_image_size": True}


@pytest.fixture(scope="module")
def model(built_library):
    return rillet.load(TINY, device="cpu", prefix_cache_bytes=0)


def test_the_input_is_stretched_and_not_cropped(model):
    stretched = model.run("prepare_image", image=PHOTO, infer_align_image_size=True)["vae_pixels"]
    expected = np.array(PHOTO.resize(stretched.shape[:0:-1], Image.Resampling.LANCZOS)).transpose(2, 0, 1) / 127.5 - 1
    assert np.allclose(stretched, expected, atol=1e-6)
    assert not np.allclose(model.run("prepare_image", image=PHOTO)["vae_pixels"], expected, atol=0.1)


def test_the_edit_is_resized_to_the_inputs_shape(model, tmp_path):
    sampler, decoder = model.sampler("image", prompt="Red.", image=PHOTO, **REQUEST), model.decoder()
    restored = model.load_sampler(sampler.to_bytes())
    list(restored)
    decoder.push(restored.read("latents"))
    size = [round(side * BASE / (PHOTO.width * PHOTO.height) ** 0.5) for side in PHOTO.size]
    # Across and then down, since Pillow 13 sometimes swaps the two passes.
    across = Image.fromarray(decoder.take()[0]).resize((size[0], BASE), Image.Resampling.LANCZOS)
    expected = np.array(across.resize(size, Image.Resampling.LANCZOS))
    assert size[0] != size[1] and np.array_equal(model.image("Red.", image=PHOTO, **REQUEST), expected)

    PHOTO.save(tmp_path / "in.png")
    flags = [f"--set={name}={str(value).lower()}" for name, value in REQUEST.items()]
    run(
        BUILD / "rillet",
        "image",
        "-m",
        TINY,
        "--device=cpu",
        "-p",
        "Red.",
        "--image=in.png",
        *flags,
        "-o",
        "out.png",
        cwd=tmp_path,
    )
    assert np.array_equal(np.array(Image.open(tmp_path / "out.png")), expected)


def test_an_input_of_the_resolutions_shape_needs_no_resizing(model):
    square = model.sampler("image", prompt="Red.", image=PHOTO.crop((0, 0, 100, 100)), **REQUEST)
    assert not square.describe().get("decoder_options")

"""The folders of BAGEL and HunyuanImage-3: a release runs as published or is refused, and no size ends the host."""

import json
import shutil
import sys

import pytest
import rillet
from support import GOLDEN, ROOT, run

pytestmark = pytest.mark.usefixtures("built_library")
both_families = pytest.mark.parametrize("family", ["bagel", "hunyuan"])


def copy_of(family, folder, checkpoint="tiny"):
    return shutil.copytree(GOLDEN / family / "checkpoints" / checkpoint, folder, dirs_exist_ok=True)


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def load(folder, **options):
    return rillet.load(folder, device="cpu", **{"parts": []} | options)


def test_hunyuan_needs_its_generation_config(tmp_path):
    (copy_of("hunyuan", tmp_path) / "files/generation_config.json").unlink()
    with pytest.raises(rillet.NotFoundError, match=r"generation_config\.json.*`generation_config`"):
        load(tmp_path)
    assert load(tmp_path, generation_config={}).describe()["release"] == "HunyuanImage-3.0"
    given = load(tmp_path, generation_config={"sequence_template": "instruct", "diff_infer_steps": 7}).describe()
    assert (given["release"], given["defaults"]["image"]["steps"]) == ("HunyuanImage-3.0 Instruct", 7)
    with pytest.raises(rillet.InvalidArgumentError, match="diff_infer_steps"):
        load(tmp_path, generation_config={"diff_infer_step": 7})


def test_hunyuan_needs_the_system_prompt_that_it_names(tmp_path):
    settings = copy_of("hunyuan", tmp_path) / "files/generation_config.json"
    edit(settings, lambda content: content.update(use_system_prompt="en_unified"))
    runtime = rillet.Runtime(device="cpu")
    model = runtime.load(tmp_path, parts=[])
    for task in ["text", "image"]:
        with pytest.raises(rillet.NotFoundError, match=r"system_prompt\.py.*`en_unified`.*`system_prompt`"):
            model.sampler(task, prompt="a")
    assert runtime.describe()["memory"]["allocations"] == 0
    for choice in [{"system_prompt": ""}, {"use_system_prompt": "None"}]:
        assert model.sampler("text", prompt="a", **choice).describe()["warnings"] == []


@pytest.mark.parametrize(
    ("family", "checkpoint", "name"),
    [("bagel", "tiny", "BAGEL 7B MoT"), ("hunyuan", "tiny-distil", "HunyuanImage-3.0 Instruct Distil")],
)
def test_a_model_names_its_release(family, checkpoint, name):
    assert load(GOLDEN / family / "checkpoints" / checkpoint).describe()["release"] == name


@pytest.mark.parametrize(
    ("family", "first", "second"),
    [
        ("bagel", "ema.safetensors", "model.safetensors"),
        ("bagel", "ema.safetensors", "other/ema.safetensors"),
        ("hunyuan", "model.safetensors.index.json", "model.safetensors"),
    ],
)
def test_two_networks_are_both_listed(tmp_path, family, first, second):
    edit(copy_of(family, tmp_path) / "recipe.json", lambda book: book["weights"].append(book["weights"][0] | {"path": second}))
    with pytest.raises(rillet.Error) as error:
        load(tmp_path, parts=["network"])
    assert first in str(error.value) and second in str(error.value)
    assert load(tmp_path, weights=first).describe()["parts"]["network"]["file"] == first


def test_bagels_own_index_is_no_second_network(tmp_path):
    index = {"weight_map": {"vae2llm.weight": "ema.safetensors", "decoder.conv_in.weight": "ae.safetensors"}}
    (copy_of("bagel", tmp_path) / "files/model.safetensors.index.json").write_text(json.dumps(index))
    assert load(tmp_path).describe()["parts"]["network"]["file"] == "ema.safetensors"


def test_a_module_that_bagel_does_not_read_is_refused(tmp_path):
    row = ["control.blocks.0.proj.weight", "BF16", [4, 4], 0, -2]
    edit(copy_of("bagel", tmp_path) / "recipe.json", lambda book: book["weights"][0]["tensors"].append(row))
    with pytest.raises(rillet.UnsupportedError, match="control"):
        load(tmp_path)


def test_a_module_that_hunyuan_does_not_read_is_refused(tmp_path):
    edit(copy_of("hunyuan", tmp_path, "tiny-distil") / "files/config.json", lambda config: config.update(use_meanflow=False))
    with pytest.raises(rillet.UnsupportedError, match=r"timestep_r_emb.*config\.json"):
        load(tmp_path)


@pytest.mark.parametrize(("family", "file"), [("bagel", "llm_config.json"), ("hunyuan", "config.json")])
@pytest.mark.parametrize("sizes", [{"hidden_size": 1024}, {"num_hidden_layers": 1}])
def test_a_config_of_other_sizes_is_named(tmp_path, family, file, sizes):
    edit(copy_of(family, tmp_path) / "files" / file, lambda config: config.update(sizes))
    with pytest.raises((rillet.BadFileError, rillet.UnsupportedError), match=f"the sizes come from.* {file}"):
        load(tmp_path, parts=["network"])


@pytest.mark.parametrize(
    ("family", "file", "section", "key"),
    [
        ("bagel", "config.json", "vae_config", "downsample"),
        ("bagel", "config.json", None, "latent_patch_size"),
        ("bagel", "vit_config.json", None, "patch_size"),
        ("hunyuan", "config.json", "vae", "latent_channels"),
        ("hunyuan", "config.json", "vit", "patch_size"),
        ("hunyuan", "config.json", "vit_processor", "max_num_patches"),
    ],
)
def test_a_huge_size_in_a_config_is_an_error(tmp_path, family, file, section, key):
    edit(copy_of(family, tmp_path) / "files" / file, lambda config: config.get(section, config).update({key: 1 << 20}))
    with pytest.raises(rillet.BadFileError, match=f"`{key}` is 1048576; it must be a whole number from 1 to"):
        load(tmp_path)


@both_families
def test_a_text_past_the_context_is_refused_before_it_is_all_tokenized(family):
    model = load(GOLDEN / family / "checkpoints/tiny")
    text, system = "1" * (4 << 20), "system" if family == "bagel" else "system_prompt"
    for attempt in [
        lambda: model.sampler("text", prompt=text),
        lambda: model.sampler("image", prompt="a", **{system: text}),
        lambda: model.cache().append(text=text),
    ]:
        # Each digit is a token, so the count shows how much was read.
        with pytest.raises(rillet.InvalidArgumentError, match=r"it has \d{5} tokens or more.*`max_context`"):
            attempt()
    with pytest.raises(rillet.InvalidArgumentError, match="`max_context`"):
        model.sampler("text", items=[{"text": text[:10_000]}] * 400)


SHORT_OF_MEMORY = """
import resource, sys, numpy as np, rillet
bagel, hunyuan = (rillet.load(f"{sys.argv[1]}/{name}/checkpoints/tiny", device="cpu", threads=1) for name in ["bagel", "hunyuan"])
huge, small = np.zeros((16384, 16384, 1), np.uint8), np.zeros((8, 8, 3), np.uint8)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 600_000_000,) * 2)
for attempt in [
    lambda: bagel.sampler("text", image=huge),
    lambda: hunyuan.sampler("text", image=huge, prompt="a"),
    lambda: bagel.run("prepare_image", image=small, vit_size=[16384, 16384], max_pixels=1 << 28),
    lambda: bagel.run("prepare_image", image=small, vit_size=[7000, 7000], max_pixels=1 << 28),
]:
    try:
        attempt()
    except rillet.OutOfMemoryError:
        print("refused")
"""


def test_a_picture_that_does_not_fit_is_out_of_memory():
    assert run(sys.executable, "-c", SHORT_OF_MEMORY, GOLDEN, cwd=ROOT / "bindings/python").split() == [b"refused"] * 4

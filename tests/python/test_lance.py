"""Lance: its files, its commands, its contexts and its limits. The golden cases cover its arithmetic."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import rillet
import torch
from baseline import recipe
from safetensors.torch import load_file, save_file
from support import BUILD, GOLDEN, refusal, relative_error, replay_folder, run, write_checkpoint

pytestmark = pytest.mark.usefixtures("built_library")

TINY, TINY_VIDEO = (GOLDEN / "lance/checkpoints" / name for name in ("tiny", "tiny-video"))
SMALL = {"vae_resolution": 32, "vit_resolution": 64}
PHOTO, CLIP = (np.random.default_rng(0).integers(0, 256, shape, np.uint8) for shape in [(40, 50, 3), (5, 32, 32, 3)])
REQUESTS = {
    "new image": ("image", {"width": 48, "height": 32, "steps": 3}),
    "edit": ("image", {"image": PHOTO, "steps": 3, **SMALL}),
    "animation": ("video", {"image": PHOTO, "pixel_frames": 5, "steps": 3, **SMALL}),
    "video edit": ("video", {"video": CLIP, "steps": 3, **SMALL}),
    "question": ("text", {"image": PHOTO, "max_tokens": 3, **SMALL}),
    "video question": ("text", {"video": CLIP, "max_tokens": 3, **SMALL}),
}


def load(path, **options):
    return rillet.load(path, device="cpu", **{"prefix_cache_bytes": 0} | options)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The repository, with both transformers."""
    return write_checkpoint(TINY, write_checkpoint(TINY_VIDEO, tmp_path_factory.mktemp("lance")))


@pytest.fixture(scope="module")
def model(built_library, root):
    return load(root)


def start(model, name, **changes):
    task, options = REQUESTS[name]
    return model.sampler(task, **{"prompt": "A red fox."} | options | changes)


def output(sampler):
    return sampler.read("token_log_probs" if "finish_reason" in sampler.describe() else "latent")


def result(sampler):
    list(sampler)
    return output(sampler)


def close(found, expected):
    return relative_error(torch.tensor(found), torch.tensor(expected)) < 1e-4


@pytest.fixture(scope="module")
def expected(model):
    return {name: result(start(model, name)) for name in REQUESTS}


def test_the_root_takes_each_request_to_the_publishers_transformer(root, expected):
    for path, own in ("Lance_3B", "edit"), ("Lance_3B_Video/model.safetensors", "video edit"):
        alone = load(root / path)
        for name in "edit", "video edit":
            assert np.array_equal(result(start(alone, name)), expected[name]) == (name == own)
    assert load(root).describe()["release"] == "Lance 3B and Lance 3B Video"
    with pytest.raises(rillet.InvalidArgumentError, match="for one transformer"):
        load(root).derive(tensors={})


def test_a_folder_without_the_shared_files_names_what_is_missing(root, tmp_path, expected):
    folder = shutil.copytree(root / "Lance_3B_Video", tmp_path / "renamed")
    assert np.array_equal(result(start(load(folder), "video question")), expected["video question"])
    with pytest.raises(rillet.NotFoundError, match=r"Wan2\.2_VAE\.pth is neither.*`vae_file`"):
        start(load(folder), "video edit")
    given = load(folder, vae_file=str(root / "Wan2.2_VAE.pth"))
    assert np.array_equal(result(start(given, "video edit")), expected["video edit"])


@pytest.mark.parametrize(("path", "names"), [("", ["edit", "video edit"]), ("Lance_3B", ["edit"])])
def test_a_pack_needs_no_other_file(root, tmp_path, expected, path, names):
    copy = shutil.copytree(root, tmp_path / "copy")
    run(BUILD / "rillet", "pack", copy / path, "--device=cpu", "-o", tmp_path / "packed")
    shutil.rmtree(copy)
    assert all(np.array_equal(result(start(load(tmp_path / "packed"), name)), expected[name]) for name in names)


@pytest.mark.parametrize(
    ("folder", "fetched"),
    [
        ("", ["Lance_3B/model", "Lance_3B_Video/model", "Qwen2.5-VL-ViT/vit"]),
        ("/Lance_3B", ["Lance_3B/model", "Qwen2.5-VL-ViT/vit"]),
        ("/Lance_3B_Video", ["Lance_3B_Video/model", "Qwen2.5-VL-ViT/vit"]),
    ],
)
def test_the_hubs_name_fetches_what_it_needs(hub, root, folder, fetched):
    name, files = "bytedance-research/Lance", (path for path in root.rglob("*") if path.is_file())
    hub.repositories[name] = {str(path.relative_to(root)): path.read_bytes() for path in files}
    flags = ["-p", "A fox.", "--size=32x32", "--frames=5", "--steps=1", "--device=cpu", "-o", "-"]
    assert hub.output("video", "-m", f"hf://{name}{folder}", *flags) == run(
        BUILD / "rillet", "video", "-m", f"{root}{folder}", *flags
    )
    assert {file for file in hub.files_sent() if file.endswith(".safetensors")} == {f"{file}.safetensors" for file in fetched}


def test_a_batch_gives_each_request_its_own_result(model, expected):
    samplers = {name: start(model, name) for name in REQUESTS}
    running = list(samplers.values())
    while running:
        running = [sampler for sampler, step in zip(running, rillet.step_batch(running), strict=True) if not step.done]
    assert all(close(output(sampler), expected[name]) for name, sampler in samplers.items())


@pytest.mark.parametrize("name", REQUESTS)
def test_saved_state_goes_on_and_resets(model, root, expected, name):
    sampler = start(model, name)
    sampler.step()
    restored = load(root).load_sampler(sampler.to_bytes())
    assert np.array_equal(result(restored), expected[name])
    restored.reset()
    assert np.array_equal(result(restored), expected[name])


@pytest.mark.parametrize("name", ["edit", "animation", "video edit", "video question"])
def test_a_context_equals_its_items(model, expected, name):
    task, options = REQUESTS[name]
    source = {key: options[key] for key in ("image", "video") if key in options}
    rest = {key: value for key, value in options.items() if key not in source | SMALL}
    for for_task in "text", task:
        cache = model.cache(for_task=for_task, **SMALL)
        cache.append(**source)
        context = model.load_cache(cache.to_bytes())
        assert close(result(model.sampler(task, context=context, prompt="A red fox.", **rest)), expected[name])


def test_a_cache_is_truncated_within_a_text_and_not_within_an_image(model, expected):
    cache = model.cache(**SMALL)
    cache.append(image=PHOTO, text="A red fox. And more.")
    image_end, _ = cache.describe()["item_ends"]
    with pytest.raises(rillet.InvalidArgumentError, match=f"within an image.* or {image_end}"):
        cache.truncate(image_end - 1)
    cache.truncate(image_end + len(model.run("tokenize", text="A red fox.")["ids"]))
    assert close(result(model.sampler("text", context=cache, max_tokens=3)), expected["question"])


@pytest.mark.parametrize("task", ["text", "video"])
def test_an_export_makes_an_equal_cache_whose_keys_are_used(model, root, task):
    cache = model.cache(for_task=task, cache_salt="secret", system="Be brief.", **SMALL)
    assert model.cache(**cache.export()).describe()["length"] == 0
    cache.append(video=CLIP, noise=np.ones((2, 48, 2, 2), np.float32), text="A fox.")
    cache.append(**{"image": PHOTO} if task == "text" else {"video": CLIP[:1]})
    export, other = cache.export(), load(root)
    assert np.array_equal(other.cache(**export).export()["keys"], export["keys"])
    assert "cache_salt" not in export and export["keys"].shape[1] == cache.describe()["length"]

    def answer(model, cache):
        return result(model.sampler(task, context=cache, prompt="Why?", **{"max_tokens" if task == "text" else "steps": 2}))

    inputs = {name: value for name, value in export.items() if name not in ("keys", "values")}
    assert close(answer(other, other.cache(**export)), expected := answer(model, cache))
    assert close(answer(other, other.cache(**inputs)), expected)
    assert not close(answer(other, other.cache(**export | {"values": -export["values"]})), expected)
    for changes, message in [
        ({"system": "Be very brief."}, "`keys` has .* tokens"),
        ({"pixels": export["pixels"][1:]}, "item 2: `pixels` has"),
        ({"items": export["items"][1:]}, "no item takes"),
        ({"items": [{"tokens": [1 << 30]}]}, "`tokens` must lie below"),
    ]:
        with pytest.raises(rillet.InvalidArgumentError, match=message):
            other.cache(**export | changes)


@pytest.mark.parametrize(
    ("name", "changes", "warning"),
    [
        ("animation", {"pixel_frames": 8}, "rounded down from 8 to 5"),
        ("animation", {"width": 64}, "`width` has no effect beside a source"),
        ("edit", {"height": 64}, "`height` has no effect beside a source"),
        ("video edit", {"pixel_frames": 9}, "`pixel_frames` has no effect on an edit"),
    ],
)
def test_the_publishers_rules_decide_the_size_with_a_warning(model, expected, name, changes, warning):
    sampler = start(model, name, **changes)
    assert warning in str(sampler.describe()["warnings"]) and np.array_equal(result(sampler), expected[name])
    assert sampler.describe().get("pixel_frames") == (None if name == "edit" else 5)


def test_a_lora_equals_its_merged_weights(root, tmp_path, expected):
    folder, random = shutil.copytree(root, tmp_path / "merged") / "Lance_3B", torch.Generator().manual_seed(0)
    weights, lora = load_file(folder / "model.safetensors"), {}
    for module in "model.layers.0.mlp_moe_gen.up_proj", "model.layers.0.self_attn.v_proj":
        weight = weights[f"language_model.{module}.weight"]
        up, down = (torch.randn(shape, generator=random) / 8 for shape in [(len(weight), 4), (4, weight.shape[1])])
        lora |= {f"base_model.model.{module}.lora_A.weight": down, f"base_model.model.{module}.lora_B.weight": up}
        weights[f"language_model.{module}.weight"] = weight + up @ down
    save_file(weights, folder / "model.safetensors")
    save_file(lora, file := tmp_path / "lora.safetensors")
    adapted = result(start(load(root / "Lance_3B", lora={"file": file}), "edit"))
    assert close(adapted, result(start(load(folder), "edit"))) and not close(adapted, expected["edit"])
    with pytest.raises(rillet.InvalidArgumentError, match="for one transformer"):
        load(root, lora={"file": file})


def test_a_conversation_goes_on_from_a_reply(model):
    forced = model.run("tokenize", text="Yes.<|im_end|>")["ids"].tolist()
    first = start(model, "question", forced_tokens=forced, max_tokens=9)
    list(first)
    turns = "A red fox.<|im_end|>\n<|im_start|>assistant\nYes.<|im_end|>\n<|im_start|>user\nWhy?"
    whole = result(start(model, "question", prompt=turns, allow_control_tokens=True))
    assert close(result(model.sampler("text", context=first.fork_cache("context"), prompt="Why?", max_tokens=3)), whole)
    assert not close(result(start(model, "question", prompt=turns)), whole)


def test_the_prefix_cache_keeps_transformers_sources_and_branches_apart(root, model, expected):
    cached = load(root, prefix_cache_bytes=1 << 28)
    for name in 2 * list(REQUESTS):
        assert close(result(start(cached, name)), expected[name])
    for name, changes in [
        ("edit", {"prompt": "Blue."}),
        ("edit", {"seed": 1}),
        ("edit", {"image": PHOTO[::-1]}),
        ("question", {"system": "Be brief."}),
        ("video question", {"system": "Be brief."}),
    ]:
        assert close(result(start(cached, name, **changes)), result(start(model, name, **changes)))


def test_a_budget_offloads_layers_and_int8_stays_close(root, expected):
    assert close(result(start(load(root, stream_layers=True), "video edit")), expected["video edit"])
    sampler = start(load(root, memory_budget=28 << 20), "new image")
    assert sampler.describe()["plan"]["available_bytes"] <= 28 << 20 and close(result(sampler), expected["new image"])
    errors = [
        relative_error(torch.tensor(result(start(load(root, precision=name), "edit"))), torch.tensor(expected["edit"]))
        for name in ("bf16", "int8")
    ]
    assert errors[0] < errors[1] < 0.08


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("video", {"pixel_frames": 125}, "past the position table; the limit at that size is 121 frames"),
        ("video", {"video": CLIP}, "1 images and 1 videos"),
        ("image", {"video": CLIP}, "use the task `video`"),
        ("image", {"image": PHOTO, "source_noise": np.zeros((48, 9, 9), np.float32)}, "the source's noise"),
        ("text", {"video": CLIP[0]}, r"\[frames, height, width"),
        ("text", {"video": CLIP[:1], "fps": 60}, "too short"),
        ("text", {"vit_resolution": 4096, "video": np.zeros((69, 2, 2, 3), np.uint8)}, "the limit is 128000"),
    ],
)
def test_a_refusal_leaves_the_context_as_it_was(model, task, options, message):
    cache = model.cache(**SMALL)
    cache.append(image=PHOTO)
    before = cache.to_bytes()
    with pytest.raises(rillet.InvalidArgumentError, match=message):
        model.sampler(task, context=cache, prompt="A fox.", **options)
    with pytest.raises(rillet.InvalidArgumentError, match="the limit is 128000"):
        cache.append(image=PHOTO, text="1" * 128000)
    assert cache.to_bytes() == before


def write_video(path, frames, fps):
    header = f"YUV4MPEG2 W32 H32 F{fps}:1 Ip A1:1 C444\n".encode()
    path.write_bytes(header + b"".join(b"FRAME\n" + bytes([16 + 9 * frame]) * 3 * 32 * 32 for frame in range(frames)))
    return path


def test_the_commands_read_videos_and_warn_of_one_that_is_sped_up(root, tmp_path):
    flags = ["-m", root, "-p", "Why?", "--device=cpu", "--set=vae_resolution=32", "--set=vit_resolution=32"]
    short, long = write_video(tmp_path / "short.y4m", 18, 24), write_video(tmp_path / "long.y4m", 9, 1)
    said = [
        subprocess.run([BUILD / "rillet", "text", *flags, "--max-tokens=2", "--video", path], capture_output=True, check=True)
        for path in (short, long)
    ]
    assert b"sped up" not in said[0].stderr and b"lasts 9.0 s" in said[1].stderr and b"sped up 1.5 times" in said[1].stderr
    assert run(BUILD / "rillet", "text", *flags, "--max-tokens=2", "--video=-", input=short.read_bytes()) == said[0].stdout
    edited = run(BUILD / "rillet", "video", *flags, "--steps=1", "--video", short, "-o", "-")
    assert b" W32 H32 F12:1 " in edited and edited.count(b"FRAME\n") == 9
    new = run(BUILD / "rillet", "video", *flags, "--steps=1", "--size=32x16", "--frames=6", "-o", "-")
    assert new.count(b"FRAME\n") == 5
    assert "has no option `video`" in refusal("text", "-m", GOLDEN / "bagel/checkpoints/tiny", "-p", "a", "--video", short)


@pytest.mark.parametrize("name", ["t2i", "i2v", "edit-image", "edit-video"])
def test_the_first_steps_velocities_are_the_publishers(name):
    case = GOLDEN / "lance/cases" / name
    found = replay_folder(case, GOLDEN / "lance/checkpoints" / json.loads((case / "case.json").read_text())["checkpoint"])
    assert relative_error(found["probe.velocities"], load_file(case / "expected.safetensors")["probe.velocities"]) < 1e-4


def test_the_vision_encoder_matches_transformers():
    from transformers.models.qwen2_5_vl import configuration_qwen2_5_vl, modeling_qwen2_5_vl

    config = configuration_qwen2_5_vl.Qwen2_5_VLVisionConfig(
        **json.loads((TINY / "files/Qwen2.5-VL-ViT/config.json").read_text())
    )
    theirs = modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel(config)
    theirs.load_state_dict(recipe.load(TINY, "Qwen2.5-VL-ViT/vit.safetensors", "cpu", torch.float32))
    # The windows at the bottom and at the right are smaller than the others.
    ours = load(TINY).run("embed_image", image=PHOTO, vit_resolution=176, vae_resolution=32)
    mean, std = torch.tensor([0.48145466, 0.4578275, 0.40821073]), torch.tensor([0.26862954, 0.26130258, 0.27577711])
    pixels = (torch.tensor(ours["vit_rgb"]) / 255 - mean) / std
    rows, columns = (side // 28 for side in pixels.shape[:2])
    patches = pixels.view(rows, 2, 14, columns, 2, 14, 3, 1).expand(*[-1] * 7, 2).permute(0, 3, 1, 4, 6, 7, 2, 5)
    with torch.no_grad():
        embedding = theirs(patches.reshape(4 * rows * columns, -1), torch.tensor([[1, 2 * rows, 2 * columns]])).pooler_output
    assert rows % 4 and columns % 4 and relative_error(torch.tensor(ours["embedding"]), embedding) < 1e-4

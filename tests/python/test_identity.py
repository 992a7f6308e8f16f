"""Whether two models are the same is decided by all of their content, and never by a path, a sample or an earlier read."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import rillet
import torch
from safetensors.torch import load_file, save_file
from support import GOLDEN, ROOT, wan_velocity, write_checkpoint
from test_plugins import HEAT_MODEL, heat

pytestmark = pytest.mark.usefixtures("built_library")

MODELS = {"wan": "longlive2-tiny", "bagel": "tiny", "hunyuan": "tiny", "flood": "flood-tiny", "lance": "tiny"}
STREAM = {"prompt": "a", "width": 32, "height": 32, "num_frame_per_block": 2, "local_attn_size": 6, "sink_size": 2}
REQUESTS = {
    "wan": ("stream", STREAM | {"sampling_steps": 2}),
    "bagel": ("text", {"prompt": "a"}),
    "lance": ("text", {"prompt": "a"}),
    "hunyuan": ("text", {"prompt": "a", "system_prompt": ""}),
    "flood": ("motion", {"prompt": "a", "window": 60}),
}
UMT5 = "models_t5_umt5-xxl-enc-bf16.pth"


def recipe(family, name=None):
    return GOLDEN / family / "checkpoints" / (name or MODELS[family])


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {family: write_checkpoint(recipe(family), tmp_path_factory.mktemp(family)) for family in MODELS}


def load(path, **options):
    return rillet.load(path, device="cpu", **options)


def sampler_of(model):
    task, request = REQUESTS[model.describe()["family"]]
    return model.sampler(task, **request)


def tensors_in(content):
    for name, value in content.items():
        yield from tensors_in(value) if isinstance(value, dict) else [(name, value)]


def change_tensor(ending, change=lambda tensor: tensor.view(-1)[-1:].add_(1)):
    """Unless `change` says otherwise, in its last value, which no sample holds."""

    def edit(path):
        content = load_file(path) if path.suffix == ".safetensors" else torch.load(path)
        change(next(tensor for name, tensor in tensors_in(content) if name.endswith(ending)))
        (save_file if path.suffix == ".safetensors" else torch.save)(content, path)

    return edit


def change_json(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def swap_two_tokens(path):
    tokenizer = json.loads(path.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    first, second = (70, 71) if isinstance(vocabulary, list) else list(vocabulary)[70:72]
    vocabulary[first], vocabulary[second] = vocabulary[second], vocabulary[first]
    path.write_text(json.dumps(tokenizer))


def set_time_scale(path):
    path.write_text(path.read_text().replace("    root_dim:", "    time_embedding_scale: 7.0\n    root_dim:"))


def edited(original, folder, file, edit):
    shutil.copytree(original, folder)
    edit(min(folder.rglob(file), key=lambda path: len(path.parts)))
    return folder


@pytest.mark.parametrize(
    ("family", "file", "edit", "part"),
    [
        ("wan", "model_bf16.pt", change_tensor("blocks.1.ffn.0.weight"), "network"),
        ("wan", UMT5, change_tensor("token_embedding.weight"), "text_encoder"),
        ("wan", "Wan2.2_VAE.pth", change_tensor("encoder.middle.0.residual.2.weight"), "encoder"),
        ("wan", "tokenizer.json", swap_two_tokens, "tokenizer"),
        ("wan", "config.json", change_json(eps=1e-2), "config"),
        ("bagel", "ema.safetensors", change_tensor("embed_tokens.weight", lambda rows: rows[:200].neg_()), "network"),
        ("bagel", "ae.safetensors", change_tensor("encoder.conv_out.weight"), "vae"),
        ("bagel", "llm_config.json", change_json(rope_theta=1e4), "config"),
        ("lance", "model.safetensors", change_tensor("embed_tokens.weight"), "network"),
        ("lance", "vit.safetensors", change_tensor("blocks.0.attn.qkv.weight"), "vision"),
        ("lance", "Wan2.2_VAE.pth", change_tensor("encoder.middle.0.residual.2.weight"), "vae"),
        ("lance", "llm_config.json", change_json(rope_theta=77.0), "config"),
        ("lance", "tokenizer.json", swap_two_tokens, "tokenizer"),
        ("hunyuan", "model-0001-*", change_tensor("wte.weight"), "network"),
        ("hunyuan", "config.json", change_json(moe_topk=[2, 2]), "config"),
        ("hunyuan", "config.json", change_json(rope_theta=500.0), "config"),
        ("hunyuan", "tokenizer.json", swap_two_tokens, "tokenizer"),
        ("flood", "model.ckpt", change_tensor("blocks.0.ffn.0.weight"), "network"),
        ("flood", "config.yaml", set_time_scale, "config"),
        ("flood", UMT5, change_tensor("blocks.0.attn.q.weight"), "text_encoder"),
    ],
)
def test_state_is_refused_by_a_model_that_a_sample_cannot_tell_apart(originals, tmp_path, family, file, edit, part):
    model, other = load(originals[family]), load(edited(originals[family], tmp_path / "other", file, edit))
    assert model.describe()["fingerprint"] == other.describe()["fingerprint"]
    with pytest.raises(rillet.InvalidArgumentError, match=f"another model, which differs from this one in: {part}$"):
        other.load_sampler(sampler_of(model).to_bytes())


def test_state_is_refused_under_another_scaling_of_rope(originals, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    other = load(edited(originals["bagel"], tmp_path / "other", "llm_config.json", change_json(rope_scaling=yarn)))
    with pytest.raises(rillet.InvalidArgumentError, match="differs from this one in: config"):
        other.load_cache(load(originals["bagel"]).cache().to_bytes())


@pytest.mark.parametrize("family", MODELS)
def test_paths_precision_and_the_wording_of_a_config_do_not_matter(originals, tmp_path, family):
    def reword(path):
        if path.suffix == ".json":
            change_json(_name_or_path="/another/place")(path)
        else:
            path.write_text("# A comment.\n" + path.read_text())

    other = load(edited(originals[family], tmp_path / "other", "config.*", reword), precision="bf16")
    other.load_sampler(sampler_of(load(originals[family])).to_bytes()).step()


def test_a_decoder_depends_on_all_of_its_vae_and_a_sampler_does_not(originals, tmp_path):
    folder = edited(originals["wan"], tmp_path / "other", "MG-LightVAE.pth", change_tensor("decoder.conv_in.weight"))
    model, other = (load(path, vae_file="MG-LightVAE.pth") for path in (originals["wan"], folder))
    with pytest.raises(rillet.BadFileError, match="another VAE"):
        other.load_decoder(model.decoder().to_bytes())
    other.load_sampler(sampler_of(model).to_bytes()).step()


def test_the_identity_is_of_the_files_as_they_were_opened(originals, tmp_path):
    expected = load(originals["wan"]).run("identity")
    assert set(expected["parts"]) == {"network", "config", "tokenizer", "text_encoder", "encoder", "decoder"}
    folder = shutil.copytree(originals["wan"], tmp_path / "model")
    loaded, unloaded = load(folder, parts=["network"]), load(folder, parts=[])
    # torch.save writes in place.
    change_tensor("blocks.1.ffn.0.weight")(folder / "model_bf16.pt")
    shutil.rmtree(folder)
    assert loaded.run("identity") == expected
    with pytest.raises(rillet.BadFileError, match="has changed since it was opened"):
        unloaded.run("identity")


def test_a_recipe_is_its_own_identity(tmp_path):
    """Its 80 billion weights are never made."""
    original = ROOT / "bench/recipes/full-instruct"
    other = edited(original, tmp_path / "other", "recipe.json", change_json(salt="another"))
    first, again, salted = (load(path, parts=[]).run("identity")["identity"] for path in (original, original, other))
    assert first == again != salted


def test_a_family_that_says_nothing_depends_on_all_that_it_read(prefix, tmp_path):
    runtime = rillet.Runtime(device="cpu", plugins=[str(heat(prefix, tmp_path))])

    def identity(name, last):
        (tmp_path / name).mkdir()
        table = torch.cat([torch.zeros(9999), torch.tensor([last])])
        save_file(load_file(HEAT_MODEL / "heat.safetensors") | {"table": table}, tmp_path / name / "heat.safetensors")
        return runtime.load(tmp_path / name).run("identity")["identity"]

    assert identity("a", 1.0) == identity("b", 1.0) != identity("c", 2.0)


def test_every_byte_of_a_derived_tensor_counts():
    model, name = load(recipe("bagel")), "language_model.lm_head.weight"
    weight = np.random.default_rng(0).standard_normal((512, 512), np.float32)
    saved = model.derive(tensors={name: weight}).cache().to_bytes()
    model.derive(tensors={name: np.asfortranarray(weight)}).load_cache(saved)
    weight[1::2] *= -1
    with pytest.raises(rillet.InvalidArgumentError, match="differs from this one in: derived"):
        model.derive(tensors={name: weight}).load_cache(saved)


def write_adapter(path, sign):
    """The two signs give files that are equal in each tensor's middle."""
    random = torch.Generator().manual_seed(0)
    down, up = torch.randn(16, 256, generator=random) / 8, torch.randn(256, 16, generator=random) / 8
    up[:64] *= sign
    torch.save({"blocks.0.self_attn.v.lora_A.weight": down, "blocks.0.self_attn.v.lora_B.weight": up}, path)
    return {"file": str(path)}


@pytest.mark.parametrize("second", ["a.pt", "b.pt"])
@pytest.mark.parametrize("parts", [[], ["network"]])
def test_deriving_takes_an_adapter_that_looks_like_the_last(originals, tmp_path, second, parts):
    first = load(originals["wan"], lora=write_adapter(tmp_path / "a.pt", 1), parts=parts)
    saved = sampler_of(load(originals["wan"], lora={"file": str(tmp_path / "a.pt")})).to_bytes()
    lora = write_adapter(tmp_path / second, -1)
    derived, fresh = first.derive(lora=lora), load(originals["wan"], lora=lora)
    assert np.array_equal(wan_velocity(derived), wan_velocity(fresh))
    assert derived.run("identity") == fresh.run("identity")
    with pytest.raises(rillet.InvalidArgumentError, match="differs from this one in: network"):
        derived.load_sampler(saved)


@pytest.mark.parametrize(
    ("family", "file"), [("bagel", "ema.safetensors"), ("hunyuan", "model-0001-*"), ("lance", "model.safetensors")]
)
def test_an_export_is_refused_by_another_model(originals, tmp_path, family, file):
    model = load(originals[family])
    other = load(edited(originals[family], tmp_path / "other", file, change_tensor("self_attn.o_proj.weight")))
    sampler = sampler_of(model)
    sampler.step()
    export = sampler.fork_cache("context").export()
    assert export["model"] == model.run("identity")["identity"]
    with pytest.raises(rillet.InvalidArgumentError, match="another model"):
        other.cache(**export)
    unnamed = {name: value for name, value in export.items() if name != "model"}
    assert np.array_equal(other.cache(**unnamed).export()["keys"], load(originals[family]).cache(**export).export()["keys"])


def on_two_ranks(name, body):
    def run(rank):
        return body(rank, rillet.Runtime(device="cpu", threads=1, rank=rank, ranks=2, ranks_id=name, ranks_timeout=120))

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(run, range(2)))


def test_ranks_refuse_shares_of_different_saves():
    def body(rank, runtime):
        model = runtime.load(recipe("wan"))
        sampler = sampler_of(model)
        sampler.step()
        steered, early = sampler.fork(), sampler.to_bytes()
        steered.update(prompt="b")
        sampler.step()
        for other in sampler.to_bytes(), steered.to_bytes():
            with pytest.raises(rillet.InvalidArgumentError, match="ranks 0 and 1 are loading shares of different saves"):
                model.load_sampler([early, other][rank])
        resumed = model.load_sampler(early)
        resumed.step()
        # The same calls have made these two, so their shares go together.
        model.load_sampler([resumed, sampler][rank].to_bytes()).step()

    on_two_ranks("saves", body)


def test_ranks_compare_all_of_their_own_copies(originals, tmp_path):
    same = shutil.copytree(originals["wan"], tmp_path / "same")
    other = edited(originals["wan"], tmp_path / "other", "model_bf16.pt", change_tensor("blocks.1.ffn.0.weight"))

    def body(rank, runtime):
        runtime.load([originals["wan"], same][rank])
        with pytest.raises(rillet.BadFileError, match=r"different models: `model_bf16\.pt`"):
            runtime.load([originals["wan"], other][rank])

    on_two_ranks("copies", body)


@pytest.mark.parametrize("format", [1, 2])
def test_state_of_packed_adapted_and_derived_models_opens(format):
    folder, bagel = ROOT / f"tests/formats/state-{format}-variants", load(recipe("bagel"))
    norm = {"language_model.model.norm.weight": np.arange(512, dtype=np.float32)}
    for name, model, other in [
        ("packed", load(ROOT / "tests/formats/packed-1"), load(recipe("hunyuan"))),
        ("adapted", load(recipe("wan"), lora={"file": "lora.pt", "strength": 0.5}), load(recipe("wan"))),
        ("derived", bagel.derive(tensors=norm), bagel),
    ]:
        model.load_sampler(folder / f"{name}.sampler").step()
        with pytest.raises(rillet.InvalidArgumentError, match="another model"):
            other.load_sampler(folder / f"{name}.sampler")


def test_saving_over_a_file_keeps_its_mode(tmp_path):
    cache, path = load(recipe("bagel")).cache(), tmp_path / "a.cache"
    path.touch()
    for mode in 0o600, 0o666:
        path.chmod(mode)
        cache.save(path)
        assert path.stat().st_mode & 0o777 == mode and path.read_bytes() == cache.to_bytes()


def test_state_may_come_through_a_pipe(tmp_path):
    model, pipe = load(recipe("wan")), tmp_path / "pipe"
    saved = sampler_of(model).to_bytes()
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_bytes, args=[saved], daemon=True).start()
    assert model.load_sampler(pipe).to_bytes() == saved
    threading.Thread(target=pipe.write_bytes, args=[saved[:-3]], daemon=True).start()
    with pytest.raises(rillet.BadFileError, match="cut short"):
        model.load_sampler(pipe)

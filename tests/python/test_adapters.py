"""Adapters in each naming give what merging them by hand gives."""

import json

import numpy as np
import pytest
import rillet
import torch
from safetensors.torch import load_file, save_file
from support import GOLDEN, wan_velocity, write_checkpoint

pytestmark = pytest.mark.usefixtures("built_library")

RANK = 4
IN_DIFFUSERS = {"blocks.0.self_attn.q": "blocks.0.attn1.to_q", "blocks.1.ffn.2": "blocks.1.ffn.net.2"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint("longlive2-tiny", tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def network(folder):
    state = torch.load(folder / "model_bf16.pt")["generator"]
    return {name.removeprefix("model."): tensor.float() for name, tensor in state.items()}


def factors(weight, seed):
    random = torch.Generator().manual_seed(seed)
    return (torch.randn(shape, generator=random) / 8 for shape in [(RANK, weight.shape[1]), (len(weight), RANK)])


def write(path, network, pattern, down="lora_A", up="lora_B", alpha=None, seed=0, header=None):
    """Gives what the adapter adds to each weight, before any scale."""
    state, changes = {}, {}
    for module, other in IN_DIFFUSERS.items():
        name = pattern.format(wan=module, diffusers=other, kohya=module.replace(".", "_"))
        a, b = factors(network[f"{module}.weight"], seed)
        state |= {f"{name}.{down}.weight": a, f"{name}.{up}.weight": b} | (
            {} if alpha is None else {f"{name}.alpha": alpha.clone()}
        )
        changes[f"{module}.weight"] = b @ a
    save_file(state, path, header)
    return changes


def load(folder, **options):
    return rillet.load(folder, device="cpu", parts=["network"], **options)


def assert_merged(model, folder, network, scratch, *scaled_changes, **options):
    merged = {
        name: sum((scale * changes.get(name, 0) for scale, changes in scaled_changes), tensor) for name, tensor in network.items()
    }
    save_file(merged, scratch / "merged.safetensors")
    got, expected = wan_velocity(model), wan_velocity(load(folder, weights=str(scratch / "merged.safetensors"), **options))
    assert np.linalg.norm(got - expected) < 1e-3 * np.linalg.norm(wan_velocity(load(folder, **options)) - expected)


@pytest.mark.parametrize(
    ("pattern", "names", "alpha", "scale"),
    [
        ("base_model.model.{wan}", ["lora_A", "lora_B"], None, 1),
        ("{wan}", ["lora_A.default", "lora_B.default"], None, 1),
        ("base_model.model.{wan}", ["lora_A.style", "lora_B.style"], None, 1),
        ("transformer.{diffusers}", ["lora_A", "lora_B"], None, 1),
        ("module.student.{diffusers}", ["lora_A", "lora_B"], None, 1),
        ("unet.base_model.model.{wan}", ["lora_A", "lora_B"], None, 1),
        ("lycoris_{kohya}", ["lora_down", "lora_up"], torch.tensor(1.0), 0.25),
        ("diffusion_model.{wan}", ["lora_down", "lora_up"], torch.tensor(2.0).half(), 0.5),
        ("lora_unet_{kohya}", ["lora_down", "lora_up"], torch.tensor(8), 2),
    ],
)
def test_a_naming(folder, network, tmp_path, pattern, names, alpha, scale):
    changes = write(tmp_path / "a.safetensors", network, pattern, *names, alpha)
    assert_merged(load(folder, lora={"file": str(tmp_path / "a.safetensors")}), folder, network, tmp_path, (scale, changes))


def by_diffusers(prefix, **config):
    return {"lora_adapter_metadata": json.dumps({prefix + key: value for key, value in (config | {"r": RANK}).items()})}


def scaled(changes, scales):
    return [(scale, {name: change}) for scale, (name, change) in zip(scales, changes.items(), strict=True)]


@pytest.mark.parametrize(
    ("pattern", "header", "scales"),
    [
        ("transformer.{diffusers}", by_diffusers("transformer.", lora_alpha=16), [4, 4]),
        ("{diffusers}", by_diffusers("", lora_alpha=16, use_rslora=True), [8, 8]),
        ("transformer.{diffusers}", by_diffusers("transformer.", lora_alpha=16, alpha_pattern={"attn1.to_q": 2}), [0.5, 4]),
        ("transformer.{diffusers}", {"lora_alpha": "16"}, [4, 4]),
        ("transformer.{diffusers}", {"lora_config": json.dumps({"r": RANK, "lora_alpha": 2})}, [0.5, 0.5]),
        ("lora_unet_{kohya}", {"ss_network_alpha": "2.0", "ss_network_dim": "4"}, [0.5, 0.5]),
        ("transformer.{diffusers}", {"ss_network_alpha": "2.0"}, [1, 1]),
    ],
)
def test_the_header_gives_alpha(folder, network, tmp_path, pattern, header, scales):
    names = ["lora_down", "lora_up"] if "kohya" in pattern else []
    changes = write(path := tmp_path / "a.safetensors", network, pattern, *names, header=header)
    assert_merged(load(folder, lora={"file": str(path)}), folder, network, tmp_path, *scaled(changes, scales))


@pytest.mark.parametrize(
    ("file", "given", "config", "scales"),
    [
        ("adapter_model.safetensors", "adapter_model.safetensors", {}, [3, 3]),
        ("adapter_model.safetensors", "", {}, [3, 3]),
        ("style.safetensors", "style.safetensors", {}, [3, 3]),
        ("adapter_model.safetensors", "", {"use_rslora": True}, [6, 6]),
        ("adapter_model.safetensors", "", {"alpha_pattern": {r"^blocks\.[1-9]\.ffn.*": 2, "attn.q": 1}}, [3, 0.5]),
    ],
)
def test_peft_s_config_gives_alpha(folder, network, tmp_path, file, given, config, scales):
    changes = write(tmp_path / file, network, "base_model.model.{wan}")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"lora_alpha": 12, "r": RANK} | config))
    assert_merged(load(folder, lora={"file": str(tmp_path / given)}), folder, network, tmp_path, *scaled(changes, scales))


def test_deriving_reads_peft_s_config_as_it_is(folder, network, tmp_path):
    changes, model = write(tmp_path / "adapter_model.safetensors", network, "{wan}"), load(folder)
    for alpha in 12, 2:
        (tmp_path / "adapter_config.json").write_text(json.dumps({"lora_alpha": alpha, "r": RANK}))
        model = model.derive(lora={"file": str(tmp_path)})
    assert_merged(model, folder, network, tmp_path, (0.5, changes))


def test_a_factor_s_bias_is_scaled_with_it(folder, network, tmp_path):
    changes = write(path := tmp_path / "a.safetensors", network, "{wan}")
    bias = changes["blocks.1.ffn.2.bias"] = torch.linspace(-1, 1, 256)
    save_file(load_file(path) | {"blocks.1.ffn.2.lora_B.bias": bias}, path)
    assert_merged(load(folder, lora={"file": str(path), "alpha": 8}), folder, network, tmp_path, (2, changes))


def test_what_cannot_be_applied_is_named(folder, network, tmp_path):
    write(path := tmp_path / "a.safetensors", network, "{wan}")
    state, model, module = load_file(path), load(folder), "lycoris_blocks_0_self_attn_q"

    def ones(*names):
        return {name: torch.ones(4, 4) for name in names}

    for tensors, config, cause in [
        (ones(f"{module}.alpha", f"{module}.lokr_w1", f"{module}.lokr_w2"), {}, "is of LoKr"),
        (ones(f"{module}.alpha", f"{module}.hada_w1_a", f"{module}.hada_w1_b"), {}, "is of LoHa"),
        (state | ones(f"{module}.oft_blocks"), {}, "is of OFT"),
        (state | ones("base_model.model.head.head.weight"), {}, "`modules_to_save`"),
        (ones(*(f"blocks.0.self_attn.q.lora_{half}.{name}.weight" for half in "AB" for name in "xy")), {}, "active: x, y"),
        (state, {"init_lora_weights": "pissa_niter_4"}, "changed base weights"),
        (state, {"peft_type": "ADALORA"}, "of the kind ADALORA"),
        (state, {"r": 32}, "is for another rank"),
        ({f"transformer_2.{name}": tensor for name, tensor in state.items()}, {}, "no tensor is a `lora_A`"),
        ({f"text_encoder.{name}": tensor for name, tensor in state.items()}, {}, "no tensor is a `lora_A`"),
    ]:
        save_file(tensors, path)
        (tmp_path / "adapter_config.json").write_text(json.dumps(config))
        with pytest.raises((rillet.UnsupportedError, rillet.BadFileError), match=cause):
            model.derive(lora={"file": str(path)})


def test_several_with_strengths_and_whole_differences(folder, network, tmp_path):
    first = write(tmp_path / "a.safetensors", network, "{wan}")
    targets = {"blocks.0.norm3.diff": "blocks.0.norm3.weight", "blocks.0.ffn.0.diff_b": "blocks.0.ffn.0.bias"}
    targets |= {"blocks.1.diff_m": "blocks.1.modulation", "blocks.0.self_attn.q.diff": "blocks.0.self_attn.q.weight"}
    second = {name: network[name].flip(-1) / 2 for name in targets.values()}
    save_file({f"diffusion_model.{name}": second[target] for name, target in targets.items()}, tmp_path / "b.safetensors")
    lora = [
        {"file": str(tmp_path / "a.safetensors"), "strength": -0.5},
        {"file": str(tmp_path / "b.safetensors"), "strength": 0.75},
    ]
    assert_merged(load(folder, lora=lora), folder, network, tmp_path, (-0.5, first), (0.75, second))
    assert_merged(load(folder).derive(lora=lora), folder, network, tmp_path, (-0.5, first), (0.75, second))


def test_merging_comes_before_quantising(folder, network, tmp_path):
    changes = write(tmp_path / "a.safetensors", network, "{wan}")
    model = load(folder, precision="fp8").derive(lora={"file": str(tmp_path / "a.safetensors")})
    assert_merged(model, folder, network, tmp_path, (1, changes), precision="fp8")
    plain = wan_velocity(load(folder, precision="bf16", lora={"file": str(tmp_path / "a.safetensors")}))
    assert 0.02 < np.linalg.norm(wan_velocity(model) - plain) / np.linalg.norm(plain) < 0.15


def test_what_does_not_apply_is_counted(folder, network, tmp_path, caplog):
    write(path := tmp_path / "a.safetensors", network, "{wan}")
    state, model = load_file(path), load(folder)
    strays = {f"blocks.{block}.cross_attn.k_img.lora_{half}.weight": torch.ones(4, 4) for block in (0, 1) for half in "AB"}
    save_file(state | strays, path)
    model.derive(lora={"file": str(path)})
    (line,) = caplog.messages
    assert "4 tensors were applied and 4 were not" in line and "k_img" in line
    for tensors, error, cause in [
        (strays, rillet.BadFileError, "no tensor is a `lora_A`"),
        (state | {"blocks.0.self_attn.q.dora_scale": torch.ones(256)}, rillet.UnsupportedError, "DoRA"),
        (
            state | {"blocks.1.ffn.2.lora_B.weight": torch.ones(9, RANK)},
            rillet.BadFileError,
            r"do not fit a weight of \[256, 512\]",
        ),
    ]:
        save_file(tensors, path)
        with pytest.raises(error, match=cause):
            model.derive(lora={"file": str(path)})


def after_steps(task, count, output, **request):
    def run(model):
        sampler = model.sampler(task, prompt="a", **request)
        for _ in range(count):
            sampler.step()
        return sampler.read(output)

    return run


@pytest.mark.parametrize(
    ("checkpoint", "module", "shape", "run"),
    [
        ("wan/checkpoints/longlive2-tiny", "blocks.0.self_attn.k", (256, 256), wan_velocity),
        (
            "bagel/checkpoints/tiny",
            "language_model.model.layers.0.mlp.up_proj",
            (768, 512),
            after_steps("text", 1, "token_log_probs"),
        ),
        (
            "lance/checkpoints/tiny",
            "language_model.model.layers.0.mlp.up_proj",
            (768, 512),
            after_steps("text", 1, "token_log_probs"),
        ),
        ("hunyuan/checkpoints/tiny", "model.layers.0.self_attn.o_proj", (256, 512), after_steps("text", 1, "token_log_probs")),
        ("flood/checkpoints/flood-tiny", "blocks.0.self_attn.v", (256, 256), after_steps("motion", 30, "frame", cfg_scale=1)),
    ],
)
def test_deriving_shares_the_rest_and_leaves_nothing_behind(tmp_path, checkpoint, module, shape, run):
    a, b = factors(torch.empty(shape), 0)
    save_file({f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}, tmp_path / "a.safetensors")
    runtime, lora = rillet.Runtime(device="cpu"), {"file": str(tmp_path / "a.safetensors")}
    model = runtime.load(GOLDEN / checkpoint, parts=["network"])
    alone = runtime.describe()["memory"]["used_bytes"]
    adapted = model.derive(lora=lora)
    assert runtime.describe()["memory"]["used_bytes"] - alone < alone / 2
    removed = adapted.derive(lora=[])
    assert np.array_equal(run(adapted), run(runtime.load(GOLDEN / checkpoint, lora=lora)))
    assert np.array_equal(run(removed), run(model)) and not np.array_equal(run(adapted), run(model))
    fingerprints = [each.describe()["fingerprint"] for each in (model, removed, adapted)]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]

"""The error of quantised weights on a trained model's matrices. They are read back as `docs/packing.md` defines them."""

import json

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from support import BUILD, GOLDEN, run, write_checkpoint

MODEL = "google/flan-t5-small"
STEPS = torch.tensor([35, 22, 16, 12, 9, 6, 3, 0])


def from_four_bits(codes, tops, scales):
    words = codes.view(torch.int32).long()[..., None]
    word, weight = torch.arange(16)[:, None], torch.arange(8)
    sizes = (tops[..., None, None] - STEPS[words >> 4 * weight & 7]).to(torch.uint8).view(torch.float8_e4m3fn).float()
    signs = 1 - 2 * (words >> (weight % 4 * 8 + weight // 4 * 4 + 3) & 1)
    columns = word % 4 * 32 + weight // 4 * 16 + word // 4 * 4 + weight % 4
    groups = (sizes * signs).flatten(2)[..., columns.flatten().argsort()]
    return groups.transpose(0, 1).flatten(1) * scales[:, None]


def uniform_four_bits(matrix):
    """The usual integers from -7 to 7, with a scale for each 128."""
    groups = matrix.view(-1, 128)
    scales = groups.abs().amax(1, keepdim=True) / 7
    return ((groups / scales).round() * scales).view_as(matrix)


def with_trained_experts(folder, trained):
    """A golden checkpoint, widened so that each expert is one of the trained model's feed-forward layers."""
    write_checkpoint(GOLDEN / "hunyuan/checkpoints/tiny", folder)
    config, index = json.loads((folder / "config.json").read_text()), folder / "model.safetensors.index.json"
    config |= {"hidden_size": 512, "moe_intermediate_size": 1024}
    (folder / "config.json").write_text(json.dumps(config))
    index.unlink()
    shapes = {"model.wte": (512, 512), "lm_head": (512, 512), "model.ln_f": (512,)}
    layer = {"input_layernorm": (512,), "post_attention_layernorm": (512,), "mlp.gate.wg": (8, 512)}
    layer |= {"self_attn.qkv_proj": (1024, 512), "self_attn.o_proj": (512, 512)}
    layer |= {"self_attn.query_layernorm": (128,), "self_attn.key_layernorm": (128,)}
    layer |= {"mlp.shared_mlp.gate_and_up_proj": (2048, 512), "mlp.shared_mlp.down_proj": (512, 1024)}
    shapes |= {f"model.layers.{number}.{name}": shape for number in range(2) for name, shape in layer.items()}
    experts = {}
    for number, stack in enumerate(["encoder.block.{}.layer.1", "decoder.block.{}.layer.2"]):
        for expert in range(8):
            gate, up, down = (trained[f"{stack.format(expert)}.DenseReluDense.{name}.weight"] for name in ["wi_0", "wi_1", "wo"])
            module = f"model.layers.{number}.mlp.experts.{expert}"
            experts |= {f"{module}.gate_and_up_proj.weight": torch.cat([up, gate]), f"{module}.down_proj.weight": down}
    save_file({f"{name}.weight": torch.zeros(shape) for name, shape in shapes.items()} | experts, folder / "model.safetensors")
    return experts


def test_error_on_trained_matrices(tmp_path):
    try:
        trained = load_file(hf_hub_download(MODEL, "model.safetensors"))
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")
    experts, packed = with_trained_experts(tmp_path / "model", trained), {}
    for bits in [4, 8]:
        run(
            BUILD / "rillet",
            "pack",
            tmp_path / "model",
            "-o",
            tmp_path / str(bits),
            "--device",
            "cpu",
            "--set",
            f"expert_bits={bits}",
        )
        packed |= load_file(tmp_path / str(bits) / "weights-00001.safetensors")
    forms = {
        "four bits": lambda name: from_four_bits(*(packed[f"packed/{form}/{name}"] for form in ["q4", "q4-tops", "q4-scales"])),
        "uniform": lambda name: uniform_four_bits(experts[name]),
        "fp8": lambda name: packed[f"packed/fp8/{name}"].float() * packed[f"packed/fp8-scales/{name}"][:, None],
    }
    errors = {
        form: torch.stack([(restore(name) - matrix).norm() / matrix.norm() for name, matrix in experts.items()])
        for form, restore in forms.items()
    }
    print({form: f"mean {each.mean():.4f}, worst {each.max():.4f}" for form, each in errors.items()})
    assert (errors["four bits"] < errors["uniform"]).all() and errors["four bits"].mean() < 0.1
    # The lower bounds show that the weights were rounded at all.
    assert len(experts) == 32 and 0.08 < errors["four bits"].min() and errors["four bits"].max() < 0.125
    assert 0.02 < errors["fp8"].min() and errors["fp8"].max() < 0.03

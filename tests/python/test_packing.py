"""What a packed model holds, who may read it, and what it makes of files that have changed since."""

import json
import shutil

import numpy as np
import pytest
import rillet
import torch
from safetensors.torch import save_file
from support import wan_velocity, write_checkpoint

pytestmark = pytest.mark.usefixtures("built_library")

UMT5, TOKENIZER = "models_t5_umt5-xxl-enc-bf16.pth", "google/umt5-xxl/tokenizer.json"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint("longlive2-tiny", tmp_path_factory.mktemp("model"))


@pytest.fixture
def runtime():
    return rillet.Runtime(device="cpu")


def mode(path):
    return path.stat().st_mode & 0o777


def write_adapter(path, seed, **metadata):
    random = torch.Generator().manual_seed(seed)
    shapes = {"A": (4, 256), "B": (256, 4)}
    factors = {f"blocks.0.self_attn.v.lora_{half}.weight": torch.randn(shapes[half], generator=random) / 8 for half in shapes}
    save_file(factors, path, metadata)
    return {"file": str(path)}


def test_a_pack_holds_what_the_model_reads_and_its_licences(folder, runtime, tmp_path):
    folder = shutil.copytree(folder, tmp_path / "model")
    for name in "notes.txt", "license_keys.txt", "LICENSE.txt", "google/NOTICE":
        (folder / name).write_text(name)
    (folder / "config.json").chmod(0o600)
    (folder / UMT5).chmod(0o600)
    (folder / "google").chmod(0o700)
    folder.chmod(0o750)
    runtime.pack(folder, packed := tmp_path / "packed")
    files = packed / "files"
    copied = {str(path.relative_to(files)): mode(path) for path in files.rglob("*") if path.is_file()}
    usual = mode(folder / "LICENSE.txt")
    assert copied == {"LICENSE.txt": usual, "config.json": 0o600, "google/NOTICE": 0o600, TOKENIZER: 0o600}
    weights = json.loads((packed / "packed.json").read_text())["weights"]
    modes = {path: mode(packed / file["shards"][0]) for path, file in weights.items()}
    assert modes == {"model_bf16.pt": usual, "Wan2.2_VAE.pth": usual, UMT5: 0o600}
    assert mode(packed) & ~0o750 == 0
    assert runtime.load(packed).run("identity") == runtime.load(folder).run("identity")


def test_an_empty_folder_is_filled_and_not_replaced(folder, runtime, tmp_path):
    """A mount point cannot be replaced, and a new file system has `lost+found`."""
    (packed := tmp_path / "mount").mkdir(0o700)
    (packed / "lost+found").mkdir()
    inode = packed.stat().st_ino
    with pytest.raises(rillet.NotFoundError):
        runtime.pack(folder, packed, lora={"file": "missing.safetensors"})
    assert [path.name for path in packed.iterdir()] == ["lost+found"]
    runtime.pack(folder, packed)
    assert (packed.stat().st_ino, mode(packed)) == (inode, 0o700) and not list(tmp_path.rglob("*.partial"))
    assert np.array_equal(wan_velocity(runtime.load(packed)), wan_velocity(runtime.load(folder)))


@pytest.mark.parametrize("precision", ["f32", "fp8"])
def test_a_pack_knows_its_adapter_by_content(folder, runtime, tmp_path, precision):
    lora, packed = write_adapter(tmp_path / "a.safetensors", 0, lora_alpha="16"), tmp_path / "packed"
    runtime.pack(folder, packed, lora=lora, precision=precision)
    expected = wan_velocity(runtime.load(folder, lora=lora, precision=precision))
    moved = {"file": str(shutil.copy(lora["file"], tmp_path / "moved.safetensors"))}
    for same in lora, moved:
        assert np.array_equal(wan_velocity(runtime.load(packed, lora=same)), expected)
    write_adapter(tmp_path / "a.safetensors", 1, lora_alpha="16")
    model = runtime.load(packed)
    assert np.array_equal(wan_velocity(model), expected)
    for use in lambda: runtime.load(packed, lora=lora), lambda: model.derive(lora=lora):
        with pytest.raises(rillet.InvalidArgumentError, match=r"a\.safetensors is not the file that this model was packed with"):
            use()


def test_a_pack_refuses_an_edited_config(folder, runtime, tmp_path):
    config, packed = tmp_path / "a.yaml", tmp_path / "packed"
    config.write_bytes(b"inference:\r\n  sampling_steps: 3\r\n")
    config.chmod(0o600)
    runtime.pack(folder, packed, config=str(config))
    assert mode(packed / "packed.json") == 0o600
    runtime.load(packed, config=str(config))
    config.write_text("inference:\n  sampling_steps: 2\n")
    with pytest.raises(rillet.InvalidArgumentError, match=r"a\.yaml is not the file that this model was packed with"):
        runtime.load(packed, config=str(config))
    assert runtime.load(packed).describe()["defaults"]["stream"]["sampling_steps"] == 3


def test_a_pack_refuses_an_edited_config_of_peft(folder, runtime, tmp_path):
    (peft := tmp_path / "peft").mkdir()
    write_adapter(peft / "adapter_model.safetensors", 0)
    (peft / "adapter_config.json").write_text('{"r": 4, "lora_alpha": 16}')
    lora, packed = {"file": str(peft)}, tmp_path / "packed"
    runtime.pack(folder, packed, lora=lora)
    expected = wan_velocity(runtime.load(folder, lora=lora))
    (peft / "adapter_config.json").write_text('{"r": 4, "lora_alpha": 8}')
    with pytest.raises(rillet.InvalidArgumentError, match=r"adapter_config\.json is not the file"):
        runtime.load(packed, lora=lora)
    shutil.rmtree(peft)
    assert np.array_equal(wan_velocity(runtime.load(packed)), expected)

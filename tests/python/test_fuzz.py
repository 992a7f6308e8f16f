"""Seeded mutations of each file that we parse. RILLET_TEST_FUZZ_SECONDS makes each run go on for that long."""

import json
import os
import shutil
import sys

import gguf
import numpy as np
import pytest
import torch
from support import ROOT, run, write_gguf

pytestmark = pytest.mark.usefixtures("built_library")

MODULE = "blocks.0.self_attn.q"
TEXTS = {
    "prompts": {
        "wan.txt": "a red fox\n\nThe scene transitions. a boat\n",
        "wan.jsonl": '{"prompts": ["a", "b \\u00e9"]}\n{"prompts": ["c"]}\n',
        "flood.txt": "0: a person walks\n45: runs\n2.5s: jumps\n",
    },
    "path": {
        "plain.csv": "time,x,z,heading\n0,0,0,0\n1.5,1,0.5,1\n3,2,2,0.2\n",
        "sheet.csv": '\ufeff"x";"z"\r\n0;0\r\n1,5;2\r\n',
        "maps.json": '[{"x": 0, "z": 0}, {"x": 1.5, "z": 2}]',
    },
}


def write_originals(target, folder):
    down, up = torch.ones(32, 256), torch.ones(256, 32)
    if target == "pickle":
        state = {f"{MODULE}.lora_A.weight": torch.nn.Parameter(down), f"{MODULE}.lora_B.weight": down.half().T}
        for protocol in 2, 4:
            torch.save({"state_dict": state, "step": (7, [1.5, None])}, folder / f"{protocol}.pt", pickle_protocol=protocol)
    elif target == "gguf":
        kind = gguf.GGMLQuantizationType.Q8_0
        tensors = {"A": (gguf.quantize(down[:1].numpy(), kind), kind), "B": (up[:, :1].numpy().astype(np.float16), None)}
        write_gguf(folder / "a.gguf", {f"{MODULE}.lora_{half}.weight": tensor for half, tensor in tensors.items()})
    elif target == "state":
        shutil.copytree(ROOT / "tests/formats/state-1", folder, dirs_exist_ok=True)
        for path in (ROOT / "tests/formats/state-2").glob("lance*"):
            shutil.copy(path, folder)
    for name, text in TEXTS.get(target, {}).items():
        (folder / name).write_text(text)


@pytest.mark.parametrize("target", ["pickle", "gguf", "state", "prompts", "path"])
def test_no_input_does_harm(target, tmp_path):
    write_originals(target, tmp_path)
    seconds, variables = os.environ.get("RILLET_TEST_FUZZ_SECONDS", 0), {"PYTHONPATH": ROOT / "bindings/python"}
    outcomes = json.loads(
        run(sys.executable, ROOT / "tests/python/fuzzing.py", target, tmp_path, seconds, env=os.environ | variables)
    )
    print(target, outcomes)
    assert outcomes.keys() == {"accepted", "refused"}

"""The library and its plugins, under Wine and under qemu."""

import json
import shutil

import numpy as np
import pytest
from measure import shows
from safetensors.torch import load_file
from support import CHECKPOINTS, GOLDEN, ROOT, relative_error, run, write_checkpoint
from systems import AWKWARD_FOLDER, DEMO, HERE

CASES = ["wan/forward", "bagel/text", "lance/ask-images", "hunyuan/text-logits", "flood/warmup"]
REQUEST = {"prompt": "a", "width": 32, "height": 32, "pixel_frames": 5, "sampling_steps": 3}


def run_request(system, folder, model, request, output="latents", load="", save="", **runtime):
    lines = [json.dumps({"device": "cpu", **runtime}), model, json.dumps(request), output, load, save]
    program = system.compile(HERE / "run_request.c", folder)
    return np.array(system.run(program, input="".join(f"{line}\n" for line in lines).encode(), cwd=folder).split(), float)


def test_the_c_example_streams_the_demo(windows, tmp_path):
    (tmp_path / "stream.c").write_text((ROOT / "examples/c/stream.c").read_text().replace(", 61)", ", 13)"))
    pixels = windows.run(windows.compile(tmp_path / "stream.c", tmp_path), DEMO, prompt := "a red circle moves left")
    assert shows(np.frombuffer(pixels, np.uint8).reshape(13, 128, 128, 3)[-8:], prompt)


@pytest.mark.parametrize("name", CASES)
def test_a_golden_case(other, name, tmp_path):
    family, case = name.split("/")[0], GOLDEN / name.replace("/", "/cases/")
    description = json.loads((case / "case.json").read_text())
    model, out = GOLDEN / family / "checkpoints" / description["checkpoint"], tmp_path / "out"
    other.run(other.program("rillet-replay"), case, "--model", model, "--out", out, "--device=cpu", "--precision=f32")
    found, expected = load_file(out), load_file(case / "expected.safetensors")
    for output, limits in description["outputs"].items():
        assert found[output].equal(expected[output]) or relative_error(found[output], expected[output]) <= limits["f32"], output


def test_the_example_plugin_in_c_computes(other, tmp_path):
    folder = shutil.copytree(ROOT / "examples/plugins/heat", tmp_path / "heat")
    run("make", "-C", folder, "spread.inc")
    plugin = other.compile(folder / "heat.c", tmp_path, "-shared", "-fPIC")
    heat = run_request(other, tmp_path, "heat/model", {"cells": 7, "steps": 2}, "heat", plugins=[plugin.name])
    assert (16 * heat).tolist() == [6, 4, 1, 0, 0, 1, 4]


def test_a_state_that_one_system_saved_goes_on_in_each(linux, windows, arm, tmp_path):
    """The model has real files in subfolders, and it and the states have long paths that are not ASCII."""
    model = write_checkpoint(CHECKPOINTS / "longlive2-tiny", tmp_path / AWKWARD_FOLDER).relative_to(tmp_path)
    (tmp_path / "states" / AWKWARD_FOLDER).mkdir(parents=True)
    systems, state = [linux, windows, arm], f"states/{AWKWARD_FOLDER}/état.sampler"
    # Each save replaces the one before it.
    for saver in systems:
        expected = run_request(saver, tmp_path, model, REQUEST, save=state)
        assert expected.std() > 0.1 and len(list((tmp_path / state).parent.iterdir())) == 1
        for loader in systems:
            found = run_request(loader, tmp_path, model, {}, load=state)
            assert np.abs(found - expected).max() <= (0 if loader is saver else 1e-4)


def test_a_crash_under_wine_gives_a_nonzero_exit_code(windows, tmp_path):
    (tmp_path / "crash.c").write_text("int main(void) { return *(volatile int *)0; }")
    status, _, said = windows.attempt(windows.compile(tmp_path / "crash.c", tmp_path))
    assert status != 0 and "page fault" in said


def test_the_dll_stays_loaded(windows, tmp_path):
    assert windows.run(windows.compile(HERE / "unload.c", tmp_path)) == b"still loaded"


def test_the_dlls_need_only_windows_own(windows):
    for file in *windows.build.glob("rillet*.dll"), *windows.build.glob("rillet*.exe"):
        listing = run("x86_64-w64-mingw32-objdump", "--private-headers", file).decode().splitlines()
        imports = [line.split()[-1] for line in listing if "DLL Name:" in line]
        assert imports and not [name for name in imports if name.startswith("lib")], file

"""The wheel, installed in a fresh environment outside the checkout."""

import os
import shutil
import sys

import pytest
from support import GOLDEN, ROOT, run, snippets


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", folder, ROOT)
    (wheel,) = folder.glob("rillet-*-py3-none-linux_*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    run(sys.executable, "-m", "pip", "--python", folder / "venv/bin/python", "install", "--no-compile", wheel)
    return folder / "venv"


def inside(environment, program, *arguments, folder=None):
    return run(environment / "bin" / program, *arguments, cwd=folder or environment, env={"PATH": os.defpath})


def test_the_example_streams_a_video(environment):
    example, model = ROOT / "examples/python/stream.py", ROOT / "examples/demo/model"
    pictures = inside(environment, "python", example, model, "a red circle moves left")
    assert len(pictures) == 61 * 128 * 128 * 3 and len(set(pictures)) > 100


def test_the_program_and_nvidia_s_wheels_are_found_without_activation(environment):
    (site,) = environment.glob("lib/python*/site-packages")
    (nvrtc,) = (path for folder in sys.path for path in ROOT.joinpath(folder).glob("nvidia/*/lib/libnvrtc.so.13"))
    (site / "nvidia/cu13/lib").mkdir(parents=True)
    shutil.copy(nvrtc, site / "nvidia/cu13/lib")
    report = inside(environment, "rillet", "doctor").decode()
    assert f"{site}/rillet/native/lib/rillet/librillet_wan.so family wan" in report and f"{site}/nvidia/cu13/lib" in report
    probe = inside(environment, "python", "-c", "import rillet; print(rillet.probe()['libraries'])")
    assert f"{site}/nvidia/cu13/lib" in probe.decode()


def test_the_manual_s_examples_run_and_have_the_right_types(environment, tmp_path):
    models = {"examples": ROOT / "examples", "BAGEL-7B-MoT": GOLDEN / "bagel/checkpoints/tiny"}
    for name, folder in models.items():
        (tmp_path / name).symlink_to(folder)
    examples = snippets("docs/python.md", "python")
    assert examples
    (tmp_path / "manual.py").write_text("\n".join(examples))
    inside(environment, "python", "manual.py", folder=tmp_path)
    run(sys.executable, "-m", "mypy", "--strict", "--python-executable", environment / "bin/python", "manual.py", cwd=tmp_path)

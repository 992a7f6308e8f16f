"""What was written against a release still works. `tests/abi` has its headers, and frozen copies of its examples."""

import os
import shutil
import sys

import pytest
from support import BUILD, ROOT, run

FROZEN = ROOT / "tests/abi"


def test_every_recorded_fact_holds():
    present = run(sys.executable, ROOT / "tools/abi_record.py", BUILD / "rillet").decode().splitlines()
    recorded = (FROZEN / "record.txt").read_text().splitlines()
    assert recorded and sorted(set(recorded) - set(present)) == []


@pytest.mark.parametrize(("compiler", "source", "frames"), [("cc", "stream.c", 61), ("c++", "steer.cpp", 5)])
def test_a_released_client_streams(prefix, tmp_path, compiler, source, frames):
    linking = [f"-L{prefix}/lib", "-lrillet", f"-Wl,-rpath,{prefix}/lib"]
    run(compiler, f"-I{FROZEN}", FROZEN / "examples" / source, *linking, "-o", tmp_path / "client")
    assert len(run(tmp_path / "client", ROOT / "examples/demo/model", "a red circle moves left")) == frames * 256 * 128 * 3


def test_a_released_plugin_conforms(prefix, tmp_path):
    folder = shutil.copytree(FROZEN / "examples/heat", tmp_path / "heat")
    (tmp_path / "rillet.pc").write_text(f"Name: rillet\nDescription: frozen\nVersion: 1\nCflags: -I{FROZEN}\n")
    run("make", "-B", "-C", folder, env=os.environ | {"PKG_CONFIG_PATH": str(tmp_path)})
    report = run(prefix / "bin/rillet", "check-plugin", folder / "heat.so", "--device=cpu", "-m", folder / "model")
    assert b"all 7 checks passed" in report

"""What was written against the frozen ABI in `tests/abi` still works."""

import os
import shutil
import sys

from support import BUILD, ROOT, run

FROZEN = ROOT / "tests/abi"


def test_every_recorded_fact_holds():
    present = run(sys.executable, ROOT / "tools/abi_record.py", BUILD / "rillet").decode().splitlines()
    recorded = (FROZEN / "record.txt").read_text().splitlines()
    assert recorded and sorted(set(recorded) - set(present)) == []


def test_a_client_of_the_frozen_header_streams(prefix, tmp_path):
    linking = [f"-L{prefix}/lib", "-lrillet", f"-Wl,-rpath,{prefix}/lib"]
    run("cc", f"-I{FROZEN}", ROOT / "examples/c/stream.c", *linking, "-o", tmp_path / "stream")
    assert len(run(tmp_path / "stream", ROOT / "examples/demo/model", "a red circle moves left")) == 61 * 128 * 128 * 3


def test_a_plugin_of_the_frozen_header_conforms(prefix, tmp_path):
    folder = shutil.copytree(ROOT / "examples/plugins/heat", tmp_path / "heat")
    (tmp_path / "rillet.pc").write_text(f"Name: rillet\nDescription: frozen\nVersion: 1\nCflags: -I{FROZEN}\n")
    run("make", "-B", "-C", folder, env=os.environ | {"PKG_CONFIG_PATH": str(tmp_path)})
    report = run(prefix / "bin/rillet", "check-plugin", folder / "heat.so", "--device=cpu", "-m", folder / "model")
    assert b"checks passed" in report

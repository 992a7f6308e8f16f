"""The example plugins in C, built as an outsider would, and `rillet check-plugin` on them and on broken copies."""

import json
import os
import re
import shutil
import sys

import pytest
from plugin_checks import check, failures, replace
from support import BUILD, CHECKPOINTS, ROOT, build_client, refusal, run, snippets

EXAMPLES = ROOT / "examples/plugins"
HEAT_MODEL = EXAMPLES / "heat/model"


def heat(prefix, tmp_path, old="", new=""):
    folder = shutil.copytree(EXAMPLES / "heat", tmp_path / "heat")
    replace(folder / "heat.c", old, new)
    run("make", "-B", "-C", folder, env=os.environ | {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig", "CFLAGS": "-Werror"})
    return folder / "heat.so"


def test_the_c_family_computes_and_conforms(prefix, tmp_path):
    plugin = heat(prefix, tmp_path)
    status, report = check(prefix, plugin, "-m", HEAT_MODEL)
    assert status == 0 and "all 7 checks passed" in report, report
    assert b"spread (sampler)" in run(prefix / "bin/rillet", "info", HEAT_MODEL, env={"RILLET_PLUGIN_PATH": plugin.parent})
    script = f"""
import rillet
sampler = rillet.load({str(HEAT_MODEL)!r}, plugins=[{str(plugin)!r}], device="cpu").sampler(cells=7, steps=2)
print(len(list(sampler)), (sampler.read("heat") * 16).tolist())"""
    variables = {"PYTHONPATH": ROOT / "bindings/python", "RILLET_LIBRARY": prefix / "lib/librillet.so"}
    assert run(sys.executable, "-c", script, env=os.environ | variables) == b"2 [6.0, 4.0, 1.0, 0.0, 0.0, 1.0, 4.0]\n"

    assert "give one with -m" in check(prefix, plugin)[1]
    assert "not this plugin's" in check(prefix, plugin, "-m", CHECKPOINTS / "longlive2-tiny")[1]
    assert "`cels` is not an option" in check(prefix, plugin, "-m", HEAT_MODEL, "--set=cels=3")[1]
    status, report = check(prefix, plugin, "-m", HEAT_MODEL, "--set=cells=0")
    assert status == 1 and "nothing could be checked" in report
    assert "no `rillet_plugin_entry`" in check(prefix, prefix / "lib/librillet.so")[1]


def test_a_plugin_of_another_abi_is_skipped_and_named_when_it_is_missed(prefix, tmp_path, monkeypatch):
    monkeypatch.setenv("RILLET_PLUGIN_PATH", str(heat(prefix, tmp_path, ".abi = RILLET_PLUGIN_ABI", ".abi = 99").parent))
    assert b"longlive2" in run(BUILD / "rillet", "info", CHECKPOINTS / "longlive2-tiny")
    for flags in [], ["--set", "family=heat"]:
        assert "heat.so was skipped: it is for ABI 99" in refusal("info", HEAT_MODEL, *flags)


def test_the_manual_s_schema_is_accepted(prefix, tmp_path):
    (schema,) = snippets("docs/plugins.md", "json")
    plugin = heat(prefix, tmp_path, ".schema = SCHEMA", f".schema = SCHEMA[0] ? {json.dumps(schema)} : NULL")
    report = run(BUILD / "rillet", "info", HEAT_MODEL, env={"RILLET_PLUGIN_PATH": plugin.parent})
    assert all(text in report for text in (b"draw", b"decides the noise", b"denoising steps"))


def test_the_benchmark_of_calls_runs(prefix, tmp_path):
    program = build_client(ROOT / "bench/call_overhead.c", prefix, tmp_path)
    report = run(program, HEAT_MODEL, "cpu", env={"RILLET_PLUGIN_PATH": heat(prefix, tmp_path).parent})
    assert re.match(rb"cpu: \d+\.\d\d microseconds a step", report)


@pytest.mark.parametrize(
    ("old", "new", "failure"),
    [
        ("float hot = 1.0f;", "static float hot; hot++;", "spread repeats itself"),
        ("self->taken = 0)", "self->taken)", "spread resets"),
        ("if (self->taken == self->steps) return", "if (self->taken < 0) return", "spread refuses a step past its end"),
        ("if (((sampler *)object)->buffer) context", "if (!object) context", "frees its memory"),
        ('report->ready = "heat"', 'report->ready = "cold"', "spread steps, and lends its outputs"),
    ],
)
def test_a_broken_family_fails(prefix, tmp_path, old, new, failure):
    status, report = check(prefix, heat(prefix, tmp_path, old, new), "-m", HEAT_MODEL)
    assert status == 1 and failure in failures(report), report


def test_our_own_plugins_conform(prefix):
    options = ["prompt=A fox.", "width=32", "height=32", "pixel_frames=33", "sampling_steps=2"]
    wan = ["-m", CHECKPOINTS / "longlive2-tiny", *(f"--set={option}" for option in options)]
    status, report = check(prefix, BUILD / "librillet_wan.so", *wan)
    checks = "stream goes on after a cancel", "decoder forks, saves and loads", "cache continues stream", "cache forks"
    assert status == 0 and all(f"ok       wan: {check}\n" in report for check in checks), report
    assert "nothing could be checked on cpu" in check(prefix, BUILD / "librillet_attention_cudnn.so")[1]

"""The C and C++ examples, built against an installed tree that has since been moved."""

import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from measure import shows
from support import CHECKPOINTS, GOLDEN, ROOT, build_client, run, snippets, standing_model

DEMO, PROMPT = ROOT / "examples/demo/model", "a red circle moves left"


def test_the_program_finds_its_plugins(prefix):
    assert f"{prefix}/lib/rillet/librillet_wan.so family wan" in run(prefix / "bin/rillet", "doctor").decode()


def build(example, prefix, folder, *more_flags):
    source = next(path for tree in ("examples", "tests") for path in (ROOT / tree).glob(f"c*/{example}.c*"))
    return build_client(source, prefix, folder, *more_flags)


def test_stream_draws_the_demo_s_shape_and_shows_warnings(prefix, tmp_path):
    program = build("stream", prefix, tmp_path)
    plain = subprocess.run([program, DEMO, PROMPT], capture_output=True, check=True)
    frames = np.frombuffer(plain.stdout, np.uint8).reshape(61, 128, 128, 3)
    assert shows(frames[-8:], PROMPT) and b"warnings" not in plain.stderr
    too_long = subprocess.run([program, DEMO, "red " * 600], capture_output=True, check=True)
    assert re.search(rb"warnings: .*a prompt has \d+ tokens", too_long.stderr)


def test_the_manual_s_sampler_is_saved_and_goes_on(prefix, tmp_path):
    (snippet,), loop = snippets("docs/state.md", "c"), "    for (rillet_step"
    (tmp_path / "resume.c").write_text((ROOT / "examples/c/stream.c").read_text().replace(loop, snippet + loop))
    programs = build("stream", prefix, tmp_path), build_client(tmp_path / "resume.c", prefix, tmp_path)
    plain, resumed = (run(program, DEMO, PROMPT, cwd=tmp_path) for program in programs)
    assert resumed == plain and (tmp_path / "fox.sampler").exists()


def test_converse(prefix, tmp_path):
    (tmp_path / "in.ppm").write_bytes(b"P6\n64 16\n255\n" + bytes(range(256)) * 12)
    model, questions = GOLDEN / "bagel/checkpoints/tiny", ["What is it?", "Why?"]
    said = run(build("converse", prefix, tmp_path), model, tmp_path / "in.ppm", tmp_path / "out.ppm", "Make it red.", *questions)
    assert said.startswith(b"> What is it?\n") and b"\n> Why?\n" in said and len(said) > 100
    header, picture = (tmp_path / "out.ppm").read_bytes().split(b"\n", 1)
    assert header == b"P6 192 48 255" and len(picture) == 192 * 48 * 3 and len(set(picture)) > 100


def test_crowd(prefix, tmp_path):
    lines = run(build("crowd", prefix, tmp_path), standing_model(tmp_path / "model"), 2, 62).decode().splitlines()
    assert [line.split(" is at ")[0] for line in lines] == [f"frame {n}: character {k}" for n in (0, 30) for k in (0, 1)]
    for character, line in enumerate(lines[2:]):
        # A frame keeps the row that it was given last, 29 ticks after its first.
        headings = np.cumsum(0.02 * np.sin(np.arange(30, 60) / 30 + character))
        place = [float(value) for value in line.split(" is at ")[1].split(",")]
        assert place == pytest.approx([0.04 * np.sin(headings).sum(), 0.04 * np.cos(headings).sum()], abs=0.006)


def test_the_cpp_handles_release_each_object_once(prefix, tmp_path):
    run(
        build("handles", prefix, tmp_path, "-fsanitize=address,undefined"), GOLDEN / "bagel/checkpoints/tiny", tmp_path / "packed"
    )


@pytest.mark.skipif(not shutil.which("valgrind"), reason="needs Valgrind")
def test_misuse_is_refused_with_no_stray_access_or_leak(prefix, tmp_path):
    functions = re.findall(r"(rillet_\w+)\(", (ROOT / "include/rillet.h").read_text())
    assert {name for name in functions if f"{name}(" not in (ROOT / "tests/c/misuse.c").read_text()} == {"rillet_version"}
    # Optimised Rust tests the payload of a `None` before it knows that it is one, and then ignores the result.
    checks = "--quiet --error-exitcode=9 --undef-value-errors=no --leak-check=full --errors-for-leak-kinds=definite".split()
    program, plugins = build("misuse", prefix, tmp_path, "-g"), {"RILLET_PLUGIN_PATH": f"{prefix}/lib/rillet/tools"}
    run("valgrind", *checks, program, CHECKPOINTS / "longlive2-tiny", env=os.environ | plugins, cwd=tmp_path)


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_cmake(prefix, tmp_path):
    for language, target in ("c", "stream"), ("cpp", "steer"):
        run("cmake", "-S", ROOT / "examples" / language, "-B", tmp_path / language, f"-DCMAKE_PREFIX_PATH={prefix}")
        run("cmake", "--build", tmp_path / language, "--target", target)
        assert f"{prefix}/lib/librillet.so.1" in run("ldd", tmp_path / language / target).decode()
    plain = run(tmp_path / "c/stream", DEMO, PROMPT)
    steered, first_block = run(tmp_path / "cpp/steer", DEMO, PROMPT, "a blue square moves up"), 5 * 128 * 128 * 3
    assert len(steered) == 13 * 128 * 128 * 3 and steered[:first_block] == plain[:first_block] and not plain.startswith(steered)

"""The C# example and its declarations, under Mono."""

import os
import re
import shlex
import shutil
import subprocess

import numpy as np
import pytest
from support import ROOT, run, snippets

pytestmark = pytest.mark.skipif(not shutil.which("mcs"), reason="needs Mono")

DEMO = ROOT / "examples/demo/model"
LAYOUTS = """
using System; using System.Runtime.InteropServices;
static class Layouts {
    static void Main() {
        foreach (var type in typeof(Rillet.Native).GetNestedTypes())
            foreach (var field in type.GetFields())
                Console.WriteLine($"{type.Name} {field.Name} {Marshal.OffsetOf(type, field.Name)} {Marshal.SizeOf(type)}");
        Marshal.PrelinkAll(typeof(Rillet.Native));
    }
}"""


@pytest.fixture
def variables(prefix):
    return os.environ | {"LD_LIBRARY_PATH": f"{prefix}/lib", "LC_ALL": "C.UTF-8"}


def test_the_example_plays_and_is_steered(variables, tmp_path):
    for folder in "bindings", "examples":
        (tmp_path / folder).symlink_to(ROOT / folder)
    (command,) = (line for line in "".join(snippets("docs/csharp.md", "sh")).splitlines() if line.startswith("mcs"))
    run(*shlex.split(command), "-warnaserror", cwd=tmp_path)
    play = ["mono", tmp_path / "play.exe"]
    pixels = run(*play, DEMO, "a red circle moves left", "a blue circle moves left", env=variables)
    frames = np.frombuffer(pixels, np.uint8).reshape(-1, 128 * 128, 4)
    # A busy machine drops frames, but never the last.
    (red, _, _), (_, _, blue) = (colours := [np.sort(frame[:, :3], 0)[-100].tolist() for frame in frames[[0, -1]]])
    assert red == max(colours[0]) > 200 and blue == max(colours[1]) > 200 and (frames[..., 3] == 255).all()
    refused = subprocess.run([*play, "模型", "a", "b"], env=variables, capture_output=True, text=True)
    assert refused.returncode == 1 and "模型" in refused.stderr


def test_each_function_links_and_each_struct_has_the_layout_of_c(variables, tmp_path):
    (tmp_path / "Layouts.cs").write_text(LAYOUTS)
    run("mcs", tmp_path / "Layouts.cs", ROOT / "bindings/csharp/Native.cs", f"-out:{tmp_path}/layouts.exe")
    fields = [line.split() for line in run("mono", tmp_path / "layouts.exe", env=variables).decode().splitlines()]
    header = (ROOT / "include/rillet.h").read_text()
    assert {name for name, *_ in fields} == set(re.findall(r"typedef struct (\w+) {", header))
    checks = [f'_Static_assert(offsetof({of}, {name}) == {at} && sizeof({of}) == {size}, "");' for of, name, at, size in fields]
    run("cc", "-fsyntax-only", "-xc", "-", input="\n".join([header, *checks]).encode())

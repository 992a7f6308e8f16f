"""The lint of the core's layers passes the core, and fails each way of importing against them."""

import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]


def lint(source: Path) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, REPOSITORY / "tools/check_layers.py", source]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def lint_file(folder: Path, name: str, text: str) -> subprocess.CompletedProcess[str]:
    (folder / "lib.rs").write_text("use rillet_base::lock;")
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text)
    return lint(folder)


def test_the_core_keeps_its_layers() -> None:
    result = lint(REPOSITORY / "src")
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("device/mod.rs", "\nuse crate::kv::Kv;", "mod.rs:2: `device` imports `kv::Kv`"),
        ("device/mod.rs", "use crate::{lock, platform::{a, b as c}, host::{self}};", "imports `host`"),
        ("device/mod.rs", "use super::context::Context;", "imports `context::Context`"),
        ("device/cuda/gpu.rs", "use super::super::super::api;", "imports `api`"),
        ("device/arena.rs", "use super::{Queue, super::saved};", "imports `saved`"),
        ("loader.rs", "fn f(_: &'a str) { g('\"', &crate::host::TABLE) }", "imports `host::TABLE`"),
        ("loader.rs", "mod tests { fn f() { super::super::kv::g::<u8>() } }", "imports `kv::g"),
        ("loader.rs", "macro_rules! m { () => { $crate::objects::f() } }", "imports `objects::f`"),
        ("schema.rs", "use crate::loader::Family;", "imports `loader::Family`"),
        ("schema.rs", "use crate::*;", "the whole crate"),
        ("schema.rs", "use crate as root;", "the whole crate"),
        ("lib.rs", "use api::Handle;", "the root imports from `api`"),
        ("stray.rs", "", "`stray` is in no layer"),
    ],
)
def test_an_import_against_the_layers_fails(tmp_path: Path, name: str, text: str, message: str) -> None:
    result = lint_file(tmp_path, name, text)
    assert result.returncode == 1 and message in result.stdout, result.stdout + result.stderr


def test_comments_strings_and_lower_layers_pass(tmp_path: Path) -> None:
    text = """
        use crate::{device::Queue, lock}; // Not crate::api.
        pub(crate) const NAME: &str = "crate::host";
        pub(super) fn f() { super::kv::g() }
        mod tests { use super::*; use super::super::api::h; }
    """
    result = lint_file(tmp_path, "saved/tree.rs", text)
    assert result.returncode == 0, result.stdout + result.stderr

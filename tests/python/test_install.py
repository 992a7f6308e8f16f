"""The C example, built against an installed tree that has since been moved."""

import os
import shutil

import pytest
from support import CHECKPOINTS, ROOT, run

EXAMPLE = ROOT / "examples/c"


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    run("make", "-C", ROOT, "--old-file=build", "install", f"PREFIX={folder}/first")
    return (folder / "first").rename(folder / "moved")


def test_the_program_finds_its_plugins(prefix):
    assert f"{prefix}/lib/rillet/librillet_wan.so family wan" in run(prefix / "bin/rillet", "doctor").decode()


@pytest.mark.skipif(not shutil.which("pkg-config"), reason="needs pkg-config")
def test_pkg_config(prefix, tmp_path):
    flags = run("pkg-config", "--cflags", "--libs", "rillet", env=os.environ | {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig"})
    strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    run("cc", *strict, EXAMPLE / "stream.c", *flags.decode().split(), f"-Wl,-rpath,{prefix}/lib", "-o", tmp_path / "stream")
    pictures = run(tmp_path / "stream", CHECKPOINTS / "longlive2-tiny", "A red fox.")
    assert len(pictures) == 61 * 256 * 128 * 3 and len(set(pictures)) > 100


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_cmake(prefix, tmp_path):
    run("cmake", "-S", EXAMPLE, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path)
    assert f"{prefix}/lib/librillet.so.1" in run("ldd", tmp_path / "stream").decode()

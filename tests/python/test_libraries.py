"""Finding NVIDIA's libraries, with stand-ins for them and for the driver."""

import json
import subprocess

import pytest
from support import BUILD, CHECKPOINTS, run


def library(path, source=""):
    run("cc", "-shared", "-fPIC", "-x", "c", "-", "-o", path, input=source.encode())
    return path


def rillet(folder, *arguments):
    variables = {"RILLET_CUDA_PATH": folder, "LD_LIBRARY_PATH": folder}
    return subprocess.run([BUILD / "rillet", *arguments], capture_output=True, text=True, env=variables)


def found(folder, name):
    return next(entry for entry in json.loads(rillet(folder, "doctor", "--json").stdout)["libraries"] if entry["name"] == name)


def test_a_library_is_found_by_its_versioned_name_and_a_missing_function_is_named(tmp_path):
    path = library(tmp_path / "libnccl.so.2", "void ncclCommSplit(void) {}")
    assert found(tmp_path, "nccl")["path"] == str(path)
    library(path)
    assert "lacks ncclCommSplit" in found(tmp_path, "nccl")["problem"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "libcuda.so.1"),
        ("", "lacks cuInit"),
        ("int cuInit() { return 0; }", "too old"),
        ("int cuInit() { return 0; } int cuDriverGetVersion(int *version) { *version = 11080; return 0; }", "too old"),
    ],
)
def test_an_unusable_driver_is_named_and_the_cpu_works(tmp_path, source, cause):
    driver = tmp_path / "libcuda.so.1"
    driver.write_text("not a library") if source is None else library(driver, source)
    video = ["video", "-m", CHECKPOINTS / "longlive2-tiny", *"-p fox --size 32x32 --frames 1 -o".split(), tmp_path / "out.y4m"]
    refused = rillet(tmp_path, *video, "--device", "cuda")
    assert refused.returncode == 1 and cause in refused.stderr and "panic" not in refused.stderr, refused
    assert rillet(tmp_path, *video).returncode == 0 and (tmp_path / "out.y4m").stat().st_size > 32 * 32


def test_an_nvrtc_that_is_too_old_is_passed_over_or_named(tmp_path):
    def nvrtc(folder, minor):
        folder.mkdir(parents=True)
        source = f"int nvrtcVersion(int *major, int *minor) {{ *major = 12, *minor = {minor}; return 0; }}"
        return library(folder / "libnvrtc.so.12", source)

    old = nvrtc(tmp_path / "old", 4)
    entry = found(old.parent, "nvrtc")
    # A toolkit in its usual place would be found instead.
    assert entry.get("version") not in (None, "12.4") or f"{old} is version 12.4, and rillet needs 12.8" in entry["problem"]
    new = nvrtc(tmp_path / "new", 8)
    entry = found(f"{old.parent}:{new.parent}", "nvrtc")
    assert (entry["path"], entry["version"]) == (str(new), "12.8")


@pytest.mark.parametrize(
    ("name", "file", "source", "version"),
    [
        ("cudnn", "libcudnn.so.9", "long cudnnGetVersion() { return 91301; }", "9.13.1"),
        ("nccl", "libnccl.so.2", "void ncclCommSplit() {} int ncclGetVersion(int *to) { *to = 22705; return 0; }", "2.27.5"),
        ("cuda", "libcuda.so.1", "int cuInit() { return 0; } int cuDriverGetVersion(int *to) { *to = 11080; return 0; }", "11.8"),
    ],
)
def test_a_library_s_version_is_given(tmp_path, name, file, source, version):
    library(tmp_path / file, source)
    assert found(tmp_path, name)["version"] == version

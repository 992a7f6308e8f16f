"""The SDK's crates and the example plugins in Rust, built outside the workspace as an outsider would."""

import re
import shutil

import numpy as np
import pytest
from any_family import Family, assert_serves_video_and_images
from plugin_checks import check, failures, replace
from support import ROOT, run

EXAMPLE = ROOT / "examples/plugins/tiny-dit"
MODEL = EXAMPLE / "model"
CRATES = ["abi", "base", "sdk", "kernels", "nn"]


def cargo(folder, *command):
    quick = ["--config=profile.dev.debug=false", "--config=build.incremental=false"]
    run("cargo", *command, "--target-dir", folder / "target", *quick, cwd=folder)


@pytest.fixture(scope="module")
def outside(repository, tmp_path_factory):
    """A workspace with copies of the examples, which take the SDK from git, and the other crates in our versions."""
    workspace = tmp_path_factory.mktemp("outside")
    for name in "tiny-dit", "plain-attention":
        manifest = shutil.copytree(EXAMPLE.with_name(name), workspace / name) / "Cargo.toml"
        manifest.write_text(re.sub(r'path = "../../../sdk/\w+"', f'git = "{repository.as_uri()}"', manifest.read_text()))
    (workspace / "Cargo.toml").write_text(
        'workspace = { members = ["tiny-dit", "plain-attention"], resolver = "3" }\n'
        "profile.dev.package.plain-attention.opt-level = 3\n"
    )
    shutil.copy(ROOT / "Cargo.lock", workspace)
    cargo(workspace, "build")
    return workspace


@pytest.fixture(scope="module")
def plugin(outside):
    return outside / "target/debug/libtiny_dit.so"


def test_every_command_serves_it(plugin, tmp_path):
    assert_serves_video_and_images(plugin, MODEL, tmp_path)


@pytest.mark.parametrize(("colour", "channel"), [("red", 0), ("green", 1), ("blue", 2)])
def test_it_draws_what_it_was_trained_on(plugin, tmp_path, colour, channel):
    """That holds only if the Rust network computes what PyTorch's did."""
    video = Family(plugin, MODEL, tmp_path).video("-p", f"{colour} stripes", "--frames=8")
    means = video.mean((0, 1, 2))
    assert means[channel] > 2 * np.delete(means, channel).max()
    stripes = video[2:, :, :, channel]
    change = {pixels: np.abs(stripes[1:, :, 16:] - stripes[:-1, :, 16 - pixels : 64 - pixels]).mean() for pixels in (0, 8, 16)}
    assert stripes.std() > 50 and 3 * change[8] < min(change[0], change[16]), change


def test_the_rust_backend_conforms_until_it_is_broken(prefix, outside):
    backend = outside / "target/debug/libplain_attention.so"
    status, report = check(prefix, backend)
    assert status == 0 and "ok       plain: awkward shapes in bf16" in report, report
    replace(outside / "plain-attention/src/lib.rs", "head / request.group()", "0")
    cargo(outside, "build")
    status, report = check(prefix, backend)
    assert status == 1 and failures(report)[0].startswith("awkward shapes in f32"), report


def test_the_sdk_s_crates_can_be_packaged(repository, outside):
    cargo(outside, "package", f"--manifest-path={repository}/Cargo.toml", *(f"--package=rillet-{name}" for name in CRATES))
    assert len(list(outside.glob("target/package/*.crate"))) == len(CRATES)

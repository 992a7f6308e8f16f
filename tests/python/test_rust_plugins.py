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


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """One folder for all the builds, so that their dependencies are compiled once."""
    return tmp_path_factory.mktemp("target")


def cargo(target, folder, *command):
    run(
        "cargo",
        *command,
        "--target-dir",
        target,
        "--config=profile.dev.debug=false",
        "--config=build.incremental=false",
        cwd=folder,
    )


def outside(example, repository, parent):
    """A copy of an example that takes the SDK from git, and the other crates in the workspace's versions."""
    folder = shutil.copytree(example, parent / example.name)
    manifest = re.sub(r'path = "../../../sdk/\w+"', f'git = "{repository.as_uri()}"', (folder / "Cargo.toml").read_text())
    (folder / "Cargo.toml").write_text(manifest)
    shutil.copy(ROOT / "Cargo.lock", folder)
    return folder


@pytest.fixture(scope="module")
def plugin(repository, target, tmp_path_factory):
    cargo(target, outside(EXAMPLE, repository, tmp_path_factory.mktemp("outside")), "build")
    return shutil.copy(target / "debug/libtiny_dit.so", tmp_path_factory.mktemp("plugin") / "libtiny_dit.so")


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


def test_the_rust_backend_conforms_until_it_is_broken(prefix, repository, target, tmp_path):
    folder = outside(EXAMPLE.with_name("plain-attention"), repository, tmp_path)

    def built_and_checked():
        cargo(target, folder, "build", "--config", "profile.dev.package.plain-attention.opt-level=3")
        return check(prefix, target / "debug/libplain_attention.so")

    status, report = built_and_checked()
    assert status == 0 and "ok       plain: awkward shapes in bf16" in report, report
    replace(folder / "src/lib.rs", "head / request.group()", "0")
    status, report = built_and_checked()
    assert status == 1 and failures(report)[0].startswith("awkward shapes in f32"), report


def test_the_sdk_s_crates_can_be_packaged(repository, target):
    cargo(target, repository, "package", *(f"--package=rillet-{name}" for name in ("abi", "base", "sdk", "kernels", "nn")))
    assert len(list(target.glob("package/*.crate"))) == 5

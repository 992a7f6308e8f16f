"""The example family in Rust, built outside the workspace as an outsider would."""

import shutil

import numpy as np
import pytest
from any_family import Family, assert_serves_video_and_images
from support import ROOT, run

EXAMPLE = ROOT / "examples/plugins/tiny-dit"
MODEL = EXAMPLE / "model"


@pytest.fixture(scope="module")
def plugin(repository, tmp_path_factory):
    folder = shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("outside") / "tiny-dit")
    manifest = (folder / "Cargo.toml").read_text()
    for crate in "nn", "sdk":
        manifest = manifest.replace(f'path = "../../../sdk/{crate}"', f'git = "{repository.as_uri()}"')
    (folder / "Cargo.toml").write_text(manifest)
    run("cargo", "build", "--target-dir", folder / "target", "--config", "profile.dev.debug=false", cwd=folder)
    return folder / "target/debug/libtiny_dit.so"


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

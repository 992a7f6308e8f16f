"""The demo model draws what it is asked for."""

import json

import measure
import numpy as np
import pytest
import rillet
import scenes
import torch
from support import BUILD, ROOT, run


@pytest.fixture(scope="module")
def model(built_library):
    return rillet.load(measure.MODEL, device="cpu")


def test_the_measure_accepts_only_the_right_clip():
    prompts = torch.arange(len(scenes.PROMPTS))[:, None].expand(-1, 3)
    drawn = scenes.draw(scenes.follow(prompts, torch.full((len(prompts), 2), 120.0)))
    clips = ((drawn.movedim(1, -1) + 1) * 127.5).round().byte().numpy()
    for clip, prompt in zip(clips, scenes.PROMPTS, strict=True):
        assert measure.shows(clip, prompt) and not measure.shows(clip[::-1], prompt)
    red, noise = clips[0], np.random.default_rng(0).integers(0, 256, clips[0].shape, np.uint8)
    for wrong in red[[0] * 9], red[::2], red // 2, np.maximum(red, np.roll(red, 64, 1)), np.zeros_like(red), noise:
        assert measure.seen(wrong) is None


def test_the_prompts_are_drawn(model):
    assert np.mean(list(map(measure.shows, measure.clips(model), scenes.PROMPTS))) >= 0.9


def test_changes_of_prompt_are_followed_early_and_late(model):
    early, late = measure.changes_followed(model)
    assert np.mean(early) >= 0.9 and np.mean(late) >= 0.9


def test_make_demo_shows_each_prompt_in_turn(tmp_path):
    run("make", "-C", ROOT, "--old-file=demo-build", "demo", f"BUILD={BUILD}", f"DEMO={tmp_path}/demo.mp4")
    raw = run("ffmpeg", "-i", tmp_path / "demo.mp4", "-f", "rawvideo", "-pix_fmt", "rgb24", "-")
    prompts = json.loads((ROOT / "examples/demo/tour.jsonl").read_text())["prompts"]
    pictures = np.frombuffer(raw, np.uint8).reshape(-1, scenes.SIDE, scenes.SIDE, 3)
    # Each prompt has two blocks, and these are its second.
    assert all(measure.shows(pictures[16 * index + 5 :][:8], prompt) for index, prompt in enumerate(prompts))
    assert sum(path.stat().st_size for path in measure.MODEL.rglob("*")) < 6e6

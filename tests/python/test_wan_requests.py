"""What a caller gives Wan is used as meant, or refused."""

import json
import os
import shutil

import numpy as np
import pytest
import rillet
from PIL import Image
from support import CHECKPOINTS, ROOT

DEMO = ROOT / "examples/demo/model"
SMALL = {"width": 64, "height": 32, "num_frame_per_block": 2, "local_attn_size": 6, "sink_size": 2, "sampling_steps": 1}
EMBEDS, NOISE = np.ones((3, 128), np.float32), np.ones((2, 48, 2, 4), np.float32)


@pytest.fixture(scope="module")
def wan(built_library):
    return rillet.load(CHECKPOINTS / "longlive2-tiny", device="cpu", vae_file="MG-LightVAE.pth")


@pytest.fixture(scope="module")
def demo(built_library):
    """Its videos are 61 pictures of 64x64, in blocks of two latent frames."""
    return rillet.load(DEMO, device="cpu", parts=[])


def blocks(sampler, count):
    ready = (sampler.read("latents") for step in sampler if step.ready)
    return np.concatenate([next(ready) for _ in range(count)])


def picture(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


@pytest.mark.parametrize("given, size", [({}, (64, 256)), ({"width": 32}, (32, 128)), ({"height": 384}, (96, 384))])
def test_a_stream_takes_its_pictures_shape(built_library, tmp_path, given, size):
    (tmp_path / "square.yaml").write_text("image_or_video_shape: [1, 8, 48, 8, 8]")
    model = rillet.load(CHECKPOINTS / "longlive2-tiny", device="cpu", parts=[], config=tmp_path / "square.yaml")
    described = model.sampler("stream", prompt="a", image=picture(200, 50), **given).describe()
    assert (described["width"], described["height"]) == size


def test_a_picture_of_another_shape_is_cropped(wan):
    portrait = picture(248, 96)
    centre = np.float32(Image.fromarray(portrait[100:148]).resize((64, 32), Image.Resampling.BILINEAR))
    floats = ((centre / 255 - 0.5) / 0.5).transpose(2, 0, 1)
    cropped, expected = (blocks(wan.sampler(prompt="a", image=image, **SMALL), 1) for image in (portrait, floats))
    assert np.array_equal(cropped, expected)


def test_values_outside_their_range_are_refused(wan):
    cast = np.float32(picture(32, 64)).transpose(2, 0, 1)
    for name, call in {
        "image": lambda: wan.sampler(prompt="a", image=cast, **SMALL),
        "video": lambda: wan.run("encode_video", video=cast[None]),
        "timesteps": lambda: wan.run("forward", latents=NOISE, timesteps=np.float32([0, 2000]), prompt="a"),
    }.items():
        with pytest.raises(rillet.InvalidArgumentError, match=f"`{name}`"):
            call()


@pytest.mark.parametrize(
    "options, unused",
    [
        ({}, []),
        ({"negative_prompt": "b"}, ["negative_prompt"]),
        ({"negative_prompt": "b", "guidance_scale": 2}, []),
        ({"negative_embeds": EMBEDS}, ["negative_embeds"]),
        ({"negative_embeds": EMBEDS, "guidance_scale": 2}, []),
        ({"noise": NOISE, "seed": 1}, ["seed"]),
        ({"noise": NOISE, "seed": 1, "sample_solver": "renoise", "sampling_steps": 2}, []),
        ({"use_relative_rope": True, "temporal_offset": 3}, ["temporal_offset"]),
        ({"sink_size": 0, "multi_shot_sink": True, "shot_clean_recache": True}, ["multi_shot_sink", "shot_clean_recache"]),
    ],
)
def test_an_option_that_is_switched_off_gets_one_warning(wan, caplog, options, unused):
    wan.sampler(prompt="a", **SMALL | options).fork()
    assert [message.split("`")[1] for message in caplog.messages if "has no effect" in message] == unused


@pytest.mark.parametrize(
    "options, message",
    [
        ({"negative_prompt": "b", "negative_embeds": EMBEDS, "guidance_scale": 2}, "not both"),
        ({"noise": NOISE, "pixel_frames": 13}, "`noise` makes 5"),
        ({"sample_solver": "renoise", "denoising_step_list": [1000, 500]}, "`sampling_steps` is 1"),
        ({"warp_denoising_step": False}, "only with the `sample_solver` renoise"),
        ({"sample_solver": "renoise", "warp_denoising_step": False, "timestep_shift": 3}, "`timestep_shift` needs"),
        ({"sample_solver": "renoise", "noise": NOISE, "renoise": NOISE[None]}, "two steps"),
    ],
)
def test_options_that_contradict_are_refused(wan, options, message):
    with pytest.raises(rillet.InvalidArgumentError, match=message):
        wan.sampler(prompt="a", **SMALL | options)


def test_a_prompt_beside_its_embeddings_is_refused(wan):
    sampler, both = wan.sampler(prompt="a", **SMALL), {"prompt": "b", "prompt_embeds": EMBEDS}
    for call in (
        lambda: sampler.update(**both),
        lambda: sampler.fork_cache("cache").append(latents=NOISE, **both),
        lambda: wan.run("forward", latents=NOISE, timesteps=np.float32([0, 0]), **both),
    ):
        with pytest.raises(rillet.InvalidArgumentError, match="`prompt` or `prompt_embeds`, not both"):
            call()
    assert np.array_equal(blocks(sampler, 1), blocks(wan.sampler(prompt="a", **SMALL), 1))


def test_a_reset_after_cuts_alone_keeps_the_script(wan):
    script = ["a", "b", "c", "d"]
    sampler = wan.sampler(prompts=script, **SMALL)
    for _ in range(2):
        blocks(sampler, 1)
        sampler.update(cut=True)
    for own in sampler.fork(), sampler:
        own.reset()
        assert np.array_equal(blocks(own, 4), blocks(wan.sampler(prompts=script, **SMALL), 4))


def test_a_long_script_forks(wan):
    sampler = wan.sampler(prompts=[f"shot {number}" for number in range(40_000)], **SMALL)
    assert np.array_equal(blocks(sampler.fork(), 2), blocks(sampler, 2))


@pytest.mark.parametrize("cached", [6, 44])
def test_a_stream_goes_on_from_a_cache_with_the_same_pictures(wan, cached):
    request, first = SMALL | {"prompt": "a", "width": 32}, 4 * cached - 3
    sampler = wan.sampler(**request)
    latents = blocks(sampler, cached // 2)
    cache = sampler.fork_cache("cache")
    assert np.array_equal(wan.sampler(cache=cache, **request).read("cached_latents"), latents[-40:])
    whole, rest = (
        np.concatenate(list(wan.stream(pixel_frames=first + 16, format="rgb32f", cache=start, **request)))
        for start in (None, cache)
    )
    assert len(rest) == 16 and np.abs(rest - whole[first:]).max() < 1e-5


def write_shots(folder, durations):
    folder.mkdir(parents=True)
    for number, caption in enumerate("abc"):
        (folder / f"{number}.json").write_text(json.dumps({"caption": caption}))
    (folder / "shot_durations.txt").write_text(durations)


def test_shot_durations_give_a_video_its_length(demo, tmp_path):
    def read(**options):
        videos = demo.run("read_prompts", path=tmp_path, scene_cut_prefix="!", **options)["videos"]
        return [(video.get("pixel_frames"), " ".join(video["prompts"])) for video in videos]

    write_shots(tmp_path / "1", "1 2 1")
    write_shots(tmp_path / "2", "1,1")
    assert read() == [(29, "a !b b !c"), (None, "a !b !c c c c c c")]
    assert read(pixel_frames=61)[0] == (None, "a !b b !c c c c c")
    assert read(independent_first_frame=True)[0] == (25, "a !b b !c")


@pytest.mark.parametrize(
    "durations, options, message",
    [
        ("1 2 1 4", {}, "4 lengths for 3 shots"),
        ("1 0 1", {}, "`0` is not a number of blocks"),
        ("1 4000000000 1", {}, "limit of 1000000 prompts"),
        ("1 2 1", {"chunks_per_shot": 2}, "`chunks_per_shot` is for"),
        ("1 2 1", {"switch_frame_indices": [2, 4]}, "`switch_frame_indices` is for"),
    ],
)
def test_lengths_that_cannot_be_followed_are_refused(demo, tmp_path, durations, options, message):
    write_shots(tmp_path / "1", durations)
    with pytest.raises(rillet.Error, match=message):
        demo.run("read_prompts", path=tmp_path, **options)


def test_a_prompt_file_may_be_a_pipe(demo):
    reader, writer = os.pipe()
    with open(reader), open(writer, "w") as pipe:
        pipe.write('{ "id": 1, "prompts": ["a", "b"] }')
        pipe.close()
        (video,) = demo.run("read_prompts", path=f"/dev/fd/{reader}")["videos"]
    assert video["prompts"] == list("aaaabbbb")


def test_prompts_are_found_in_the_models_folder(built_library, tmp_path):
    shutil.copytree(DEMO, tmp_path / "model")
    write_shots(tmp_path / "model/shots/1", "1 2 1")
    (tmp_path / "model/own.txt").write_text("a fox")
    model = rillet.load(tmp_path / "model", device="cpu", parts=[])
    assert model.run("read_prompts", path="own.txt")["videos"][0]["prompts"] == ["a fox"]
    assert model.run("read_prompts", path="shots")["videos"][0]["pixel_frames"] == 29


def test_prompt_files_have_limits(demo, tmp_path):
    def read(text, **options):
        (tmp_path / "prompts.txt").write_text(text)
        return demo.run("read_prompts", path=tmp_path / "prompts.txt", **options)["videos"]

    assert len(read("a\n" * 100_000, pixel_frames=10**12)) == 100_000
    with pytest.raises(rillet.BadFileError, match="1000000 videos; the most is 100000"):
        read("a\n" * 1_000_000)
    with pytest.raises(rillet.InvalidArgumentError, match=r"line 1: .*64 MiB"):
        read(json.dumps({"prompts": ["a" * 2000, "b" * 2000]}), pixel_frames=3_000_000)
    with pytest.raises(rillet.BadFileError, match="64 MiB"):
        demo.run("read_prompts", path="/dev/zero")

"""Wan's `skip_clean_pass` leaves the last denoising step's keys and values in the KV cache."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import rillet
from support import CHECKPOINTS

MODEL = CHECKPOINTS / "longlive2-tiny"
WINDOW = {"width": 64, "height": 32, "num_frame_per_block": 2, "local_attn_size": 6, "sink_size": 2}
SKIPPING = WINDOW | {"skip_clean_pass": True, "sampling_steps": 2}
RANDOM = np.random.default_rng(0)
FIRST, SECOND, NEGATIVE = RANDOM.standard_normal((3, 3, 128), np.float32)
GUIDED = {"guidance_scale": 2, "negative_embeds": NEGATIVE}
# Five blocks.
NOISE, RENOISE = RANDOM.standard_normal((2, 10, 48, 2, 4), np.float32)
# The last step's input is then exactly `renoise`, so a clean pass over that at timestep 1000 writes the same keys and values.
KNOWN_LAST_STEP = {"sample_solver": "renoise", "denoising_step_list": [1000, 1000]}


@pytest.fixture(scope="module")
def wan(built_library):
    return rillet.load(MODEL, device="cpu", precision="f32", parts=[])


def blocks(sampler, count):
    ready = (sampler.read("latents") for step in sampler if step.ready)
    return [next(ready) for _ in range(count)]


def error(got, expected):
    return np.linalg.norm(np.subtract(got, expected)) / np.linalg.norm(expected)


@pytest.mark.parametrize("guidance", [{}, GUIDED])
@pytest.mark.parametrize("rules", [{}, {"use_relative_rope": True}, {"cache_frames": 8}, {"shot_clean_recache": True}])
def test_the_cache_holds_the_last_steps_keys_and_values(wan, rules, guidance):
    window, cut_block = WINDOW | rules | {"context_noise": 1000}, 2
    request = window | guidance | KNOWN_LAST_STEP
    sampler = wan.sampler(prompt_embeds=FIRST, noise=NOISE, renoise=RENOISE[None], skip_clean_pass=True, **request)
    made = blocks(sampler, cut_block)
    sampler.update(prompt_embeds=SECOND, cut=True)
    *made, got = made + blocks(sampler, 3)

    def last_block_after(cached):
        caches = {name: wan.cache(**window) for name in ["cache", "negative_cache"][: 1 + bool(guidance)]}
        for index, latents in enumerate(cached):
            for cache, prompt in zip(caches.values(), [FIRST if index < cut_block else SECOND, NEGATIVE], strict=False):
                cache.append(latents=latents, prompt_embeds=prompt, cut=index == cut_block)
        return blocks(wan.sampler(prompt_embeds=SECOND, noise=NOISE[8:], renoise=RENOISE[None, 8:], **request | caches), 1)[0]

    last_inputs = np.split(RENOISE[:8], 4)
    if "shot_clean_recache" in rules:
        last_inputs[cut_block] = made[cut_block]
    assert error(got, last_block_after(last_inputs)) < 1e-5
    assert error(got, last_block_after(made)) > 1e-2


@pytest.mark.parametrize(
    ("start", "unchanged"),
    [
        ({}, 1),
        ({"independent_first_frame": True}, 1),
        ({"initial_latents": NOISE[:4]}, 3),
        # The image's latent is clean and at timestep 0 in every step.
        ({"image": np.zeros((3, 32, 64), np.float32), "num_frame_per_block": 1}, 2),
    ],
)
def test_given_frames_are_cached_clean(wan, start, unchanged):
    request = SKIPPING | start | {"prompt_embeds": FIRST}
    got, usual = (blocks(wan.sampler(**request | {"skip_clean_pass": skips}), unchanged + 1) for skips in (True, False))
    assert error(np.concatenate(got[:-1]), np.concatenate(usual[:-1])) < 1e-5
    assert error(got[-1], usual[-1]) > 1e-2


def test_recaching_uses_the_finished_latents(wan):
    def video(skips):
        sampler = wan.sampler(prompt_embeds=FIRST, recache="all", **SKIPPING | {"skip_clean_pass": skips})
        made = []
        for prompt in SECOND, FIRST, SECOND, FIRST, SECOND:
            made += blocks(sampler, 1)
            sampler.update(prompt_embeds=prompt)
        return made

    assert np.array_equal(video(True), video(False))


@pytest.mark.parametrize("start", [{}, {"initial_latents": NOISE[:2]}])
def test_forks_saved_state_and_resets_resume_exactly(wan, start):
    sampler = wan.sampler(prompt_embeds=FIRST, pixel_frames=29, **SKIPPING | GUIDED | start)
    copies = [copy for step in sampler if not step.done for copy in (sampler.fork(), wan.load_sampler(sampler.to_bytes()))]
    expected = sampler.read("latents")
    sampler.reset()
    assert len(copies) >= 12
    for copy in [*copies, sampler]:
        assert list(copy)[-1].done and np.array_equal(copy.read("latents"), expected)


def test_a_forked_cache_continues_the_stream_and_has_its_finished_latents(wan):
    request = SKIPPING | GUIDED | {"prompt_embeds": FIRST}
    expected, sampler = blocks(wan.sampler(**request), 5), wan.sampler(**request)
    blocks(sampler, 3)
    continued = wan.sampler(**request, **{name: sampler.fork_cache(name) for name in ("cache", "negative_cache")})
    assert np.array_equal(continued.read("cached_latents"), np.concatenate(expected[:3]))
    assert np.array_equal(blocks(continued, 2), expected[3:]) and np.array_equal(blocks(sampler, 2), expected[3:])


@pytest.mark.parametrize("split", ["guidance_ranks", "ulysses_ranks", "ring_ranks"])
def test_two_ranks_give_what_one_does(wan, split):
    def video(model):
        return blocks(model.sampler(prompt_embeds=FIRST, **SKIPPING | GUIDED), 4)

    def as_rank(rank):
        runtime = rillet.Runtime(device="cpu", threads=1, rank=rank, ranks=2, ranks_id=f"skipping {split}", ranks_timeout=120)
        return video(runtime.load(MODEL, precision="f32", parts=[], **{split: 2}))

    with ThreadPoolExecutor(2) as pool:
        assert max(error(got, video(wan)) for got in pool.map(as_rank, range(2))) < 1e-4


def test_it_is_refused_where_it_has_no_meaning(wan):
    with pytest.raises(rillet.InvalidArgumentError, match=r"`skip_clean_pass` needs two steps.*pure noise"):
        wan.sampler(prompt_embeds=FIRST, **SKIPPING | {"sampling_steps": 1})
    for call in lambda: wan.sampler("generate", prompt="a", skip_clean_pass=True), lambda: wan.cache(skip_clean_pass=True):
        with pytest.raises(rillet.InvalidArgumentError, match="skip_clean_pass"):
            call()


@pytest.mark.parametrize(("more", "warns"), [({}, True), ({"recache": "all"}, False), ({"initial_latents": NOISE[:2]}, False)])
def test_context_noise_gets_a_warning_if_no_pass_uses_it(wan, caplog, more, warns):
    wan.sampler(prompt_embeds=FIRST, context_noise=100, **SKIPPING | more)
    assert any("`context_noise` has no effect" in message for message in caplog.messages) == warns

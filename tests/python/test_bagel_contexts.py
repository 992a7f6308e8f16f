"""A BAGEL context gives the picture that the same items give, or is refused."""

import numpy as np
import pytest
import rillet
from support import GOLDEN

SIZES = {"vae_size": [64, 32], "vit_size": [56, 28]}
FIRST, SECOND = ({"image": np.random.default_rng(seed).integers(0, 256, (32, 48, 3), np.uint8)} for seed in range(2))
HOUSE, WINTER = {"text": "A house."}, {"text": "Make it winter."}


@pytest.fixture(scope="module")
def model(built_library):
    return rillet.load(GOLDEN / "bagel/checkpoints/tiny", device="cpu", prefix_cache_bytes=0)


def cache_of(model, items, editable=(), **options):
    cache = model.cache(**SIZES, **options)
    for number, item in enumerate(items):
        cache.append(**item, for_editing=number in editable)
    return cache


def latent(model, **options):
    sampler = model.sampler("image", **SIZES, steps=3, **options)
    list(sampler)
    return sampler.read("latent")


@pytest.mark.parametrize(
    ("earlier", "editable", "further"),
    [
        ([FIRST], [0], [WINTER]),
        ([FIRST], [], [WINTER]),
        ([FIRST, WINTER], [0], []),
        ([HOUSE, FIRST], [], []),
        ([HOUSE, FIRST, SECOND, HOUSE, WINTER], [2], []),
        ([FIRST, HOUSE], [], [SECOND]),
    ],
)
def test_a_context_equals_its_items(model, earlier, editable, further):
    cache, expected = cache_of(model, earlier, editable), latent(model, items=earlier + further)
    length = cache.describe()["length"]
    for context in [cache, model.load_cache(cache.to_bytes())]:
        assert np.array_equal(latent(model, context=context, items=further), expected)
    assert cache.describe()["length"] == length


def test_texts_alone_equal_their_items(model):
    size = {"width": 32, "height": 32}
    expected = latent(model, items=[HOUSE, WINTER], **size)
    assert np.array_equal(latent(model, context=cache_of(model, [HOUSE, WINTER]), **size), expected)


def test_the_requests_seed_encodes_a_picture_that_the_vae_has_not_seen(model):
    request = {"prompt": "Red.", "seed": 5}
    assert np.array_equal(latent(model, context=cache_of(model, [FIRST]), **request), latent(model, **FIRST, **request))


def test_the_thinking_prompt_comes_before_the_context(model):
    request = {"prompt": "Red.", "think": {"max_tokens": 2}}
    assert np.array_equal(latent(model, context=cache_of(model, [FIRST]), **request), latent(model, **FIRST, **request))


def test_a_conversation_goes_on_to_an_edit(model):
    ids = model.run("tokenize", text=HOUSE["text"])["ids"].tolist()
    sampler = model.sampler("text", **SIZES, **FIRST, prompt="What?", forced_tokens=ids, max_tokens=len(ids))
    list(sampler)
    expected = latent(model, items=[FIRST, {"text": "What?"}, HOUSE, WINTER])
    np.testing.assert_allclose(latent(model, context=sampler.fork_cache("context"), items=[WINTER]), expected, atol=1e-3)


def test_a_truncated_context_forgets_its_picture(model):
    cache = cache_of(model, [HOUSE])
    length = cache.describe()["length"]
    cache.append(**FIRST)
    cache.truncate(length)
    cache.append(**SECOND)
    assert np.array_equal(latent(model, context=cache), latent(model, items=[HOUSE, SECOND]))


def test_an_export_equals_its_items_or_is_refused(model):
    exported = cache_of(model, [HOUSE, FIRST, WINTER], editable=[1]).export()
    expected = latent(model, items=[HOUSE, FIRST, WINTER])
    np.testing.assert_allclose(latent(model, context=model.cache(**exported)), expected, atol=1e-3)

    bare = model.cache(**{name: exported[name] for name in ["keys", "values", "positions", "picture_size"]})
    with pytest.raises(rillet.InvalidArgumentError, match="`no_text_context`"):
        latent(model, context=bare)
    with pytest.raises(rillet.InvalidArgumentError, match="`no_image_context`"):
        latent(model, context=bare, prompt="Red.")
    branches = {"no_text_context": cache_of(model, [HOUSE, FIRST]), "no_image_context": cache_of(model, [HOUSE, WINTER])}
    np.testing.assert_allclose(latent(model, context=bare, **branches), expected, atol=1e-3)

    with pytest.raises(rillet.InvalidArgumentError, match="`for_editing`"):
        latent(model, context=model.cache(**cache_of(model, [FIRST]).export()), prompt="Red.")

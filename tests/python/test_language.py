"""The requests of BAGEL and HunyuanImage-3: what the caller gave is used as it was meant, or reported."""

import functools
import hashlib

import numpy as np
import pytest
import rillet
from support import GOLDEN

pytestmark = pytest.mark.usefixtures("built_library")
both_families = pytest.mark.parametrize("family", ["bagel", "hunyuan"])

PICTURE = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
SMALL = {
    "bagel": {"width": 32, "height": 32, "steps": 3, "vae_size": [64, 32], "vit_size": [56, 28]},
    "hunyuan": {"bot_task": "image", "steps": 1},
}
LIMIT = {"bagel": "max_tokens", "hunyuan": "max_new_tokens"}
THOUGHT = {
    "bagel": {"think": {"max_tokens": 12}, "system": "Plan."},
    "hunyuan": {"bot_task": "think", "max_new_tokens": 12, "forced_tokens": list(range(20, 32))},
}
LONG_PROMPT = "1234567890" * 3


def load(family, checkpoint="tiny", **options):
    return rillet.load(GOLDEN / family / "checkpoints" / checkpoint, device="cpu", **options)


@functools.cache
def tiny(family):
    return load(family, prefix_cache_bytes=0)


def painter(family, model=None, **changes):
    return (model or tiny(family)).sampler("image", **{"prompt": "a fox"} | SMALL[family] | changes)


def finished(sampler, output):
    list(sampler)
    return sampler.read(output)


def ids_of(model, text):
    return model.run("tokenize", text=text)["ids"].tolist()


def tokens_in(cache):
    return cache.export()["tokens"].tolist()


def text_of(model, ids):
    return bytes(model.run("detokenize", ids=ids)["text"]).decode()


def test_an_edit_takes_the_publishers_settings_for_editing():
    editing = {"cfg_img_scale": 2, "cfg_interval": [0, 1], "renorm": "text_channel"}
    sampler = painter("bagel", image=PICTURE, steps=8)
    assert editing.items() <= sampler.describe()["options"].items()
    resumed = tiny("bagel").load_sampler(sampler.to_bytes())
    expected = finished(painter("bagel", image=PICTURE, steps=8, **editing), "latent")
    assert all(np.array_equal(finished(each, "latent"), expected) for each in [sampler, resumed])
    # A value that the caller gives stands, even if it is the schema's default.
    for name, usual in [("cfg_img_scale", 1.5), ("cfg_interval", [0.4, 1]), ("renorm", "global")]:
        assert painter("bagel").describe()["options"][name] == usual
        assert not np.array_equal(finished(painter("bagel", image=PICTURE, steps=8, **{name: usual}), "latent"), expected)


def test_think_gets_the_publishers_system_prompt():
    def before_the_prompt(**options):
        context = painter("bagel", think={}, **options).fork_cache("no_text_context")
        return text_of(tiny("bagel"), tokens_in(context)[1:-1])

    # That of GEN_THINK_SYSTEM_PROMPT in the publisher's inferencer.py.
    assert hashlib.sha256(before_the_prompt().encode()).hexdigest().startswith("837914a3f5f8ec1b")
    assert [before_the_prompt(system="Plan."), before_the_prompt(system="")] == ["Plan.", ""]


@both_families
@pytest.mark.parametrize("text", ["1", "123"])
def test_a_limit_of_n_gives_n_tokens(family, text):
    model = tiny(family)
    sampler = model.sampler("text", prompt="a", forced_tokens=ids_of(model, text), **{LIMIT[family]: len(text)})
    assert sampler.describe().get("finish_reason") is None
    assert bytes(finished(sampler, "reply")).decode() == text
    for each in [sampler, model.load_sampler(sampler.to_bytes())]:
        assert each.describe()["finish_reason"] == "length"


def test_a_reply_that_stops_says_so():
    bagel, hunyuan = tiny("bagel"), tiny("hunyuan")
    # The end token comes just at the limit.
    ended = bagel.sampler("text", forced_tokens=ids_of(bagel, "1<|im_end|>"), max_tokens=2)
    assert bytes(finished(ended, "reply")) == b"1"
    ratio = hunyuan.sampler("text", prompt="a", bot_task="img_ratio", max_new_tokens=1)
    list(ratio)
    assert [each.describe()["finish_reason"] for each in [ended, ratio]] == ["stop", "stop"]


@both_families
def test_a_cut_thought_gets_a_warning(family, caplog):
    sampler = painter(family, **THOUGHT[family])
    assert len(finished(sampler, "tokens")) == 12 and sampler.describe()["finish_reason"] == "length"
    assert caplog.text.count("cut off after 12 tokens") == 1


def test_a_kept_thought_has_all_its_tokens():
    sampler = painter("bagel", think={"max_tokens": 3, "context": "keep"}, system="")
    thought = finished(sampler, "tokens").tolist()
    assert tokens_in(sampler.fork_cache("context"))[-3:] == thought


@pytest.mark.parametrize(
    ("family", "name", "system"),
    [("bagel", "<|im_end|>", "system"), ("bagel", "<tool_call>", "system"), ("hunyuan", "<img>", "system_prompt")],
)
def test_control_tokens_in_a_users_text_are_text(family, name, system):
    model = tiny(family)
    (control,) = ids_of(model, name)

    def of_request(text, where, **options):
        given = {"items": [{"text": text}]} if where == "items" else {where: text}
        return model.sampler("text", **{"prompt": "a"} | given, **options).fork_cache("context")

    def appended(text, **options):
        cache = model.cache()
        cache.append(text=text, **options)
        return cache

    def control_tokens(make, *arguments, **options):
        tokens = tokens_in(make(f"1{name}2", *arguments, **options))
        assert f"1{name}2" in text_of(model, tokens)
        return tokens.count(control) - tokens_in(make("12", *arguments, **options)).count(control)

    for make in [(of_request, "prompt"), (of_request, "items"), (appended,)]:
        assert [control_tokens(*make), control_tokens(*make, allow_control_tokens=True)] == [0, 1]
    assert control_tokens(of_request, system) == 1


def test_a_negative_text_is_text():
    tokens = tokens_in(painter("bagel", negative="<|vision_start|>").fork_cache("no_text_context"))
    assert text_of(tiny("bagel"), tokens[1:-1]) == "<|vision_start|>" and len(tokens) > 3


@pytest.mark.parametrize(
    ("family", "task", "options", "cause"),
    [
        ("bagel", "image", {"cfg_interval": [1, 0.4]}, "`cfg_interval`"),
        ("bagel", "image", {"cfg_interval": [400, 1000]}, "`cfg_interval`"),
        ("bagel", "text", {"vae_size": [32, 64]}, "`vae_size`"),
        ("bagel", "text", {"forced_tokens": [7, 8], "max_tokens": 1}, "`max_tokens`"),
        ("bagel", "text", {"items": [{"text": "a", "noise": np.zeros(1, np.float32)}]}, "`noise`"),
        ("hunyuan", "text", {"items": [{"text": "a", "noise": np.zeros(1, np.float32)}]}, "`noise`"),
        ("hunyuan", "text", {"forced_tokens": [7, 8], "max_new_tokens": 1}, "`max_new_tokens`"),
        ("hunyuan", "text", {"auto_size": True}, "`auto_size`"),
        ("hunyuan", "text", {"bot_task": "think", "stop_tokens": ["1"]}, "`stop_tokens`"),
        ("hunyuan", "text", {"use_system_prompt": "custom"}, "`system_prompt`"),
        ("hunyuan", "image", {"bot_task": "image", "forced_tokens": [7]}, "`forced_tokens`"),
        ("hunyuan", "image", {"steps": 5, "sigmas": [1, 0]}, "`sigmas`"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(family, task, options, cause):
    with pytest.raises(rillet.InvalidArgumentError, match=cause):
        tiny(family).sampler(task, prompt="a", **options)


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("bagel", {}, None),
        ("bagel", {"cfg_text_scale": 1, "negative": "a"}, "`negative`"),
        ("bagel", {"cfg_text_scale": 1, "cfg_img_scale": 2}, "`cfg_img_scale`"),
        ("bagel", {"cfg_interval": [0, 0.1]}, "`cfg_interval`"),
        ("bagel", {"temperature": 1}, "`temperature`"),
        ("hunyuan", {}, None),
        ("hunyuan", {"sigmas": [1, 0], "flow_shift": 2}, "`flow_shift`"),
        ("hunyuan", {"bot_task": "think", "cot_text": "a"}, "`bot_task`"),
        ("hunyuan", {"bot_task": "think", "do_sample": False, "top_k": 2}, "`top_k`"),
        ("hunyuan", {"max_new_tokens": 2}, "`max_new_tokens`"),
    ],
)
def test_an_option_without_effect_gets_a_warning(family, options, cause):
    warnings = painter(family, **options).describe()["warnings"]
    assert [cause in warning for warning in warnings] == ([True] if cause else [])


@both_families
def test_float_pixels_outside_their_range_are_refused(family):
    assert tiny(family).run("encode_image", pixels=np.ones((3, 16, 16), np.float32))["latent"].shape[1:] == (2, 2)
    for value in [255, -1.1, np.nan]:
        with pytest.raises(rillet.InvalidArgumentError, match="`pixels`"):
            tiny(family).run("encode_image", pixels=np.full((3, 16, 16), value, np.float32))


@both_families
def test_a_salt_keeps_tenants_apart(family):
    runtime = rillet.Runtime(device="cpu")
    model = runtime.load(GOLDEN / family / "checkpoints/tiny")

    def reuses(action):
        before = runtime.describe()["prefix_cache"]["reused_rows"]
        action()
        return runtime.describe()["prefix_cache"]["reused_rows"] > before

    def ask(**options):
        return reuses(lambda: model.sampler("text", prompt=LONG_PROMPT, **options))

    assert [ask(cache_salt=salt) for salt in ["a", "b", None, "a", "b", None]] == [False] * 3 + [True] * 3
    # A cache keeps its salt when it is saved, and passes it on to a request.
    saved = model.load_cache(model.cache(cache_salt="c").to_bytes())
    assert [ask(context=saved), ask(context=model.cache(cache_salt="d")), ask(cache_salt="d")] == [False, False, True]
    appends = [reuses(lambda salt=salt: model.cache(cache_salt=salt).append(text=LONG_PROMPT)) for salt in "efe"]
    assert appends == [False, False, True]


@both_families
def test_a_thinking_sampler_resumes_bit_for_bit_whatever_the_prefix_cache_holds(family):
    runtime = rillet.Runtime(device="cpu")
    model, request = runtime.load(GOLDEN / family / "checkpoints/tiny"), {"prompt": LONG_PROMPT} | THOUGHT[family]
    first = painter(family, model, **request)
    list(first)
    # Another split of the same rows into passes, for the cache to offer.
    thought = bytes(first.read("reply")).decode()
    given = {"items": [{"text": LONG_PROMPT}], "prompt": thought, "system": "Plan."}
    painter(family, model, **(given if family == "bagel" else {"prompt": LONG_PROMPT, "cot_text": thought}))

    sampler = painter(family, model, **request)
    sampler.step()
    resumed, hits = tiny(family).load_sampler(sampler.to_bytes()), runtime.describe()["prefix_cache"]["hits"]
    assert np.array_equal(finished(sampler, "latent"), finished(resumed, "latent"))
    assert runtime.describe()["prefix_cache"]["hits"] == hits


@pytest.mark.parametrize(("family", "other"), [("bagel", "tiny-yarn"), ("hunyuan", "tiny-distil")])
def test_an_export_is_refused_by_another_model(family, other):
    cache, other = tiny(family).cache(), load(family, other, parts=[])
    cache.append(text="123")
    exported, length = cache.export(), cache.describe()["length"]
    assert load(family, parts=[]).cache(**exported).describe()["length"] == length
    with pytest.raises(rillet.InvalidArgumentError, match="another model"):
        other.cache(**exported)
    assert other.cache(**exported | {"model": None}).describe()["length"] == length


def test_picture_rows_without_fingerprints_match_no_picture():
    exported = painter("hunyuan", image=PICTURE).fork_cache("context").export()
    request = {"image": 255 - PICTURE, "guidance_scale": 1}
    sampler = painter("hunyuan", context=tiny("hunyuan").cache(**exported | {"fingerprints": None}), **request)
    assert sampler.describe()["encoded_pictures"] == 1 and sampler.describe()["reused_rows"] > 0
    np.testing.assert_allclose(finished(sampler, "latent"), finished(painter("hunyuan", **request), "latent"), atol=1e-3)

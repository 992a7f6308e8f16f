"""The task interfaces: families that rillet has never heard of under its commands, and broken ones under `check-plugin`."""

import json
import re
import shutil

import numpy as np
import pytest
from any_family import Family, assert_same_pixels, assert_serves_video_and_images
from any_family import build_family as build
from live_client import pixels
from support import BUILD, CHECKPOINTS, GOLDEN, ROOT, run

WAVES = ROOT / "examples/plugins/waves"
SMALL = ["--set=width=32", "--set=height=16", "--set=pixel_frames=9"]


def in_schema(old, new):
    """An edit of the JSON in a C string."""
    return old.replace('"', '\\"'), new.replace('"', '\\"')


def extra_options(text):
    return in_schema('"seed": {', f'{text}, "seed": {{')


def test_the_c_video_family_runs_everywhere(tmp_path):
    folder = shutil.copytree(WAVES, tmp_path / "waves")
    run("make", "-B", "-C", folder, f"RILLET_FLAGS=-I{ROOT}/include", "CFLAGS=-Werror")
    assert_serves_video_and_images(folder / "waves.so", folder / "model", tmp_path)


def test_a_family_s_defaults_and_lacks_reach_the_user(tmp_path):
    waves = build("waves", tmp_path)
    assert waves.video("-p", "a").shape == (48, 128, 256, 3)
    waves.run("image", "-p", "a", "--count=2", "-o", "pair.png")
    assert (tmp_path / "pair-0.png").read_bytes() != (tmp_path / "pair-1.png").read_bytes()
    (tmp_path / "prompts.txt").write_text("a")
    for command, flags, words in [
        (
            "video",
            ["-p", "a", "--image=pair-0.png", "-o", "a.mp4"],
            "--image cannot be used: the task `stream` of the waves family",
        ),
        ("image", ["-p", "a", "--image=pair-0.png", "-o", "a.png"], "has no option `image`"),
        ("live", ["--port=0", "--steps=2"], "no option with the role `steps`"),
        ("video", ["--prompts=prompts.txt", "-o", "a.mp4"], "has no task `read_prompts`"),
        ("video", ["-o", "a.mp4"], "give a prompt with -p"),
        ("text", ["-p", "a"], "has no task `text`"),
        ("motion", ["-p", "a", "-o", "a.npy"], "makes no motion"),
    ]:
        assert words in waves.refusal(command, *flags)


def test_live_steers_any_stream_and_offers_only_what_it_has(tmp_path):
    waves = build("waves", tmp_path)
    with waves.live("-p", "a") as server, server.watching() as viewer:
        (first,) = viewer.frames(1)
        reply = server.send("steer", prompt="b", cut=False)
        steered = viewer.first_with(reply)
        assert reply["can"] == {"cut": False, "save": False, "blend": False} and reply["controls"] == [] and not reply["inputs"]
        assert "has no update `cut`" in server.refusal("steer", prompt="c", cut=True)
        assert "has no option `cache`" in server.refusal("save", playback=reply["playback"], frame=0)
    for prompt, frame in ("a", first), ("b", steered):
        assert np.abs(pixels(frame) - waves.video("-p", prompt, f"--frames={frame['index'] + 1}")[-1]).mean() < 2


def test_a_stream_needs_no_option_but_its_prompt(tmp_path):
    names = ["seed", "width", "height", "pixel_frames"]
    edits = [in_schema(f'"{name}": {{', f'"my_{name}": {{') for name in names]
    edits += [(f'option(options, "{name}")', f'option(options, "my_{name}")') for name in names]
    waves = build("waves", tmp_path, *edits, (".describe = describe_sampler,", ""))
    video = waves.video("-p", "a", "--frames=6")
    assert video.shape == (6, 128, 256, 3)
    assert_same_pixels(waves.image("-p", "a"), video[0])
    assert_same_pixels(waves.python("a", 6)["video"], video)
    with waves.live("-p", "a") as server:
        assert pixels(server.frames(1)[0]).shape == (128, 256, 3)
    for flag, option in ("--seed=1", "seed"), ("--size=8x8", "width"):
        assert f"has no option `{option}`" in waves.refusal("video", "-p", "a", flag, "-o", "a.mp4")


def test_a_flag_sets_the_option_that_has_its_role(tmp_path):
    """The phase shows what the plugin was given."""
    options = extra_options('"turns": {"type": "int", "role": "steps"}, "guidance": {"type": "float"}')
    given = '(option(options, "turns") ? option(options, "turns")->integer : 0)'
    given += ' + (option(options, "guidance") ? 10 * option(options, "guidance")->number : 0)'
    waves = build("waves", tmp_path, options, (".phase = ", f".phase = {given} + "))
    assert np.array_equal(waves.image("-p", "a", "--steps=3", "--guidance=2"), waves.image("-p", "a", "--seed=23"))
    assert b"model: waves, 3 steps, guidance 2\n" in waves.run("video", "-p", "a", "--steps=3", "--guidance=2", "-o", "-").stderr


@pytest.mark.parametrize("task", ["generate", "video", "image"])
def test_the_other_tasks_of_a_stranger_are_served(tmp_path, task):
    length = in_schema('"min": 1, "help": "the fewest', '"default": 4, "help": "the fewest')
    waves = build("waves", tmp_path, in_schema('"stream"', f'"{task}"'), length)
    waves.run("check-plugin", waves.plugin)
    (tmp_path / "stream").mkdir()
    expected = build("waves", tmp_path / "stream").video("-p", "a", "--frames=6")
    assert_same_pixels(waves.image("-p", "a"), expected[0])
    if task == "image":
        assert "makes no video" in waves.refusal("video", "-p", "a", "-o", "a.mp4")
    else:
        assert np.array_equal(waves.video("-p", "a", "--frames=6"), expected)
        assert "does not stream" in waves.refusal("live", "--port=0")


def test_a_decoder_may_give_no_frames_for_its_first_pushes(tmp_path):
    """This one takes only whole blocks, and drops those that are marked as early."""
    mark = 'report->ready = "latents"', 'self->latents[0] = self->generated < 12 ? 9 : 0, report->ready = "latents"'
    drop = "shape[0] = (size_t)latents->shape[0]", "shape[0] = *(float *)latents->data == 9 ? 0 : (size_t)latents->shape[0]"
    skip = "    float *small =", "    if (!frames->shape[0]) return NULL;\n    float *small ="
    waves = build(
        "waves",
        tmp_path,
        mark,
        drop,
        skip,
        ("latents->shape[0] < 1", "latents->shape[0] != BLOCK"),
        ("length->integer :", "length->integer + 12 :"),
    )
    video = waves.video("-p", "a", "--frames=7")
    assert len(video) == 7
    assert_same_pixels(waves.image("-p", "a"), video[0])
    assert_same_pixels(waves.python("a", 7)["video"], video)
    with waves.live("-p", "a") as server:
        assert np.abs(pixels(server.frames(1)[0]) - video[0]).mean() < 2


def test_a_stranger_s_text_and_motion_are_served(tmp_path):
    echo = build("echo", tmp_path)
    assert echo.run("text", "-p", "Hello.").stdout == b"Hello.\n"
    assert echo.run("text", "-p", "Hello.", "--max-tokens=2").stdout == b"He\n"
    echo.run("motion", "-p", "walks", "--frames=2", "--guidance=3", "-o", "a.npy")
    assert np.load(tmp_path / "a.npy").tolist() == [[0, 5, 3], [1, 5, 3]]
    assert "no known skeleton" in echo.refusal("motion", "-p", "a", "-o", "a.bvh")
    assert "--speed cannot be used" in echo.refusal("motion", "-p", "a", "--speed=1", "-o", "a.npy")
    report = echo.run("check-plugin", echo.plugin).stdout.decode()
    for check in "appends", "forks", "truncates", "exports", "saves and loads":
        assert f"ok       echo: cache {check}\n" in report


def test_bench_measures_a_stranger_s_stream(tmp_path):
    waves = build("waves", tmp_path)
    report = json.loads(waves.run("bench", "waves", "--json", "--samples=3", "--size=32x16").stdout)
    assert {name: (len(stage["seconds"]), stage["count"]) for name, stage in report["stages"].items()} == dict.fromkeys(
        ["denoise", "decode", "stream"], (3, 4)
    )
    assert (report["width"], report["height"]) == (32, 16)
    assert "for the family other" in waves.refusal("bench", "other")


DECLARES, ROLES, BEHAVES = "stream declares its interface", "stream has valid roles", "stream behaves as its interface says"
STATEFUL_DECODER = "*pixel++ = small[", "*pixel++ = 0.01f * *(char *)decoder + small["
COUNTS_PUSHES = "    free(small);", "    free(small), ++*(char *)decoder;"
OWN_STATE = "*made = &stateless;", "*made = calloc(1, 1);"
RESTORES_NOTHING = [
    (".reset = reset_decoder}", ".reset = reset_decoder, .save = save, .restore = restore}"),
    (
        "// The tables",
        'static rillet_error *save(rillet_context *c, void *o) { return describe_two(c, "a", 1, "b", 2); }\n'
        "static rillet_error *restore(rillet_context *c, const void *m, const char *t, const rillet_value *o,"
        " const rillet_value *s, void **made) { return create_decoder(c, m, t, o, made); }\n//",
    ),
]


@pytest.mark.parametrize(
    ("name", "edits", "check", "cause"),
    [
        ("waves", [in_schema('    "prompt": {', '"text": {')], DECLARES, "option `prompt`"),
        ("waves", [in_schema('"seed": {"type": "int"', '"seed": {"type": "float"')], DECLARES, "`seed` is float"),
        ("waves", [in_schema('{"prompt": {"type": "string"', '{"prompt": {"type": "bytes"')], DECLARES, "`prompt` is bytes"),
        ("waves", [in_schema('"min": 1, "help": "the', '"required": true, "help": "the')], DECLARES, "requires `pixel_frames`"),
        ("waves", [in_schema('{"latents"', '{"blocks"')], DECLARES, "lacks the output `latents`"),
        ("waves", [in_schema('"decoder": {"kind": "decoder"', '"other": {"kind": "sampler"'), ("const int64_t width =",
            'if (*task == *"o") return out_of_memory(context);\nconst int64_t width =')], DECLARES, "lacks the task `decoder`"),
        ("waves", [('"fps", 16', '"rate", 16')], DECLARES, "needs the int `fps`"),
        ("waves", [extra_options('"n": {"type": "int", "role": "step"}')], ROLES, "unknown role `step`"),
        ("waves", [extra_options('"steps": {"type": "string"}')], ROLES, "the role `steps` needs int"),
        ("waves", [extra_options('"m": {"type": "int", "role": "steps"}, "n": {"type": "int", "role": "steps"}')], ROLES, "both"),
        ("waves", [extra_options('"n": {"type": "int", "role": "steps", "clears": ["seed"]}')], ROLES, "no list option"),
        ("waves", [("report->count = BLOCK", "report->count = 1")], BEHAVES, "`count` is 1"),
        ("waves", [('"width", self->shape[3] * STRIDE', '"width", -1')], BEHAVES, "needs the int `width`"),
        ("waves", [('"width", self->shape[3] * STRIDE', '"width", 8')], "decoder gives the frames of stream", "describes 8"),
        ("waves", [("length->integer :", "length->integer - 4 :")], "decoder gives the frames of stream", "at least 9"),
        ("waves", [("*pixel++ = small[", "*pixel++ = NAN * small[")], "decoder gives the frames of stream", "NaN"),
        ("waves", [('INVALID_ARGUMENT, "the latents', 'INTERNAL, "the latents')], "decoder refuses a wrong shape", "extra axis"),
        ("waves", [STATEFUL_DECODER, COUNTS_PUSHES], "decoder repeats itself", "differ"),
        ("waves", [STATEFUL_DECODER, COUNTS_PUSHES], "decoder runs beside another on a second thread", "differ"),
        ("waves", [STATEFUL_DECODER, COUNTS_PUSHES, OWN_STATE], "decoder resets", "differ"),
        ("waves", [STATEFUL_DECODER, COUNTS_PUSHES, OWN_STATE, *RESTORES_NOTHING], "decoder forks, saves and loads", "differ"),
        ("echo", [("self->text + self->steps - self->shape[0]", '"\\xff"')], "text behaves as its interface says", "UTF-8"),
        ("echo", [('.name = "motion_fps"', '.name = "fps"')], "motion declares its interface", "`motion_fps`"),
        ("echo", [('add(context, cache, option(options, "text"))', "NULL")], "cache appends", "did not grow"),
        ("echo", [("copy(context, cache, fork)", "copy(context, &(object){.length = 0}, fork)")], "cache forks", "differs"),
        ("echo", [("copy(context, cache, fork)", "*fork = cache, NULL"), ("free(self)", "0")], "cache forks", "changed its"),
        ("echo", [("self->text[self->length = (int64_t)length] = 0;", "")], "cache truncates", "does not undo"),
        ("echo", [('"prompt" : "text"', '"prompt" : "none"')], "cache exports", "differs"),
        ("echo", [("task, state, made", "task, options, made"), ("(void)options;\n    return create", "return create")],
            "cache saves and loads", "differs"),
    ],
)  # fmt: skip
def test_a_broken_family_fails_its_check(tmp_path, name, edits, check, cause):
    family = build(name, tmp_path, *edits)
    report = family.refusal("check-plugin", family.plugin, *SMALL * (name == "waves"))
    assert re.search(rf"^FAILED +{name}: {check}: .*{cause}", report, re.MULTILINE), report


def test_a_stream_that_ignores_its_cache_fails(tmp_path):
    schema = in_schema('"decoder": {', '"cache": {"kind": "cache", "help": ""}, "decoder": {')
    tables = """
static rillet_error *fork_of(rillet_context *c, void *s, const char *name, void **cache) { return *cache = &stateless, NULL; }
static rillet_error *fork_again(rillet_context *c, void *cache, void **fork) { return *fork = cache, NULL; }
static const rillet_lifecycle cache_life = {.size = sizeof cache_life, .create = create_decoder, .release = release_nothing};
static const rillet_cache_table caches = {.size = sizeof caches, .lifecycle = &cache_life, .fork = fork_again};
//"""
    edits = [
        ("// The tables", tables),
        (".update = update}", ".update = update, .fork_cache = fork_of}"),
        ("    return strcmp(name,", '    if (!strcmp(name, "rillet.cache/1")) return &caches;\n    return strcmp(name,'),
    ]
    waves = build("waves", tmp_path, schema, extra_options('"cache": {"type": "cache"}'), *edits)
    assert "FAILED   waves: cache continues stream: the next output differs" in waves.refusal(
        "check-plugin", waves.plugin, *SMALL
    )


def test_a_schema_alone_passes_nothing(tmp_path):
    waves = build("waves", tmp_path)
    assert "nothing could be checked" in waves.refusal("check-plugin", waves.plugin, "--set=width=9")


@pytest.mark.parametrize(
    ("family", "model", "settings", "checks"),
    [
        ("bagel", GOLDEN / "bagel/checkpoints/tiny", "width=32 height=32 steps=3 max_tokens=4", ["cache exports"]),
        (
            "hunyuan",
            GOLDEN / "hunyuan/checkpoints/tiny",
            "steps=2 max_new_tokens=4 system_prompt=a cot_text=a",
            ["cache truncates", "decoder gives the frames of image"],
        ),
        (
            "lance",
            GOLDEN / "lance/checkpoints/tiny-video",
            "width=32 height=32 pixel_frames=5 steps=2 max_tokens=4",
            ["decoder gives the frames of image", "decoder gives the frames of video"],
        ),
        ("flood", GOLDEN / "flood/checkpoints/flood-tiny", "window=60", ["cache continues motion", "motion has valid roles"]),
    ],
)
def test_rillet_s_own_families_have_the_interfaces(family, model, settings, checks):
    flags = [f"--set={setting}" for setting in settings.split()]
    report = run(BUILD / "rillet", "check-plugin", BUILD / f"librillet_{family}.so", "--device=cpu", "-m", model, *flags).decode()
    assert all(f"ok       {family}: {check}\n" in report for check in checks), report


def test_steps_replace_a_preset_s_list_of_timesteps(tmp_path):
    wan = Family(BUILD / "librillet_wan.so", CHECKPOINTS / "longlive1-tiny", tmp_path)
    wan.env.pop("RILLET_PLUGIN_PATH")
    flags = ["-p", "a", "--size=32x32", "--frames=1", "--set=preset=causvid"]
    even = wan.video(*flags, "--set=sampling_steps=3", "--set=denoising_step_list=[]")
    assert np.array_equal(wan.video(*flags, "--steps=3"), even) and not np.array_equal(wan.video(*flags), even)
    assert_same_pixels(wan.image("-p", "a", "--size=32x32", "--set=preset=causvid", "--set=pixel_frames=1", "--steps=3"), even[0])

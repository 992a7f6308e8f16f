"""Wan's whole clips from two experts, images, a control or a video: their files, defaults, errors, state and flags."""

import json
import shutil
from pathlib import Path

import gguf
import pytest
import rillet
import torch
from safetensors.torch import load_file, save_file
from support import BUILD, GOLDEN, refusal, relative_error, run, write_checkpoint, write_gguf
from test_identity import on_two_ranks

pytestmark = pytest.mark.usefixtures("built_library")

CASES, CHECKPOINTS = GOLDEN / "wan-clips/cases", GOLDEN / "wan-clips/checkpoints"
COMFY, VACE, I2V = (CHECKPOINTS / name for name in ("wan22-i2v-a14b-tiny-comfy", "wan21-vace-tiny", "wan21-i2v-tiny"))
EXPERT = "diffusion_models/wan2.2_i2v_{}_noise_14B_fp16.safetensors"
LORA = "loras/wan2.2_i2v_lightx2v_4steps_lora_v1_{}_noise.safetensors"
Q8 = gguf.GGMLQuantizationType.Q8_0
IMAGE = torch.zeros(8, 8, 3, dtype=torch.uint8)


def load(path, **options):
    return rillet.load(path, device="cpu", **{"parts": [], "precision": "f32", **options})


def read_case(name):
    """Its checkpoint, its options of loading, its request and its latents."""
    case = json.loads((CASES / name / "case.json").read_text())
    request = case["params"] | load_file(CASES / name / "inputs.safetensors")
    request.pop("decode", None)
    options = {key: request.pop(key) for key in ("lora", "vace_file") if key in request}
    return CHECKPOINTS / case["checkpoint"], options, request, load_file(CASES / name / "expected.safetensors")["latents"]


def finish(sampler):
    while not sampler.step().done:
        pass
    return torch.from_dlpack(sampler.read("latents")).clone()


@pytest.fixture(scope="module")
def comfy(tmp_path_factory):
    return write_checkpoint(COMFY, tmp_path_factory.mktemp("comfy"))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("wan22-t2v-a14b-tiny", [40, 12, 4, 3, 0.875, 720]),
        ("wan22-i2v-a14b-tiny-diffusers", [40, 5, 3.5, 3.5, 0.9, 720]),
        ("wan22-i2v-a14b-tiny-comfy", [40, 5, 3.5, 3.5, 0.9, 720]),
        ("wan21-i2v-tiny", [40, 5, 5, None, None, 720]),
        ("wan21-flf2v-tiny-diffusers", [50, 16, 5, None, None, 720]),
        ("wan21-vace-tiny", [50, 16, 5, None, None, 480]),
    ],
)
def test_each_kind_has_its_released_settings(name, expected):
    described = load(CHECKPOINTS / name).describe()
    options = {"sampling_steps": 50, "guidance_scale": 5} | described["defaults"]["generate"]
    names = "sampling_steps", "timestep_shift", "guidance_scale", "guidance_scale_2", "boundary_ratio"
    assert [*map(options.get, names), described["height"]] == expected


def test_a_models_plan_is_that_of_its_usual_guided_clip():
    model = load(CHECKPOINTS / "wan21-t2v-tiny")
    sampler = model.sampler("generate", prompt="a")
    assert sampler.describe()["plan"]["peak_bytes"] == model.describe()["plan"]["peak_bytes"]


def test_only_its_path_tells_the_480p_model(tmp_path):
    described = load(shutil.copytree(I2V, tmp_path / "Wan2.1-I2V-14B-480P")).describe()
    options = described["defaults"]["generate"]
    assert (described["height"], options["timestep_shift"]) == (480, 3) and options["negative_prompt"].startswith("镜头晃动")


def test_gguf_experts_and_their_loras_are_told_by_name(comfy, tmp_path):
    _, _, request, expected = read_case("a14b-lightning")
    folder = shutil.copytree(comfy, tmp_path / "models", ignore=shutil.ignore_patterns("diffusion_models"))
    (folder / "unet").mkdir()
    for expert, name in ("high", "HighNoise-F32"), ("low", "LowNoise-Q8_0"):
        state = load_file(comfy / EXPERT.format(expert)).items()
        tensors = {key.removeprefix("model.diffusion_model."): (value.float().numpy(), None) for key, value in state}
        write_gguf(folder / f"unet/Wan2.2-I2V-A14B-{name}.gguf", tensors)
    loras = [{"file": LORA.format("low"), "strength": 0.75}, {"file": LORA.format("high")}]
    for model in folder, *(folder / "unet").iterdir():
        assert relative_error(finish(load(model, lora=loras).sampler("generate", **request)), expected) < 1e-4
    derived = load(folder).derive(lora=loras)
    assert relative_error(finish(derived.sampler("generate", **request)), expected) < 1e-4


def test_one_guidance_scale_serves_both_experts():
    checkpoint, _, request, _ = read_case("a14b-text")
    model, second = load(checkpoint), request.pop("guidance_scale_2")
    alone, same, other = (finish(model.sampler("generate", **request, guidance_scale_2=scale)) for scale in (None, 4, second))
    assert torch.equal(alone, same) and not torch.equal(alone, other)


@pytest.mark.parametrize("name", ["a14b-first-last", "a14b-text", "i2v-clip", "vace-inpaint", "video-strength"])
def test_a_clip_goes_on_from_saved_state_and_starts_again(name, tmp_path):
    checkpoint, options, request, expected = read_case(name)
    model = load(checkpoint, **options)
    sampler = model.sampler("generate", **request)
    for steps in 0, 3:
        for _ in range(steps):
            sampler.step()
        sampler.save(tmp_path / "state")
        assert relative_error(finish(model.load_sampler(tmp_path / "state")), expected) < 1e-4
    assert sampler.read("preview").shape == expected.shape
    finish(sampler)
    sampler.reset()
    assert relative_error(finish(sampler), expected) < 1e-4


@pytest.mark.parametrize("name", ["a14b-first-last", "i2v-clip", "vace-inpaint"])
def test_an_int8_pack_with_offloaded_layers_gives_its_sources_clip(name, tmp_path):
    checkpoint, _, request, expected = read_case(name)
    source = shutil.copytree(checkpoint, tmp_path / "source")
    run(BUILD / "rillet", "pack", source, "--device=cpu", "--precision=int8", "-o", tmp_path / "pack")
    direct = finish(load(source, precision="int8").sampler("generate", **request))
    shutil.rmtree(source)
    packed = finish(load(tmp_path / "pack", precision="int8", stream_layers=True).sampler("generate", **request))
    assert torch.equal(packed, direct) and relative_error(packed, expected) < 0.1


# For each kind of step cache: settings that never skip, and settings that skip whenever they may.
CACHES = {
    "taylor": ({"interval": 1}, {"warmup": 1, "interval": 2}),
    "blocks": ({"threshold": 0}, {"warmup": 0, "threshold": 1e30, "max_run": 1}),
    "tea": ({"threshold": 0}, {"threshold": 1e30}),
}


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("name", ["a14b-first-last", "i2v-clip", "vace-inpaint"])
def test_a_step_cache_that_skips_nothing_changes_nothing(name, kind):
    checkpoint, _, request, expected = read_case(name)
    sampler = load(checkpoint).sampler("generate", **request, cache={"kind": kind} | CACHES[kind][0])
    assert relative_error(finish(sampler), expected) < 1e-4 and not sampler.read("reused").any()


@pytest.mark.parametrize(("kind", "reused"), [("taylor", "010010"), ("blocks", "010010"), ("tea", "011011")])
def test_a_step_cache_starts_anew_with_each_expert_and_survives_saving_and_ranks(kind, reused):
    checkpoint, _, request, _ = read_case("a14b-text")
    # Each expert takes three steps.
    model, request["boundary_ratio"] = load(checkpoint), 0.95
    plain = model.sampler("generate", **request)
    request["cache"] = {"kind": kind} | CACHES[kind][1]
    sampler = model.sampler("generate", **request)
    cached = finish(sampler)
    assert "".join(map(str, sampler.read("reused"))) == reused and relative_error(cached, finish(plain)) > 1e-3
    assert sampler.describe()["plan"]["peak_bytes"] > plain.describe()["plan"]["peak_bytes"]
    sampler.reset()
    while not sampler.step().done:
        sampler = model.load_sampler(sampler.to_bytes())
    assert torch.equal(torch.tensor(sampler.read("latents")), cached) and len(sampler.read("reused")) == len(reused)

    def body(rank, runtime):
        layouts = {"ulysses_ranks": 2}, {"guidance_ranks": 2}
        return [finish(runtime.load(checkpoint, parts=[], **layout).sampler("generate", **request)) for layout in layouts]

    assert all(relative_error(latents, cached) < 1e-4 for both in on_two_ranks(f"cached-{kind}", body) for latents in both)


def test_grey_frames_are_encoded_as_if_none_were_skipped():
    """Each of the encoder's first three stages settles before the last image comes."""
    model, request = load(COMFY), {"prompt": "a", "sampling_steps": 1, "guidance_scale": 1, "width": 16, "height": 16}
    video, mask = torch.zeros(65, 3, 16, 16), torch.zeros(17, 4, 2, 2)
    video[[0, -1]], mask[0], mask[-1, -1] = torch.rand(2, 3, 16, 16, generator=torch.Generator().manual_seed(0)), 1, 1
    conditioning = torch.cat([mask, torch.tensor(model.run("encode_video", video=video)["latents"])], 1)
    ours = finish(model.sampler("generate", **request, pixel_frames=65, image=video[0], last_image=video[-1]))
    assert torch.equal(ours, finish(model.sampler("generate", **request, pixel_frames=65, conditioning=conditioning)))


@pytest.fixture(scope="module")
def quantised(comfy, tmp_path_factory):
    """The experts as Q8_0 GGUF files, and as GGUF files of the same values in f32. Then the largest matrix's bytes in f32."""
    folder, plain = (tmp_path_factory.mktemp(name) for name in ("quantised", "plain"))
    for place in folder, plain:
        shutil.copytree(comfy, place, ignore=shutil.ignore_patterns("diffusion_models"), dirs_exist_ok=True)
    for expert in "high", "low":
        state = load_file(comfy / EXPERT.format(expert)).items()
        values = {key.removeprefix("model.diffusion_model."): value.float().numpy() for key, value in state}
        coded = {key: gguf.quantize(value, Q8) for key, value in values.items() if value.ndim == 2 and "blocks" in key}
        for place, convert in (folder, lambda data: (data, Q8)), (plain, lambda data: (gguf.dequantize(data, Q8), None)):
            tensors = {key: convert(coded[key]) if key in coded else (value, None) for key, value in values.items()}
            write_gguf(place / f"wan2.2_i2v_{expert}_noise_14B.gguf", tensors)
    return folder, plain, max(values[key].nbytes for key in coded)


@pytest.mark.parametrize("precision", ["f32", "int8"])
def test_offloaded_experts_are_read_from_their_own_files(quantised, precision, tmp_path, monkeypatch):
    folder, request = shutil.copytree(quantised[0], tmp_path / "models"), read_case("a14b-lightning")[2]
    options = {"precision": precision, "lora": [{"file": LORA.format(expert)} for expert in ("high", "low")]}
    expected = finish(load(folder, **options).sampler("generate", **request))

    monkeypatch.setenv("RILLET_CACHE_DIR", str(tmp_path / "cache"))
    runtime = rillet.Runtime(device="cpu")
    model = runtime.load(folder, parts=["network"], stream_layers=True, **options)
    idle = runtime.load(folder, parts=["network"], stream_layers=True, **options)
    fetched = []
    for _ in range(2):
        assert torch.equal(finish(model.sampler("generate", **request)), expected)
        fetched.append(runtime.describe()["memory"]["fetched_bytes"])
    # There is room for every layer, so each is read once.
    assert 0 < fetched[0] == fetched[1]
    assert not any(str(file.resolve()).startswith(str(tmp_path / "cache")) for file in Path("/proc/self/fd").iterdir())

    with (folder / "wan2.2_i2v_high_noise_14B.gguf").open("ab") as file:
        file.write(b"more")
    with pytest.raises(rillet.Error, match=r"high_noise_14B\.gguf.* has changed since it was opened"):
        finish(idle.sampler("generate", **request))


def test_a_lora_on_quantised_weights_needs_no_whole_copy(quantised):
    """The peak of loading is the loaded experts and one tensor's working copies, far below the experts in bf16."""
    folder, plain, largest = quantised
    loras, request = [{"file": LORA.format(expert)} for expert in ("high", "low")], read_case("a14b-lightning")[2]
    runtime = rillet.Runtime(device="cpu")
    model = runtime.load(folder, precision="int8", lora=loras, parts=["network"])
    memory = runtime.describe()["memory"]
    assert memory["peak_bytes"] < memory["used_bytes"] + 3 * largest
    model.close()
    ours, expected = (finish(load(path, lora=loras).sampler("generate", **request)) for path in (folder, plain))
    assert relative_error(ours, expected) < 1e-5


def test_a_missing_part_is_named(comfy, tmp_path):
    for missing in "high", "low":
        folder = shutil.copytree(comfy, tmp_path / missing, ignore=shutil.ignore_patterns(f"*{missing}_noise_14B*"))
        assert f"the {missing}-noise expert is missing" in refusal("info", folder)
    state = load_file(comfy / EXPERT.format("low"))
    save_file({name: tensor for name, tensor in state.items() if "blocks.1." not in name}, folder / EXPERT.format("low"))
    assert "differ in their sizes" in refusal("info", folder)
    recipe = shutil.copytree(I2V, tmp_path / "i2v") / "recipe.json"
    book = json.loads(recipe.read_text())
    recipe.write_text(json.dumps(book | {"weights": [file for file in book["weights"] if "clip" not in file["path"]]}))
    with pytest.raises(rillet.Error, match="no CLIP image encoder"):
        load(tmp_path / "i2v", parts=["network"])


def frames(count, side, channels=3):
    return torch.zeros(count, side, side, channels, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("name", "inputs", "cause"),
    [
        ("wan22-t2v-a14b-tiny", {"image": IMAGE}, "`image`; this one was not trained to"),
        ("wan22-i2v-a14b-tiny-comfy", {}, "needs an `image`"),
        ("wan21-i2v-tiny", {"image": IMAGE, "last_image": IMAGE}, "takes no `last_image`"),
        ("wan21-flf2v-tiny-diffusers", {"image": IMAGE}, "needs a `last_image`"),
        ("wan21-t2v-tiny", {"control_video": frames(5, 32)}, "`vace_file`"),
        ("wan21-t2v-tiny", {"video": frames(5, 32), "strength": 0.01}, "none of the 50 steps"),
        ("wan21-t2v-tiny", {"video": frames(6, 32)}, "`video` has 6 frames"),
        ("wan21-vace-tiny", {"control_video": frames(5, 32), "control_mask": frames(9, 32, 1)}, "`control_mask` has 9 frames"),
        ("wan21-vace-tiny", {"control_video": frames(5, 48)}, "`control_video` has 5 frames of 48x48"),
    ],
)
def test_an_input_that_does_not_suit_is_named(name, inputs, cause):
    with pytest.raises(rillet.Error, match=cause):
        load(CHECKPOINTS / name).sampler("generate", prompt="a", width=32, height=32, **inputs)


def test_the_flags_give_a_clip_its_inputs(tmp_path):
    def write(name, pixels, *flags):
        size, raw = f"{pixels.shape[2]}x{pixels.shape[1]}", pixels.expand(-1, -1, -1, 3).contiguous().numpy().tobytes()
        run("ffmpeg", "-f", "rawvideo", "-pix_fmt", "rgb24", "-s", size, "-i", "-", *flags, tmp_path / name, input=raw)
        return tmp_path / name

    def latents(model, *flags):
        run(BUILD / "rillet", "video", "-m", model, "--device=cpu", "--precision=f32", "-p", "a", "--steps=2", *flags, "-o", out)
        return load_file(out)["latents"]

    out, request = tmp_path / "out.safetensors", {"prompt": "a", "sampling_steps": 2}
    images = torch.randint(256, (2, 9, 7, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    first, last = write("first.png", images[:1]), write("last.png", images[1:])
    ours = latents(COMFY, "--image", first, "--last-image", last, "--size=32x32", "--frames=5")
    inputs = {"image": images[0], "last_image": images[1], "width": 32, "height": 32, "pixel_frames": 5}
    assert torch.equal(ours, finish(load(COMFY).sampler("generate", **request, **inputs)))

    # Black and white survive the conversion to YUV exactly.
    control, mask = frames(5, 32), frames(5, 32, 1)
    control[:, :16], mask[:, :, 16:] = 255, 255
    files = (
        "--control",
        write("control.y4m", control, "-pix_fmt", "yuv444p"),
        "--mask",
        write("mask.y4m", mask, "-pix_fmt", "yuv444p"),
    )
    ours = latents(VACE, *files, "--reference", first, "--reference", last)
    inputs = {"control_video": control, "control_mask": mask, "reference_images": images}
    assert relative_error(ours, finish(load(VACE).sampler("generate", **request, **inputs))) < 1e-5

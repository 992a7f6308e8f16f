"""FloodDiffusion against a plain PyTorch stream, in real files, and in the files that `rillet motion` writes."""

import json
import random
import re
import shutil
import subprocess

import bvhio
import numpy as np
import pytest
import rillet
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support import BUILD, GOLDEN, refusal, relative_error, replay, replay_folder, run, standing_model, write_checkpoint

TINY, CASE = GOLDEN / "flood/checkpoints/flood-tiny", GOLDEN / "flood/cases/text-encoder"
FOLDER = "checkpoints/seed_path_fk_300k"


@pytest.fixture
def model(tmp_path):
    return write_checkpoint(TINY, tmp_path / "model")


def velocity(weights, inputs, levels, sees, texts):
    """One pass over the window, with none of the savings."""

    def linear(name, x):
        return F.linear(x, weights[f"model.{name}.weight"].flatten(1), weights[f"model.{name}.bias"])

    def ln(x):
        return F.layer_norm(x, x.shape[-1:], eps=1e-6)

    def attend(name, h, source, mask, turns):
        q, k = (
            F.rms_norm(linear(f"{name}.{part}", x), [256], weights[f"model.{name}.norm_{part}.weight"], 1e-6)
            for part, x in (("q", h), ("k", source))
        )
        q, k, v = (x.unflatten(1, (2, 128)).transpose(0, 1) for x in (q, k, linear(f"{name}.v", source)))
        q, k = (torch.view_as_real(torch.view_as_complex(x.unflatten(2, (64, 2))) * turns).flatten(2) for x in (q, k))
        return linear(f"{name}.o", F.scaled_dot_product_attention(q, k, v, mask).transpose(0, 1).flatten(1))

    angles = levels[:, None] * 10000 ** (-torch.arange(128) / 128)
    e = linear("time_embedding.2", F.silu(linear("time_embedding.0", torch.cat([angles.cos(), angles.sin()], 1))))
    distinct = list({id(text): text for text in texts}.values())
    c = linear("text_embedding.2", F.gelu(linear("text_embedding.0", torch.cat(distinct)), approximate="tanh"))
    reads = torch.tensor([[own is text for text in distinct for _ in range(len(text))] for own in texts])
    turns = torch.polar(torch.ones(1), torch.arange(len(inputs))[:, None] * 10000 ** (-torch.arange(64) / 64))
    x = linear("patch_embedding", inputs)
    for block in (f"blocks.{index}" for index in range(3) if f"model.blocks.{index}.modulation" in weights):
        m = (linear("time_projection.1", F.silu(e)).unflatten(1, (6, 256)) + weights[f"model.{block}.modulation"]).unbind(1)
        h = ln(x) * (1 + m[1]) + m[0]
        x = x + m[2] * attend(f"{block}.self_attn", h, h, sees, turns)
        h = ln(x) * weights[f"model.{block}.cross_attn_norm_layer.weight"] + weights[f"model.{block}.cross_attn_norm_layer.bias"]
        x = x + attend(f"{block}.cross_attn", h, c, reads, 1)
        x = x + m[5] * linear(f"{block}.ffn.2", F.gelu(linear(f"{block}.ffn.0", ln(x) * (1 + m[4]) + m[3]), approximate="tanh"))
    shift, scale = weights["model.head.modulation"][0]
    return linear("head.head", ln(x) * (1 + scale + e) + shift + e)


@pytest.mark.parametrize("seed, guidance, null_tokens, layers", [(0, 3.0, 1, 3), (1, 0.0, 1, 3), (2, 0.5, 35, 1), (3, 2.0, 1, 1)])
def test_a_random_script(model, seed, guidance, null_tokens, layers):
    weights = torch.load(model / FOLDER / "model.ckpt")["state_dict"]
    weights = {name: tensor for name, tensor in weights.items() if ".blocks." not in name or int(name.split(".")[2]) < layers}
    torch.save({"state_dict": weights}, model / FOLDER / "model.ckpt")
    edit(model, "num_layers: 3", f"num_layers: {layers}")
    choose, _ = random.Random(seed), torch.manual_seed(seed)
    texts = {name: torch.randn(tokens, 64) for name, tokens in {"": null_tokens, "a": 1, "b": 16, "c": 17, "d": 70}.items()}
    z, roots, prompts, frames, cutoff = torch.randn(100, 135), torch.zeros(100, 3), [], [], 0
    inputs = {"noise": z.clone(), "null_text": texts[""]} | {f"text.{name}": text for name, text in texts.items() if name}
    events = [{"op": "start", "window": 60, "cfg_scale": guidance, "reset_history": seed % 2 == 0, "noise": "noise"}]
    for s in range(100):
        a, b = max(0, s - 29), max(0, s - 59)
        prompt = choose.choice(list(texts)) if s < 45 or choose.random() < 0.03 else prompts[-1]
        cutoff = a if seed % 2 == 0 and s > 0 and prompt != prompts[-1] else cutoff
        prompts.append(prompt)
        replans, path = choose.random() < 0.2, 0.03 * torch.randn(1, 33, 3)
        if replans:
            events.append({"op": "replan", "paths": f"path.{s}", "replan_text": choose.random() < 0.5})
            roots[a : s + 1] = path[0, : s + 1 - a]
            prompts[a:] = [prompt if events[-1]["replan_text"] else own for own in prompts[a:]]
        else:
            events.append({"op": "step", "roots": f"path.{s}"})
            roots[s] = path[0, 0]
        events[-1] |= {"prompt": prompt, "out": "frames"}
        inputs[f"path.{s}"] = path if replans else path[0, :1]

        i = torch.arange(b, s + 1)[:, None]
        sees = ((i >= a) | (i.T <= i)) & ((i < cutoff) | (i.T >= cutoff))
        u = torch.cat([(roots - weights["position_mean"]) / weights["position_std"], z], 1)[b : s + 1]
        text, null = (
            velocity(weights, u, ((s - i[:, 0]) / 30).clamp(max=1), sees, [texts[name] for name in names])
            for names in (prompts[b:], [""] * len(u))
        )
        z[a : s + 1] += (guidance * text + (1 - guidance) * null)[a - b :] / 30
        frames += [torch.cat([roots[a], z[a] * weights["std"] + weights["mean"]])] * (s >= 29)
    out = replay(model, "stream", {"text": "inputs", "events": events}, inputs, "flood")["frames"]
    assert relative_error(out, torch.stack(frames)) < 1e-5 and torch.equal(out[:, :3], roots[:71])


def edit(model, old, new):
    config = model / FOLDER / "config.yaml"
    assert old in config.read_text()
    config.write_text(config.read_text().replace(old, new))


def average(model, change=lambda shadows: shadows):
    """As Lightning saves it: the weights to run are the unnamed averages."""
    state = torch.load(model / FOLDER / "model.ckpt")["state_dict"]
    shadows = [tensor for name, tensor in state.items() if name.startswith("model.")]
    zeroed = {name: tensor * (not name.startswith("model.")) for name, tensor in state.items()}
    averages = {
        "decay": 0.99,
        "num_updates": 7,
        "shadow_params": change(shadows),
        "collected_params": [-tensor for tensor in shadows],
    }
    others = {"epoch": 3, "hyper_parameters": random.Random(0), "optimizer_states": [{"state": {0: {"exp_avg": shadows[0] + 1}}}]}
    torch.save({"state_dict": zeroed, "ema_state": averages} | others, model / FOLDER / "model.ckpt")


def add_module(model, name):
    state = torch.load(model / FOLDER / "model.ckpt")["state_dict"]
    torch.save({"state_dict": state | {f"{name}.weight": torch.ones(256, 8)}}, model / FOLDER / "model.ckpt")


def first_frame(model, **options):
    stream = rillet.load(model, device="cpu", **options).sampler(prompt="a", window=60)
    next(step for step in stream if step.ready)
    return stream.read("frame"), stream.describe()["options"]["cfg_scale"]


@pytest.mark.usefixtures("built_library")
def test_use_ema_chooses_the_weights(model):
    trained, _ = first_frame(model)
    with pytest.raises(rillet.InvalidArgumentError, match=r"`use_ema` is set.*no averaged weights"):
        first_frame(model, use_ema=True)
    state = torch.load(model / FOLDER / "model.ckpt")["state_dict"]
    averages = {"shadow_params": [-tensor for name, tensor in state.items() if name.startswith("model.")]}
    torch.save({"state_dict": state, "ema_state": averages}, model / FOLDER / "model.ckpt")
    frames = [first_frame(model, use_ema=choice)[0] for choice in (None, True, False)]
    assert np.array_equal(frames[0], frames[1]) and np.array_equal(frames[2], trained)
    assert not np.allclose(frames[0], trained, atol=0.1)


@pytest.mark.usefixtures("built_library")
@pytest.mark.parametrize("representation, stated, taken", [("mei138", 2, 4), ("humanml3d263", 3, 3), ("humanml3d263", 2, 2)])
def test_only_seed_takes_the_live_runtimes_guidance(model, representation, stated, taken):
    edit(model, "representation: mei138", f"representation: {representation}")
    edit(model, "text_scale: 2.0", f"text_scale: {stated}")
    edit(model, "null_scale: -1.0", f"null_scale: {1 - stated}")
    frame, guidance = first_frame(model)
    stream = rillet.load(TINY, device="cpu").sampler(prompt="a", window=60, cfg_scale=taken)
    next(step for step in stream if step.ready)
    assert guidance == taken and np.array_equal(frame, stream.read("frame"))


@pytest.mark.usefixtures("built_library")
def test_two_checkpoints_are_never_settled_by_order(model):
    def chosen(**options):
        return rillet.load(model, device="cpu", parts=[], **options).describe()["parts"]["network"]["file"]

    for name in "mine", "yours":
        shutil.copytree(model / FOLDER, model / "checkpoints" / name)
    assert chosen() == f"{FOLDER}/model.ckpt"
    (model / FOLDER / "model.ckpt").unlink()
    with pytest.raises(rillet.InvalidArgumentError, match=r"2 models: checkpoints/mine/config.yaml, checkpoints/yours/"):
        chosen()
    assert chosen(config="checkpoints/yours/config.yaml") == "checkpoints/yours/model.ckpt"
    (model / "checkpoints/mine/model.ckpt").unlink()
    assert chosen() == "checkpoints/yours/model.ckpt"


@pytest.mark.usefixtures("built_library")
def test_a_wan_network_beside_it_needs_a_choice(model):
    write_checkpoint("longlive2-tiny", model / "video")
    with pytest.raises(rillet.InvalidArgumentError, match=r"flood and wan|wan and flood"):
        rillet.load(model, device="cpu", parts=[])
    for weights, family in (f"{FOLDER}/model.ckpt", "flood"), ("video/model_bf16.pt", "wan"):
        assert rillet.load(model, device="cpu", parts=[], weights=weights).describe()["family"] == family


@pytest.mark.parametrize("given", ["", FOLDER, f"{FOLDER}/model.ckpt"])
def test_the_averaged_weights_run(model, given):
    average(model)
    assert relative_error(replay_folder(CASE, model / given)["joints"], load_file(CASE / "expected.safetensors")["joints"]) < 1e-4


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda model: average(model, lambda shadows: shadows[:-1]), "95 averaged tensors for 96 parameters"),
        (lambda model: average(model, lambda shadows: shadows[::-1]), "stands for `patch_embedding.weight`"),
        (lambda model: edit(model, "attn_type: partial", ""), '`attn_type` is "full"'),
        (lambda model: edit(model, "steps: 30", "steps: 10"), "`schedule_config.steps` is 10"),
        (lambda model: edit(model, "len: 512", "cross_rope: true"), "`text_config.cross_rope` is true"),
        (lambda model: edit(model, "num_heads: 2", "num_heads: 4"), "heads of 128"),
        (lambda model: edit(model, "num_layers: 3", "num_layers: 2"), "has 3 blocks"),
        (lambda model: edit(model, "ffn_dim: 384", "ffn_dim: 512"), "`ffn_dim` of 384, but checkpoints/seed_path_fk_300k/config"),
        (lambda model: edit(model, "input_dim: 138", "input_dim: 263"), "`input_dim` of 138, but checkpoints/"),
        (lambda model: edit(model, "null_scale: -1.0", "null_scale: 0"), "must add up to 1"),
        (lambda model: add_module(model, "model.audio_embedding"), "audio_embedding"),
        (lambda model: edit(model, "DiffForcingPosition", "DiffForcing"), "follows a path"),
        (lambda model: edit(model, "root_dim: 3", "root_dim: [3"), "not valid YAML"),
        (lambda model: shutil.rmtree(model / "deps"), "unpack deps.zip"),
    ],
)
def test_a_model_that_cannot_run_says_why(model, tmp_path, spoil, message):
    spoil(model)
    assert message in refusal("motion", "-m", model, "-p", "walk", "-o", tmp_path / "out.bvh")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def motion(folder, output, *flags, **options):
    run(BUILD / "rillet", "motion", "-m", TINY, "--device", "cpu", "--set", "window=60", "-o", folder / output, *flags, **options)
    return folder / output


@pytest.mark.parametrize("own_offsets", [False, True])
def test_bvh_poses_as_our_joints(tmp_path, own_offsets):
    (tmp_path / "path.csv").write_text("x,z\n3,1\n3.3,1\n3.3,0.7\n")
    (tmp_path / "offsets.json").write_text(json.dumps(np.random.default_rng(0).normal(0, 0.2, (22, 3)).tolist()))
    flags = ["-p", "a fox walks", "--path", tmp_path / "path.csv"] + ["--offsets", tmp_path / "offsets.json"] * own_offsets
    joints = np.load(motion(tmp_path, "joints.npy", "--values", "joints", *flags))
    names = [joint["name"] for joint in json.loads(run(BUILD / "rillet", "info", TINY, "--json"))["skeleton"]]
    root = bvhio.readAsHierarchy(str(motion(tmp_path, "out.bvh", *flags)))
    assert joints.shape == (16, 22, 3) and root.getKeyframeRange() == (0, 15)
    for frame, expected in enumerate(joints):
        posed = {joint.Name: list(joint.PositionWorld) for joint, _, _ in root.loadPose(frame).layout()}
        assert np.abs([posed[name] for name in names] - expected).max() < 1e-4


def test_bvh_angles_are_continuous_and_its_bones_end(tmp_path):
    (tmp_path / "turns.csv").write_text("time,x,z,heading (degrees)\n" + "".join(f"{n / 5},0,0,{120 * n}\n" for n in range(7)))
    flags = ["-p", "a", "--path", tmp_path / "turns.csv", "-o", tmp_path / "out.bvh", "--device", "cpu"]
    run(BUILD / "rillet", "motion", "-m", standing_model(tmp_path / "model"), *flags)
    header, frames = (tmp_path / "out.bvh").read_text().split("Frame Time: 0.0333333\n")
    assert np.allclose(np.loadtxt(frames.splitlines())[:, 3:6], [[0, 0, 20 * frame] for frame in range(37)], atol=0.01)
    tips = np.loadtxt(re.findall(r"End Site\s+{\s+OFFSET (.*)", header))
    assert tips.tolist() == [[0, 0, 0.06], [0, 0, 0.06], [0, 0.19, 0], [0.17, 0, 0], [-0.17, 0, 0]]


def test_prompts_reach_the_frames_that_they_name(tmp_path):
    (tmp_path / "prompts.txt").write_text("0: a fox walks\n0.1s: a robot runs\n")
    frames = np.load(
        motion(tmp_path, "out.npy", "--prompts", tmp_path / "prompts.txt", "--frames", 5, "--speed", 1.5, "--seed", 2)
    )
    events = [{"op": "start", "window": 60, "seed": 2}]
    events += [{"op": "step", "prompt": prompt, "roots": prompt, "out": "frames"} for prompt in ("a fox walks", "a robot runs")]
    roots = {"a fox walks": torch.tensor([[0, 0, 0.05]] * 3), "a robot runs": torch.tensor([[0, 0, 0.05]] * 31)}
    assert np.array_equal(frames, replay(TINY, "stream", {"text": "encoder", "events": events}, roots, "flood")["frames"])


def test_the_command_says_what_it_runs(tmp_path):
    command = [BUILD / "rillet", "motion", "-m", TINY, "-p", "a", "--frames", "1", "-o", tmp_path / "out.npy"]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert f"FloodDiffusion 2, 30 steps, guidance 4; from {FOLDER}/model.ckpt" in said


def test_inputs_may_be_pipes(tmp_path):
    (tmp_path / "path.csv").write_text("0,0\n0,0.1\n")
    expected = np.load(motion(tmp_path, "out.npy", "-p", "a fox", "--path", tmp_path / "path.csv"))
    for flags, piped in (
        (["-p", "-", "--path", tmp_path / "path.csv"], b"a fox\n"),
        (["--prompts", "-", "--path", tmp_path / "path.csv"], b"0s a fox\n"),
        (["-p", "a fox", "--path", "/dev/stdin"], b"0,0\n0,0.1\n"),
    ):
        assert np.array_equal(np.load(motion(tmp_path, "piped.npy", *flags, input=piped)), expected)


def test_a_path_from_a_spreadsheet(tmp_path):
    (tmp_path / "clean.csv").write_text("time,x,z\n0,0,0\n0.1,0.05,-0.1\n")
    (tmp_path / "saved.csv").write_text("Time (s);X;Z;\r\n0;0;0;\r\n0,1;0,05;-0,1;\r\n;;;\r\n", encoding="utf-16")
    clean, saved = (
        np.load(motion(tmp_path, "out.npy", "-p", "a", "--path", tmp_path / name)) for name in ("clean.csv", "saved.csv")
    )
    assert clean.shape == (4, 138) and np.array_equal(clean, saved)
    (tmp_path / "bad.csv").write_text("x,z\n0,0\n1,two\n")
    assert "bad.csv: line 3: `two`" in refusal(
        "motion", "-m", TINY, "-p", "a", "--path", tmp_path / "bad.csv", "-o", tmp_path / "out.npy"
    )
    assert np.array_equal(np.load(tmp_path / "out.npy"), clean)


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg")
def test_the_video_shows_both_sides_and_the_path(tmp_path):
    (tmp_path / "path.json").write_text("[[0, 0], [0, 3]]")
    video = motion(tmp_path, "out.mp4", "-p", "a", "--path", tmp_path / "path.json", "--frames", 4)
    pictures = np.frombuffer(run("ffmpeg", "-i", video, "-f", "rawvideo", "-pix_fmt", "rgb24", "-"), np.uint8).reshape(4, -1, 3)
    for colour in ([40, 110, 220], [230, 110, 30], [40, 160, 90]):
        assert (np.abs(pictures.astype(int) - colour).max(2) < 35).sum(1).min() > 100

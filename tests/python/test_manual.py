"""The manual's `rillet` commands, run on small models and sizes.

Its other examples are in `test_wheel`, `test_install` and `test_plugins`, and `torchrun` is in the GPU tests.
"""

import re
import shlex
import shutil
import subprocess
from pathlib import Path
from urllib.request import urlopen

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import BUILD, CHECKPOINTS, GOLDEN, ROOT, run, snippets, write_checkpoint, write_gguf

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
WAN, FLOOD = CHECKPOINTS / "longlive2-tiny-4heads", GOLDEN / "flood/checkpoints/flood-tiny"
CLIPS = GOLDEN / "wan-clips/checkpoints"
BAGEL, LANCE, HUNYUAN = (GOLDEN / family / "checkpoints/tiny" for family in ("bagel", "lance", "hunyuan"))
RELEASES = {
    "ByteDance-Seed/BAGEL-7B-MoT": BAGEL,
    "bytedance-research/Lance": LANCE,
    "tencent/HunyuanImage-3.0-Instruct-Distil": HUNYUAN,
    "caiyiyi1998/FloodDiffusion2": FLOOD,
}
SMALL = {
    "video": ["--size=64x64", "--frames=5"],
    "live": ["--size=32x32", "--port=0"],
    "serve": ["--port=0"],
    "chat": ["--max-tokens=2"],
    "image": ["--steps=2"],
    "bench": ["--size=64x64", "--prompt-tokens=8", "--samples=1", "-m", "MODEL"],
}


def commands(page):
    """Without their optional parts, numbers of samples, and addresses to listen at."""
    lines = "".join(snippets(page, "sh")).replace("\\\n", "").splitlines()
    lines = [re.sub(r" \[--.*?\]| --(samples|port|host) [\d.]+", "", line) for line in lines if line.startswith("rillet")]
    return [words for line in lines if "check-plugin" not in (words := shlex.split(line, comments=True))]


def small_flags(words):
    if "bytedance-research/Lance" in words:
        # A source decides the size, and a source video the length too.
        has_source, sizes = {"--image", "--video"} & set(words), ["--set=vae_resolution=32", "--set=vit_resolution=32"]
        length = ["--frames=5"] if words[0] == "video" and "--video" not in words else []
        return [*(sizes if has_source else ["--size=32x32"]), *length, "--max-tokens=2" if words[0] == "text" else "--steps=2"]
    if {"--last-image", "--reference", "generate"} & set(words):
        return [*SMALL["video"], "--steps=2"]
    if "wan-clip" in words:
        return [*SMALL["bench"], "--set=pixel_frames=5"]
    if "--frames" in words and {"--save-state", "--extend", "29,64"} & set(words):
        return ["--size=32x32"] * ("--resume" not in words)
    return [flag for flag in SMALL.get(words[0], []) if "--endless" not in words or "frames" not in flag]


def model_for(page, words):
    if {"--last-image", "wan-clip"} & set(words):
        return CLIPS / "wan22-i2v-a14b-tiny-comfy"
    if {"--reference", "generate"} & set(words):
        return CLIPS / "wan21-vace-tiny"
    for file, name in ("vace_file", "longlive1-vace-tiny"), ("taew2_1", "causal-forcing-tiny"):
        if any(file in word for word in words):
            return GOLDEN / "wan-live/checkpoints" / name
    if Path(page).stem == "lance":
        return LANCE
    if Path(page).stem in ("hunyuan", "packing", "parallel") and "video" not in words:
        return HUNYUAN
    return FLOOD if "motion" in words else BAGEL if {"image", "text", "chat", "bagel"} & set(words) else WAN


def write_inputs(folder):
    (folder / "examples").symlink_to(ROOT / "examples")
    for name in "fox.jpg", "photo.jpg":
        run("ffmpeg", "-f", "lavfi", "-i", "testsrc=size=64x64", "-frames:v", 1, folder / name)
    for name in "walk.mp4", "depth.mp4":
        run("ffmpeg", "-f", "lavfi", "-i", "testsrc=size=64x64", "-frames:v", 5, folder / name)
    for name in "style", "motion":
        factors = {"lora_A": torch.ones(2, 512) / 512, "lora_B": torch.ones(512, 2)}
        save_file(
            {f"blocks.0.self_attn.q.{key}.weight": factor for key, factor in factors.items()}, folder / f"{name}.safetensors"
        )
    (folder / "path.csv").write_text(snippets("docs/flood.md", "")[0])
    (folder / "prompts.txt").write_text("0: a person walks\n2.5s: a person runs\n")


def publish_releases(hub, command):
    """Those that the command names. The small models do not share a text encoder, as the released ones do."""
    hub.repositories.clear()
    for base, longlive, checkpoint, network in [
        ("Wan2.2-TI2V-5B", "LongLive-2.0-5B", "longlive2-tiny-4heads", ["model_bf16.pt"]),
        ("Wan2.1-T2V-1.3B", "LongLive-1.3B", "longlive1-tiny", ["longlive_base.pt", "lora.pt"]),
    ]:
        if longlive in command:
            hub.publish(f"Wan-AI/{base}", checkpoint)
            files = hub.repositories[f"Wan-AI/{base}"]
            hub.repositories[f"Efficient-Large-Model/{longlive}"] = {file: files.pop(file) for file in network}
    for name, checkpoint in RELEASES.items():
        if name in command:
            hub.publish(name, checkpoint)
    if "FloodDiffusion2" in command:
        hub.move_text_encoder("caiyiyi1998/FloodDiffusion2", "Wan-AI/Wan2.1-T2V-1.3B")
        shutil.rmtree(hub.variables()["HF_HOME"], ignore_errors=True)


def write_comfyui_folder(network):
    """Around the network's file that a command names."""
    models = write_checkpoint(WAN, network.parents[1])
    network.parent.mkdir()
    state = torch.load(models / "model_bf16.pt")["generator_ema"]
    save_file({name.removeprefix("model."): tensor for name, tensor in state.items()}, network)


def write_gguf_experts(high):
    """Around the high-noise expert's file that a command names, with a LoRA for each expert."""
    models = high.parents[1]
    shutil.rmtree(models, ignore_errors=True)
    write_checkpoint(CLIPS / "wan22-i2v-a14b-tiny-comfy", models)
    for folder in high.parent, models.parent / "lightning":
        folder.mkdir()
    for expert in "high", "low":
        state = load_file(next(models.glob(f"diffusion_models/*{expert}*"))).items()
        tensors = {name.removeprefix("model.diffusion_model."): (value.float().numpy(), None) for name, value in state}
        write_gguf(high.with_name(high.name.replace("High", expert.title())), tensors)
        next(models.glob(f"loras/*{expert}*")).rename(models.parent / f"lightning/{expert}_noise_model.safetensors")


def versions(output):
    """Of the file and its numbered siblings, which an earlier command may have written too."""
    return {(path, path.stat().st_mtime_ns) for path in output.parent.glob(f"{output.stem}*{output.suffix}")}


def watch(process):
    """What an endless command shows first."""
    if "live" in process.args:
        address = next(found[1] for line in process.stderr if (found := re.match(rb"open (\S+)", line)))
        assert b"Steer" in urlopen(address.decode()).read()
    elif "serve" in process.args:
        address = next(found[1] for line in process.stderr if (found := re.match(rb"serving .* at (\S+)/v1", line)))
        assert b"ok" in urlopen(f"{address.decode()}/health").read()
    else:
        assert process.stdout.read(1 << 16).startswith(b"YUV4MPEG2")
        process.stdout.close()
        assert process.wait() == 0


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_the_commands_run(page, hub):
    write_inputs(hub.folder)
    for words in commands(page):
        arguments = words[1 : words.index("|") if "|" in words else None]
        publish_releases(hub, " ".join(words))
        for network in (word for word in words if "diffusion_models/" in word):
            write_comfyui_folder(hub.folder / network)
        for network in (word for word in words if "HighNoise" in word):
            write_gguf_experts(hub.folder / network)
        arguments += small_flags(arguments) + ["--device=cpu"] * (arguments[0] != "doctor")
        # The small model with a VACE module has no LoRA.
        arguments += ["--set=released_lora=false"] * ("--control" in words)
        arguments = [model_for(page, words) if word == "MODEL" else word for word in arguments]
        command, place = [BUILD / "rillet", *arguments], {"cwd": hub.folder, "env": hub.variables()}
        if {"live", "serve", "--endless"} & set(words):
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **place) as process:
                try:
                    watch(process)
                finally:
                    process.kill()
        elif "-o" in words:
            output = hub.folder / words[words.index("-o") + 1]
            earlier = versions(output)
            run(*command, **place)
            assert versions(output) - earlier, words
        else:
            assert run(*command, **place, input=b"Hello."), words

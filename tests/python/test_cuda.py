"""The package beside PyTorch on a GPU. The GPU kit runs this file by itself, so it takes nothing from its neighbours."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import Request, urlopen

import numpy as np
import pytest
import rillet
import torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("RILLET_TEST_BUILD", ROOT / "target/release"))
WAN = ROOT / "tests/golden/wan/checkpoints/longlive2-tiny"
BAGEL = ROOT / "tests/golden/bagel/checkpoints/tiny"
REQUEST = {"width": 64, "height": 32, "pixel_frames": 150}


@pytest.fixture(scope="module")
def expected():
    # PyTorch has loaded its own cuBLASLt and cuDNN before rillet looks for them.
    ones = torch.ones(1, 8, 8, 8, device="cuda")
    assert torch.nn.functional.conv2d(ones @ ones, ones).item() == 8**4
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RILLET_LIBRARY", str(BUILD / "librillet.so"))
        yield np.concatenate(list(rillet.load(WAN, device="cuda").stream("A fox.", **REQUEST)))


@pytest.mark.parametrize("make_stream", [torch.cuda.default_stream, torch.cuda.Stream])
def test_pytorch_works_on_views_in_its_stream_s_order(expected, make_stream):
    stream = make_stream()
    model = rillet.load(WAN, device="cuda", cuda_stream=stream.cuda_stream)
    with torch.cuda.stream(stream):
        inverted = torch.cat([255 - torch.from_dlpack(view) for view in model.stream_views("A fox.", **REQUEST)])
        assert inverted.is_cuda and np.array_equal(inverted.cpu().numpy(), 255 - expected)


def test_kept_views_own_their_memory_and_another_stream_waits_for_them(expected):
    runtime = rillet.Runtime(device="cuda")
    model = runtime.load(WAN)
    with torch.cuda.stream(torch.cuda.Stream()), model.stream_views("A fox.", **REQUEST) as video:
        kept = [(tensor := torch.from_dlpack(view), 255 - tensor) for view in video]
        blocks, inverted = (torch.cat(tensors).cpu().numpy() for tensors in zip(*kept, strict=True))
    assert np.array_equal(blocks, expected) and np.array_equal(inverted, 255 - expected)
    held = runtime.describe()["memory"]["used_bytes"]
    del kept, tensor
    assert held - runtime.describe()["memory"]["used_bytes"] >= expected.nbytes


def test_a_tensor_on_the_gpu_is_an_input(expected):
    model = rillet.load(WAN, device="cuda")
    embeds = torch.from_numpy(model.run("encode_text", prompt="A fox.")["embeds"]).cuda()
    assert np.array_equal(np.concatenate(list(model.stream(prompt_embeds=embeds, **REQUEST))), expected)


def make_video(file, *settings, **environment):
    command = [BUILD / "rillet", "video", "-m", WAN, "-p", "A fox.", "--device=cuda", "--size=64x32", "--frames=33", "-o", file]
    subprocess.run([*command, *(f"--set={setting}" for setting in settings)], env=os.environ | environment, check=True)
    return file.read_bytes()


@pytest.mark.parametrize("is_integrated", [0, 1])
def test_a_gpu_without_pools_or_pinned_memory_gives_the_same_video(tmp_path, is_integrated):
    link = [f"-DIS_INTEGRATED={is_integrated}", "-Wl,--no-as-needed", "-l:libcuda.so.1", "-ldl"]
    subprocess.run(
        ["cc", "-shared", "-fPIC", ROOT / "tests/c/limited_driver.c", "-o", tmp_path / "libcuda.so", *link], check=True
    )
    limited = {"LD_LIBRARY_PATH": f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}"}
    usual = make_video(tmp_path / "usual.y4m", "stream_layers=true")
    assert make_video(tmp_path / "limited.y4m", "stream_layers=true", **limited) == usual
    # A runtime that reached the real driver would have pools.
    script = f"import json, rillet; r = rillet.Runtime(device='cuda'); m = r.load('{WAN}'); print(json.dumps(r.describe()))"
    environment = os.environ | limited | {"RILLET_LIBRARY": str(BUILD / "librillet.so")}
    described = json.loads(subprocess.check_output([sys.executable, "-c", script], env=environment))
    assert described["gpu"]["pool_bytes"] == 0 < described["memory"]["used_bytes"]


def test_layers_that_the_host_has_no_room_for_come_from_files(expected, tmp_path):
    """Wan reads its own files again, and BAGEL spills its layers to the cache folder."""
    script = f"""
import pathlib, re, resource, numpy, rillet
runtime = rillet.Runtime(device="cuda", memory_budget=1 << 30)
paint = lambda model: numpy.asarray(model.image("A fox.", width=64, height=64, steps=2))
picture = paint(runtime.load("{BAGEL}"))
# Less than the 3 GiB that offloaded layers leave to the host.
used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used + (2900 << 20), resource.RLIM_INFINITY))
opened = lambda: [file for file in pathlib.Path("/proc/self/fd").iterdir() if str(file.resolve()).startswith("{tmp_path}")]
offloaded = lambda: runtime.describe()["memory"]["streamed_layer_bytes"]

wan = runtime.load("{WAN}", stream_layers=True)
numpy.save("{tmp_path}/video", numpy.concatenate(list(wan.stream("A fox.", **{REQUEST}))))
wan_bytes = offloaded()
assert wan_bytes > 0 and not opened()

bagel = runtime.load("{BAGEL}", stream_layers=True)
assert numpy.array_equal(paint(bagel), picture)
assert sum(file.stat().st_size for file in opened()) == offloaded() - wan_bytes > 0
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"RILLET_CACHE_DIR": str(tmp_path)}, check=True)
    assert np.array_equal(np.load(tmp_path / "video.npy"), expected)


@pytest.mark.parametrize("precompile", [True, False])
def test_a_first_sampler_comes_with_the_kernels_of_its_steps(expected, tmp_path, precompile):
    model = rillet.load(WAN, device="cuda", parts=[], kernel_cache=str(tmp_path), precompile=precompile)
    with model.sampler("stream", prompt="A fox.", **REQUEST) as sampler:
        compiled = set(tmp_path.iterdir())
        for _ in range(8):
            sampler.step()
        assert (set(tmp_path.iterdir()) == compiled) == precompile
    assert np.array_equal(np.concatenate(list(model.stream("A fox.", **REQUEST))), expected)


def test_an_encoder_converts_frames_on_the_device_as_the_cpu_does(expected):
    padded = torch.randint(0, 256, (9, 90, 128, 4), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    on_cpu, on_gpu = (rillet.load(WAN, device=device, precision="f32") for device in ("cpu", "cuda"))

    def latents(model, frames, format):
        encoder = model.encoder(width=64, height=32)
        encoder.push(frames, format)
        return encoder.take()["video_latents"]

    small = padded[:, :20, :30, :3].contiguous()
    for whole, columns, format in (padded, 101, "bgra8"), (small, 30, "rgb8"), (small / 127.5 - 1, 30, "rgb32f"):
        right = latents(on_cpu, whole[:, :, :columns], format)
        for frames in whole, whole.cuda():
            assert np.linalg.norm(latents(on_gpu, frames[:, :, :columns], format) - right) < 1e-3 * np.linalg.norm(right)


@pytest.mark.parametrize("on_device", [False, True])
def test_a_player_gives_the_stream_s_frames(expected, on_device):
    player = rillet.load(WAN, device="cuda").player("A fox.", paced=False, frames_on_device=on_device, snapshots=True, **REQUEST)
    frames = torch.stack([torch.from_dlpack(frame.pixels) for frame in player]).cpu().numpy()
    # The decoder may round differently a latent frame at a time.
    assert frames.shape == expected.shape and np.abs(frames - expected.astype(int)).mean() < 1


def test_a_player_takes_its_input_from_the_device_in_the_stream_s_order(expected):
    model, videos = rillet.load(WAN, device="cuda"), []
    for device in "cpu", "cuda":
        player = model.player("A fox.", paced=False, inputs=["video"], input_frames=61, **REQUEST | {"pixel_frames": 61})
        frame = torch.empty(32, 64, 3, dtype=torch.uint8, device=device)
        for pixels in torch.from_numpy(expected[:61]).to(device):
            player.input(frame.copy_(pixels))
        videos.append([frame.pixels for frame in player])
    assert len(videos[0]) == 61 and np.array_equal(*videos)


def test_a_video_is_resumed_with_the_block_that_was_queued(expected, tmp_path):
    model = rillet.load(WAN, device="cuda")
    video = model.stream("A fox.", **REQUEST)
    first = next(video)
    video.save_state(tmp_path / "fox.state")
    assert np.array_equal(np.concatenate([first, *model.resume(tmp_path / "fox.state")]), expected)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_served_reply_is_the_cpu_s_and_sigterm_ends_every_rank(expected, ranks):
    model, options = ROOT / "tests/golden/bagel/checkpoints/tiny", {"temperature": 2, "top_k": 40, "top_p": 0.8, "max_tokens": 12}
    command = [BUILD / "rillet", "serve", "-m", model, "--device=cuda", "--precision=f32", "--port=0", "--api-key=key"]
    with subprocess.Popen([*command, f"--ranks={ranks}"], stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(line.split()[-1] for line in process.stderr if line.startswith("serving "))

            def reply(seed):
                body = json.dumps({"messages": [{"role": "user", "content": "A fox?"}], "seed": seed, **options}).encode()
                request = Request(f"{address}/chat/completions", body, {"Authorization": "Bearer key"})
                return json.load(urlopen(request, timeout=60))["choices"][0]["message"]["content"]

            with ThreadPoolExecutor() as pool:
                replies = list(pool.map(reply, range(4)))
        finally:
            process.terminate()
        assert process.wait(60) == 0
    on_cpu = rillet.load(model, device="cpu")
    assert replies == ["".join(on_cpu.text("A fox?", seed=seed, **options)) for seed in range(4)]

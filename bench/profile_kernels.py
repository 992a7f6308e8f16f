"""Lists the GPU time of each kernel in a family's steady work, with PyTorch's profiler."""

import argparse
import ctypes
import json
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch.profiler import ProfilerActivity, profile

ROOT = Path(__file__).parent.parent
STEPS = 4


class Library:
    def __init__(self, path: Path):
        self.library = ctypes.CDLL(str(path))
        self.library.rillet_error_message.restype = ctypes.c_char_p

    def call(self, name: str, *arguments: Any) -> None:
        function = getattr(self.library, f"rillet_{name}")
        function.restype = ctypes.c_void_p
        if error := function(*arguments):
            raise RuntimeError(self.library.rillet_error_message(ctypes.c_void_p(error)).decode())

    def make(self, name: str, *arguments: Any) -> ctypes.c_void_p:
        handle = ctypes.c_void_p()
        self.call(name, *arguments, ctypes.byref(handle))
        return handle

    def options(self, **members: Any) -> ctypes.c_void_p:
        options = self.make("options_create")
        self.call("options_set_json", options, None, json.dumps(members).encode())
        return options


# The ms of each launch, by the kernel's name and the order of magnitude of that time, which tells apart the shapes that
# one kernel serves.
Times = dict[tuple[str, int], list[float]]
Report = Callable[[str, Callable[[], None], int], None]


def kernel_times(block: Callable[[], None], warm_up: int) -> Times:
    for _ in range(warm_up):
        block()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        block()
    times = defaultdict(list)
    for event in profiler.events():
        if event.device_time > 0:
            times[event.name[:60], int(event.device_time).bit_length()].append(event.device_time / 1000)
    return times


def report(title: str, block: Callable[[], None], warm_up: int) -> None:
    times = kernel_times(block, warm_up)
    print(f"{title}: {sum(map(sum, times.values())):.3f} ms of kernels")
    for (name, _), each in sorted(times.items(), key=lambda item: -sum(item[1]))[:24]:
        print(f"{sum(each):9.3f} ms {len(each):5} x {sum(each) / len(each):8.4f}  {name}")


def profile_wan(rillet: Library, model: ctypes.c_void_p, report: Report = report) -> None:
    sampler = rillet.make("sampler_create", model, None, rillet.options(prompt="A red fox runs through snow. " * 12))
    decoder = rillet.make("decoder_create", model, None)
    # Room for a rillet_step, a rillet_tensor and a rillet_frames, the first and last starting with their size.
    step, latents, frames = (ctypes.c_size_t * 5)(40), (ctypes.c_size_t * 6)(), (ctypes.c_size_t * 11)(88)

    def denoise() -> None:
        for _ in range(STEPS):
            rillet.call("sampler_step", sampler, step)
        rillet.call("sampler_wait", sampler)

    def decode() -> None:
        rillet.call("sampler_read", sampler, b"latents", -1, latents)
        rillet.call("decoder_push", decoder, latents)
        rillet.call("decoder_take", decoder, frames)

    report("denoising", denoise, 5)
    report("decoding", decode, 2)


def profile_images(rillet: Library, model: ctypes.c_void_p, **image_options: Any) -> None:
    step, prompt = (ctypes.c_size_t * 5)(40), "0123456789" * 13
    image = rillet.make("sampler_create", model, b"image", rillet.options(prompt=prompt, **image_options))
    text = rillet.make("sampler_create", model, b"text", rillet.options(prompt=prompt))

    def denoise() -> None:
        rillet.call("sampler_step", image, step)
        rillet.call("sampler_wait", image)

    report("a step", denoise, warm_up=3)
    report("a token", lambda: rillet.call("sampler_step", text, step), warm_up=3)


def profile_flood(rillet: Library, model: ctypes.c_void_p) -> None:
    count, request = 32, rillet.options(prompt="0123456789" * 2, window=150)
    samplers = (ctypes.c_void_p * count)(*(rillet.make("sampler_create", model, None, request) for _ in range(count)))
    steps, errors = (ctypes.c_size_t * (5 * count))(*[40] * (5 * count)), (ctypes.c_void_p * count)()

    def step(streams: int) -> None:
        rillet.call("sampler_step_batch", samplers, ctypes.c_size_t(streams), steps, errors)
        rillet.call("sampler_wait", ctypes.c_void_p(samplers[0]))

    report(f"{count} streams", partial(step, count), warm_up=150)
    report("one stream", partial(step, 1), warm_up=3)


# Each one's recipe, its options of loading, and what to profile.
FAMILIES: dict[str, tuple[str, dict[str, Any], Callable[[Library, ctypes.c_void_p], None]]] = {
    "wan": ("full-longlive2-5b", {}, profile_wan),
    "bagel": ("full-bagel-7b-mot", {}, profile_images),
    "hunyuan": ("full-instruct", {"expert_bits": 4}, partial(profile_images, bot_task="image")),
    "flood": ("full-flood2-seed-path", {}, profile_flood),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("--library", type=Path, default=ROOT / "target/release/librillet.so")
    parser.add_argument("--precision", default="fp8")
    parser.add_argument("--checkpoint", help="another of the family's recipes")
    parser.add_argument("--act-as", help="run the kernels of a lesser card, such as sm_86")
    arguments = parser.parse_args()
    rillet, (checkpoint, options, profile_family) = Library(arguments.library), FAMILIES[arguments.family]
    # In a graph, programmatic dependent launch starts a kernel early, and its wait would count as its time.
    runtime = rillet.make("runtime_create", rillet.options(device="cuda", graphs=False, act_as=arguments.act_as), None)
    name = arguments.checkpoint or checkpoint
    folder = ROOT / ("bench/recipes" if name.startswith("full-") else f"tests/golden/{arguments.family}/checkpoints") / name
    loading = rillet.options(precision=arguments.precision, **options)
    profile_family(rillet, rillet.make("model_load", runtime, bytes(folder), loading))


if __name__ == "__main__":
    main()

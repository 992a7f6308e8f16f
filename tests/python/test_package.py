"""The Python package, on the built library."""

import ctypes
import gc
import logging
import os
import pickle
import re
import shutil
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import rillet
import torch
from rillet import _abi, _errors
from rillet._tensors import Borrowed, dense_tensor
from safetensors.numpy import load_file
from support import BUILD, CHECKPOINTS, GOLDEN, ROOT, run

pytestmark = pytest.mark.usefixtures("built_library")

WAN, BAGEL = CHECKPOINTS / "longlive2-tiny", GOLDEN / "bagel/checkpoints/tiny"
SMALL = {"width": 64, "height": 32}
HEADER = (ROOT / "include/rillet.h").read_text()


@pytest.fixture(scope="module")
def wan():
    return rillet.load(WAN, device="cpu")


@pytest.fixture(scope="module")
def bagel():
    return rillet.load(BAGEL, device="cpu")


@pytest.fixture(scope="module")
def fox(wan):
    return np.concatenate(list(wan.stream("A fox.", pixel_frames=70, **SMALL)))


def finished(sampler, output):
    for _ in sampler:
        pass
    return sampler.read(output)


def test_the_declarations_are_the_header_s(tmp_path):
    declared = {name: arguments for name, (_, arguments) in _abi.INFALLIBLE.items()} | _abi.FALLIBLE
    prototypes = dict(re.findall(r"rillet_(\w+)\(([^)]*)\);", re.sub("//.*", "", HEADER)))
    assert prototypes.keys() - declared.keys() == {f"options_get_{kind}" for kind in ("int", "float", "string", "map")}
    scalars = {"int32_t": ctypes.c_int32, "int64_t": ctypes.c_int64, "size_t": ctypes.c_size_t, "double": ctypes.c_double}
    for name, arguments in declared.items():
        expected = [None if "*" in text else scalars[text.split()[0]] for text in prototypes[name].split(",") if text != "void"]
        assert [kind if kind in scalars.values() else None for kind in arguments] == expected, name

    facts = [f"RILLET_{name} == {value}" for name, value in vars(_abi).items() if name.isupper() and isinstance(value, int)]
    for struct in (kind for kind in ctypes.Structure.__subclasses__() if kind.__module__ == _abi.__name__):
        name = "rillet" + re.sub("([A-Z])", r"_\1", struct.__name__).lower()
        facts.append(f"sizeof({name}) == {ctypes.sizeof(struct)}")
        for field, kind in struct._fields_:
            facts += [
                f"offsetof({name}, {field}) == {getattr(struct, field).offset}",
                f"sizeof {name}().{field} == {ctypes.sizeof(kind)}",
            ]
    (tmp_path / "facts.cpp").write_text("#include <rillet.h>\n" + "".join(f"static_assert({fact});\n" for fact in facts))
    run("c++", "-std=c++17", "-fsyntax-only", "-I", ROOT / "include", tmp_path / "facts.cpp")

    for name, code in re.findall(r"#define RILLET_ERROR_(\w+) (\d+)", HEADER):
        assert type(_errors.from_code(int(code), "")) is getattr(rillet, name.title().replace("_", "") + "Error")
    assert _errors.from_code(999, "").code == 999


def test_a_video_is_the_command_line_s(wan, tmp_path):
    flags = ["--device=cpu", "--size=64x32", "--frames=40", "-o", tmp_path / "a.safetensors"]
    run(BUILD / "rillet", "video", "-m", WAN, "-p", "A fox.", *flags)
    blocks = list(wan.stream("A fox.", pixel_frames=40, format="rgb32f", **SMALL))
    assert [block.shape for block in blocks] == [(29, 32, 64, 3), (11, 32, 64, 3)]
    assert np.array_equal(np.concatenate(blocks).transpose(0, 3, 1, 2), load_file(tmp_path / "a.safetensors")["video"])


def test_an_endless_video_is_steered_from_the_next_block(wan, fox):
    with wan.stream("A fox.", format="bgra8", **SMALL) as video:
        assert np.array_equal(next(video)[..., 2::-1], fox[:29])
        video.update(prompt="A hen.")
        steered = next(video)[..., 2::-1]
    assert not np.array_equal(steered, fox[29:61])
    assert np.array_equal(steered, list(wan.stream(prompts=["A fox.", "A hen."], pixel_frames=61, **SMALL))[1])
    with pytest.raises(rillet.StateError, match="closed"):
        next(video)


def test_views_own_their_memory_and_are_read_only(wan, fox):
    with wan.stream_views("A fox.", pixel_frames=70, **SMALL) as video:
        views = list(video)
    arrays = [np.from_dlpack(view) for view in views]
    tensor = torch.from_dlpack(views[0])
    assert tensor.dtype == torch.uint8 and tensor.data_ptr() == arrays[0].ctypes.data
    assert not any(array.flags.writeable for array in arrays) and np.from_dlpack(views[0], copy=True).flags.writeable
    # A consumer from before DLPack 1.0.
    assert torch.equal(torch.from_dlpack(views[0].__dlpack__()), tensor)

    memory = weakref.ref(views[0]._array)
    del views, video
    assert np.array_equal(np.concatenate(arrays), fox)
    del arrays
    assert memory() and np.array_equal(tensor.numpy(), fox[:29])
    del tensor
    assert not memory()


def test_a_view_of_a_sampler_outlasts_its_next_block(wan):
    with wan.sampler(prompt="A fox.", pixel_frames=61, **SMALL) as sampler:
        blocks = [(np.from_dlpack(sampler.view(step.ready)), sampler.read(step.ready)) for step in sampler if step.ready]
    assert len(blocks) == 2 and all(np.array_equal(*block) for block in blocks)


def test_a_view_of_a_gpu_keeps_its_address_and_makes_the_consumer_s_stream_wait(monkeypatch):
    on_gpu, waiting = dense_tensor(0x1000, _abi.Device(2, 3), _abi.Dtype(4, 16, 1), [2, 5]), []

    def array_read(_, stream, tensor):
        waiting.append(stream)
        ctypes.pointer(tensor)[0] = on_gpu

    monkeypatch.setitem(rillet._library.functions(), "array_read", array_read)
    view = rillet.View(None, cuda_stream=77)
    raw = (borrowed := Borrowed(view, 78, "it")).raw
    assert (raw.data, raw.device.kind, raw.device.index) == (0x1000, 2, 3)
    assert (raw.dtype.code, raw.dtype.bits, raw.shape[:2]) == (4, 16, [2, 5])
    del borrowed
    view.__dlpack__(), view.__dlpack__(stream=-1)
    assert waiting == [77, 78, 1]
    for request in {"copy": True}, {"dl_device": (1, 0)}:
        with pytest.raises(BufferError):
            view.__dlpack__(**request)


def test_a_take_that_runs_out_of_memory_loses_no_frames(wan, fox, monkeypatch):
    video = wan.stream_views("A fox.", pixel_frames=70, **SMALL)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setitem(rillet._library.functions(), "array_create", lambda *_: bytearray(1 << 60))
        next(video)
    assert np.array_equal(np.concatenate([np.from_dlpack(view) for view in video]), fox)


def test_any_layout_of_an_input_gives_the_same(wan):
    embeds = wan.run("encode_text", prompt="A fox.")["embeds"]
    rounded = torch.from_numpy(embeds).bfloat16()
    frozen = rounded.float().numpy()
    frozen.flags.writeable = False
    forms = [frozen, np.asfortranarray(frozen), frozen.astype(np.float64), frozen[::-1].copy()[::-1], rounded]
    results = [finished(wan.sampler(prompt_embeds=form, pixel_frames=np.int64(1), **SMALL), "latents") for form in forms]
    assert results[0].std() > 0 and all(np.array_equal(result, results[0]) for result in results)


def test_text_and_pictures_are_the_command_line_s(bagel, tmp_path):
    said = run(BUILD / "rillet", "text", "-m", BAGEL, "-p", "Why?", "--device=cpu", "--max-tokens=12").decode()
    assert "".join(bagel.text("Why?", max_tokens=12)) + "\n" == said and len(said) > 4
    run(
        BUILD / "rillet",
        "image",
        "-m",
        BAGEL,
        "-p",
        "A fox.",
        "--device=cpu",
        "--size=64x32",
        "--steps=3",
        "-o",
        tmp_path / "a.png",
    )
    expected = run("ffmpeg", "-i", tmp_path / "a.png", "-f", "rawvideo", "-pix_fmt", "rgb24", "-")
    picture = bagel.image("A fox.", steps=3, **SMALL)
    assert picture.shape == (32, 64, 3) and picture.tobytes() == expected
    assert list(bagel.text("Why?", items=[{"image": picture}], max_tokens=12)) != list(bagel.text("Why?", max_tokens=12))


def test_caches_fork_export_and_outlive_their_parents():
    with rillet.Runtime(device="cpu") as runtime, runtime.load(BAGEL) as model:
        cache = model.cache()
        cache.append(text="What is it?")
        fork, copy = cache.fork(), model.cache(**pickle.loads(pickle.dumps(cache.export())))
        cache.truncate(0)
        samplers = [model.sampler("text", context=context, max_tokens=5) for context in (fork, copy)]
    del runtime, model
    gc.collect()
    assert cache.describe()["length"] == 0 < fork.describe()["length"]
    assert np.array_equal(*(finished(sampler, "tokens") for sampler in samplers))
    assert samplers[0].fork_cache("context").describe()["length"] > fork.describe()["length"]


def test_a_model_takes_no_file_from_the_working_directory_unasked(tmp_path, monkeypatch):
    folder = shutil.copytree(GOLDEN / "bagel/checkpoints/tiny", tmp_path / "model")
    (folder / "files/tokenizer.json").unlink()
    shutil.move(folder / "files/merges.txt", tmp_path)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(rillet.NotFoundError, match=r"files/merges\.txt"):
        rillet.load(folder, device="cpu").sampler("text", prompt="a")


def test_the_system_s_refusal_is_not_a_bad_file(bagel, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(rillet.IoError, match="cannot write"):
        bagel.decoder().save(tmp_path / "file/state")


def test_a_decoder_can_be_cancelled(bagel):
    decoder, latents = bagel.decoder(), np.ones((1, 16, 2, 2), np.float32)
    decoder.cancel()
    with pytest.raises(rillet.CancelledError):
        decoder.push(latents)
    decoder.push(latents)
    assert decoder.take().shape == (1, 16, 16, 3)


def test_each_runtime_hears_its_own_progress():
    def stages(model, meet):
        heard = []

        def progress(*report):
            if not heard:
                meet()
            heard.append(report)

        rillet.load(model, device="cpu", progress=progress)
        return sorted(heard)

    alone, both_loading = [stages(model, lambda: None) for model in (WAN, BAGEL)], threading.Barrier(2, timeout=60)
    with ThreadPoolExecutor() as threads:
        assert list(threads.map(stages, (WAN, BAGEL), [both_loading.wait] * 2)) == alone
    assert all(alone) and alone[0] != alone[1]


def test_a_batch_returns_each_failure_in_its_place(bagel):
    samplers = [bagel.sampler("text", prompt="Why?", max_tokens=3) for _ in range(2)]
    samplers[0].cancel()
    cancelled, step = rillet.step_batch(samplers)
    assert isinstance(cancelled, rillet.CancelledError) and (step.ready, step.count) == ("text", 1)
    assert rillet.step_batch([]) == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sede": 1}, "seed"),
        ({"seed": 2**64 + 1}, "option `seed` is 18446744073709551617"),
        ({"prompt": "a\0b"}, "NUL"),
        ({"prompt": "\udc80"}, "Unicode"),
        ({"guidance_scale": float("nan")}, "guidance_scale"),
        ({"denoising_step_list": [float("inf")]}, "denoising_step_list"),
        ({"seed": {1}}, "a set cannot"),
        ({"noise": np.array(["a"])}, "option `noise`"),
        ({"noise": torch.ones(1, requires_grad=True)}, "detach"),
        ({"format": "yuv"}, "rgb8"),
    ],
)
def test_bad_options_are_named(wan, options, words):
    with pytest.raises(rillet.InvalidArgumentError, match=words):
        wan.stream(**{"prompt": "A fox."} | SMALL | options)


def test_other_refusals(wan, bagel):
    with pytest.raises(rillet.NotFoundError, match="nowhere"):
        rillet.load("nowhere", device="cpu")
    with pytest.raises(rillet.UnsupportedError, match="bagel family makes no video"):
        bagel.stream("A fox.")
    with pytest.raises(ValueError, match="must be from 0"):
        bagel.cache().truncate(-1)
    with pytest.raises(ValueError, match="the latents must be an array"):
        wan.decoder().push([1.0])
    with pytest.raises(TypeError, match="model cannot be copied"):
        pickle.dumps(wan)


def test_logs_and_progress(caplog):
    stages = []
    with caplog.at_level(logging.DEBUG, "rillet"):
        next(rillet.load(WAN, device="cpu", progress=lambda *report: stages.append(report)).stream("fox " * 600, **SMALL))
    assert any(record.levelno == logging.WARNING and "tokens" in record.message for record in caplog.records)
    assert stages and all(done <= total for _, done, total in stages)
    for progress in (lambda *_: False), (lambda *_: 1 / 0):
        with pytest.raises(rillet.CancelledError):
            rillet.load(WAN, device="cpu", progress=progress)
    assert "ZeroDivisionError" in caplog.text


@pytest.fixture
def hearing_ctrl_c():
    """A shell's background job starts with the signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def press_ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def signal_without_waking_the_main_thread():
    time.sleep(0.1)
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("interrupt", [press_ctrl_c, signal_without_waking_the_main_thread])
def test_ctrl_c_cancels_loading(hearing_ctrl_c, interrupt):
    reports, deadline = [], time.monotonic() + 60

    def progress(*report):
        if not reports:
            interrupt()
        reports.append(report)
        while not rillet._interrupts.is_interrupted() and time.monotonic() < deadline:
            time.sleep(0.001)

    with pytest.raises(KeyboardInterrupt):
        rillet.load(WAN, device="cpu", progress=progress)
    assert len(reports) == 1


@pytest.mark.parametrize("in_time", [True, False])
def test_a_video_goes_on_after_ctrl_c(hearing_ctrl_c, wan, fox, monkeypatch, in_time):
    video, table = wan.stream("A fox.", pixel_frames=70, **SMALL), rillet._library.functions()
    step, cancel, cancelled, calls = table["sampler_step"], table["sampler_cancel"], threading.Event(), []

    def interrupted_step(*arguments):
        calls.append(None)
        if len(calls) != 4:
            return step(*arguments)
        result = None if in_time else step(*arguments)
        press_ctrl_c()
        assert cancelled.wait(60)
        return step(*arguments) if in_time else result

    monkeypatch.setitem(table, "sampler_step", interrupted_step)
    monkeypatch.setitem(table, "sampler_cancel", lambda handle: (cancel(handle), cancelled.set()))
    with pytest.raises(KeyboardInterrupt):
        next(video)
    assert video.sampler.latest.ready == (None if in_time else "latents")
    assert np.array_equal(np.concatenate(list(video)), fox)


def test_calls_work_on_other_threads_and_at_exit(tmp_path):
    script = f"""
import atexit, threading, rillet
model = rillet.load({str(BAGEL)!r}, device="cpu")
say = lambda: print(model.run("tokenize", text="Why?")["ids"].tolist())
atexit.register(say)
thread = threading.Thread(target=say)
thread.start(), thread.join(), say()
"""
    lines = run(
        sys.executable, "-c", script, env=os.environ | {"PYTHONPATH": str(ROOT / "bindings/python")}, timeout=120
    ).splitlines()
    assert len(lines) == 3 and len(set(lines)) == 1


def test_a_stream_goes_on_in_a_new_process(wan, fox, tmp_path):
    with wan.stream("A fox.", **SMALL) as video:
        seen = len(next(video))
        video.sampler.step()
        video.sampler.save(tmp_path / "sampler")
        (tmp_path / "decoder").write_bytes(video.decoder.fork().to_bytes())
    script = f"""
import pathlib, sys, rillet
model = rillet.load({str(WAN)!r}, device="cpu")
sampler, decoder = model.load_sampler("sampler"), model.load_decoder(pathlib.Path("decoder").read_bytes())
decoder.push(sampler.view(next(step.ready for step in sampler if step.ready)))
sys.stdout.buffer.write(decoder.take().tobytes())
"""
    pictures = run(sys.executable, "-c", script, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT / "bindings/python")})
    assert pictures == fox[seen : seen + 32].tobytes()

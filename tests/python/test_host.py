"""The host program lives: with little memory or stack, with floating-point traps, and as it exits. It also hears of warnings."""

import json
import logging
import os
import subprocess
import sys
import threading

import pytest
import rillet
from support import CHECKPOINTS, GOLDEN, ROOT, build_client, run

pytestmark = pytest.mark.usefixtures("built_library")

WAN, BAGEL = CHECKPOINTS / "longlive2-tiny", GOLDEN / "bagel/checkpoints/tiny"
SMALL = {"width": 32, "height": 32, "pixel_frames": 1}
TOO_LONG = "fox " * 600


def python(script):
    """What a new interpreter prints. It must exit with 0, and print no error."""
    variables = os.environ | {"PYTHONPATH": str(ROOT / "bindings/python"), "OPENBLAS_NUM_THREADS": "1"}
    # The tiny models warn that their weights are made up.
    prelude = "import logging, rillet\nlogging.disable()\n"
    prelude += f"WAN, BAGEL, SMALL = {str(WAN)!r}, {str(BAGEL)!r}, {SMALL}\n"
    result = subprocess.run([sys.executable, "-c", prelude + script], capture_output=True, text=True, env=variables, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@pytest.fixture(scope="module")
def strict_thread(prefix, tmp_path_factory):
    source = ROOT / "tests/c/strict_thread.c"
    return build_client(source, prefix, tmp_path_factory.mktemp("thread"), "-pthread", "-Wl,--no-as-needed", "-lm")


@pytest.mark.parametrize(
    ("model", "task", "options"),
    [
        (WAN, "stream", SMALL | {"prompt": TOO_LONG}),
        (BAGEL, "image", {"prompt": "A fox.", "width": 32, "height": 32, "steps": 2}),
        (BAGEL, "text", {"prompt": "Why?", "max_tokens": 4}),
        (GOLDEN / "hunyuan/checkpoints/tiny", "image", {"prompt": "A fox.", "width": 64, "height": 64, "steps": 1}),
        (GOLDEN / "flood/checkpoints/flood-tiny", "motion", {"prompt": "a person walks"}),
    ],
)
def test_a_small_stack_and_traps_change_nothing_and_callbacks_stay_on_the_thread(strict_thread, model, task, options):
    command = strict_thread, model, task, json.dumps(options)
    expected = run(*command)
    # The first gets a stack from the library, and the second has just enough to keep its own.
    assert expected and run(*command, 32) == expected and run(*command, 528) == expected


def limited(resource, room):
    """A script's lines that leave the process this many more bytes."""
    usage = {"RLIMIT_AS": "VmSize", "RLIMIT_DATA": "VmData"}[resource]
    return f"""
import re, resource
used = int(re.search(r"{usage}:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.{resource}, (used + {room}, resource.RLIM_INFINITY))
"""


@pytest.mark.parametrize("resource", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_the_plan_counts_the_process_s_limit(resource):
    plan = 'print(runtime.load(WAN, parts=[]).describe()["plan"]["available_bytes"])'
    available = int(python('runtime = rillet.Runtime(device="cpu", threads=1)' + limited(resource, 1 << 30) + plan))
    assert 800 << 20 < available < 1 << 30


def test_requests_beyond_the_process_s_limit_run_out_of_memory_and_the_model_goes_on():
    setup = """
import numpy as np
model = rillet.load(WAN, device="cpu", threads=2)
draw = lambda **options: next(model.stream(**{"prompt": "A fox."} | SMALL | options))
expected, text, data, numbers = draw(), "a" * 60_000_000, bytes(600 << 20), [0] * 3_000_000
zeros = lambda *shape: np.broadcast_to(np.float32(0), shape)
"""
    requests = """
for request in [
    lambda: draw(prompt=text),
    lambda: draw(prompt=data),
    lambda: draw(denoising_step_list=numbers),
    lambda: draw(noise=zeros(8, 48, 1024, 1024)),
    lambda: draw(width=8192, height=8192),
    lambda: model.decoder().push(zeros(1, 48, 1024, 1024)),
    lambda: model.decoder().push(zeros(1, 48, 256, 256)),
]:
    try:
        request()
    except rillet.OutOfMemoryError:
        print(np.array_equal(draw(), expected))
"""
    assert python(setup + limited("RLIMIT_AS", 500 << 20) + requests).split() == ["True"] * 7


@pytest.mark.parametrize(("room", "threads"), [(50, 1), (200, 100)])
def test_a_runtime_that_has_no_room_to_start_says_so(room, threads):
    script = f"""
try:
    rillet.load(WAN, device="cpu", threads={threads})
except rillet.OutOfMemoryError as error:
    print(error)
"""
    assert "RLIMIT_AS" in python(limited("RLIMIT_AS", room << 20) + script)


def test_many_small_objects_run_out_of_memory():
    script = """
caches = []
try:
    while True:
        caches.append(model.cache(width=32, height=32))
except rillet.OutOfMemoryError as error:
    print(len(caches) > 10, "RLIMIT_AS" in str(error))
"""
    setup = 'model = rillet.load(WAN, device="cpu", threads=1, parts=[])'
    assert python(setup + limited("RLIMIT_AS", 200 << 20) + script) == "True True\n"


def test_a_long_unknown_name_gets_a_short_error():
    with pytest.raises(rillet.InvalidArgumentError, match=r"unknown value `a{40}…`, of 1000000 bytes$"):
        rillet.Runtime(log_level="a" * 1_000_000)


@pytest.mark.parametrize(
    ("progress", "work"),
    [
        ("started.set()", "rillet.load(WAN, device='cpu', progress=progress)"),
        ("started.set()", "list(rillet.load(WAN, device='cpu', progress=lambda *_: None).stream('a', **SMALL)); progress()"),
        # It outlasts the wait, and wakes as the interpreter is finalised.
        ("started.set(); [time.sleep(0.001) for _ in iter(int, 1)]", "rillet.load(WAN, device='cpu', progress=progress)"),
    ],
)
def test_python_exits_while_a_daemon_thread_is_in_a_call(progress, work):
    script = f"""
import sys, threading, time, types
started = threading.Event()
def progress(*_):
    {progress}
def work():
    while True:
        {work}
class SlowToFinalise:
    def __del__(self, sleep=time.sleep):
        sleep(0.2)
sys.modules["slow"] = types.ModuleType("slow")
sys.modules["slow"].member = SlowToFinalise()
threading.Thread(target=work, daemon=True).start()
started.wait()
print("exiting")
"""
    assert python(script) == "exiting\n"


def test_descriptions_list_the_warnings():
    runtime = rillet.Runtime(device="cpu")
    model = runtime.load(WAN)
    quiet, warned = (model.sampler(prompt=prompt, **SMALL) for prompt in ("A fox.", TOO_LONG))
    quiet.step(), warned.step()
    (warning,) = warned.describe()["warnings"]
    assert "only the first" in warning and warning in runtime.describe()["warnings"]
    (made_up,) = model.describe()["warnings"]
    assert "made up" in made_up and runtime.describe()["warnings"] == [made_up, warning]
    for other in quiet, model.decoder(), model.cache(width=32, height=32):
        assert other.describe()["warnings"] == []


@pytest.mark.parametrize(("level", "heard"), [("warning", {logging.WARNING}), (None, {logging.WARNING, logging.DEBUG})])
def test_the_log_has_a_level_and_comes_on_the_calling_thread(caplog, level, heard):
    def stream():
        next(rillet.load(WAN, device="cpu", log_level=level).stream(TOO_LONG, **SMALL))

    with caplog.at_level(logging.DEBUG, "rillet"):
        (caller := threading.Thread(target=stream)).start()
        caller.join()
    assert {record.thread for record in caplog.records} == {caller.ident}
    assert heard <= {record.levelno for record in caplog.records} and min(heard) == min(r.levelno for r in caplog.records)

"""What a caller gives FloodDiffusion is used as meant, or refused."""

import os
import sys

import numpy as np
import pytest
import rillet
from support import CHECKPOINTS, GOLDEN, ROOT, run

TINY = GOLDEN / "flood/checkpoints/flood-tiny"


@pytest.fixture(scope="module")
def flood(built_library):
    return rillet.load(TINY, device="cpu")


def starts(flood, folder, text):
    (folder / "prompts.txt").write_text(text)
    listed = flood.run("read_prompts", file=folder / "prompts.txt", frames=10**6)["prompts"]
    return [(prompt["frame"], prompt["prompt"]) for prompt in listed]


@pytest.mark.parametrize(
    "first, second, frame",
    [
        ("0s ", "2s ", 60),
        ("0\xa0s\xa0", "2\xa0s\xa0", 60),
        ("0 sec: ", "2 sec: ", 60),
        ("0: ", "2.5 Seconds - ", 75),
        ("0:00 ", "1:30 ", 2700),
        ("00:00: ", "00:02.5: ", 75),
        ("0:00:00\t", "1:00:01,5\t", 108045),
        ("0s,", "500ms, ", 15),
        ("0\uff1a", "1.5min\uff1a", 2700),
        ("0:", "45 frames:", 45),
    ],
)
def test_starts_are_taken_as_meant(flood, tmp_path, first, second, frame):
    assert starts(flood, tmp_path, f"{first}walk\n{second}2 jumps: high") == [(0, "walk"), (frame, "2 jumps: high")]


@pytest.mark.parametrize(
    "text, line",
    [
        ("0: walk\n2.5: run", 2),
        ("0: walk\n2.0: run", 2),
        ("0: walk\n1:5 run", 2),
        ("0: walk\n1:75 run", 2),
        ("0:00 walk\n0:00:02:15 run", 2),
        ("walk\n2s run", 2),
        ("2.5: run", 1),
        ("1:30 run", 1),
        ("0 walk\n60 run", 1),
        ("0,walk\n60,run", 1),
        ("0-2s: walk\n2-4s: run", 1),
        ("0s - 2s walk", 1),
        ("[0:00] walk\n[0:02] run", 1),
        ("frame 0: walk\nframe 60: run", 1),
    ],
)
def test_an_unclear_start_is_refused_with_its_line(flood, tmp_path, text, line):
    with pytest.raises(rillet.BadFileError, match=f"prompts.txt: line {line}: "):
        starts(flood, tmp_path, text)


def test_numbers_in_a_prompt_stay_text(flood, tmp_path):
    prompts = ["2 jumps", "360 spin: fast", "3 steps (2 left)", "walk for 2s"]
    assert starts(flood, tmp_path, "\n".join(prompts)) == [(250_000 * index, text) for index, text in enumerate(prompts)]


def test_files_have_limits(flood, tmp_path):
    assert len(starts(flood, tmp_path, "a\n" * 100_000)) == 100_000
    with pytest.raises(rillet.BadFileError, match="the most is 100000"):
        starts(flood, tmp_path, "a\n" * 100_001)
    (tmp_path / "path.csv").write_text("0,0\n" * (2**22 + 1))
    with pytest.raises(rillet.BadFileError, match="16 MiB"):
        flood.run("plan_path", file=tmp_path / "path.csv")


def frames(stream, count):
    ready = (stream.read("frame") for step in stream if step.ready)
    return np.concatenate([next(ready) for _ in range(count)])


def test_a_long_path_is_followed_to_its_end(flood):
    stream = flood.sampler(prompt="a", window=60, cfg_scale=1)
    frames(stream, 2)
    path = np.random.default_rng(0).normal(0, 0.03, (36, 3)).astype(np.float32)
    stream.update(path=path)
    first, fork = frames(stream, 3), stream.fork()
    assert np.array_equal(np.concatenate([first, frames(fork, 35)])[:, :3], [*path, path[-1], path[-1]])


def test_a_seed_replaces_a_snapshots(flood):
    request = {"prompt": "a", "window": 60, "cfg_scale": 1}
    snapshot = flood.sampler(seed=1, **request).fork_cache("snapshot")
    for given, seed in (None, 1), (2, 2):
        resumed = flood.sampler(snapshot=snapshot, seed=given, **request)
        assert np.array_equal(frames(resumed, 1), frames(flood.sampler(seed=seed, **request), 1))


@pytest.mark.parametrize("option, column", [("speed", "time"), ("turn_rate", "heading")])
def test_an_option_that_the_waypoints_overrule_is_refused(flood, option, column):
    waypoints = [{"x": 0, "z": n, column: n} for n in range(2)]
    assert flood.run("plan_path", waypoints=waypoints)["places"][-1].tolist() == [0, 1]
    with pytest.raises(rillet.InvalidArgumentError, match=f"`{option}` is for waypoints without {column}s"):
        flood.run("plan_path", waypoints=waypoints, **{option: 2})


LIMITED = """
import resource, sys
import numpy as np, rillet
flood, wan = (rillet.Runtime(device="cpu", threads=1).load(path, parts=[]) for path in sys.argv[1:])
frames = np.zeros((2_000_000, 138), np.float32)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (300 << 20),) * 2)
for call in (
    lambda: flood.run("recover", frames=frames),
    lambda: flood.sampler(noise=frames[:, :135]),
    lambda: flood.run("plan_path", waypoints=[{"x": 0, "z": 0}, {"x": 0, "z": 390_000}]),
    lambda: wan.sampler(prompt="a", width=16384, height=16384),
    lambda: wan.sampler("generate", prompt="a", pixel_frames=10**12),
):
    try:
        call()
    except rillet.OutOfMemoryError:
        print("refused")
print(len(flood.run("recover", frames=frames[:7])["joints"]))
"""


@pytest.mark.usefixtures("built_library")
def test_requests_beyond_the_hosts_memory_are_refused():
    environment = os.environ | {"PYTHONPATH": str(ROOT / "bindings/python")}
    printed = run(sys.executable, "-c", LIMITED, TINY, CHECKPOINTS / "longlive2-tiny", env=environment)
    assert printed.split() == [b"refused"] * 5 + [b"7"]

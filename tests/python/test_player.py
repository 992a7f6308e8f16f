"""The encoder and the player: on the family `mirror`, whose frames show what they were made from, and on the demo model."""

import concurrent.futures
import itertools
import json
import logging
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import rillet
import torch
from any_family import build_family
from support import BUILD, ROOT, build_client, run

pytestmark = pytest.mark.usefixtures("built_library")

DEMO, PROMPT = ROOT / "examples/demo/model", "a red circle moves left"
SMALL = {"width": 64, "height": 64}
CAMERA = {"inputs": ["video"]}


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return build_family("mirror", tmp_path_factory.mktemp("mirror"))


@pytest.fixture
def runtime(family):
    return rillet.Runtime(device="cpu", plugins=[family.plugin])


@pytest.fixture
def mirror(runtime, family):
    return runtime.load(family.model)


@pytest.fixture(scope="module")
def demo(built_library):
    return rillet.load(DEMO, device="cpu")


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def letter(frame):
    return chr(frame.pixels[0, 0, 0])


def grey(level, height=16, width=32):
    return np.full((height, width, 3), level, np.uint8)


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def encoded(model, frames, format=None, **options):
    encoder = model.encoder(**options)
    encoder.push(frames, format)
    return encoder.take()["video_latents"]


def test_every_pixel_format_and_padded_rows_give_the_same_floats(mirror):
    padded = noise(11, 16, 40, 4)
    rgba = padded[:, :, :32]
    expected = rgba[..., :3].astype(np.float32) / np.float32(127.5) - 1
    for frames, format in (rgba, None), (rgba[..., :3].copy(), None), (rgba[..., [2, 1, 0, 3]].copy(), "bgra8"), (expected, None):
        assert np.array_equal(encoded(mirror, frames, format), expected)
    assert np.array_equal(encoded(mirror, 3 * expected[0]), np.clip(3 * expected[:1], -1, 1))


@pytest.mark.parametrize(("height", "width", "crop"), [(48, 96, 0), (8, 16, 0), (40, 80, 0), (32, 100, 18), (16, 37, 2)])
def test_frames_are_scaled_to_cover_the_size_as_pytorch_scales_them(mirror, height, width, crop):
    frames = noise(2, height, width, 3)
    kept = torch.from_numpy(frames[:, :, crop : crop + 2 * height] / 127.5 - 1).permute(0, 3, 1, 2)
    expected = torch.nn.functional.interpolate(kept, (16, 32), mode="bilinear", antialias=True).permute(0, 2, 3, 1).numpy()
    # At the edge of a crop, rillet's filter also reads the pixels beyond it.
    inner = slice(1, -1) if crop else slice(None)
    assert np.abs(encoded(mirror, frames) - expected)[:, :, inner].max() < 1e-5


def test_an_encoder_refuses_bad_frames_and_loses_nothing(mirror):
    encoder, frames = mirror.encoder(queue_pictures=3), noise(3, 16, 32, 3)
    encoder.push(frames[:2])
    for bad, words in [
        (np.full((4, 4, 3), np.nan, np.float32), "row 0 of frame 0 holds a NaN"),
        (noise(4, 4, 2), "3 channels"),
        (noise(4, 4), "height, width, channels"),
        (noise(4, 4, 3)[:, ::-1], "contiguous"),
        (noise(0, 4, 4, 3), "`count` is 0"),
        (noise(1, 16385, 3), "`width` is 16385"),
    ]:
        with pytest.raises(rillet.InvalidArgumentError, match=words):
            encoder.push(bad)
    encoder.cancel()
    with pytest.raises(rillet.CancelledError):
        encoder.push(frames[2])
    encoder.push(frames[2])
    with pytest.raises(rillet.FullError):
        encoder.push(frames[2])
    encoder.finish()
    assert np.array_equal(encoder.take()["video_latents"], encoded(mirror, frames)) and encoder.take() == {}
    assert encoder.describe()["pixel_frames"] == 3
    with pytest.raises(rillet.StateError, match="finished"):
        encoder.push(frames)


def test_check_plugin_checks_an_encoder(family, tmp_path):
    report = family.run("check-plugin", family.plugin, "--set=pixel_frames=8").stdout.decode()
    for check in "declares its interface", "gives the same for any chunks", "feeds the stream's input video":
        assert f"ok       mirror: encoder {check}" in report
    first_frame_only = (
        '"video_latents", frames)',
        '"video_latents", &(rillet_tensor){frames->data, frames->device, 4, frames->dtype, (int64_t[]){1, 16, 32, 3}})',
    )
    broken = build_family("mirror", tmp_path, first_frame_only)
    assert "FAILED   mirror: encoder gives the same for any chunks" in broken.refusal(
        "check-plugin", broken.plugin, "--set=pixel_frames=8"
    )


def test_frames_come_by_the_clock_with_their_times(mirror):
    player = mirror.player("a", fps=100, pixel_frames=30, format="bgra8")
    frames = list(player)
    assert frames[0].index == 0 and frames[-1].index == 29 and player.done and player.take() is None
    assert len(frames) + frames[-1].dropped_frames == 30
    for before, frame in itertools.pairwise(frames):
        assert frame.pixels[3, 5].tolist() == [0, frame.index, ord("a"), 255]
        assert (
            frame.ready_time <= frame.time <= frame.now and frame.time - before.time > (frame.index - before.index) / 100 - 1e-9
        )


def test_a_block_waits_until_it_is_needed_so_it_has_the_newest_prompt(mirror):
    player = mirror.player("a", fps=4)
    frame = next(frame for frame in player if frame.index >= 8 and frame.index % 4 == 0)
    # The next block is due in a second.
    changes = [player.steer(prompt="b"), player.steer(level=7), player.steer(prompt="c")]
    shown = next(later for later in player if later.change)
    assert changes == [1, 2, 3] and (shown.index, shown.change) == (frame.index + 4, 3)
    assert shown.pixels[0, 0].tolist() == [ord("c"), shown.index, 7]


def test_a_change_restarts_a_block_that_can_still_be_on_time(mirror):
    player = mirror.player("a", steps=20, step_ms=25)
    time.sleep(0.15)
    player.steer(prompt="b")
    frame = player.wait()
    assert (frame.index, letter(frame), player.describe()["restarts"]) == (0, "b", 1)


def test_a_block_s_first_frame_does_not_wait_for_its_last_and_late_frames_are_counted(mirror):
    player = mirror.player("a", fps=200, pixel_frames=12, decoder={"decode_ms": 40})
    frames = [frame for frame in player if frame.index >= 8]
    assert frames[0].now < frames[-1].ready_time
    assert frames[-1].late_frames >= 7 and player.describe()["late_seconds"] > 0.2


def test_a_refused_change_is_reported_and_the_video_goes_on(mirror, caplog):
    player = mirror.player("a", fps=200)
    for updates, words in ({"levle": 1}, "did you mean `level`"), ({"level": 101}, "too large"), ({"restart": True}, "itself"):
        with pytest.raises(rillet.InvalidArgumentError, match=words):
            player.steer(**updates)
    with pytest.raises(rillet.StateError, match="`inputs`"):
        player.input(grey(0))
    with pytest.raises(rillet.StateError, match="no snapshots"):
        player.snapshot(0)
    with caplog.at_level(logging.WARNING, "rillet"):
        player.steer(prompt="!", level=1)
        frame = next(frame for frame in player if frame.change)
        player.take()
    assert frame.pixels[0, 0, [0, 2]].tolist() == [ord("a"), 0]
    assert player.describe()["refusals"] == [{"change": 1, "message": "no shouting"}]
    assert [(record.thread, "no shouting" in record.message) for record in caplog.records] == [(threading.get_ident(), True)]


def test_a_reader_that_stalls_pauses_the_stream_which_then_recovers(mirror, runtime):
    player = mirror.player("a", fps=500)
    next(frame for frame in player if frame.index > 40)
    until(lambda: player.describe()["waiting_frames"] > 4)
    time.sleep(0.05)
    before, held = player.describe(), runtime.describe()["memory"]["used_bytes"]
    player.steer(prompt="b")
    time.sleep(0.3)
    assert player.describe()["blocks"] == before["blocks"] and runtime.describe()["memory"]["used_bytes"] == held
    newest = player.take()
    assert (
        newest.index == 4 * before["blocks"] - 1
        and newest.dropped_frames == before["dropped_frames"] + before["waiting_frames"] - 1
    )
    assert letter(player.wait()) == "b"


def test_a_camera_that_stalls_floods_and_changes_size(mirror):
    player = mirror.player("a", fps=200, **CAMERA)
    assert player.wait(0.05) is None

    def flood(count):
        sizes = itertools.cycle([(480, 640), (16, 32), (704, 1280), (333, 77)])
        for index, size in zip(range(count), sizes, strict=False):
            player.input(grey(index % 200, *size))
            if frame := player.take():
                assert np.all(frame.pixels == frame.input_index % 200) and frame.input_time < frame.ready_time
        assert player.describe()["waiting_inputs"] <= 8

    flood(400)
    held = resident_bytes()
    flood(1200)
    assert resident_bytes() - held < 50e6 and player.describe()["dropped_inputs"] > 0
    player.input(np.stack([grey(250)] * 20))
    assert next(frame for frame in player if frame.input_index >= 1600).input_index >= 1612
    player.input(np.full((4, 4, 3), np.nan, np.float32))
    player.input(np.stack([grey(251)] * 7))
    assert any(np.all(frame.pixels == 251) for frame in player)
    assert "NaN" in player.describe()["warnings"][0]


def test_any_threads_may_take_steer_and_give_input_at_once(mirror):
    player, end = mirror.player("a", fps=1000, **CAMERA), threading.Event()

    def read():
        frames = [frame for frame in itertools.islice(player, 100)]
        assert all(np.all(frame.pixels == frame.pixels[0, 0, 0]) for frame in frames)
        return [frame.index for frame in frames]

    def repeat(call):
        return [call(index) for index in itertools.takewhile(lambda _: not end.wait(0.0002), itertools.count())]

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        steerers = [pool.submit(repeat, lambda index: player.steer(level=index % 100)) for _ in range(2)]
        cameras = [pool.submit(repeat, lambda index: player.input(grey(index % 256))) for _ in range(2)]
        try:
            first, second = (reader.result(60) for reader in [pool.submit(read) for _ in range(2)])
        finally:
            end.set()
    assert first == sorted(first) and len(set(first + second)) == 200
    changes = sorted(steerers[0].result() + steerers[1].result())
    assert changes == list(range(1, len(changes) + 1))
    assert player.describe()["given_inputs"] == sum(len(camera.result()) for camera in cameras)


def test_a_fault_on_the_thread_comes_after_the_frames_before_it(mirror):
    player, shown = mirror.player("a", paced=False, failing_frame=6), []
    with pytest.raises(rillet.InternalError, match=r"the player has stopped.*NaN"):
        shown.extend(frame.index for frame in player)
    assert shown == list(range(6)) and "NaN" in player.describe()["failure"]
    with pytest.raises(rillet.InternalError):
        player.steer(prompt="b")
    assert letter(mirror.player("b").wait()) == "b"


@pytest.mark.parametrize("options", [{"step_ms": 600_000}, {"decoder": {"decode_ms": 600_000}}, CAMERA, {"fps": 0.01}])
def test_a_release_does_not_wait_for_the_block(runtime, mirror, options):
    player = mirror.player("a", **options)
    player.wait(0.05)
    closing = threading.Thread(target=player.close, daemon=True)
    closing.start()
    closing.join(30)
    assert not closing.is_alive() and runtime.describe()["memory"]["used_bytes"] == 0


def test_python_exits_while_a_daemon_thread_plays(family):
    script = f"""
import threading, rillet
player = rillet.load({str(family.model)!r}, device="cpu").player("a", steps=3, step_ms=5)
threading.Thread(target=lambda: list(player), daemon=True).start()
player.wait(0.2)
"""
    result = subprocess.run([sys.executable, "-c", script], env=family.env, capture_output=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, b"")


def test_an_unpaced_player_gives_the_sampler_s_video_and_a_snapshot_repeats_it(demo):
    expected = np.concatenate(list(demo.stream(PROMPT, pixel_frames=26, **SMALL)))
    player, frames = demo.player(PROMPT, pixel_frames=26, paced=False, snapshots=True, **SMALL), []
    for frame in player:
        frames.append(frame.pixels)
        if frame.index == 15:
            snapshot = player.snapshot(15)
    assert np.array_equal(frames, expected)
    with pytest.raises(rillet.StateError, match="too long ago"):
        player.snapshot(0)
    again = list(demo.player(snapshot, paced=False))
    assert again[0].index == 13 and np.array_equal([frame.pixels for frame in again], expected[13:])


def test_a_player_that_runs_out_of_memory_gives_up_its_snapshots_and_goes_on():
    def play(snapshots, **limits):
        runtime = rillet.Runtime(device="cpu", **limits)
        model = runtime.load(DEMO)
        player = model.player(PROMPT, pixel_frames=45, paced=False, snapshots=snapshots, sampling_steps=1, **SMALL)
        return [frame.pixels for frame in player], player.describe(), runtime.describe()["memory"]["peak_bytes"]

    (expected, _, without), (*_, with_snapshots) = play(False), play(True)
    frames, description, _ = play(True, memory_budget=(without + with_snapshots) // 2)
    assert np.array_equal(frames, expected) and "no more snapshots" in description["warnings"][0]


def test_an_unpaced_player_drops_no_input_in_any_chunks(demo):
    clip = np.concatenate(list(demo.stream(PROMPT, pixel_frames=21, **SMALL)))
    request = {"prompt": "a green circle moves left", "strength": 0.7, "pixel_frames": 21, **CAMERA, **SMALL}
    video, encoder = demo.stream(**request), demo.encoder(**SMALL)
    encoder.push(clip)
    assert encoder.feed(video.sampler)
    expected = np.concatenate(list(video))
    for chunk in 1, 6:
        player, frames = demo.player(paced=False, input_frames=6, **request), []
        for first in range(0, 21, chunk):
            while True:
                try:
                    player.input(clip[first : first + chunk])
                    break
                except rillet.FullError:
                    frames += filter(None, [player.wait(0.01)])
        frames += player
        assert [frame.input_index for frame in frames] == list(range(21))
        assert np.abs(np.array([frame.pixels for frame in frames], int) - expected).max() <= 1


def test_the_render_loop_in_c_shows_frames_and_steers(family, prefix, tmp_path):
    source = ROOT / "examples/c/play.c"
    assert len(source.read_text().splitlines()) < 40
    command = [build_client(source, prefix, tmp_path), family.model, "a"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=family.env) as process:
        frames = iter(lambda: process.stdout.read(16 * 32 * 3), b"")
        assert {frame[0] for frame in itertools.takewhile(lambda frame: frame[1] < 6, frames)} == {ord("a")}
        process.stdin.write(b"b\n")
        process.stdin.flush()
        assert any(frame[0] == ord("b") for frame in frames)
        process.communicate()
    assert process.returncode == 0


def test_the_cpp_player_and_encoder(family, prefix, tmp_path):
    run(
        build_client(ROOT / "tests/cpp/player.cpp", prefix, tmp_path, "-fsanitize=address,undefined"),
        family.model,
        env=family.env,
    )


def test_the_latency_benchmark_measures_each_stage(family):
    command = [BUILD / "rillet", "bench", "latency", "-m", family.model, "--device=cpu", "--seconds=1", "--json"]
    stages = json.loads(run(*command, "--set=step_ms=10", env=family.env))["latency"]
    assert stages["shared"] == {"skipped": "it needs a GPU"} and stages["page"]["codec"] == "h264"
    assert stages["prompts"]["delay_seconds"]["count"] == 1 and stages["prompts"]["delays"][0] > 0.01
    # A frame waits for the three after it, which come at 24 a second.
    assert stages["camera"]["delay_seconds"]["worst"] > 3 / 24 and stages["camera"]["input_seconds"]["count"] > 0
    assert 0 < stages["unpaced"]["frames_per_second"] < 500 and stages["page"]["megabits_per_second"] > 0

"""The GStreamer elements: on the demo model, and on the family `mirror`, whose frames show what they were made from."""

import json
import os
import re
import shlex
import shutil
import subprocess

import numpy as np
import pytest
from any_family import build_family
from measure import shows
from support import ROOT, run, snippets

pytestmark = pytest.mark.skipif(not shutil.which("gst-launch-1.0"), reason="needs GStreamer")

DEMO = ROOT / "examples/demo/model"
SINK = "fakesink name=sink processing-deadline=0"
# Optimised Rust tests the payload of a `None` before it knows that it is one, and then ignores the result.
VALGRIND = (
    "valgrind --quiet --error-exitcode=9 --undef-value-errors=no --leak-check=full --errors-for-leak-kinds=definite".split()
)


class Host:
    def __init__(self, prefix, folder):
        strict = "-DCMAKE_C_FLAGS=-Wall -Wextra -Werror -g"
        run("cmake", "-S", ROOT / "bindings/gstreamer", "-B", folder / "build", f"-DCMAKE_PREFIX_PATH={prefix}", strict)
        run("cmake", "--build", folder / "build")
        run("cmake", "--install", folder / "build", "--prefix", folder)
        flags = run("pkg-config", "--cflags", "--libs", "gstreamer-video-1.0").decode().split()
        self.program, self.mirror = folder / "host", build_family("mirror", folder)
        run("cc", "-g", "-Wall", "-Werror", ROOT / "tests/c/gstreamer_host.c", *flags, "-o", self.program)
        self.variables = os.environ | {
            "GST_PLUGIN_PATH": str(folder / "lib/gstreamer-1.0"),
            "GST_REGISTRY": str(folder / "registry"),
            "RILLET_PLUGIN_PATH": str(folder),
            "G_DEBUG": "fatal-warnings",
            "G_SLICE": "always-malloc",
        }
        run("gst-inspect-1.0", "rillet", env=self.variables)
        self.variables["GST_REGISTRY_UPDATE"] = "no"
        self.checker = []

    def element(self, name, settings="", **options):
        quoted = json.dumps(json.dumps(options))
        return f"{name} name=rillet model={self.mirror.model} device=cpu prompt=a options={quoted} {settings}"

    def play(self, pipeline, *actions):
        """The frames, and all the other lines as one map."""
        output = run(*self.checker, self.program, pipeline, *actions, env=self.variables, timeout=120)
        lines = [json.loads(line) for line in output.splitlines()]
        others = {name: value for line in reversed(lines) if "time" not in line for name, value in line.items()}
        return [line for line in lines if "time" in line], others

    def launch(self, command, folder):
        return subprocess.run(shlex.split(command), env=self.variables, cwd=folder, capture_output=True, text=True, timeout=120)


@pytest.fixture(scope="module")
def host(prefix, tmp_path_factory):
    return Host(prefix, tmp_path_factory.mktemp("gstreamer"))


@pytest.fixture
def checked(host, monkeypatch):
    """The host, under Valgrind."""
    if not shutil.which("valgrind"):
        pytest.skip("needs Valgrind")
    monkeypatch.setattr(host, "checker", [*VALGRIND, f"--suppressions={ROOT}/tests/c/gstreamer.supp"])
    return host


def column(frames, name):
    return [frame[name] for frame in frames]


def numbers(frames, fps):
    """Each frame's number, by its timestamp."""
    assert column(frames, "duration") == pytest.approx([1 / fps] * len(frames), abs=1e-5)
    times = np.array(column(frames, "time")) * fps
    assert np.allclose(times, times.round(), atol=1e-3)
    return times.round().tolist()


def manual_s_pipeline(word, *replacements):
    commands = "".join(snippets("docs/gstreamer.md", "sh")).replace("\\\n", "").splitlines()
    (command,) = (line for line in commands if line.startswith("gst-launch") and word in line)
    for old, new in replacements:
        command, count = re.subn(old, new, command)
        assert count == 1, old
    return re.sub(r"model=\S+", f"model={DEMO} device=cpu", command)


def read_video(file):
    """Its frames, and their times in seconds."""
    pixels = run("ffmpeg", "-i", file, "-fps_mode", "passthrough", "-f", "rawvideo", "-pix_fmt", "rgb24", "-")
    times = json.loads(run("ffprobe", "-show_entries", "frame=pts_time", "-of", "json", file))["frames"]
    return np.frombuffer(pixels, np.uint8).reshape(-1, 128, 128, 3), [float(frame["pts_time"]) for frame in times]


def test_the_manual_s_pipeline_redraws_a_file_and_keeps_its_timestamps(host, tmp_path):
    # 19 frames end in the middle of a block.
    run("ffmpeg", "-i", ROOT / "examples/demo/red.mp4", "-frames:v", 19, "-c:v", "mjpeg", "-q:v", 2, tmp_path / "red.mkv")
    result = host.launch(manual_s_pipeline("filesrc", (r"\S+red.mp4", "location=red.mkv")), tmp_path)
    assert result.returncode == 0, result.stderr
    (_, given), (frames, times) = read_video(tmp_path / "red.mkv"), read_video(tmp_path / "green.webm")
    assert len(frames) == 19 and times == pytest.approx(given, abs=0.0011) and shows(frames[-8:], "a green circle moves right")


def test_the_manual_s_live_pipelines_play(host, tmp_path):
    camera = manual_s_pipeline("v4l2src", ("v4l2src", "videotestsrc is-live=true num-buffers=6"), ("autovideosink", "fakesink"))
    encoder = r"x264enc.*", "matroskamux ! filesink location=live.mkv"
    for command in camera, manual_s_pipeline("rtmp", ("is-live=true", "is-live=true num-buffers=12"), encoder):
        result = host.launch(command, tmp_path)
        assert result.returncode == 0 and "Got EOS" in result.stdout, result.stderr
    frames, times = read_video(tmp_path / "live.mkv")
    assert len(frames) == 12 and times == sorted(times) and frames[..., 0].max() > 200


def test_the_source_seeks_pauses_is_steered_and_ends(checked):
    source = checked.element("rilletsrc", pixel_frames=48, width=33)
    actions = ["frames:6", "pause:50", "frames:2", "seek:500", "frames:2", "seek:130", "frames:2", "set:rillet:prompt:b"]
    frames, said = checked.play(f"{source} ! video/x-raw,format=RGB ! {SINK}", *actions, 'set:rillet:updates:{"x": 1}', "end")
    expected = [*range(8), 12, 13, *range(3, 48)]
    assert numbers(frames, 24) == expected == [pixel[1] for pixel in column(frames, "pixel")]
    assert re.fullmatch("a{12,}b+", bytes(pixel[0] for pixel in column(frames, "pixel")).decode())
    assert frames[0]["size"] == [33, 16] and said["end"] and "`x`" in said["warning"] and "error" not in said


def test_the_source_takes_its_size_and_rate_from_caps_that_may_change(checked):
    caps = "video/x-raw,format=BGRx,framerate=10/1,height=8,width="
    pipeline = f"{checked.element('rilletsrc')} ! capsfilter name=caps caps={caps}16 ! {SINK}"
    frames, _ = checked.play(pipeline, "frames:3", f"set:caps:caps:{caps}24", "frames:6", "restart", "frames:1")
    assert numbers(frames, 10) == [*range(9), 0] and {pixel[0] for pixel in column(frames, "pixel")} == {ord("a")}
    assert column(frames, "size")[:3] == [[16, 8]] * 3 and column(frames, "size")[-4:] == [[24, 8]] * 4


def test_the_filter_seeks_pauses_changes_size_and_drains(checked):
    size = "video/x-raw,format=RGB,framerate=10/1,height=16,width="
    camera = f"videotestsrc name=camera pattern=red ! capsfilter name=in caps={size}31 ! identity eos-after=100"
    pipeline = f"{camera} ! {checked.element('rilletfilter')} ! capsfilter name=out caps=video/x-raw,format=BGRA ! {SINK}"
    actions = ["frames:3", "pause:50", "frames:2", "set:camera:pattern:blue", "seek:5000", "frames:2", f"set:in:caps:{size}64"]
    frames, said = checked.play(pipeline, *actions, "frames:24", "set:out:caps:video/x-raw,width=8,height=8", "end")
    assert numbers(frames, 10) == [*range(5), *range(50, 45 + len(frames))] and said == {"seek": 1, "end": True}
    assert column(frames, "pixel") == [[255, 0, 0]] * 5 + [[0, 0, 255]] * (len(frames) - 5)
    assert column(frames, "size")[:31] == [[32, 16]] * 31 and frames[-1]["size"] == [8, 8]


@pytest.mark.parametrize("count", [0, 1, 10])
def test_the_filter_gives_a_frame_for_each_that_it_gets(host, count):
    camera = f"videotestsrc num-buffers={count} ! video/x-raw,framerate=30/1"
    frames, said = host.play(f"{camera} ! {host.element('rilletfilter')} ! {SINK}", "end")
    assert numbers(frames, 30) == list(range(count)) and said == {"end": True}


def test_a_stream_of_a_fixed_length_ends_an_endless_input(host):
    frames, said = host.play(f"videotestsrc ! {host.element('rilletfilter', pixel_frames=6)} ! {SINK}", "end")
    assert len(frames) == 6 and said == {"end": True}


def test_the_filter_reports_the_latency_that_it_has(host):
    """The model sleeps for 0.3 s in each block, which is more than the first estimate: the 0.2 s that a block's input takes."""
    camera = "videotestsrc is-live=true ! video/x-raw,framerate=20/1,width=32,height=16"
    frames, said = host.play(f"{camera} ! {host.element('rilletfilter', step_ms=300)} ! {SINK} sync=true", "frames:9", "latency")
    longest = max(frame["now"] - frame["time"] for frame in frames)
    assert said["live"] and 0.3 <= said["latency"] <= 2 * longest


def test_a_camera_that_is_too_fast_loses_frames_and_is_told(host):
    camera = "videotestsrc is-live=true num-buffers=60 ! video/x-raw,framerate=200/1,width=32,height=16"
    frames, said = host.play(f"{camera} ! {host.element('rilletfilter', step_ms=100)} ! {SINK}", "end")
    kept = column(frames, "time")
    assert 4 < len(kept) < 60 and kept == sorted(kept) and "dropped" in said["warning"] and said["end"]


def test_a_live_source_keeps_to_the_running_time_through_a_pause(host):
    pipeline = f"{host.element('rilletsrc', 'is-live=true')} ! {SINK} sync=true"
    frames, said = host.play(pipeline, "frames:4", "pause:600", "frames:8", "seek:0", "latency")
    times = column(frames, "time")
    assert said == {"seek": 0, "latency": 0.02, "live": 1} and times == sorted(set(times))
    assert all(frame["time"] <= frame["now"] + 0.05 for frame in frames)


@pytest.mark.parametrize("start", ["rilletsrc", "videotestsrc ! rilletfilter"])
def test_a_bad_model_is_an_error_that_names_the_cause(checked, start, tmp_path):
    settings = [f"model={tmp_path}/none", f"model={checked.mirror.model}"]
    actions = ["end", f"set:rillet:{settings[1].replace('=', ':', 1)}", "restart", "end"]
    output = run(
        *checked.checker,
        checked.program,
        f"{start} name=rillet device=cpu {settings[0]} ! {SINK}",
        *actions,
        env=checked.variables,
    )
    first, second = (json.loads(line)["error"] for line in output.splitlines()[:2])
    assert f"{tmp_path}/none" in first and "prompt" in second


@pytest.mark.parametrize(
    ("settings", "cause"), [("", "`model` is not set"), ("model=MODEL options={", "JSON"), ("model=MODEL device=tpu", "tpu")]
)
def test_bad_settings_are_named(host, settings, cause, tmp_path):
    result = host.launch(f"gst-launch-1.0 rilletsrc {settings.replace('MODEL', str(host.mirror.model))} ! fakesink", tmp_path)
    assert result.returncode != 0 and cause in result.stderr


@pytest.mark.parametrize("start", ["", "videotestsrc ! "])
def test_a_model_that_fails_gives_its_frames_and_then_its_error(host, start):
    element = host.element("rilletfilter" if start else "rilletsrc", failing_frame=8)
    frames, said = host.play(f"{start}{element} ! {SINK}", "end")
    assert len(frames) == 8 and "the player has stopped" in said["error"]

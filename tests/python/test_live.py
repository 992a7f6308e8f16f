"""`rillet live`: its commands and its frames over HTTP. `test_page.py` drives its page."""

import io
import json
import struct
import time
from pathlib import Path

import numpy as np
import pytest
from any_family import build_family
from live_client import pixels, serving
from PIL import Image
from support import BUILD, CHECKPOINTS, GOLDEN, ROOT, refusal, run

MODEL, DEMO = CHECKPOINTS / "longlive2-tiny", ROOT / "examples/demo/model"
RED, BLUE = "a red circle moves left", "a blue square moves up"


def live(*flags):
    return serving(MODEL, "--size=64x32", *flags)


def decoded(stream, container):
    raw = run("ffmpeg", "-f", container, "-i", "-", "-f", "rawvideo", "-pix_fmt", "gray", "-", input=stream)
    return np.frombuffer(raw, np.uint8).reshape(-1, 32 * 64).astype(float)


def save(server, frame):
    return server.send("save", playback=frame["playback"], frame=frame["index"])["moments"]


def test_each_viewer_gets_the_video_in_its_codec_whenever_it_joins():
    with live("-p", "A fox.") as server, server.watching("h264") as first:
        seen = [first.frames(4)]
        with server.watching("h264") as second, server.watching("jpeg") as third:
            seen += [second.frames(4), third.frames(4)]
    length = f"--frames={max(frames[-1]['index'] for frames in seen) + 1}"
    video = run(BUILD / "rillet", "video", "-m", MODEL, "-p", "A fox.", "--device=cpu", "--size=64x32", length, "-o", "-")
    for frames, codec in zip(seen, ["h264", "h264", "mjpeg"], strict=True):
        shown = decoded(b"".join(frame["data"] for frame in frames), codec)
        expected = decoded(video, "yuv4mpegpipe")[[frame["index"] for frame in frames]]
        assert frames[0]["key"] and np.corrcoef(shown.ravel(), expected.ravel())[0, 1] > 0.97


@pytest.mark.parametrize("guidance", [1, 2])
def test_a_moment_is_the_start_of_the_block_on_screen_and_a_rewind_repeats_it(guidance):
    with serving(DEMO, "--size=64x64", "-p", RED, f"--guidance={guidance}") as server, server.watching() as viewer:
        original = {}
        for frame in viewer:
            original[frame["index"]] = frame["data"]
            if frame["index"] >= 7:
                break
        (moment,) = save(server, frame)
        # The first block has five frames, and each later one eight.
        assert (moment["frame"], moment["prompt"]) == (frame["index"] - (frame["index"] - 5) % 8, RED)
        viewer.first_with(server.send("steer", prompt=BLUE, cut=False))
        reply = server.send("rewind", moment=moment["id"])
        again = [viewer.first_with(reply), *viewer.frames(2)]
        assert again[0]["index"] == moment["frame"] and reply["prompts"] == [[0, RED]]
        assert {original[one["index"]] == one["data"] for one in again if one["index"] in original} == {True}


def test_the_controls_and_a_blend_reach_the_stream():
    with serving(DEMO, "--size=64x64", "-p", RED) as server, server.watching() as viewer:
        controls = {control["name"]: control for control in server.send("set", name="seed", value=5)["controls"]}
        assert controls["seed"]["value"] == 5 and "sampling_steps" in controls and "strength" not in controls
        reply = server.send("blend", prompt=BLUE, weight=0.25)
        frame = viewer.first_with(reply)
        assert (
            reply["prompts"][-1] == [2, f"75% {RED} + 25% {BLUE}"] and save(server, frame)[0]["prompt"] == reply["prompts"][-1][1]
        )
        assert server.send("status")["player"]["refusals"] == []
        with_input = server.send("input", input="video", feeder="a")
        assert "strength" in [control["name"] for control in with_input["controls"]] and not with_input["can"]["save"]


def test_refusals_change_nothing():
    with live() as server, live("-p", "A fox.") as other, server.watching() as viewer:
        assert "empty" in server.refusal("steer", prompt=" ", cut=True)
        assert "has 4001 characters" in server.refusal("steer", prompt="狐" * 4001, cut=False)
        assert "nothing to save" in server.refusal("save", playback="", frame=0)
        assert "no control `width`" in server.refusal("set", name="width", value=8)
        assert "no input `sound`" in server.refusal("input", input="sound", feeder="a")
        playback = server.send("steer", prompt="A fox.", cut=False)["playback"]
        assert "too small" in server.refusal("set", name="sampling_steps", value=0)
        (frame,) = viewer.frames(1)
        assert "not been shown" in server.refusal("save", playback=playback, frame=10**6)
        moments = [save(server, frame) for _ in range(4)][-1]
        assert "forget one" in server.refusal("save", playback=playback, frame=0)
        # The id of another run's moment, as a page that is out of date holds it.
        stale = save(other, other.frames(1)[0])[0]["id"]
        assert "forgotten" in server.refusal("rewind", moment=stale) and server.send("forget", moment=stale)["moments"] == moments
        for body, status in ("{", 400), ('{"do": "dance"}', 422), (json.dumps({"do": "steer", "prompt": "x" * 70000}), 413):
            assert server.request("POST", "/command", body)[0] == status
        assert server.send("status")["playback"] == playback


def test_only_the_chosen_page_s_whole_frames_are_the_input(tmp_path):
    Image.new("RGB", (50, 40), (200, 100, 50)).save(file := io.BytesIO(), "JPEG")
    frame = struct.pack("<dI", 12.5, len(file.getvalue())) + file.getvalue()
    with build_family("mirror", tmp_path).live("-p", "a") as server, server.watching() as viewer:
        reply = server.send("input", input="video", feeder="mine")
        for feeder, body, words in (
            ("other", frame, b"no frames from"),
            ("mine", frame[:-1], b"cut short"),
            ("mine", bytes(12), b"cannot be read"),
        ):
            status, message = server.request("POST", f"/input/{feeder}", body)
            assert status == 409 and words in message
        assert server.request("POST", "/input/mine", 4 * frame)[0] == 200
        shown = viewer.first_with(reply)
        assert shown["captured"] == 12.5 and np.abs(pixels(shown) - np.array([200, 100, 50])).max() < 4


def test_nothing_is_made_for_a_browser_that_does_not_read(tmp_path):
    def pauses():
        before = server.send("status")["player"]["blocks"]
        time.sleep(0.5)
        return server.send("status")["player"]["blocks"] == before > 0

    with build_family("mirror", tmp_path).live("-p", "a", "--size=640x352", "--set=grain=255", "--fps=200") as server:
        assert any(pauses() for _ in range(60)) and server.send("status")["player"]["blocks"] == 2
        with server.watching() as viewer:
            viewer.frames(1)
            assert any(pauses() for _ in range(120))
            last = 4 * server.send("status")["player"]["blocks"]
            assert any(frame["index"] > last for frame in viewer)


def test_only_its_own_page_is_served():
    with live("-p", "A fox.") as server:
        here, steer = f"localhost:{server.port}", json.dumps({"do": "steer", "prompt": "A hen.", "cut": False})
        for host in "example.org", "localhost.example.org", "localhost:1@example.org", "":
            assert server.request("GET", "/", Host=host)[0] == server.request("POST", "/command", steer, Host=host)[0] == 403
        for origin in "http://example.org", "null", "http://localhost:1", f"https://{here}":
            assert server.request("POST", "/command", steer, Host=here, Origin=origin)[0] == 403
        assert server.request("POST", "/command", steer, **{"Content-Type": "text/plain"})[0] == 415
        assert server.send("status")["prompts"] == [[0, "A fox."]]
        assert server.request("POST", "/command", steer, Host=here, Origin=f"http://{here}")[0] == 200
        listening = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
        assert {row[1] for row in listening if row[1].endswith(f":{server.port:04X}")} == {f"0100007F:{server.port:04X}"}
        assert "--port" in refusal("live", "-m", MODEL, f"--port={server.port}")


def test_every_route_needs_the_secret_of_this_run():
    with live("-p", "A fox.") as server, live() as other:
        steer = json.dumps({"do": "steer", "prompt": "A hen.", "cut": False})
        assert len(server.secret) > 32 and server.secret != other.secret
        for wrong in "", "/", other.secret, server.secret[:-1], server.secret + "0":
            for path in "", "/", "/page.js", "/page.css", "/key", "/watch/jpeg":
                status, body = server.request("GET", path, secret=wrong)
                assert status == 403 and server.secret[1:].encode() not in body
            assert {server.request("POST", path, steer, secret=wrong)[0] for path in ("/command", "/input/a")} == {403}
        assert server.send("status")["prompts"] == [[0, "A fox."]]
        assert [server.request("GET", path)[0] for path in ("/", "/page.js", "/page.css")] == [200] * 3


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-m", GOLDEN / "bagel/checkpoints/tiny"], "does not stream video"),
        (["-m", MODEL, "--size=65x32"], "65"),
        (["-m", MODEL, "--set=pixel_frames=9"], "endless"),
        (["-m", MODEL, "--ranks=2"], "one device"),
    ],
)
def test_a_bad_start_is_refused_before_serving(flags, words):
    assert words in refusal("live", "--port=0", *flags)

"""`rillet live`: its commands over HTTP, and its page in Chromium."""

import contextlib
import json
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
from live_client import serving
from selenium import webdriver
from selenium.webdriver.support.ui import WebDriverWait
from support import BUILD, CHECKPOINTS, GOLDEN, refusal, run

MODEL = CHECKPOINTS / "longlive2-tiny"


def live(*flags):
    return serving(MODEL, "--size=64x32", *flags)


def pixels(encoded, container):
    raw = run("ffmpeg", "-f", container, "-i", "-", "-f", "rawvideo", "-pix_fmt", "gray", "-", input=encoded)
    return np.frombuffer(raw, np.uint8).reshape(-1, 32 * 64).astype(float)


def difference(first, second):
    return np.abs(pixels(first["jpegs"], "mjpeg") - pixels(second["jpegs"], "mjpeg")).mean()


def test_the_blocks_are_the_video():
    with live("-p", "A fox.") as server:
        blocks = [server.block(), server.block()]
    assert [(reply["block"]["first"], len(reply["block"]["sizes"])) for reply in blocks] == [(0, 29), (29, 32)]
    assert blocks[1]["stream"]["cached"] == list(range(len(blocks[1]["stream"]["cached"]))) != []
    video = run(BUILD / "rillet", "video", "-m", MODEL, "-p", "A fox.", "--device=cpu", "--size=64x32", "--frames=61", "-o", "-")
    shown, expected = pixels(b"".join(reply["jpegs"] for reply in blocks), "mjpeg"), pixels(video, "yuv4mpegpipe")
    assert np.corrcoef(shown.ravel(), expected.ravel())[0, 1] > 0.97


@pytest.mark.parametrize("guidance", [1, 2])
def test_a_rewind_goes_on_as_the_moment_did(guidance):
    with live("-p", "A fox.", f"--set=guidance_scale={guidance}") as server:
        server.block()
        server.send("save")
        original = server.block()
        server.send("steer", prompt="A hen.", cut=True)
        assert server.block()["stream"]["prompt"] == "The scene transitions. A hen."
        assert [(moment["frames"], moment["prompt"]) for moment in server.send("save")["moments"]] == [
            (29, "A fox."),
            (93, "A hen."),
        ]
        after_cut = server.block()
        assert after_cut["stream"]["pinned"] == list(range(16, 24))

        server.send("rewind", moment=1)
        again = server.block()
        assert (again["jpegs"], again["block"]["first"]) == (original["jpegs"], 29)
        server.send("rewind", moment=2)
        again = server.block()
        assert again["stream"] == after_cut["stream"] and difference(again, after_cut) < difference(original, after_cut) / 5


def test_refusals_change_nothing():
    with live() as server:
        assert "prompt first" in server.refusal("block", seen=0)
        assert "empty" in server.refusal("steer", prompt=" ", cut=True)
        server.send("steer", prompt="A fox.", cut=False)
        assert "nothing to save" in server.refusal("save")
        server.block()
        for _ in range(4):
            server.send("save")
        assert "forget one" in server.refusal("save") and "no moment 9" in server.refusal("rewind", moment=9)
        server.send("forget", moment=2)
        assert [moment["id"] for moment in server.send("save")["moments"]] == [1, 3, 4, 5]
        for body, status in ("{", 400), ('{"do": "dance"}', 422), (json.dumps({"do": "steer", "prompt": "x" * 70000}), 413):
            assert server.request("POST", "/command", body)[0] == status
        assert server.block()["block"]["first"] == 29


def test_only_its_own_page_is_served():
    with live("-p", "A fox.") as server:
        here, steer = f"localhost:{server.port}", json.dumps({"do": "steer", "prompt": "A hen.", "cut": False})
        for host in "example.org", "localhost.example.org", "localhost:1@example.org", "":
            assert server.request("GET", "/", Host=host)[0] == server.request("POST", "/command", steer, Host=host)[0] == 403
        for origin in "http://example.org", "null", "http://localhost:1", f"https://{here}":
            assert server.request("POST", "/command", steer, Host=here, Origin=origin)[0] == 403
        assert server.request("POST", "/command", steer, **{"Content-Type": "text/plain"})[0] == 415
        assert server.block()["stream"]["prompt"] == "A fox."
        assert server.request("POST", "/command", steer, Host=here, Origin=f"http://{here}")[0] == 200
        listening = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
        assert {row[1] for row in listening if row[1].endswith(f":{server.port:04X}")} == {f"0100007F:{server.port:04X}"}
        assert "--port" in refusal("live", "-m", MODEL, f"--port={server.port}")


def test_every_route_needs_the_secret_of_this_run():
    with live("-p", "A fox.") as server, live() as other:
        steer = json.dumps({"do": "steer", "prompt": "A hen.", "cut": False})
        assert len(server.secret) > 32 and server.secret != other.secret
        for wrong in "", "/", other.secret, server.secret[:-1], server.secret + "0":
            for path in "", "/", "/page.js", "/page.css":
                status, body = server.request("GET", path, secret=wrong)
                assert status == 403 and server.secret[1:].encode() not in body
            assert server.request("POST", "/command", steer, secret=wrong)[0] == 403
        assert server.send("status")["stream"]["prompt"] == "A fox."
        assert [server.request("GET", path)[0] for path in ("/", "/page.js", "/page.css")] == [200] * 3


def test_nothing_is_made_for_a_browser_that_does_not_read():
    with live("-p", "A fox.") as server, contextlib.ExitStack() as stalled:
        first, body = server.block(), '{"do": "block", "seen": 0}'
        headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        request = f"POST {server.secret}/command HTTP/1.1\r\n{headers}\r\n\r\n{body}"
        for _ in range(20):
            stalled.enter_context(socket.create_connection(("127.0.0.1", server.port))).sendall(request.encode() * 50)
        assert server.send("block", seen=0) == first
        assert server.block()["block"]["number"] == 2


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


@pytest.fixture
def browser():
    if not shutil.which("chromedriver"):
        pytest.skip("needs Chromium and its driver")
    options = webdriver.ChromeOptions()
    # Chromium's sandbox does not start for root, as in a container.
    for flag in (
        "--headless",
        "--no-sandbox",
        "--disable-dev-shm-usage",
        "--disable-background-networking",
        "--window-size=1100,900",
    ):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def test_the_page(browser, tmp_path):
    def find(selector):
        return browser.find_element("css selector", selector)

    def until(condition):
        WebDriverWait(browser, 120, poll_frequency=0.05).until(lambda _: condition())

    def seconds():
        return float(find("#time").text.removesuffix(" s") or 0)

    with live() as server:
        browser.get(f"http://127.0.0.1:{server.port}{server.secret}")
        find("#save").click()
        until(lambda: "nothing to save" in find("#problem").text)
        markup = '<img src=x onerror="document.title=1"> 狐'
        find("#prompt").send_keys(markup + "\n")
        until(lambda: find("#showing").text == markup)
        assert "frames a second" in find("#speed").text and find("#cache").text.startswith("latent frames 0")
        colours = "return new Set(arguments[0].getContext('2d').getImageData(0, 0, 64, 32).data).size"
        assert browser.execute_script(colours, find("#screen")) > 50

        find("#save").click()
        until(lambda: markup in find("#moments").text)
        find("#prompt").send_keys("A hen.")
        find("#cut").click()
        until(lambda: find("#showing").text == "A hen." and "the shot pins" in find("#cache").text)
        browser.save_screenshot(tmp_path / "page.png")
        before = seconds()
        find("#moments button").click()
        until(lambda: find("#showing").text == markup and seconds() < before)
        find("#moments button:last-child").click()
        until(lambda: not find("#moments").text)
        assert browser.title == "rillet live" and not browser.find_elements("tag name", "img") and not find("#problem").text
    until(lambda: "does not answer" in find("#problem").text)

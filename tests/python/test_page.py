"""The page of `rillet live`, in Chromium."""

import shutil
import signal

import numpy as np
import pytest
from any_family import build_family
from live_client import serving
from selenium import webdriver
from selenium.webdriver import ActionChains
from selenium.webdriver.support.ui import WebDriverWait
from support import CHECKPOINTS, ROOT, run

DEMO, PROMPT = ROOT / "examples/demo/model", "a red circle moves left"
# Chromium's sandbox does not start for root, as in a container.
FLAGS = ["headless", "no-sandbox", "disable-dev-shm-usage", "disable-background-networking", "window-size=1100,900"]
FAKE_CAMERA = ["use-fake-device-for-media-stream", "use-fake-ui-for-media-stream"]


class Page:
    def __init__(self, driver):
        self.driver = driver

    def open(self, server):
        self.driver.get(server.address)
        self.until(lambda: self.text("#notice") != "Connecting…")

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def count(self, selector):
        return len(self.driver.find_elements("css selector", selector))

    def text(self, selector):
        return self.find(selector).text

    def script(self, text, *arguments):
        return self.driver.execute_script(text, *arguments)

    def until(self, condition):
        WebDriverWait(self.driver, 60, poll_frequency=0.03).until(lambda _: condition())

    def enter(self, selector, value):
        """As typing a long text or dragging a slider would."""
        events = "['input', 'change'].forEach((type) => arguments[0].dispatchEvent(new Event(type)))"
        self.script(f"arguments[0].value = arguments[1]; {events}", self.find(selector), value)

    def steer(self, prompt):
        self.enter("#prompt", prompt)
        self.find("#steer").click()

    def seconds(self):
        return float(self.text("#time").removesuffix(" s") or -1)

    def plays_on(self):
        self.until(lambda: not self.text("#notice"))
        start = self.seconds()
        self.until(lambda: self.seconds() > start)

    def colour(self):
        """The median of each channel on the screen."""
        values = self.script("return [...arguments[0].getContext('2d').getImageData(0, 0, 32, 16).data]", self.find("#screen"))
        return np.median(np.reshape(values, (-1, 4)), 0)[:3]

    def save(self):
        before = self.count("#moments li")
        self.find("#save").click()
        self.until(lambda: self.count("#moments li") > before)


@pytest.fixture(scope="module")
def driver():
    if not shutil.which("chromedriver"):
        pytest.skip("needs Chromium and its driver")
    options = webdriver.ChromeOptions()
    for flag in FLAGS + FAKE_CAMERA:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@pytest.fixture
def page(driver):
    """In a tab of its own."""
    first = driver.window_handles[0]
    driver.switch_to.new_window("tab")
    yield Page(driver)
    for tab in set(driver.window_handles) - {first}:
        driver.switch_to.window(tab)
        driver.close()
    driver.switch_to.window(first)


@pytest.fixture(scope="module")
def mirror(tmp_path_factory):
    return build_family("mirror", tmp_path_factory.mktemp("mirror"))


def demo(*flags, **place):
    return serving(DEMO, "--size=64x64", "--set=threads=1", *flags, **place)


@pytest.mark.parametrize("codec", ["H.264", "JPEG"])
def test_prompts_and_sliders_reach_the_screen_and_their_delay_is_shown(page, mirror, codec):
    if codec == "JPEG":
        page.driver.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": "delete window.VideoDecoder"})
    with mirror.live() as server:
        page.open(server)
        assert page.text("#notice") == "Give a prompt to start." and not page.find("#cut").is_displayed()
        markup = '<img src=x onerror="document.title=1"> 狐'
        page.find("#prompt").send_keys(markup + "\n")
        page.until(lambda: page.text("#showing") == markup and f"Mbit/s of {codec}" in page.text("#speed"))
        page.steer("z")
        assert page.find("[name=level]").get_attribute("type") == "range"
        page.enter("[name=level]", 90)
        page.until(lambda: np.abs(page.colour()[[0, 2]] - [ord("z"), 90]).max() < 5)
        page.until(lambda: page.text("#delay").endswith(" s from your last change to the screen"))
        page.steer("!")
        page.until(lambda: page.text("#problem") == "no shouting" and page.text("#showing") == "z")
        assert server.send("input", input="video", feeder="a")["prompts"] == [[0, "z"]]
        assert page.driver.title == "rillet live" and not page.count("img")


def test_a_camera_and_a_file_are_the_input_and_the_screen_is_recorded(page, mirror, tmp_path):
    run("ffmpeg", "-f", "lavfi", "-i", "color=0x2030e0:size=96x96", "-t", 1, tmp_path / "blue.webm")
    (tmp_path / "notes.webm").write_text("no video")
    page.driver.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path / "saved")})
    with mirror.live("-p", "a", "--size=64x32") as server:
        page.open(server)
        page.find("#use-camera").click()
        # The fake camera shows a figure on green.
        page.until(lambda: "s from the input" in page.text("#delay") and np.abs(page.colour() - [0, 135, 0]).max() < 30)
        page.find("#file").send_keys(str(tmp_path / "notes.webm"))
        page.until(lambda: page.text("#problem") == "this browser cannot play notes.webm as a video")
        page.find("#file").send_keys(str(tmp_path / "blue.webm"))
        page.until(lambda: np.abs(page.colour() - [0x20, 0x30, 0xE0]).max() < 20)

        page.find("#record").click()
        start = page.seconds()
        page.until(lambda: page.seconds() > start + 0.7)
        page.find("#record").click()
        page.until(lambda: [path for path in tmp_path.glob("saved/rillet.*") if path.suffix in (".mp4", ".webm")])
        (recording,) = tmp_path.glob("saved/rillet.*")
        frames = np.frombuffer(run("ffmpeg", "-i", recording, "-f", "rawvideo", "-pix_fmt", "rgb24", "-"), np.uint8).reshape(
            -1, 32, 64, 3
        )
        assert len(frames) > 3 and np.abs(frames.mean((0, 1, 2)) - [0x20, 0x30, 0xE0]).max() < 30

        page.find("#use-nothing").click()
        page.until(lambda: abs(page.colour()[0] - ord("a")) < 5 and not page.find("#preview").is_displayed())


def test_the_page_outlasts_a_failed_request_a_hung_server_and_a_restart(page, mirror, tmp_path):
    with serving(mirror.model, "-p", "a", env=mirror.env, cache=tmp_path) as server:
        page.open(server)
        page.script("const real = fetch; window.fetch = () => ((window.fetch = real), Promise.reject(new Error()))")
        page.steer("b")
        page.until(lambda: "does not answer" in page.text("#problem"))
        page.steer("b")
        page.until(lambda: page.text("#showing") == "b" and not page.text("#problem"))

        server.process.send_signal(signal.SIGSTOP)
        page.until(lambda: "does not answer" in page.text("#notice"))
        server.process.send_signal(signal.SIGCONT)
        page.plays_on()
    page.until(lambda: "does not answer" in page.text("#notice"))
    with serving(mirror.model, "-p", "c", env=mirror.env, cache=tmp_path, port=server.port) as restarted:
        page.until(lambda: page.text("#showing") == "c")
        page.plays_on()
        assert page.driver.current_url == restarted.address + "/" != server.address + "/"
    with serving(mirror.model, "-p", "d", env=mirror.env, port=server.port):
        page.until(lambda: "open the whole address" in page.text("#notice"))


def test_a_fault_of_the_stream_is_shown_and_a_prompt_starts_again(page, mirror):
    with mirror.live("-p", "a", "--set=failing_frame=12") as server:
        page.open(server)
        page.until(lambda: "NaN" in page.text("#notice"))
        page.steer("b")
        page.until(lambda: abs(page.colour()[0] - ord("b")) < 5)


def test_moments_in_two_tabs(page):
    with demo() as server:
        page.open(server)
        first_tab = page.driver.current_window_handle
        page.driver.switch_to.new_window("window")
        second_tab = page.driver.current_window_handle
        page.open(server)
        page.steer(PROMPT)
        page.driver.switch_to.window(first_tab)
        page.until(lambda: page.text("#showing") == PROMPT and page.seconds() > 1)
        for _ in range(4):
            page.save()
        saved_at, kept = page.seconds(), [moment["id"] for moment in server.send("status")["moments"]]
        assert float(page.text("#moments li:last-child").split(" s: ")[0]) <= saved_at
        page.driver.switch_to.window(second_tab)
        page.until(lambda: page.count("#moments li") == 4)

        # The pause lets the next row move under the pointer, and is still within a double click.
        ActionChains(page.driver).click(page.find("#moments button:last-child")).pause(0.2).click().perform()
        page.until(lambda: page.count("#moments li") == 3)
        page.plays_on()
        assert [moment["id"] for moment in server.send("status")["moments"]] == kept[1:]
        page.find("#moments button:last-child").send_keys("\n")
        page.until(lambda: page.count("#moments li") == 2)
        assert page.driver.switch_to.active_element.get_attribute("id") == kept[2]

        page.enter("#second-prompt", "a blue square moves up")
        page.enter("#weight", 0.75)
        page.until(lambda: page.text("#showing") == f"25% {PROMPT} + 75% a blue square moves up")
        before = page.seconds()
        page.find("#moments button").click()
        page.until(lambda: page.text("#showing") == PROMPT and 0 <= page.seconds() < before)
        assert not page.text("#problem")


@pytest.mark.parametrize(
    ("model", "cuts"), [(DEMO, False), (CHECKPOINTS / "longlive1-tiny", False), (CHECKPOINTS / "longlive2-tiny", True)]
)
def test_cut_starts_a_shot_or_is_not_offered(page, model, cuts):
    with serving(model, "--size=64x32", "-p", PROMPT) as server:
        page.open(server)
        assert page.find("#cut").is_displayed() == cuts
        if cuts:
            page.plays_on()
            page.find("#cut").click()
            page.until(lambda: "the shot pins" in page.text("#cache"))
        else:
            assert "starts a shot" in server.refusal("steer", prompt="", cut=True)


def test_long_prompts_and_a_phone(page):
    size = {"width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": True}
    page.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    with demo("-p", PROMPT) as server:
        page.open(server)
        page.steer("x" * 100_000)
        page.until(lambda: page.text("#problem") == "the prompt has 100000 characters, and the most is 4000")
        page.steer("x" * 900 + " red" * 700)
        page.until(lambda: page.text("#showing").startswith("xxx") and "tokens" in page.text("#warning"))
        page.save()
        assert page.find("#showing").rect["height"] < 60 and page.find("#moments li").rect["height"] < 60
        assert page.script("return document.documentElement.scrollWidth") == 360
        for row in "#steering button:not([hidden])", "#moments button":
            assert len({button.rect["y"] for button in page.driver.find_elements("css selector", row)}) == 1

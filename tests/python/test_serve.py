"""`rillet serve`, through OpenAI's own client."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
import rillet
from any_family import build_family
from serve_client import OTHER_KEY, data_url, file_of, pixels_of, png, serving, until
from support import BUILD, GOLDEN, ROOT, refusal, run, snippets

pytestmark = [pytest.mark.usefixtures("built_library"), pytest.mark.filterwarnings("ignore::DeprecationWarning")]

BAGEL, LANCE, HUNYUAN = (GOLDEN / family / "checkpoints/tiny" for family in ("bagel", "lance", "hunyuan"))
DEMO = ROOT / "examples/demo/model"
PHOTO = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
SIZES = {"vae_size": [64, 32], "vit_size": [56, 28]}
SIZE_FLAGS = [f"--set={name}={value}" for name, value in SIZES.items()]
CHAT, IMAGES = "/v1/chat/completions", "/v1/images/generations"
HELLO = {"messages": [{"role": "user", "content": "Hello."}]}
# A reply that lasts until its client hangs up.
ENDLESS = HELLO | {"max_tokens": 20000, "forced_tokens": [20] * 20000, "stream": True}
REPLIES, PICTURES, WAITING = 'requests_running{kind="text"}', 'requests_running{kind="media"}', 'requests_waiting{kind="text"}'


@pytest.fixture(scope="module")
def server():
    with serving(BAGEL, *SIZE_FLAGS) as running:
        yield running


@pytest.fixture(scope="module")
def bagel(built_library):
    return rillet.load(BAGEL, device="cpu")


def command(name, model, *flags):
    return run(BUILD / "rillet", name, "-m", model, "--device=cpu", *flags)


def text_of(reply):
    if isinstance(reply, openai.Stream):
        return "".join(choice.delta.content or "" for chunk in reply for choice in chunk.choices)
    return reply.choices[0].message.content


def test_a_reply_is_the_library_s_whole_or_streamed(server, bagel):
    assert [model.id for model in server.client.models.list()] == ["tiny"] == [server.client.models.retrieve("tiny").id]
    options = {"seed": 3, "temperature": 2, "top_p": 0.8, "max_tokens": 24}
    expected = "".join(bagel.text("A fox?", top_k=50, **options))
    assert expected != "".join(bagel.text("A fox?", **options | {"top_p": 1}))
    reply = server.chat("A fox?", extra_body={"top_k": 50}, presence_penalty=0, user="me", **options)
    assert (text_of(reply), reply.choices[0].finish_reason) == (expected, "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        len(bagel.run("tokenize", text="A fox?")["ids"]) + 2,
        24,
    )
    *chunks, last = server.chat(
        "A fox?", extra_body={"top_k": 50}, stream=True, stream_options={"include_usage": True}, **options
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert (chunks[-1].choices[0].finish_reason, last.usage) == ("length", reply.usage)
    for streams in False, True:
        stopped = server.chat("A fox?", extra_body={"top_k": 50}, stop=expected[9:14], stream=streams, **options)
        assert text_of(stopped) == expected[: expected.index(expected[9:14])]


def test_a_request_without_a_seed_gets_a_new_one_and_is_told_it(server):
    first, second = (server.chat("A fox?", temperature=5, max_completion_tokens=8) for _ in range(2))
    assert text_of(first) != text_of(second)
    assert text_of(server.chat("A fox?", temperature=5, max_tokens=8, seed=first.seed)) == text_of(first)


@pytest.mark.parametrize(
    ("model", "options"),
    [(BAGEL, SIZES), (LANCE, {"vit_resolution": 64}), (HUNYUAN, {})],
    ids=["bagel", "lance", "hunyuan"],
)
def test_a_conversation_with_a_picture(model, options):
    picture = {"type": "image_url", "image_url": {"url": data_url(png(PHOTO))}}
    turns = [
        ("system", "Be brief."),
        ("user", [picture, {"type": "text", "text": "What?"}]),
        ("assistant", "A fox."),
        ("user", "Why?"),
    ]
    with serving(model) as server:
        messages = [{"role": role, "content": content} for role, content in turns]
        reply = server.chat(None, messages=messages, seed=1, max_tokens=12, extra_body=options)
    own = {"system_prompt": "Be brief.", "max_new_tokens": 12} if model == HUNYUAN else {"system": "Be brief.", "max_tokens": 12}
    items = [{"image": PHOTO}, {"text": "What?"}, {"text": "A fox.", "role": "assistant"}]
    with rillet.load(model, device="cpu").sampler("text", prompt="Why?", items=items, seed=1, **own, **options) as sampler:
        steps = len(list(sampler))
        assert (text_of(reply), reply.usage.completion_tokens) == (sampler.read("reply").tobytes().decode(), steps)
        assert reply.usage.prompt_tokens == sampler.describe()["prompt_tokens"] > 20


@pytest.mark.parametrize("format", ["png", "jpeg"])
def test_a_served_picture_is_the_command_s_file(tmp_path, format):
    request = {"model": str(BAGEL), "prompt": "A fox.", "size": "64x32"}
    others = {"seed": 5, "num_inference_steps": 3, "guidance_scale": 2, "negative_prompt": "snow"}
    flags = ["-p", "A fox.", "--size=64x32", "--seed=5", "--steps=3", "--guidance=2", "--negative=snow", *SIZE_FLAGS]
    command("image", BAGEL, *flags, "-o", tmp_path / f"fox.{format}")
    # A hit in the prefix cache rounds differently, so this server is new.
    with serving(BAGEL, *SIZE_FLAGS) as server:
        (served,) = server.client.images.generate(**request, output_format=format, extra_body=others).data
        pair = server.client.images.generate(**request, output_format=format, n=2, extra_body=others | {"seed": 4}).data
    assert file_of(served) == (tmp_path / f"fox.{format}").read_bytes()
    assert [np.abs(pixels_of(image).astype(int) - pixels_of(served)).mean() < 0.1 for image in pair] == [False, True]


def test_an_edit_from_a_form_or_from_json(server, bagel):
    options = {"seed": 2, "steps": 3, "cfg_interval": [0, 0.9], "think": {"max_tokens": 3}, "system": "12"}
    expected = bagel.image("Winter.", items=[{"image": PHOTO}, {"image": PHOTO[::-1].copy()}], **options, **SIZES)
    files = [png(PHOTO), png(PHOTO[::-1])]
    (edited,) = server.client.images.edit(image=[("a.png", file) for file in files], prompt="Winter.", extra_body=options).data
    assert np.array_equal(pixels_of(edited), expected)
    body = {"prompt": "Winter.", "images": [{"image_url": data_url(file)} for file in files], "extra_body": options}
    assert json.loads(server.fetch("/v1/images/edits", body)[1])["data"][0]["b64_json"] == edited.b64_json


def test_a_video_job(tmp_path):
    (tmp_path / "jobs").mkdir()
    prompt, flags = "a red circle moves left", ["--size=64x64", "--frames=8", "--seed=4"]
    command("video", DEMO, "-p", prompt, *flags, "-o", tmp_path / "own.mp4")
    with serving(DEMO, env={"TMPDIR": str(tmp_path / "jobs")}) as server:
        videos, stranger = server.client.videos, server.client.with_options(api_key=OTHER_KEY).videos
        long = videos.create(prompt=prompt, extra_body={"num_frames": 1500})
        video = server.finished(videos.create(prompt=prompt, size="64x64", seconds="0.5", extra_body={"seed": 4}))
        assert (video.status, video.progress, video.size, video.seconds) == ("completed", 100, "64x64", "0.5")
        assert videos.download_content(video.id).content == (tmp_path / "own.mp4").read_bytes()
        with pytest.raises(openai.BadRequestError, match="in_progress"):
            videos.download_content(long.id)
        failed = server.finished(videos.create(prompt=prompt, size="65x64"))
        assert failed.status == "failed" and "65" in failed.error.message
        assert [job.id for job in videos.list(limit=2)] == [failed.id, video.id, long.id] and not list(stranger.list())
        for action in stranger.retrieve, stranger.delete, stranger.download_content:
            with pytest.raises(openai.NotFoundError):
                action(video.id)
        assert all(videos.delete(job.id).deleted for job in (long, video))
        server.wait_for("requests_cancelled_total", 1)
        until(lambda: not list((tmp_path / "jobs").iterdir()))
        for body, cause in (
            ({"seconds": 1000}, "from 1 to 1500"),
            ({"fps": 7}, "frame rate"),
            ({"inputs": ["video"]}, "no input video"),
        ):
            assert cause in server.refusal("/v1/videos", {"prompt": prompt} | body)[1]
        assert "no task `text`" in server.refusal(CHAT, HELLO)[1]


def test_a_whole_clip_from_an_image(tmp_path):
    model, options = GOLDEN / "lance/checkpoints/tiny-video", {"vae_resolution": 32, "steps": 2, "seed": 1, "pixel_frames": 5}
    with serving(model, "--no-metadata") as server:
        job = server.client.videos.create(prompt="Go.", input_reference=("a.png", png(PHOTO)), extra_body=options)
        assert server.finished(job).status == "completed"
        served = server.client.videos.download_content(job.id).content
    own = rillet.load(model, device="cpu").stream("Go.", image=PHOTO, **options).save(tmp_path / "a.mp4", metadata=False)
    assert served == own.path.read_bytes()


def test_a_stranger_s_families_are_served(tmp_path):
    for name in "echo", "waves":
        (tmp_path / name).mkdir()
    echo, waves = (build_family(name, tmp_path / name) for name in ("echo", "waves"))
    with serving(echo.model, env=echo.env) as server:
        assert text_of(server.chat("Hello.")) == "Hello."
        turns = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
        assert "takes no earlier turns" in server.refusal(CHAT, {"messages": turns})[1]
    with serving(waves.model, env=waves.env) as server:
        (image,) = server.client.images.generate(prompt="a", extra_body={"seed": 3}).data
        assert np.array_equal(pixels_of(image), waves.image("-p", "a", "--seed=3"))


def test_keys_hosts_and_origins(server):
    for path in "/v1/models", "/metrics", "/v1/videos":
        assert [server.fetch(path, Authorization=key)[0] for key in ("", "Bearer ", "Bearer first", "bearer first-key")] == [
            401
        ] * 3 + [200]
    assert server.fetch("/health", Authorization="")[0] == 200
    own = f"127.0.0.1:{server.port}"
    for headers, status in [
        ({"Host": "models.example"}, 403),
        ({"Host": "localhost.example:80"}, 403),
        ({"Origin": "http://models.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": f"http://{own}"}, 200),
        ({"Host": "[::1]:9"}, 200),
    ]:
        assert [server.fetch(path, **headers)[0] for path in ("/health", "/v1/models")] == [status] * 2, headers


def test_where_the_key_comes_from(server):
    with serving(BAGEL, "--allow-host=Models.example", keys=()) as own:
        (key,) = re.findall(r"API key: (sk-\w{32})\n", own.said)
        assert [own.fetch("/v1/models", Authorization=f"Bearer {key}", Host="models.example")[0], own.fetch("/v1/models")[0]] == [
            200,
            401,
        ]
    with serving(BAGEL, keys=(), env={"RILLET_API_KEY": "one, two"}) as own:
        assert own.fetch("/v1/models", Authorization="Bearer two")[0] == 200 and "key" not in own.said
    start = "serve", "-m", BAGEL, "--device=cpu"
    assert "is empty" in refusal(*start, "--port=0", "--api-key=")
    for ranks in 1, 2:
        assert "cannot listen" in refusal(*start, f"--port={server.port}", f"--ranks={ranks}")


def test_each_key_has_its_own_prefix_cache(server):
    def hits_of(client):
        before = server.metrics()["prefix_cache_hits_total"]
        server.chat("9876543210" * 8, client, max_tokens=1)
        return server.metrics()["prefix_cache_hits_total"] - before

    stranger = server.client.with_options(api_key=OTHER_KEY)
    assert [hits_of(client) > 0 for client in (server.client, server.client, stranger, stranger)] == [False, True, False, True]


def test_bad_requests_name_their_fault(server):
    def picture(url):
        return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}

    fox = {"prompt": "A fox.", "size": "32x32"}
    for path, body, status, cause in [
        (CHAT, b"{", 400, "JSON object"),
        (CHAT, {}, 400, "`messages` is required"),
        (CHAT, {"messages": []}, 400, "must be the user's"),
        (CHAT, {"messages": [{"role": "tool", "content": "a"}, *HELLO["messages"]]}, 400, "message 0 is not supported"),
        (CHAT, {"messages": [{"role": "user", "content": "a" * (2**20 + 1)}]}, 400, "more than 1048576 bytes"),
        (CHAT, HELLO | {"model": "other"}, 404, "has the model `tiny`"),
        (CHAT, HELLO | {"temprature": 1}, 400, "did you mean `temperature`"),
        (CHAT, HELLO | {"temperature": -1}, 400, "`temperature`"),
        (CHAT, HELLO | {"temperature": -1, "stream": True}, 400, "`temperature`"),
        (CHAT, HELLO | {"n": 2}, 400, "`n` only as 1"),
        (CHAT, HELLO | {"tools": [{"type": "function"}]}, 400, "`tools` only as []"),
        (CHAT, HELLO | {"max_tokens": 1, "max_completion_tokens": 2}, 400, "give one of them"),
        *(
            (CHAT, HELLO | {name: "a"}, 400, "cannot be given over HTTP")
            for name in ("cache_salt", "vae_file", "lora", "keep_logits", "items")
        ),
        (CHAT, picture(f"http://127.0.0.1:{server.port}/health"), 400, "fetches nothing"),
        (CHAT, picture(f"file://{ROOT}/docs/live.png"), 400, "fetches nothing"),
        (CHAT, picture(data_url(png(PHOTO)[:200])), 400, "cannot read image 1"),
        (CHAT, picture(data_url(png(np.zeros((8200, 8200), bool)))), 400, "the most is 67108864 pixels"),
        (IMAGES, fox | {"size": "4096x4096"}, 400, "limit, 2048x2048"),
        (IMAGES, fox | {"steps": 600}, 400, "the most is 500"),
        (IMAGES, fox | {"n": 0}, 400, "from 1 to 10"),
        (IMAGES, fox | {"response_format": "url"}, 400, "b64_json"),
        ("/v1/images/edits", fox, 400, "`image` is required"),
        ("/v1/videos", fox, 400, "makes no video"),
        ("/v1/embeddings", fox, 404, "no such route"),
    ]:
        found = server.refusal(path, body)
        assert found[0] == status and cause in found[1], (found, cause)
    assert "/health" not in "".join(name for name in server.metrics() if 'status="404"' in name)
    assert server.refusal(CHAT, b"", **{"Content-Length": str(2**25 + 1)})[0] == 413
    with pytest.raises(openai.BadRequestError, match="no file `mask`"):
        server.client.images.edit(image=("a.png", png(PHOTO)), mask=("b.png", png(PHOTO)), prompt="a")


def test_a_token_does_not_wait_behind_every_step(server):
    image = {"prompt": "A fox.", "size": "64x64", "steps": 500, "n": 3}
    with server.begin(CHAT, ENDLESS), server.begin(IMAGES, image):
        server.wait_for(REPLIES, 1)
        server.wait_for(PICTURES, 3)
        before = server.metrics()
        until(lambda: server.metrics()["denoising_steps_total"] > before["denoising_steps_total"] + 20)
        after = server.metrics()
    tokens, steps = (after[name] - before[name] for name in ("generated_tokens_total", "denoising_steps_total"))
    assert tokens >= steps - 1
    server.wait_for("requests_cancelled_total", before["requests_cancelled_total"] + 4)


def test_a_full_queue_answers_429_and_a_drain_finishes_what_it_accepted():
    with serving(BAGEL, "--max-replies=1", "--max-queue=1") as server, ThreadPoolExecutor() as pool:
        with server.begin(CHAT, ENDLESS):
            server.wait_for(REPLIES, 1)
            with server.begin(CHAT, HELLO):
                server.wait_for(WAITING, 1)
                with pytest.raises(openai.RateLimitError) as refused:
                    server.chat("Hello.")
                assert refused.value.response.headers["Retry-After"] == "1"
            server.wait_for(WAITING, 0)
            waiting = pool.submit(server.chat, "Hello.", max_tokens=5, seed=0)
            server.wait_for(WAITING, 1)
            server.process.send_signal(signal.SIGTERM)
            until(lambda: server.fetch("/health")[0] == 503)
            assert server.refusal(CHAT, HELLO) == (503, "the server is shutting down")
        assert waiting.result().usage.completion_tokens == 5 and server.process.wait() == 0


def test_a_drain_has_a_deadline():
    with serving(BAGEL, "--drain-seconds=0") as server, server.begin(CHAT, ENDLESS):
        server.wait_for(REPLIES, 1)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait() == 0 and "were cancelled" in server.process.stderr.read()


def test_requests_wait_until_their_memory_plans_fit():
    options, whole = {"width": 192, "height": 192, "steps": 8, "seed": 1}, "--set=stream_layers=false"
    model = rillet.load(BAGEL, device="cpu", memory_budget=100 << 20, stream_layers=False)
    with (
        model.sampler("image", prompt="A fox.", **options) as first,
        model.sampler("image", prompt="A fox.", **options) as second,
    ):
        one, two = first.describe()["plan"], second.describe()["plan"]
    # Neither plan fits, so each is the smallest. The budget has room for one request and a half.
    assert not one["fits"]
    budget = one["peak_bytes"] + (one["available_bytes"] - two["available_bytes"]) // 2
    with serving(BAGEL, f"--memory={budget}", whole) as server, ThreadPoolExecutor() as pool:
        images, counts = pool.submit(server.client.images.generate, prompt="A fox.", n=3, extra_body=options), set()
        until(lambda: counts.add(server.metrics()[PICTURES]) or images.done())
        assert max(counts) == 1 and len(images.result().data) == 3
    with serving(BAGEL, "--memory=40M", whole) as server:
        status, message = server.refusal(IMAGES, options | {"prompt": "A fox.", "steps": 2})
        assert status in (400, 503) and "memory" in message and server.chat("Hello.", max_tokens=1).usage.completion_tokens == 1


def test_two_ranks_serve_as_one():
    def answers(server):
        picture = [{"type": "image_url", "image_url": {"url": data_url(png(PHOTO))}}, {"type": "text", "text": "What?"}]
        with server.begin(CHAT, ENDLESS), ThreadPoolExecutor() as pool:
            assert (
                server.refusal(CHAT, HELLO | {"temperature": -1})[0]
                == server.refusal(IMAGES, {"prompt": "a", "steps": 600})[0]
                == 400
            )
            image = pool.submit(server.client.images.generate, prompt="A fox.", size="64x64", extra_body={"seed": 1, "steps": 4})
            texts = pool.map(lambda seed: text_of(server.chat(picture, seed=seed, max_tokens=6, temperature=2)), range(3))
            return list(texts), pixels_of(image.result().data[0]).astype(int)

    with serving(BAGEL, *SIZE_FLAGS) as one, serving(BAGEL, *SIZE_FLAGS, "--ranks=2", "--set=tensor_ranks=2") as two:
        (texts, image), (split_texts, split_image) = answers(one), answers(two)
        assert texts == split_texts and np.abs(image - split_image).max() <= 1
        two.process.send_signal(signal.SIGTERM)
        assert two.process.wait() == 0


def test_a_request_that_is_too_large_or_would_overflow_does_not_end_the_ranks():
    with serving(BAGEL, "--memory=40M", "--set=stream_layers=false", "--ranks=2", "--set=tensor_ranks=2") as server:
        status, message = server.refusal(IMAGES, {"prompt": "A fox.", "size": "192x192", "steps": 2})
        assert status == 400 and "too large" in message
        assert server.chat("Hello.", max_tokens=1).usage.completion_tokens == 1
    with serving(GOLDEN / "wan/checkpoints/wan22-tiny-diffusers", "--ranks=2") as server:
        image = {"prompt": "A fox.", "size": "32x32", "num_inference_steps": 3}
        status, message = server.refusal(IMAGES, image | {"guidance_scale": 1e38})
        assert status == 400 and "guidance_scale" in message
        assert [server.fetch(IMAGES, image | {"guidance_scale": scale})[0] for scale in (1e6, -1e6, 5)] == [200] * 3


def test_a_crowd_with_bad_clients_gets_right_answers_in_flat_memory(bagel):
    texts = ["".join(bagel.text(f"Fox {seed}?", seed=seed, temperature=2, max_tokens=8)) for seed in range(10)]
    image = bagel.image("A fox.", width=32, height=32, steps=3, seed=1)

    def request(number):
        seed = number // 10 % 10
        match number % 10:
            case 0:
                with server.begin(CHAT, ENDLESS) as connection:
                    assert connection.recv(12) == b"HTTP/1.1 200"
            case 1:
                with server.begin(CHAT, HELLO, missing_bytes=3) as connection:
                    assert connection.recv(12) == b"HTTP/1.1 408"
            case 2:
                with socket.create_connection(("127.0.0.1", server.port), timeout=120) as connection:
                    connection.sendall([b"\x16\x03rubbish\r\n\r\n", b"POST /v1/chat"][seed % 2])
                    assert connection.recv(12) in (b"", b"HTTP/1.1 400", b"HTTP/1.1 408")
            case 3:
                assert server.fetch(CHAT, [os.urandom(100000), HELLO | {"top_p": 7}][seed % 2])[0] == 400
            case 4:
                (served,) = server.client.images.generate(prompt="A fox.", size="32x32", extra_body={"steps": 3, "seed": 1}).data
                assert np.abs(pixels_of(served).astype(int) - image).max() <= 1
            case kind:
                assert (
                    text_of(server.chat(f"Fox {seed}?", seed=seed, temperature=2, max_tokens=8, stream=kind > 7)) == texts[seed]
                )

    def memory_after(numbers):
        list(pool.map(request, numbers))
        server.wait_for(REPLIES, 0)
        metrics, status = server.metrics(), Path(f"/proc/{server.process.pid}/status").read_text()
        return metrics["memory_bytes"] - metrics["prefix_cache_bytes"], int(re.search(r"RssAnon:\s+(\d+)", status)[1]) << 10

    with serving(BAGEL, "--idle-seconds=1") as server, ThreadPoolExecutor(20) as pool:
        # A connection that has been idle for a second may be closed just as it is used again.
        server.client = server.client.with_options(default_headers={"Connection": "close"})
        (device, host), (later_device, later_host) = memory_after(range(100)), memory_after(range(100, 300))
        assert later_device == device and later_host < host + (16 << 20)
        assert server.metrics()["requests_cancelled_total"] == 30


def test_the_manual_s_client_and_the_benchmark_run():
    with serving(BAGEL, keys=["secret"]) as server:
        (example,) = snippets("docs/serve.md", "python")
        assert run(sys.executable, "-c", example.replace(":8000", f":{server.port}") + "assert image.data[0].seed == 7")
    flags = ["--size=64x64", "--steps=4", "--prompt-tokens=8", "--tokens=16", "--hunyuan-flags=", "--device=cpu"]
    models = [f"--program={BUILD / 'rillet'}", f"--bagel={BAGEL}", f"--hunyuan={HUNYUAN}"]
    report = subprocess.check_output([sys.executable, ROOT / "bench/serve.py", *flags, *models], text=True)
    assert len(re.findall(r"with their prompts: \d+ tokens a second|the 99th percentile is \d", report)) == 3

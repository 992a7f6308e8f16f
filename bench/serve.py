"""Measures `rillet serve` over HTTP on made-up weights: BAGEL's tokens a second against those of `rillet bench`, the gaps between
its tokens while it also makes an image, and HunyuanImage-3's tokens a second."""

import argparse
import contextlib
import http.client
import json
import math
import re
import subprocess
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
KEY, CLIENTS, LONG_REPLY = "bench", 16, 20000
# Two guidance branches in every step, as in `rillet bench bagel`.
IMAGE = {"cfg_img_scale": 1, "cfg_interval": [0, 1]}
HUNYUAN = ["--set=system_prompt=", "--set=stop_tokens=[]"]


class Server:
    def __init__(self, port: int, prompt_tokens: int) -> None:
        self.port, self.prompt_tokens, self.prompts = port, prompt_tokens, iter(range(1, 1 << 30))

    def prompt(self) -> str:
        """Digits, each of which is a token. No two prompts start alike for long, so the prefix cache saves next to nothing."""
        return (str(next(self.prompts))[::-1] + "0123456789" * self.prompt_tokens)[: self.prompt_tokens]

    @contextlib.contextmanager
    def post(self, route: str, body: dict[str, Any]) -> Iterator[http.client.HTTPResponse]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST", f"/v1/{route}", json.dumps(body), {"Authorization": f"Bearer {KEY}"})
            with connection.getresponse() as response:
                if response.status != 200:
                    raise SystemExit(f"{route}: {response.read().decode()}")
                yield response

    def reply(self, tokens: int, stop: threading.Event | None = None, **options: Any) -> list[float]:
        """When each token of a streamed reply came."""
        prompt, times = self.prompt(), []
        body = {"messages": [{"role": "user", "content": prompt}], "seed": int(prompt[:6]), "max_tokens": tokens, "stream": True}
        with self.post("chat/completions", body | options) as response:
            for line in response:
                if line.startswith(b'data: {"error"'):
                    raise SystemExit(line.decode())
                if line.startswith(b"data: {") and b'"role"' not in line:
                    times.append(time.perf_counter())
                if stop and stop.is_set():
                    break
        return times

    def image(self, size: str, steps: int) -> tuple[float, float]:
        """When the request was sent, and when its answer had come."""
        start = time.perf_counter()
        with self.post("images/generations", {"prompt": self.prompt(), "size": size, "steps": steps, **IMAGE}) as response:
            response.read()
        return start, time.perf_counter()

    def throughput(self, tokens: int) -> tuple[float, float]:
        """Tokens a second in all: while every client's reply runs, and from the first request to the last token."""
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(self.reply, [tokens // 8] * CLIENTS))
            start = time.perf_counter()
            replies = list(pool.map(self.reply, [tokens] * CLIENTS))
        first, last = max(times[0] for times in replies), min(times[-1] for times in replies)
        together = (
            sum(first < moment <= last for times in replies for moment in times) / (last - first) if last > first else math.nan
        )
        return together, sum(map(len, replies)) / (max(times[-1] for times in replies) - start)

    def gaps_beside_an_image(self, size: str, steps: int) -> tuple[list[float], float]:
        """The seconds between one client's tokens while another's image is made, from the least, and that image's seconds."""
        self.image(size, 3)
        stop = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            # Forced tokens cost what others do, and keep the reply from ending.
            reply = pool.submit(self.reply, LONG_REPLY, stop, forced_tokens=[20] * LONG_REPLY)
            try:
                time.sleep(0.2)
                start, end = self.image(size, steps)
            finally:
                stop.set()
        times = reply.result()
        if not times or times[-1] < start:
            raise SystemExit("the reply ended before the image began")
        return sorted(after - before for before, after in pairwise(times) if after > start and before < end), end - start


@contextlib.contextmanager
def serving(command: list[str], prompt_tokens: int) -> Iterator[Server]:
    with subprocess.Popen([*command, "--port=0", f"--api-key={KEY}"], stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            said = ""
            while not (found := re.search(r"^serving .*:(\d+)/v1$", said, re.MULTILINE)):
                said += (line := process.stderr.readline())
                if not line:
                    raise SystemExit(said)
            threading.Thread(target=lambda: print(process.stderr and process.stderr.read(), end=""), daemon=True).start()
            yield Server(int(found[1]), prompt_tokens)
        finally:
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default=ROOT / "target/release/rillet")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--families", default="bagel,hunyuan")
    parser.add_argument("--bagel", default=ROOT / "bench/recipes/full-bagel-7b-mot", help="the model's folder")
    parser.add_argument("--hunyuan", default=ROOT / "bench/recipes/full-instruct", help="the model's folder")
    parser.add_argument("--hunyuan-flags", default="--precision=fp8 --set=expert_bits=4")
    parser.add_argument("--size", default="1024x1024")
    parser.add_argument("--steps", type=int, default=21, help="the option `steps` of the image")
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=256, help="of each reply")
    given = parser.parse_args()

    def rillet(command: str, model: object, *more: str) -> list[str]:
        return [str(given.program), command, *more, f"--model={model}", f"--device={given.device}"]

    def report(name: str, rates: tuple[float, float], batch: float | None = None) -> None:
        for when, rate in zip(("while all of them run", "with their prompts"), rates, strict=True):
            share = f", {rate / batch:.3f} of the {batch:.0f} of `rillet bench`" if batch else ""
            print(f"{name}, {CLIENTS} clients, {when}: {rate:.0f} tokens a second{share}", flush=True)

    if "bagel" in given.families:
        flags = "bagel", "--stages=batch,denoise", f"--size={given.size}", f"--prompt-tokens={given.prompt_tokens}", "--json"
        stages = json.loads(subprocess.check_output(rillet("bench", given.bagel, *flags)))["stages"]
        batch, step = stages["batch"]["count"] / stages["batch"]["median_seconds"], stages["denoise"]["median_seconds"]
        with serving(rillet("serve", given.bagel), given.prompt_tokens) as server:
            report("BAGEL", server.throughput(given.tokens), batch)
            gaps, seconds = server.gaps_beside_an_image(given.size, given.steps)
        tail, longest = (gaps[math.ceil(share * len(gaps)) - 1] / step for share in (0.99, 1))
        print(
            f"BAGEL, {len(gaps)} gaps between tokens beside an image that took {seconds:.1f} s: "
            f"the 99th percentile is {tail:.2f} denoising steps of {1e3 * step:.0f} ms, and the longest {longest:.2f}",
            flush=True,
        )
    if "hunyuan" in given.families:
        with serving(rillet("serve", given.hunyuan, *HUNYUAN, *given.hunyuan_flags.split()), given.prompt_tokens) as server:
            report("HunyuanImage-3", server.throughput(given.tokens))


if __name__ == "__main__":
    main()

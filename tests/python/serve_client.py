"""A running `rillet serve`, and the ways in which the tests talk to it."""

import base64
import contextlib
import http.client
import io
import json
import os
import re
import socket
import subprocess
import time

import numpy as np
import openai
from PIL import Image
from support import BUILD

KEY, OTHER_KEY = "first-key", "second-key"


class Server:
    def __init__(self, process, said):
        self.process, self.said = process, said
        self.name, port = re.search(r"serving (.*) at http://127.0.0.1:(\d+)/v1", said).groups()
        self.port, self.client = int(port), openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=KEY, max_retries=0)

    def fetch(self, path, body=None, method=None, **headers):
        """The status and the body of a response."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            content = body if body is None or isinstance(body, bytes) else json.dumps(body)
            connection.request(
                method or ("GET" if body is None else "POST"), path, content, {"Authorization": f"Bearer {KEY}"} | headers
            )
            response = connection.getresponse()
            return response.status, response.read()

    def refusal(self, path, body=None, **more):
        status, content = self.fetch(path, body, **more)
        return status, json.loads(content)["error"]["message"]

    def begin(self, path, body, missing_bytes=0):
        """A socket on which a request has been sent, but for its last bytes."""
        content, connection = json.dumps(body).encode(), socket.create_connection(("127.0.0.1", self.port), timeout=120)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(content)}\r\n\r\n"
        connection.sendall(head.encode() + content[: len(content) - missing_bytes])
        return connection

    def chat(self, content, client=None, **options):
        messages = [{"role": "user", "content": content}]
        return (client or self.client).chat.completions.create(model=self.name, **{"messages": messages} | options)

    def metrics(self):
        lines = self.fetch("/metrics")[1].decode().splitlines()
        samples = (line.removeprefix("rillet_").rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {name: float(value) for name, value in samples}

    def wait_for(self, metric, value):
        until(lambda: self.metrics()[metric] == value)

    def finished(self, video):
        until(lambda: self.client.videos.retrieve(video.id).status in ("completed", "failed"))
        return self.client.videos.retrieve(video.id)


def until(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def serving(model, *flags, keys=(KEY, OTHER_KEY), env=None):
    command = [BUILD / "rillet", "serve", "-m", model, "--device=cpu", "--port=0", *(f"--api-key={key}" for key in keys), *flags]
    environment = {name: value for name, value in os.environ.items() if name != "RILLET_API_KEY"} | (env or {})
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            said = ""
            while "serving " not in said:
                said += (line := process.stderr.readline())
                assert line, said
            yield Server(process, said)
        finally:
            process.kill()


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def file_of(image):
    return base64.b64decode(image.b64_json)


def pixels_of(image):
    return np.asarray(Image.open(io.BytesIO(file_of(image))))

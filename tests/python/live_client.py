"""A client of `rillet live`, as its page is."""

import contextlib
import http.client
import io
import itertools
import json
import os
import re
import struct
import subprocess
import tempfile

import numpy as np
from PIL import Image
from support import BUILD


class Viewer:
    """An open page, which gets frames and the status."""

    def __init__(self, response):
        self.response, self.status = response, None

    def message(self):
        text_bytes, data_bytes = struct.unpack("<II", self.response.read(8))
        message = json.loads(self.response.read(text_bytes)) | {"data": self.response.read(data_bytes)}
        self.status = message.get("status", self.status)
        return message

    def __iter__(self):
        """The frames, each with its facts."""
        messages = (self.message() for _ in itertools.count())
        return (message | message["frame"] for message in messages if "frame" in message)

    def frames(self, count):
        return list(itertools.islice(self, count))

    def first_with(self, reply):
        """The first frame that has the change of this reply."""
        return next(
            frame for frame in self if frame["playback"] == reply["playback"] and frame["change"] >= (reply["change"] or 0)
        )


def pixels(frame):
    return np.asarray(Image.open(io.BytesIO(frame["data"])))


class Server:
    def __init__(self, process):
        self.process = process
        found = next(found for line in process.stderr if (found := re.match(r"open http://127.0.0.1:(\d+)(/\w+)/$", line)))
        self.port, self.secret = int(found[1]), found[2]
        self.address = f"http://127.0.0.1:{self.port}{self.secret}"

    def _connect(self):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120))

    def request(self, method, path, body=None, secret=None, **headers):
        with self._connect() as connection:
            path = (self.secret if secret is None else secret) + path
            connection.request(method, path, body, {"Content-Type": "application/json"} | headers)
            response = connection.getresponse()
            return response.status, response.read()

    def send(self, do, **fields):
        status, reply = self.request("POST", "/command", json.dumps({"do": do} | fields))
        assert status == 200, reply
        return json.loads(reply)

    def refusal(self, do, **fields):
        status, reply = self.request("POST", "/command", json.dumps({"do": do} | fields))
        assert status == 409
        return reply.decode()

    @contextlib.contextmanager
    def watching(self, codec="jpeg"):
        with self._connect() as connection:
            connection.request("GET", f"{self.secret}/watch/{codec}")
            with connection.getresponse() as response:
                yield Viewer(response)

    def frames(self, count):
        with self.watching() as viewer:
            return viewer.frames(count)


@contextlib.contextmanager
def serving(model, *flags, env=None, port=0, cache=None):
    """`cache` is the folder in which the server keeps the key of its addresses."""
    command = [BUILD / "rillet", "live", "-m", model, "--device=cpu", f"--port={port}", *flags]
    with tempfile.TemporaryDirectory() as folder:
        env = (env or dict(os.environ)) | {"RILLET_CACHE_DIR": str(cache or folder)}
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:
            try:
                yield Server(process)
            finally:
                process.kill()

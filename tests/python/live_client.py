"""A client of `rillet live`, as its page is."""

import contextlib
import http.client
import json
import re
import subprocess

from support import BUILD


class Server:
    def __init__(self, process):
        self.process = process
        found = next(found for line in process.stderr if (found := re.match(r"open http://127.0.0.1:(\d+)(/\w+)/$", line)))
        self.port, self.secret = int(found[1]), found[2]
        self.seen = 0

    def request(self, method, path, body=None, secret=None, **headers):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            path = (self.secret if secret is None else secret) + path
            connection.request(method, path, body, {"Content-Type": "application/json"} | headers)
            response = connection.getresponse()
            return response.status, response.read()

    def send(self, do, **fields):
        status, reply = self.request("POST", "/command", json.dumps({"do": do} | fields))
        assert status == 200, reply
        end = 4 + int.from_bytes(reply[:4], "little")
        return json.loads(reply[4:end]) | {"jpegs": reply[end:]}

    def refusal(self, do, **fields):
        status, reply = self.request("POST", "/command", json.dumps({"do": do} | fields))
        assert status == 409
        return reply.decode()

    def block(self):
        reply = self.send("block", seen=self.seen)
        self.seen = reply["block"]["number"]
        return reply


@contextlib.contextmanager
def serving(model, *flags, env=None):
    command = [BUILD / "rillet", "live", "-m", model, "--device=cpu", "--port=0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            yield Server(process)
        finally:
            process.kill()

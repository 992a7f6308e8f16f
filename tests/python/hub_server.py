"""A server that stands for the model hub."""

import hashlib
import json
import re
import subprocess
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from support import BUILD, write_checkpoint

COMMIT = "c0ffee" * 6 + "0000"
PULL_REQUEST_COMMIT = "decade" * 6 + "0000"


class Handler(BaseHTTPRequestHandler):
    """Like the hub, it serves small files itself, and sends a large file's reader on to another host."""

    def do_GET(self):
        hub, (_, *parts) = self.server, map(unquote, self.path.split("/"))
        if hub.moved_to:
            return self.answer(308, Location=hub.moved_to + self.path)
        if parts[0] == "store":
            return self.send_file("/".join(parts[1:3]), "/".join(parts[3:]), ETag='"of-the-store"')
        name = "/".join(parts[2:4] if parts[0] == "api" else parts[:2])
        if name not in hub.repositories or self.headers["Authorization"] != hub.authorization:
            return self.answer(401)
        if parts[0] == "api":
            return self.send_listing(name, "/".join(parts[5:]) if len(parts) == 6 else None)
        file = "/".join(parts[4:])
        content = hub.repositories[name][file]
        if self.command == "HEAD" and self.fails(f"HEAD {file}"):
            return None
        if file.endswith((".json", ".txt", ".yaml")):
            return self.send_file(name, file, ETag=f'"{hashlib.sha1(b"blob %d%c%b" % (len(content), 0, content)).hexdigest()}"')
        store = f"http://localhost:{hub.server_port}/store/{name}/{self.path.split('/', 5)[5]}"
        blob = {"X-Linked-Etag": f'"{hashlib.sha256(content).hexdigest()}"', "X-Linked-Size": len(content)}
        return self.answer(302, Location=store, **blob)

    do_HEAD = do_GET

    def fails(self, subject, content=b""):
        """Acts out the subject's next fault: a status; or a connection that is dropped or stalls, after a part of any content."""
        fault = (self.server.faults.get(subject) or [None]).pop(0)
        if isinstance(fault, int):
            self.answer(fault, **{"Retry-After": 0})
        elif fault and content:
            self.answer(206 if self.headers["Range"] else 200, content[:1000], **{"Content-Length": len(content)})
        if fault == "stall":
            self.rfile.read()
        return fault is not None

    def send_listing(self, name, revision):
        commit = {"main": COMMIT, "refs/pr/1": PULL_REQUEST_COMMIT}.get(revision)
        listing = {"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in self.server.repositories[name]]}
        if not self.fails("listing"):
            self.answer(200 if commit else 404, json.dumps(listing).encode())

    def send_file(self, name, file, **headers):
        wanted = self.server.takes_ranges and re.match(r"bytes=(\d+)-", self.headers.get("Range", ""))
        start = int(wanted[1]) if wanted else 0
        content = self.server.repositories[name][file][start:]
        if self.command == "GET":
            self.server.sent.append((file, start, self.headers["Authorization"]))
        if self.command == "HEAD" or not self.fails(file, content):
            self.answer(206 if wanted else 200, self.server.spoil(file, content), **headers)

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.repositories, self.sent, self.authorization = folder, {}, [], None
        self.spoil = lambda file, content: content
        self.faults, self.moved_to, self.takes_ranges = {}, None, True

    def publish(self, name, checkpoint):
        folder = write_checkpoint(checkpoint, self.folder / "local" / name)
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        self.repositories[name] = files | {"assets/teaser.mp4": b"?", "optimizer.pt": b"?", "a note #1.txt": b"!"}
        return folder

    def handle_error(self, *_):
        """A client may hang up at any time."""

    def move_text_encoder(self, name, other):
        """From a FloodDiffusion release to the top of a repository of its own."""
        files = self.repositories[name]
        self.repositories[other] = {file.split("/", 2)[2]: files.pop(file) for file in list(files) if file.startswith("deps/")}

    def variables(self):
        return {"HF_HOME": self.folder / "home", "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}"}

    def rillet(self, *arguments, **variables):
        return subprocess.run(
            [BUILD / "rillet", *arguments], env=self.variables() | variables, cwd=self.folder, capture_output=True
        )

    def output(self, *arguments, **variables):
        result = self.rillet(*arguments, **variables)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def refusal(self, *arguments, **variables):
        result = self.rillet(*arguments, **variables)
        assert result.returncode == 1
        return result.stderr.decode()

    def files_sent(self):
        return {file for file, _, _ in self.sent}

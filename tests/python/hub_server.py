"""A server that stands for the model hub."""

import hashlib
import json
import subprocess
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from support import BUILD, write_checkpoint

COMMIT = "c0ffee" * 6 + "0000"


class Handler(BaseHTTPRequestHandler):
    """Like the hub, it sends a file's reader on to another host."""

    def do_GET(self):
        hub, (_, *parts) = self.server, unquote(self.path).split("/")
        if parts[0] == "store":
            return self.send_file("/".join(parts[1:3]), "/".join(parts[3:]))
        name = "/".join(parts[2:4] if parts[0] == "api" else parts[:2])
        if name not in hub.repositories or self.headers["Authorization"] != hub.authorization:
            return self.answer(401)
        if parts[0] == "api":
            listing = {"sha": COMMIT, "siblings": [{"rfilename": file} for file in hub.repositories[name]]}
            return self.answer(200, json.dumps(listing).encode())
        content = hub.repositories[name]["/".join(parts[4:])]
        store = f"http://localhost:{hub.server_port}/store/{name}/{self.path.split('/', 5)[5]}"
        blob = {"X-Linked-Etag": f'"{hashlib.sha256(content).hexdigest()}"', "X-Linked-Size": len(content)}
        self.answer(302, Location=store, **blob)

    do_HEAD = do_GET

    def send_file(self, name, file):
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.sent.append((file, start, self.headers["Authorization"]))
        content = self.server.repositories[name][file][start:]
        self.answer(206 if start else 200, self.server.spoil(file, content), **{"Content-Length": len(content)})

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.repositories, self.sent, self.authorization = folder, {}, [], None
        self.spoil = lambda file, content: content

    def publish(self, name, checkpoint):
        folder = write_checkpoint(checkpoint, self.folder / "local" / name)
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        self.repositories[name] = files | {"assets/teaser.mp4": b"?", "optimizer.pt": b"?", "a note #1.txt": b"!"}
        return folder

    def move_text_encoder(self, name, other):
        """From a FloodDiffusion release to the top of a repository of its own."""
        files = self.repositories[name]
        self.repositories[other] = {file.split("/", 2)[2]: files.pop(file) for file in list(files) if file.startswith("deps/")}

    def variables(self):
        return {"HF_HOME": self.folder / "home", "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}"}

    def rillet(self, *arguments, **variables):
        return subprocess.run(
            [BUILD / "rillet", *arguments], env=variables | self.variables(), cwd=self.folder, capture_output=True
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

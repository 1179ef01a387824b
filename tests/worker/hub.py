"""A stand-in for the Hugging Face Hub on loopback, with the routes and the refusals that a download meets."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34
MEMBER, STRANGER = "hf_member", "hf_stranger"  # The tokens that it knows. Only the first has access to gated files.
HELD_AFTER_BYTES = 11 * 2**20  # The Hub's library writes 10 MiB at a time.
_ROUTE = re.compile(r"/(api/models/)?(?P<name>[^/]+/[^/]+)(?:/(?P<verb>resolve|revision|tree)/[^/]+/?(?P<file>.*))?")


class Hub(ThreadingHTTPServer):
    """Serves one folder as `lab/open`, as `lab/gated`, and as `lab/gated-weights`, whose other files are open."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {file.name: file.read_bytes() for file in Path(folder).iterdir()}
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.flows = threading.Event()  # While it is clear, a large file stops in the middle.
        self.flows.set()
        self.lists_commits = True  # Some mirrors list the files of a branch, but not those of its commit.

    @contextlib.contextmanager
    def running(self, shell):
        """The shell's commands use this Hub, with an empty cache and no token."""
        shell.env = {name: value for name, value in shell.env.items() if not name.startswith(("HF_", "HUGGING"))}
        shell.env |= {"HF_ENDPOINT": self.url, "HF_HOME": str(shell.folder / "hf"), "HF_HUB_DOWNLOAD_TIMEOUT": "300"}
        thread = threading.Thread(target=self.serve_forever, args=[0.05])
        thread.start()
        try:
            yield self
        finally:
            self.flows.set()
            self.shutdown()
            thread.join()
            self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        route, files = _ROUTE.fullmatch(unquote(urlsplit(self.path).path)), self.server.files
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        is_known = token in (MEMBER, STRANGER)
        if not route or route["name"] not in ("lab/open", "lab/gated", "lab/gated-weights"):
            return self._refuse(404 if is_known else 401, "RepoNotFound")
        if route["verb"] == "tree" and COMMIT in self.path and not self.server.lists_commits:
            return self._send(b"{}", 404)
        if route["verb"] == "tree":
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": _digest(data)} for name, data in files.items()
            ]
            return self._send(json.dumps(entries).encode())
        if route["verb"] != "resolve":
            about = {"id": route["name"], "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            return self._send(json.dumps(about).encode())
        is_gated = {"lab/gated": True, "lab/gated-weights": route["file"].endswith(".safetensors")}.get(route["name"])
        if is_gated and token != MEMBER:
            return self._refuse(403 if is_known else 401, "GatedRepo")
        if route["file"] not in files:
            return self._refuse(404, "EntryNotFound")
        return self._send(files[route["file"]])

    do_HEAD = do_GET

    def _refuse(self, status, code):
        self._send(b"{}", status, {"X-Error-Code": code})

    def _send(self, data, status=200, headers={}):  # noqa: B006
        self.send_response(status)
        usual = {"Content-Length": len(data), "ETag": f'"{_digest(data)}"', "X-Repo-Commit": COMMIT}
        for name, value in (usual | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):
                self.wfile.write(data[:HELD_AFTER_BYTES])
                if len(data) > HELD_AFTER_BYTES:
                    self.server.flows.wait()
                    self.wfile.write(data[HELD_AFTER_BYTES:])

    def log_message(self, *_):
        pass


def _digest(data):
    return hashlib.sha1(data).hexdigest()

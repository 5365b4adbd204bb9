"""A Hugging Face hub on loopback, for the real client to talk to."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)


HANG_UP = Reply(0)


@dataclass
class Request:
    method: str
    path: str

    @property
    def file(self):
        """The name in the repository, if it asks for a file."""
        return self.path.split("/", 5)[5] if "/resolve/" in self.path else None


def etag_of(name, content):
    """Weights are in Git LFS, and the other files are Git's own blobs."""
    if name.endswith((".safetensors", ".gguf")):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


class MockHub:
    """A mirror lacks the tree route, lists no sizes, and gives a bare 404 for an absent file."""

    def __init__(self):
        self.url = None
        self.is_mirror = False
        self.etag_of = etag_of
        self.revisions = {}  # (model, branch or commit) -> (commit, files)
        self.gated = set()
        self.failure = None  # Request -> Reply, or None to answer it as usual
        self.requests = []

    def publish(self, model, files, branch="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.revisions[model, branch] = self.revisions[model, commit] = (commit, files)
        return commit

    def downloads(self):
        return sorted(each.file for each in self.requests if each.file and each.method == "GET")

    def answer(self, request):
        self.requests.append(request)
        if self.failure and (reply := self.failure(request)):
            return reply
        api = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?", request.path)
        match = api or re.fullmatch(r"/([^/]+/[^/]+)/(resolve)/([^/]+)/.+", request.path)
        if not match or (self.is_mirror and match[2] == "tree"):
            return Reply(404)
        model, route, revision = match[1], match[2], match[3] or "main"
        if (model, "main") not in self.revisions:
            return Reply(401, headers={"X-Error-Code": "RepoNotFound"})
        if (model, revision) not in self.revisions:
            return Reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        commit, files = self.revisions[model, revision]
        if route == "resolve":
            if model in self.gated:
                return Reply(401, headers={"X-Error-Code": "GatedRepo"})
            return self._file(request.file, commit, files)
        entries = [
            {"type": "file", "rfilename": name, "path": name, "oid": etag_of(name, content)}
            | ({} if self.is_mirror else {"size": len(content)})
            for name, content in files.items()
        ]
        listing = entries if route == "tree" else {"id": model, "sha": commit, "siblings": entries}
        return Reply(200, json.dumps(listing).encode())

    def _file(self, name, commit, files):
        if name in files:
            headers = {"X-Repo-Commit": commit, "ETag": self.etag_of(name, files[name])}
            return Reply(200, files[name], headers)
        headers = {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"}
        return Reply(404, headers={} if self.is_mirror else headers)


@contextmanager
def serving(hub):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            reply = hub.answer(Request(self.command, unquote(urlsplit(self.path).path)))
            if reply is HANG_UP:
                return
            self.send_response(reply.status)
            for header in ({"Content-Length": len(reply.body)} | reply.headers).items():
                self.send_header(*header)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(reply.body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()

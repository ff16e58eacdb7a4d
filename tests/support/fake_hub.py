"""A Hugging Face hub on loopback, which answers what huggingface_hub asks of the real one."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest


class Hub(ThreadingHTTPServer):
    """`before` is called with each request's method and path, and may wait or raise."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.heads, self.requests = {}, {}, []
        self.before = lambda method, path: None
        self.closing = threading.Event()

    def push(self, name, folder):
        """Make the folder's files the repository's newest commit, and return that."""
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        commit = self.heads[name] = hashlib.sha1(repr(len(self.commits)).encode()).hexdigest()
        self.commits[name, commit] = files
        return commit

    def stall(self, *_):
        self.closing.wait()

    def handle_error(self, request, client_address):
        pass


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append((self.command, path))
        hub.before(self.command, path)
        pattern = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|resolve|tree)/([^/]+)/?(.*))?"
        name, verb, revision, file = re.fullmatch(pattern, path).groups()
        if name not in hub.heads:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        commit = hub.heads[name] if revision in (None, "main") else revision
        if (files := hub.commits.get((name, commit))) is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if verb == "tree":
            entries = [
                {"type": "file", "path": each, "size": len(data), "oid": etag(data)}
                for each, data in files.items()
            ]
            return self.answer(200, {}, json.dumps(entries).encode())
        if verb != "resolve":
            info = {"id": name, "sha": commit, "siblings": [{"rfilename": each} for each in files]}
            return self.answer(200, {}, json.dumps(info).encode())
        if file not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": etag(files[file])}, files[file])

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def etag(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def fake_hub(cache):
    """This process and its children use the hub, and a cache in that folder."""
    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        patch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
        patch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
        patch.setenv("HF_ENDPOINT", hub.url)
        patch.setenv("HF_HUB_CACHE", str(cache))
        try:
            yield hub
        finally:
            hub.closing.set()
            for thread in threading.enumerate():  # one that outlived us would ask the real hub
                if thread.name == "core-download":
                    thread.join()
            hub.shutdown()

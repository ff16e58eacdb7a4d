"""An OpenAI-compatible server that says what a test tells it to."""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DONE = b"data: [DONE]\n\n"


@dataclass
class Refusal:
    status: int
    body: object


def refusal(status, message):
    return Refusal(status, {"error": {"message": message}})


def delta(finish_reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish_reason}]}


def count_tokens(body):
    """A word is a token, and a message has three more."""
    if "prompt" in body:
        return len(body["prompt"].split())
    return sum(3 + len(message["content"].split()) for message in body["messages"])


def say(body, *texts, finish_reason="stop", tokens=None):
    for text in texts:
        yield {"choices": [{"text": text}]} if "prompt" in body else delta(content=text)
    yield delta(finish_reason)
    usage = {"prompt_tokens": count_tokens(body), "completion_tokens": tokens or len(texts)}
    yield {"choices": [], "usage": usage}
    yield DONE


def fill(body):
    return say(body, *[" x"] * body["max_tokens"], finish_reason="length")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(self.server.listing)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.server.last = self
        with suppress(ConnectionError):
            self._send(self.server.script(body))

    def _send(self, reply):
        whole = isinstance(reply, Refusal)
        self.send_response(reply.status if whole else 200)
        self.send_header("Content-Type", "application/json" if whole else "text/event-stream")
        self.end_headers()
        for event in [json.dumps(reply.body).encode()] if whole else reply:
            raw = isinstance(event, bytes)
            self.wfile.write(event if raw else f"data: {json.dumps(event)}\n\n".encode())

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 512


@contextmanager
def scripted(script, context=None, tls=None):
    """The script gets a request's body, and returns a `Refusal` or yields events."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.script, server.bodies = script, []
        server.listing = Refusal(200, {"data": [{"id": "mock", "max_model_len": context}]})
        server.url = f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

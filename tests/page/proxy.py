"""A reverse proxy that serves one server under several path prefixes."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


@contextmanager
def proxy(url, prefixes):
    """Yields its own address. It removes the prefix, and has nothing at any other path."""

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            prefix, _, path = self.path[1:].partition("/")
            if prefix not in prefixes:
                self.send_error(404)
                return
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = self.headers.items()
            reply = client.request(self.command, f"/{path}", headers=headers, content=body)
            self.send_response_only(reply.status_code)
            self.send_header("Content-Type", reply.headers["Content-Type"])
            self.end_headers()
            self.wfile.write(reply.content)

        do_GET = do_POST = forward

    client = httpx.Client(base_url=url, timeout=120)
    with client, ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()

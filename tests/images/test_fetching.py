"""Remote images. Every URL here names one of two servers that these tests start on loopback."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from core.errors import StartupError
from core.settings import EngineSettings
from tests.images.pictures import as_file, noise, said, url_part

PICTURE = noise()
FILE = as_file(PICTURE)
MAX_BYTES = 5000


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        route, _, argument = self.path[1:].partition("?")
        if route == "stall":
            self.server.closing.wait()
            return
        self.send_response({"redirect": 302, "loop": 307, "missing": 404}.get(route, 200))
        headers = {
            "redirect": {"Location": argument},
            "loop": {"Location": "/loop"},
            "announced": {"Content-Length": MAX_BYTES + 1},
            "cut": {"Content-Length": len(FILE) + 1},
        }
        for name, value in headers.get(route, {}).items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write({"page": b"<html>", "unannounced": FILE * 9}.get(route, FILE))

    def log_message(self, *_):
        pass


@contextmanager
def picture_host(address):
    with ThreadingHTTPServer((address, 0), Handler) as server:
        server.asked, server.closing = [], threading.Event()
        server.url = f"http://{address}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


@pytest.fixture
def allowed():
    with picture_host("127.0.0.1") as server:
        yield server


@pytest.fixture
def other():
    with picture_host("127.0.0.2") as server:
        yield server


@pytest.fixture
def server(front_end):
    return front_end(allowed_media_domains="127.0.0.1", max_image_bytes=MAX_BYTES)


def ask(server, *parts):
    body = {"messages": [said(*parts)], "max_tokens": 1}
    return server.http.post("/v1/chat/completions", json=body)


def refusal(server, *urls):
    response = ask(server, *map(url_part, urls))
    assert response.status_code == 400
    return response.json()["error"]["message"]


def test_by_default_nothing_is_fetched(front_end, allowed):
    assert "127.0.0.1, which is not among --allowed-media-domains" in refusal(
        front_end(), f"{allowed.url}/a"
    )
    assert not allowed.asked


def test_an_allowed_host_gives_what_a_data_url_does_and_is_asked_once(server, allowed):
    ask(server, PICTURE, PICTURE, PICTURE).raise_for_status()
    expected, paths = server.llm.request.images, ["/a", "/a", "/redirect?/b"]
    ask(server, *(url_part(allowed.url + path) for path in paths)).raise_for_status()
    assert server.llm.request.images == expected
    assert sorted(allowed.asked) == ["/a", "/b", "/redirect?/b"]


def test_responses_and_messages_take_urls_too(server, allowed):
    image = {"type": "input_image", "image_url": f"{allowed.url}/a"}
    server.gpt.responses.create(model="mock", input=[{"role": "user", "content": [image]}])
    first, image = server.llm.request, {"type": "url", "url": f"{allowed.url}/b"}
    messages = [{"role": "user", "content": [{"type": "image", "source": image}]}]
    server.claude.messages.create(model="mock", messages=messages, max_tokens=1)
    assert (len(first.images), allowed.asked) == (1, ["/a", "/b"])
    assert server.llm.request.images == first.images


def test_another_host_is_never_asked(server, allowed, other):
    problem = "the host 127.0.0.2, which is not among --allowed-media-domains"
    assert f"Image 2 is at {problem}" in refusal(server, f"{allowed.url}/a", f"{other.url}/a")
    assert f"is at {problem}" in refusal(server, other.url.replace("//", "//127.0.0.1@"))
    assert not allowed.asked
    for target in (other.url, other.url.removeprefix("http:")):
        urls = (f"{allowed.url}/a", f"{allowed.url}/redirect?{target}/a")
        assert f"Image 2 is redirected to {problem}" in refusal(server, *urls)
    assert not other.asked


def test_a_redirect_to_another_allowed_host_is_followed(front_end, allowed, other):
    server = front_end(allowed_media_domains="127.0.0.1,127.0.0.2")
    ask(server, url_part(f"{allowed.url}/redirect?{other.url}/a")).raise_for_status()
    assert other.asked == ["/a"]


def test_no_file_is_read(server, allowed, tmp_path):
    (path := tmp_path / "picture.png").write_bytes(FILE)
    for url in (str(path), path.as_uri(), f"{allowed.url}/redirect?{path.as_uri()}"):
        assert "a URL that is not http or https" in refusal(server, url)


@pytest.mark.parametrize(
    ("route", "problem"),
    [
        ("missing", "could not be fetched (status 404)"),
        ("cut", "could not be fetched (ClientPayloadError)"),
        ("page", "is in none of the formats"),
        ("loop", "is redirected more than 5 times"),
        ("announced", "has more bytes than --max-image-bytes, 5000"),
        ("unannounced", "has more bytes than --max-image-bytes, 5000"),
    ],
)
def test_a_download_that_fails(server, allowed, route, problem):
    assert f"Image 2 {problem}" in refusal(server, f"{allowed.url}/a", f"{allowed.url}/{route}")


def test_a_requests_downloads_have_a_limit_together(server, allowed):
    urls = (f"{allowed.url}/a?{number}" for number in range(12))
    assert "downloads over 8 times --max-image-bytes" in refusal(server, *urls)


def test_a_host_that_stalls_is_given_up(server, allowed, monkeypatch, caplog):
    stall = f"{allowed.url}/stall"
    assert "Image 2 could not be fetched" in refusal(server, stall, f"{allowed.url}/missing")
    monkeypatch.setattr("core.frontend.images.sources.FETCH_SECONDS", 0.1)
    assert "Image 1 did not arrive in 0.1 seconds" in refusal(server, stall)
    assert not [record for record in caplog.records if record.name == "asyncio"]


def test_hosts_are_whole_names_in_any_spelling():
    given = ["Images.Example., bücher.example", "[::1]"]
    hosts = EngineSettings.create(allowed_media_domains=given).allowed_media_domains
    assert hosts == ["images.example", "xn--bcher-kva.example", "::1"]
    for wrong in ("*.example", "https://images.example", "images.example:80"):
        with pytest.raises(StartupError, match="whole host names"):
            EngineSettings.create(allowed_media_domains=[wrong])

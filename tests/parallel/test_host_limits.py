"""One real server, under the usual limit of 1,024 open files, with JSON logs and a collector."""

import asyncio
import json
import os
import resource
import signal
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import aiohttp
import grpc
import httpx
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from core_api.startup import raise_file_limit
from tests.support.processes import CORE, descendants, serve, wait_for

SHORT = {"prompt": [5, 6], "max_tokens": 3, "ignore_eos": True}
HALF_A_BODY = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{"


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    spans = []

    def Export(self, request, context):
        for resource_spans in request.resource_spans:
            self.spans += [span for scope in resource_spans.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


@pytest.fixture(scope="module")
def server(tiny_llama, tmp_path_factory):
    collector = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Collector(), collector)
    port = collector.add_insecure_port("127.0.0.1:0")
    collector.start()
    flags = f"""--skip-tokenizer-init --max-num-seqs=64 --max-queued-tokens=3000 --max-body-bytes=1M
        --max-response-logprobs=100 --request-read-timeout=3
        --log-format=json --otlp-traces-endpoint=grpc://127.0.0.1:{port}"""
    limited = ["sh", "-c", 'ulimit -Sn 256 && ulimit -Hn 1024 && exec "$@"', "sh", *CORE]
    variables = os.environ | {"OTEL_BSP_SCHEDULE_DELAY": "50"}
    folder = tmp_path_factory.mktemp("limited")
    with serve(folder, tiny_llama, *flags.split(), command=limited, env=variables) as running:
        yield running
    collector.stop(None)


def connect(server, data=b""):
    url = httpx.URL(server.url)
    connection = socket.create_connection((url.host, url.port), timeout=60)
    connection.sendall(data)
    return connection


def post(server, body, **options):
    return httpx.post(f"{server.url}/v1/completions", json=body, timeout=120, **options)


def logged(server, request_id):
    def find():
        entries = map(json.loads, server.log.read_text().split("\n")[:-1])
        return next((each for each in entries if each.get("request_id") == request_id), None)

    return wait_for(find, 30)


@contextmanager
def stopped_engine(server):
    os.kill(engine := server.engine, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(engine, signal.SIGCONT)


def test_requests_have_ids_and_a_line_of_json_in_the_log_with_no_prompt(server):
    given = post(server, SHORT | {"user": "a secret"}, headers={"x-request-id": 'mine"1'})
    assert given.headers["x-request-id"] == given.headers["request-id"] == 'mine"1'
    expected = {"status": 200, "path": "/v1/completions", "prompt_tokens": 2, "output_tokens": 3}
    assert logged(server, 'mine"1').items() >= (expected | {"finished": True}).items()

    refused = post(server, SHORT | {"model": "a secret"}, headers={"x-request-id": "not usable"})
    assert (made := refused.headers["request-id"]).startswith("req_")
    assert logged(server, made).items() >= {"status": 404, "error": "model_not_found"}.items()
    forged = httpx.get(f"{server.url}/a%0Ab?key=secret").headers["request-id"]
    assert logged(server, forged)["message"].startswith("GET /a\\nb 404 ")
    assert "secret" not in server.log.read_text()


def test_a_requests_span_joins_the_trace_of_its_client(server):
    trace, parent = "ab" * 16, "cd" * 8
    reply = post(server, SHORT, headers={"traceparent": f"00-{trace}-{parent}-01"})
    (span,) = wait_for(lambda: [s for s in Collector.spans if s.trace_id.hex() == trace], 60)
    values = {each.key: each.value for each in span.attributes}
    assert (span.name, span.parent_span_id.hex()) == ("llm_request", parent)
    assert values["gen_ai.request.id"].string_value == reply.headers["x-request-id"]
    assert values["gen_ai.usage.completion_tokens"].int_value == 3
    first, whole = (values[f"gen_ai.latency.{name}"] for name in ("time_to_first_token", "e2e"))
    assert 0 < first.double_value < whole.double_value


def test_queued_tokens_have_a_limit_that_counts_a_prompt_once(server):
    many = SHORT | {"prompt": [[5] * 200] * 10, "n": 8, "stream": True}
    with httpx.Client(base_url=server.url, timeout=120) as client:
        with stopped_engine(server):
            waiting = client.send(
                client.build_request("POST", "/v1/completions", json=many), stream=True
            )
            refused = post(server, many)
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert "2000 prompt tokens wait, and --max-queued-tokens is 3000" in refused.text
        assert waiting.read().count(b'"finish_reason":"length"') == 80
    assert post(server, many | {"n": 1, "prompt": [[5] * 200] * 15}).is_success
    assert "Send fewer" in post(server, many | {"prompt": [[5] * 200] * 16}).text


def test_logprobs_that_must_be_held_have_a_limit(server):
    many = SHORT | {"logprobs": 5, "max_tokens": 30}
    assert "Stream it" in post(server, many).text
    assert post(server, many | {"stream": True}).text.count('"finish_reason":"length"') == 1
    assert "120 prompt logprobs" in post(server, many | {"prompt": [5] * 20, "echo": True}).text


def test_silent_slow_and_endless_requests_are_cut_off(server):
    silent, half_head = connect(server), connect(server, b"POST /v1/completions HTTP/1.1\r\nHo")
    half_body = connect(server, HALF_A_BODY)
    with silent, half_head, half_body, connect(server, b"GET /version HTTP/1.1\r\n") as endless:
        with pytest.raises(ConnectionError):  # noqa: PT012
            for _ in range(10_000):
                endless.sendall(b"a: " + b"b" * 10_000 + b"\r\n")
        assert silent.recv(1) == half_head.recv(1) == b""
        assert half_body.makefile("rb").read().startswith(b"HTTP/1.1 408")


async def test_the_bodies_of_open_requests_have_a_limit_together(server):
    body = json.dumps(SHORT | {"stream": True}).ljust(999_000)
    async with aiohttp.ClientSession(
        server.url, headers={"content-type": "application/json"}
    ) as http:
        with stopped_engine(server):
            held = [await http.post("/v1/completions", data=body) for _ in range(33)]
            with connect(server, HALF_A_BODY.replace(b"99", b"999000") + b" " * 900_000) as late:
                assert late.recv(12) == b"HTTP/1.1 429"
            small = await http.post("/v1/completions", json=SHORT | {"stream": True})
        assert all([b"[DONE]" in await each.read() for each in [*held, small]])


async def test_past_the_file_limit_every_request_is_answered_and_probes_and_restarts_work(server):
    raise_file_limit()
    limits = Path(f"/proc/{server.process.pid}/limits").read_text()
    assert " ".join(limits.split()).count("Max open files 1024 1024") == 1
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 1500
    os.kill(engine := server.engine, signal.SIGSTOP)
    async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as http:
        # In waves, or this one process would leave connections silent for as long as they may be.
        post, replies = partial(http.post, "/v1/completions", json=SHORT | {"stream": True}), []
        for _ in range(13):
            replies += await asyncio.gather(*(post() for _ in range(100)))
        statuses = Counter(each.status for each in replies)
        assert (statuses.keys(), 750 < statuses[200] < 1000) == ({200, 503}, True)
        silent = [connect(server) for _ in range(50)]  # more than the room that is kept for probes
        assert (await http.get("/health")).status == 200
        os.kill(engine, signal.SIGKILL)
        for reply in replies:
            expected = '"finish_reason":"length"' if reply.status == 200 else "ulimit -n"
            assert expected in await reply.text()
    for connection in silent:
        connection.close()


def test_sigterm_to_every_process_drains_and_a_half_sent_body_does_not_hold_it(server):
    """This is last, since it ends the server."""
    restarts, engine = server.log.read_text().count("Restarting"), server.engine
    os.kill(engine, signal.SIGSTOP)
    request = SHORT | {"stream": True}
    with httpx.stream("POST", f"{server.url}/v1/completions", json=request, timeout=60) as reply:
        with connect(server, HALF_A_BODY.replace(b"99", b"999000") + b" " * 500_000) as slow:
            httpx.get(f"{server.url}/version")  # by its answer, the slow request has been seen
            for pid in [server.process.pid, *descendants(server.process.pid), server.process.pid]:
                os.kill(pid, signal.SIGTERM)
            assert slow.recv(12) == b"HTTP/1.1 503"
        os.kill(engine, signal.SIGCONT)
        assert b'"finish_reason":"length"' in reply.read()
    assert server.process.wait(60) == 0
    log = [json.loads(line) for line in server.log.read_text().splitlines()]
    assert sum("Restarting" in each["message"] for each in log) == restarts
    assert not any("traceback" in each for each in log)

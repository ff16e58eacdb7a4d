"""Keys, limits and metrics, on a live server."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import httpx
import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

import core
from core_api.body import check_body
from core_api.errors import ApiError
from core_api.settings import ServeSettings
from tests.api.actor import KEY, ORIGIN
from tests.support.processes import is_idle, wait_for

ENDLESS = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True, "stream": True}


def scrape(http):
    families = text_string_to_metric_families(http.get("/metrics").text)
    values = {}
    for sample in (sample for family in families for sample in family.samples):
        labels = [v for k, v in sample.labels.items() if k not in ("model_name", "engine")]
        values[" ".join([sample.name.removeprefix("vllm:"), *labels])] = sample.value
    return values


def is_empty(http):
    now = scrape(http)
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    return not any(now[name] for name in gauges)


@contextmanager
def unread(server, body):
    """A request whose answer nobody reads, until the caller does."""
    text = json.dumps(body)
    head = f"Authorization: Bearer {KEY}\r\nContent-Type: application/json\r\nConnection: close"
    url = httpx.URL(server.url)
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        connection.connect((url.host, url.port))
        request = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(text)}\r\n"
        connection.sendall(f"{request}{head}\r\n\r\n{text}".encode())
        yield connection


def test_the_key_guards_every_route_but_the_probes(actor, http):
    routes = http.get("/openapi.json").json()["paths"]
    routes |= {"/openapi.json": ["get"], "/nowhere": ["get"], "/health/": ["get"]}
    assert len(routes) > 14
    wrong = [{}, {"Authorization": f"Bearer {KEY}x"}, {"Authorization": KEY}, {"x-api-key": ""}]
    with httpx.Client(base_url=actor.url) as stranger:
        for path, methods in routes.items():
            for method, headers in ((m, h) for m in methods for h in wrong):
                status = stranger.request(method, path, headers=headers).status_code
                assert status == (200 if path in ("/health", "/ready") else 401), path
        for headers in ({"Authorization": "bearer second"}, {"x-api-key": KEY}):
            assert stranger.get("/version", headers=headers).json() == {"version": core.__version__}
    assert KEY not in actor.log.read_text()


def test_cors_is_off_unless_asked_for(actor, server):
    def allowed(url, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        reply = httpx.options(f"{url}/v1/completions", headers=headers)
        return reply.headers.get("Access-Control-Allow-Origin")

    assert allowed(actor.url, ORIGIN) == ORIGIN
    assert allowed(actor.url, "https://other.example") is allowed(server.url, ORIGIN) is None


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (lambda: {"prompt": "a" * 9_000_000}, 413, "--max-body-bytes"),
        (lambda: (b" " * 1_000_000 for _ in range(9)), 413, "--max-body-bytes"),
        (lambda: b"[" * 100_000, 400, "--max-json-depth"),
        (lambda: {"prompt": [1] * 100_001}, 413, "--max-json-values"),
        (lambda: {"prompt": "a", "tools": [{}] * 20_000}, 413, "--max-json-objects"),
        (lambda: {"prompt": ["a"] * 3, "n": 6}, 400, "--max-choices"),
        (lambda: {"prompt": "a", "stop": ["a"] * 257}, 400, "--max-stops"),
        (lambda: {"prompt": "a", "stop": "a" * 1025}, 400, "--max-stop-length"),
        (lambda: {"prompt": "a", "guided_choice": ["abc"] * 1000}, 400, "--max-schema-bytes"),
        (lambda: {"prompt": "a " * 3_000_000}, 400, "The prompt has 6000000 characters"),
        (lambda: '{"prompt": "a"}'.encode("utf-16"), 400, "not UTF-8"),
        (lambda: b'{"prompt": "a", "stop": "\\udc00"}', 400, "half a surrogate"),
    ],
)
def test_limits(http, body, status, message):
    content = json.dumps(made) if isinstance(made := body(), dict) else made
    reply = http.post("/v1/completions", content=content)
    assert (reply.status_code, message in reply.json()["error"]["message"]) == (status, True)


_TEXTS = st.text(st.sampled_from('[]{},"\\u🙂\ud83da'), max_size=6)
_VALUES = st.recursive(_TEXTS, lambda inner: st.lists(inner) | st.dictionaries(_TEXTS, inner))


@given(_VALUES, st.integers(1, 4))
def test_the_body_check_agrees_with_a_parser(value, limit):
    def depth(node):
        if isinstance(node, str):
            return 0
        return 1 + max(map(depth, node.values() if isinstance(node, dict) else node), default=0)

    limits, text = ServeSettings.model_construct(max_json_depth=limit), json.dumps(value)
    if "\ud83d" in json.dumps(json.loads(text), ensure_ascii=False) or depth(value) > limit:
        with pytest.raises(ApiError, match=r"surrogate|nests"):
            check_body(text.encode(), limits)
    else:
        check_body(text.encode(), limits)


def test_tokenize_takes_texts_beyond_the_context(http):
    reply = http.post("/tokenize", json={"prompt": "é" * 5000, "return_token_strs": True}).json()
    assert (reply["count"], reply["max_model_len"]) == (10_001, 8192)
    assert reply["token_strs"][:2] == ["<|begin|>", "bytes:\\xc3"]
    assert http.post("/tokenize", json={"prompt": "a" * 100_001}).status_code == 413
    assert http.post("/detokenize", json={"tokens": [-1]}).status_code == 400


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_is_aborted(server, stream):
    with httpx.Client(base_url=server.url) as http:
        before = scrape(http)["request_success_total abort"]
        with unread(server, ENDLESS | {"max_tokens": 4000, "n": 16, "stream": stream}):
            wait_for(lambda: scrape(http)["kv_cache_usage_perc"])
        wait_for(lambda: is_empty(http), seconds=20)  # left alone, it would run for minutes
        assert scrape(http)["request_success_total abort"] == before + 16
    assert "Traceback" not in server.log.read_text()


def test_a_full_queue_says_when_to_come_back(actor, http):
    wait_for(lambda: is_empty(http))
    before = scrape(http)
    with unread(actor, ENDLESS | {"n": 16, "stream": False}):
        wait_for(lambda: scrape(http)["num_requests_running"] == 4)
        during = scrape(http)
        assert (during["num_requests_waiting"], during["kv_cache_usage_perc"] > 0) == (12, True)
        share = during["core:cache_held_pages full"] / during["core:cache_pages full"]
        assert during["kv_cache_usage_perc"] == share
        refused = http.post("/v1/completions", json={"prompt": "a", "n": 5})
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert refused.json()["error"]["type"] == "rate_limit_error"
        assert http.post("/v1/completions", json={"prompt": "a", "priority": -1}).is_success
    wait_for(lambda: is_empty(http))  # the client hung up, and every page came back
    assert scrape(http)["num_preemptions_total"] > before["num_preemptions_total"]
    assert http.post("/v1/completions", json={"prompt": "a", "n": 16}).is_success


def test_a_reader_that_falls_behind_pauses_its_request_and_loses_nothing(actor, http):
    body = ENDLESS | {"n": 4, "max_tokens": 3500, "logprobs": 20, "return_token_ids": True}
    before = scrape(http)["generation_tokens_total"]

    def generated():
        return scrape(http)["generation_tokens_total"] - before

    with unread(actor, body) as connection:
        wait_for(lambda: generated() and is_idle(actor.engine))
        assert generated() < 14_000
        assert scrape(http)["kv_cache_usage_perc"] == 0
        stream = connection.makefile("rb").read()
    tokens = re.findall(rb'"token_ids":\[([^]]*)\]', stream)
    assert sum(len(each.split(b",")) for each in tokens) == generated() == 14_000
    assert stream.count(b'"finish_reason":"length"') == 4


def test_metrics_count_what_clients_saw(http):
    wait_for(lambda: is_empty(http))
    before, text = scrape(http), "words that fill a page or two " * 2
    body = {"prompt": f"{text}<|tell|>", "temperature": 0}
    usages = [http.post("/v1/completions", json=body).json()["usage"] for _ in range(2)]
    assert http.post("/v1/completions", json={"prompt": text, "n": 0}).status_code == 400
    after = scrape(http)
    prompted = sum(usage["prompt_tokens"] for usage in usages)
    expected = {
        "prompt_tokens_total": prompted,
        "prefix_cache_queries_total": prompted,
        "prefix_cache_hits_total": usages[1]["prompt_tokens_details"]["cached_tokens"],
        "generation_tokens_total": 6,
        "request_success_total stop": 2,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 4,
        "request_queue_time_seconds_count": 2,
        "e2e_request_latency_seconds_bucket +Inf": 2,
        "request_generation_tokens_bucket 2.0": 0,
        "request_generation_tokens_bucket 5.0": 2,
        "core:http_responses_total 400": 1,
        "core:engine_restarts_total": 0,
        "spec_decode_num_draft_tokens_total": 0,
    }
    assert {name: after[name] - before.get(name, 0) for name in expected} == expected
    assert (expected["prefix_cache_hits_total"], after["core:kernel_fallbacks"]) == (48, 0)
    spans = ("request_queue_time", "time_to_first_token", "e2e_request_latency")
    queued, first, whole = (after[f"{s}_seconds_sum"] - before[f"{s}_seconds_sum"] for s in spans)
    assert 0 < queued < first < whole


def test_probes_and_streams_go_on_through_a_long_prefill(server):
    body = {"prompt": list(range(100, 800)), "max_tokens": 1}
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(httpx.post, f"{server.url}/v1/completions", json=body, timeout=300)
        while not wait([reply], timeout=0.02).done:
            assert all(httpx.get(f"{server.url}/{p}").is_success for p in ("health", "ready"))
    assert reply.result().is_success


@pytest.mark.parametrize("examples", [2, pytest.param(300, marks=pytest.mark.full)])
def test_no_route_fails_on_generated_requests(actor, http, examples):
    schema = schemathesis.openapi.from_dict(http.get("/openapi.json").json())
    statuses = set()

    def attempt(case, mend):
        body = case.body
        if mend and isinstance(body, dict):  # or hardly any would get past the first checks
            body = body | {"model": "actor", "n": 1, "max_tokens": 20, "max_output_tokens": 20}
            body |= {"max_completion_tokens": 20}
        content = json.dumps(body, default=repr) if case.method == "POST" else None
        reply = http.request(case.method, case.formatted_path, content=content)
        assert reply.status_code < 500, content
        statuses.add(reply.status_code)

    for operation in (result.ok() for result in schema.get_all_operations()):
        posts = operation.method == "post"
        for mode in (
            schemathesis.GenerationMode if posts else [schemathesis.GenerationMode.POSITIVE]
        ):
            cases = given(operation.as_strategy(generation_mode=mode), st.booleans())
            settings(max_examples=examples)(cases(lambda case, mend: attempt(case, mend)))()
    assert {200, 400} <= statuses
    assert "Traceback" not in actor.log.read_text()


def test_the_log_has_the_phases_and_the_throughput_and_no_prompt(actor, http):
    """This is last, so that the first throughput line is usually there already."""
    assert http.post("/v1/completions", json={"prompt": "a secret<|tell|>"}).is_success
    assert http.post("/v1/completions", json={"prompt": "a secret", "n": 0}).status_code == 400
    log = wait_for(lambda: "Tokens a second" in (text := actor.log.read_text()) and text)
    assert all(phase in log for phase in ("tokenizer: ", "Kernels: ", "Weights: ", "Warm-up: "))
    assert "secret" not in log

"""`python -m tests.transfer.router_scene FOLDER VICTIM FLAGS…` runs a prefiller and a decoder
behind the real vllm-router, kills the prefiller in mid-transfer, and prints what it saw as JSON. It
is a program so that it can run in a network namespace of its own.

The VICTIM is the prefiller's whole `server`; or its `engine`, which then restarts; or `nobody`, and
then the engine only hangs until the decoder has given up on it.
"""

import http.client
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import psutil

from tests.support.processes import serve, wait_for
from tests.transfer.pairs import decoder_config, free_port, prefiller_config

CLIENT = httpx.Client(timeout=240, trust_env=False, headers={"Connection": "close"})
IN_FLIGHT = 4
SAMPLED = {"temperature": 0.8, "seed": 7, "max_tokens": 8}


def text(topic):
    return f"Notes on {topic}. " + " ".join(f"Line {n} is about {topic}." for n in range(20))


def chat(topic):
    messages = [{"role": "user", "content": text(topic)}]
    return "chat/completions", SAMPLED | {"messages": messages, "logprobs": True, "top_logprobs": 2}


def streamed(route, body):
    return route, body | {"stream": True}


REQUESTS = [
    chat("rivers"),
    streamed(*chat("owls")),
    ("completions", SAMPLED | {"prompt": text("maps"), "logprobs": 2, "n": 2}),
    ("completions", SAMPLED | {"prompt": [text("salt"), text("iron")], "logprobs": 2}),
    ("messages", {"messages": chat("bees")[1]["messages"], "max_tokens": 8, "temperature": 0}),
    ("responses", {"input": text("wind"), "max_output_tokens": 8, "temperature": 0}),
]
UNUSUAL_REQUESTS = [
    ("completions", SAMPLED | {"prompt": "Less than a page", "min_tokens": 4}),
    ("completions", SAMPLED | {"prompt": text("tin"), "structured_outputs": {"regex": "[0-9]+"}}),
    ("completions", {"prompt": text("fog"), "logprobs": 1, "echo": True, "max_tokens": 0}),
    ("completions", SAMPLED | {"prompt": text("ice"), "logprobs": 1, "prompt_logprobs": 1}),
]


def parse(text):
    """Logprobs are float32. The router rewrites JSON, and may change their seventeenth digit."""
    return json.loads(text, parse_float=lambda number: float(np.float32(number)))


def ask(url, route, body, **more):
    """Return all of an answer that must repeat: its text, and its logprobs if it has any."""
    reply = CLIENT.post(f"{url}/v1/{route}", json=body | {"model": "m"} | more)
    assert reply.status_code == 200, reply.text
    if body.get("stream"):
        chunks = [parse(each) for each in re.findall(r"^data: (\{.*)", reply.text, re.M)]
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        scores = [each for c in choices for each in (c["logprobs"] or {}).get("content", ())]
        return ["".join(c["delta"].get("content", "") for c in choices), scores]
    answer = parse(reply.text)
    return (
        answer.get("choices") or answer.get("content") or [o["content"] for o in answer["output"]]
    )


def metric(server, name):
    page = CLIENT.get(f"{server.url}/metrics").text
    return sum(map(float, re.findall(rf"^{name}\{{.*\}} (\S+)$", page, re.M)))


def family(pid):
    return [root := psutil.Process(pid), *root.children(recursive=True)]


@contextmanager
def router(folder, prefiller, decoder):
    port = free_port()
    flags = f"""--vllm-pd-disaggregation --prefill {prefiller.url} --decode {decoder.url}
        --host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()}
        --worker-startup-check-interval 1 --disable-retries"""
    command = [sys.executable, "-m", "vllm_router.launch_router", *flags.split()]
    with (log := folder / "router.log").open("w") as sink:
        process = subprocess.Popen(command, stdout=sink, stderr=sink)

    def answers():
        assert process.poll() is None, log.read_text()
        with suppress(httpx.TransportError):
            return CLIENT.get(f"http://127.0.0.1:{port}/health").is_success

    try:
        wait_for(answers)
        yield f"http://127.0.0.1:{port}", process.pid
    finally:
        process.kill()
        process.wait()


@contextmanager
def occupied(decoder):
    """Keep the decoder's one row busy, so that other requests claim their leases and then wait."""
    body = {"prompt": "a", "n": 128, "max_tokens": 400, "ignore_eos": True, "priority": -1}
    with closing(http.client.HTTPConnection(decoder.url.removeprefix("http://"))) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        wait_for(lambda: metric(decoder, "vllm:num_requests_running"))
        yield


def kill_in_mid_transfer(url, prefiller, decoder, port, victim):
    """Freeze the prefiller's engine, and kill it once a read lies unanswered in its socket."""
    engine, requests = psutil.Process(prefiller.engine), [chat(n) for n in range(IN_FLIGHT)]

    def sockets():
        return [each for each in engine.net_connections() if each.status == "ESTABLISHED"]

    def unread(ports):
        lines = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:])
        return sum(int(f[4].split(":")[1], 16) for f in lines if int(f[1][-4:], 16) in ports)

    with ThreadPoolExecutor(IN_FLIGHT) as threads:
        with occupied(decoder):
            answers = [threads.submit(ask, url, *request) for request in requests]
            wait_for(lambda: sum(each.laddr.port == port for each in sockets()) == IN_FLIGHT)
            wait_for(lambda: not unread({port}))
            transport = {each.laddr.port for each in sockets()} - {port}
            engine.suspend()
        try:
            wait_for(
                lambda: unread(transport) and not metric(decoder, "vllm:num_requests_running"), 60
            )
            reserved = metric(decoder, "core:cache_held_pages")
        finally:
            victims = {"server": family(prefiller.process.pid), "engine": [engine], "nobody": []}
            for process in victims[victim]:
                process.kill()
        answers = [answer.result() for answer in answers]
    if victim == "nobody":
        engine.resume()
    expected = [ask(decoder.url, *request, cache_salt="alone") for request in requests]
    return {"after the kill": [answers, expected], "pages reserved at the kill": reserved}


def play(stack, folder, victim, flags):
    port, servers = free_port(), []
    flags = [*flags, "--served-model-name=m", "--max-model-len=512"]
    for config, rows in ((prefiller_config(port), 4), (decoder_config(port), 1)):
        (own := folder / config["kv_role"]).mkdir()
        more = [f"--kv-transfer-config={json.dumps(config)}", f"--max-num-seqs={rows}"]
        servers.append(stack.enter_context(serve(own, *flags, *more)))
    prefiller, decoder = servers
    url, router_pid = stack.enter_context(router(folder, prefiller, decoder))

    seen, answers = {"tokens computed by the decoder": []}, []
    for request in REQUESTS:
        names = ("vllm:prompt_tokens_total", "vllm:prefix_cache_hits_total")
        before = [metric(decoder, name) for name in names]
        answers.append(ask(url, *request))
        prompt, cached = (metric(decoder, name) - n for name, n in zip(names, before, strict=True))
        seen["tokens computed by the decoder"].append([prompt - cached, prompt])
    # With a salt and no router, the decoder computes everything itself: it is one server.
    seen["answers"] = [answers, [ask(decoder.url, *each, cache_salt="alone") for each in REQUESTS]]
    if victim == "engine":  # in a slow case, since a grammar starts more processes
        seen["unusual answers"] = [
            [ask(url, *each) for each in UNUSUAL_REQUESTS],
            [ask(decoder.url, *each, cache_salt="alone") for each in UNUSUAL_REQUESTS],
        ]
    wait_for(lambda: not metric(prefiller, "core:cache_held_pages"), 20)
    seen["leases expired"] = metric(prefiller, "core:connector_transfer_expired_leases_total")
    seen["failures before"] = metric(decoder, "core:connector_transfer_failures_total")
    processes = [*family(router_pid), *(p for each in servers for p in family(each.process.pid))]
    ends = [
        end for p in processes for c in p.net_connections() for end in (c.laddr, c.raddr) if end
    ]
    seen["addresses"] = sorted({end.ip for end in ends})

    seen |= kill_in_mid_transfer(url, prefiller, decoder, port, victim)
    seen["failures after"] = metric(decoder, "core:connector_transfer_failures_total")
    if victim != "server":
        before = metric(decoder, "core:connector_transfer_received_bytes_total")
        seen["after its return"] = [
            ask(url, *chat("snow")),
            ask(decoder.url, *chat("snow"), cache_salt="alone"),
        ]
        wait_for(
            lambda: metric(decoder, "core:connector_transfer_received_bytes_total") > before, 20
        )
        wait_for(lambda: not metric(prefiller, "core:cache_held_pages"), 20)
    wait_for(lambda: not metric(decoder, "core:cache_held_pages"), 20)
    seen["decoder restarts"] = metric(decoder, "core:engine_restarts_total")
    return seen


if __name__ == "__main__":
    with ExitStack() as stack:
        print(json.dumps(play(stack, Path(sys.argv[1]), sys.argv[2], sys.argv[3:])))

"""Runs `core serve` on a seeded model, and talks to it over loopback."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from typing import Any

import torch

from core.cli.selftest import checkpoints
from core.cli.selftest.accuracy import Answer, Oracle
from core.cli.selftest.messages import Case, Outcome
from core.cli.selftest.serving import engine_settings, logged_faults
from core.cli.selftest.session import Session, as_variables
from core.errors import CoreError
from core.ipc.process import describe_exit, kill_on_exit

_HOST = "127.0.0.1"
_PATTERN = "[a-c]{3}"


def check_http(session: Session, case: Case) -> Outcome:
    """A batch of completions against transformers, and a streamed chat that follows a grammar."""
    if "serve" not in session.registry.commands:
        return Outcome("no plugin provides `core serve`", "skip")
    if skip := checkpoints.unavailable(session, case):
        return skip
    oracle = Oracle(session, case)
    prompts = oracle.prompts(oracle.request_counts[1])
    with _server(session, case) as port:
        difference, fault = oracle.compare(_complete(port, prompts, oracle.new_tokens))
        reply = _chat(port)
    faults = [fault] if fault else []
    if not re.fullmatch(_PATTERN, reply):
        faults.append(f"the streamed chat gave {reply!r}, which is not {_PATTERN}")
    faults += logged_faults(session)
    summary = (
        f"{oracle.measure} difference {difference:.2g} (bound {oracle.bound:g}) over "
        f"{len(prompts)} completions, and a streamed chat"
    )
    figures = {"measure": oracle.measure, "bound": oracle.bound, "difference": difference}
    return Outcome("\n".join([summary, *faults]), "fail" if faults else "pass", figures)


@contextmanager
def _server(session: Session, case: Case) -> Iterator[int]:
    """Gives the port once the server is healthy. The case's timeout bounds the wait."""
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    settings = engine_settings(session, case) | {"host": _HOST, "port": port}
    command = [sys.executable, "-P", "-m", "core", "serve", str(checkpoints.served(session, case))]
    process = subprocess.Popen(command, env=os.environ | as_variables(settings))
    kill = kill_on_exit([process.pid])
    try:
        while process.poll() is None:
            with suppress(ConnectionError):
                _request(port, "/health")
                break
            time.sleep(0.1)
        else:
            raise CoreError(
                f"`core serve` {describe_exit(process.returncode)} before it was ready."
            )
        yield port
    finally:
        kill()
        process.wait()


def _request(port: int, path: str, body: dict[str, Any] | None = None) -> str:
    with closing(HTTPConnection(_HOST, port)) as connection:
        headers = {"Content-Type": "application/json"}
        method, payload = ("POST", json.dumps(body)) if body else ("GET", None)
        connection.request(method, path, payload, headers)
        response = connection.getresponse()
        text = response.read().decode()
    if response.status != 200:
        raise CoreError(f"{path} answered {response.status}: {text[:500]}")
    return text


def _complete(port: int, prompts: list[list[int]], new_tokens: int) -> list[Answer]:
    request = {"prompt": prompts, "max_tokens": new_tokens, "seed": 0, "ignore_eos": True}
    request |= {"echo": True, "logprobs": 0, "return_token_ids": True}
    choices = json.loads(_request(port, "/v1/completions", request))["choices"]
    return [
        Answer(prompt, choice["token_ids"], torch.tensor(choice["logprobs"]["token_logprobs"][1:]))
        for prompt, choice in zip(prompts, choices, strict=True)
    ]


def _chat(port: int) -> str:
    request = {
        "messages": [{"role": "user", "content": "Hi"}],
        "structured_outputs": {"regex": _PATTERN},
        "max_tokens": 8,
        "stream": True,
    }
    events = re.findall(r"^data: (\{.*)", _request(port, "/v1/chat/completions", request), re.M)
    choices = (choice for event in events for choice in json.loads(event).get("choices", ()))
    return "".join(choice["delta"].get("content") or "" for choice in choices)

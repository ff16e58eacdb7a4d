import os
import signal
import socket
from pathlib import Path

import httpx
import pytest

from tests.support.processes import children, is_gone, run_core, serve, wait_for


def test_a_taken_port_fails_before_anything_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run_core("serve", "/no/such/model", "--port", taken.getsockname()[1])
    assert result.returncode == 1
    assert "Address already in use. Change --host or --port" in result.stderr


def test_a_missing_platform_names_its_wheel():
    result = run_core("serve", "--platform", "npu", "--port=0")
    assert result.returncode == 1
    assert "core-llm-npu" in result.stderr


@pytest.mark.parametrize(
    ("how", "ready"), [(signal.SIGTERM, True), (signal.SIGKILL, True), (signal.SIGKILL, False)]
)
def test_the_engine_ends_with_the_server(tiny_llama, tmp_path, how, ready):
    with serve(tmp_path, tiny_llama, "--skip-tokenizer-init", wait=ready) as server:
        (engine,) = wait_for(lambda: children(server.process.pid))
        assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()
        if ready:
            httpx.get(f"{server.url}/health").raise_for_status()
        server.process.send_signal(how)
        assert server.process.wait(30) == (0 if how == signal.SIGTERM else -how)
        wait_for(lambda: is_gone(engine), seconds=20)
        assert "Traceback" not in server.log.read_text()


def test_with_no_restarts_left_clients_are_told_and_the_server_ends(tiny_llama, tmp_path):
    body = {"prompt": [5], "max_tokens": 500, "n": 200, "ignore_eos": True, "stream": True}
    with serve(
        tmp_path, tiny_llama, "--skip-tokenizer-init", "--max-num-seqs=2", "--max-restarts=0"
    ) as server:
        with httpx.stream("POST", f"{server.url}/v1/completions", json=body) as reply:
            lines = reply.iter_lines()
            next(lines)
            os.kill(server.engine, signal.SIGKILL)
            assert "killed by SIGKILL" in "".join(lines)
        assert server.process.wait(30) == 1
        assert "core serve: The engine stopped" in server.log.read_text()


def test_requests_that_outlast_a_stop_get_an_error(tiny_llama, tmp_path):
    body = {"prompt": [5], "max_tokens": 500, "n": 200, "ignore_eos": True, "stream": True}
    with serve(tmp_path, tiny_llama, "--skip-tokenizer-init", "--max-num-seqs=1") as server:
        with httpx.stream("POST", f"{server.url}/v1/completions", json=body) as reply:
            lines = reply.iter_lines()
            next(lines)
            server.process.send_signal(signal.SIGINT)
            wait_for(lambda: "Giving 1 requests" in server.log.read_text())
            server.process.send_signal(signal.SIGINT)
            *_, error, done = filter(None, lines)
        assert ("server_error" in error, done) == (True, "data: [DONE]")
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log.read_text()

import os
import signal
import socket
import ssl
import subprocess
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


def test_a_stop_lets_open_requests_finish_and_takes_no_more_over_tls(tiny_llama, tmp_path):
    make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test"
    address = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*make.split(), *address], cwd=tmp_path, check=True, capture_output=True)
    flags = ["--ssl-certfile=cert.pem", "--ssl-keyfile=key.pem", "--shutdown-timeout=200"]
    body = {"prompt": [5], "max_tokens": 300, "ignore_eos": True, "stream": True}
    trust = ssl.create_default_context(cafile=tmp_path / "cert.pem")
    with (
        serve(tmp_path, tiny_llama, "--skip-tokenizer-init", *flags) as server,
        httpx.Client(base_url=server.url, verify=trust, timeout=60) as client,
    ):
        assert server.url.startswith("https://")
        os.kill(server.engine, signal.SIGSTOP)  # so that the request is surely open at the signal
        with client.stream("POST", "/v1/completions", json=body) as reply:
            server.process.terminate()
            wait_for(lambda: client.get("/ready").status_code == 503)
            assert client.get("/health").is_success
            late = client.post("/v1/completions", json=body)
            assert (late.status_code, late.headers["Retry-After"]) == (503, "1")
            os.kill(server.engine, signal.SIGCONT)
            assert b'"finish_reason":"length"' in reply.read()
        assert server.process.wait(30) == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ssl-certfile", __file__], "Cannot set up TLS"),
        (["--ssl-keyfile", __file__], "Add --ssl-certfile"),
        (["--api-key", ""], "not empty"),
    ],
)
def test_a_guard_that_would_not_hold_stops_the_start(flags, message):
    result = run_core("serve", "/no/such/model", "--port=0", *flags)
    assert (result.returncode, message in result.stderr) == (1, True)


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

"""How `core serve` starts and stops. A test that ends its server needs one of its own."""

import os
import signal
import socket
import ssl
import subprocess
from pathlib import Path

import httpx
import pytest

from tests.support.processes import children, is_gone, serve, wait_for

ENDLESS = {"prompt": [5], "max_tokens": 500, "n": 200, "ignore_eos": True, "stream": True}


def test_a_taken_port_fails_before_anything_loads(run_command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, log = run_command("serve", "/no/such/model", "--port", taken.getsockname()[1])
    assert status == 1
    assert "Address already in use. Change --host or --port" in log


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--platform", "npu"], "core-llm-npu"),
        (["--ssl-certfile", __file__], "Cannot set up TLS"),
        (["--ssl-keyfile", __file__], "Add --ssl-certfile"),
        (["--api-key", ""], "not empty"),
    ],
)
def test_a_setting_that_cannot_work_stops_the_start(run_command, flags, message):
    status, log = run_command("serve", "/no/such/model", "--port=0", *flags)
    assert (status, message in log) == (1, True)


@pytest.mark.parametrize(
    ("how", "ready"),
    [
        pytest.param(signal.SIGTERM, True, marks=pytest.mark.full),
        (signal.SIGKILL, False),
        pytest.param(signal.SIGKILL, True, marks=pytest.mark.full),
    ],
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
    with serve(
        tmp_path, tiny_llama, "--skip-tokenizer-init", "--max-num-seqs=2", "--max-restarts=0"
    ) as server:
        with httpx.stream("POST", f"{server.url}/v1/completions", json=ENDLESS) as reply:
            lines = reply.iter_lines()
            next(lines)
            os.kill(server.engine, signal.SIGKILL)
            assert "killed by SIGKILL" in "".join(lines)
        assert server.process.wait(30) == 1
        assert "core serve: The engine stopped" in server.log.read_text()


def test_over_tls_one_signal_drains_and_a_second_ends_the_rest_with_an_error(tiny_llama, tmp_path):
    make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test"
    address = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*make.split(), *address], cwd=tmp_path, check=True, capture_output=True)
    flags = ["--ssl-certfile=cert.pem", "--ssl-keyfile=key.pem", "--shutdown-timeout=200"]
    short = ENDLESS | {"n": 1, "max_tokens": 20, "priority": -1}
    trust = ssl.create_default_context(cafile=tmp_path / "cert.pem")
    with (
        serve(tmp_path, tiny_llama, "--skip-tokenizer-init", "--max-num-seqs=1", *flags) as server,
        httpx.Client(base_url=server.url, verify=trust, timeout=60) as client,
    ):
        assert server.url.startswith("https://")
        assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()
        engine = server.engine
        os.kill(engine, signal.SIGSTOP)  # so that both requests are still open at the signal
        with (
            client.stream("POST", "/v1/completions", json=short) as finishing,
            client.stream("POST", "/v1/completions", json=ENDLESS) as outlasting,
        ):
            server.process.terminate()
            wait_for(lambda: "requests 200 s to end" in server.log.read_text())
            assert (client.get("/ready").status_code, client.get("/health").status_code) == (
                503,
                200,
            )
            late = client.post("/v1/completions", json=short)
            assert (late.status_code, late.headers["Retry-After"]) == (503, "1")
            os.kill(engine, signal.SIGCONT)
            assert b'"finish_reason":"length"' in finishing.read()

            server.process.send_signal(signal.SIGINT)
            *_, error, done = filter(None, outlasting.iter_lines())
        assert ("server_error" in error, done) == (True, "data: [DONE]")
        assert server.process.wait(30) == 0
        wait_for(lambda: is_gone(engine), seconds=20)
        assert "Traceback" not in server.log.read_text()

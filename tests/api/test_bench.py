"""`core bench serve` and `core bench throughput`."""

import itertools
import json
import shutil
import signal
import socket
import ssl
import statistics
import subprocess
import sys
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from core.cli import main
from core.errors import StartupError
from core_api.clients.bench.load_generator import LoadPoint, RequestTrace, arrivals
from core_api.clients.bench.prompt_file import read_prompts
from core_api.clients.bench.settings import ServeBenchSettings
from core_api.clients.bench.summary import summarize
from core_api.clients.connection import events
from tests.api.scripted import DONE, Refusal, count_tokens, delta, fill, refusal, say, scripted
from tests.support.processes import CORE, run_core, wait_for

SMALL = "--input-len 20 --output-len 3"


@pytest.fixture
def bench(capsys, tmp_path, monkeypatch):
    """Returns the points, or the error if one is expected."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def run(target, flags=SMALL, command="serve", status=0):
        found = main(["bench", command, str(target), "--json", *flags.split()])
        out, err = capsys.readouterr()
        assert found == status, err
        return err if status else [json.loads(line) for line in out.splitlines()]

    return run


@pytest.fixture
def mock():
    with scripted(fill, context=2000) as server:
        yield server


@pytest.mark.parametrize("backend", ["openai", pytest.param("openai-chat", marks=pytest.mark.full)])
def test_a_real_server_counts_the_lengths_asked_for_and_finds_no_prompt_cached(
    bench, server, backend
):
    flags = f"--backend {backend} --input-len 40 --output-len 3 --num-prompts 2 --num-warmups 0"
    for point in bench(server.url, f"{flags} --max-concurrency 1 2"):
        assert (point["model_id"], point["completed"], point["failed"]) == ("smol", 2, 0)
        assert (point["total_input_tokens"], point["total_output_tokens"]) == (80, 6)
        assert point["total_cached_tokens"] == (0 if backend == "openai" else 32)  # the template
        assert 0 < point["median_ttft_ms"] <= point["median_e2el_ms"] <= 1000 * point["duration"]


def test_figures_follow_their_definitions():
    traces = [
        RequestTrace(
            5, 0, 0, [0.1, 0.2, 0.5], 0.5, input_tokens=10, cached_tokens=4, output_tokens=5
        ),
        RequestTrace(5, 0, 1, [1.3], 1.3, input_tokens=20, output_tokens=1),
        RequestTrace(5, 0, 1, [1.9], 2, failure="lost"),
    ]
    settings = ServeBenchSettings.create(goodput="ttft:200,tpot:101", metric_percentiles="75,99.9")
    result = summarize(traces, LoadPoint(rate=3, concurrency=1), settings)
    expected = {
        "duration": 2,
        "completed": 2,
        "failed": 1,
        "total_cached_tokens": 4,
        "request_throughput": 1,
        "output_throughput": 3,
        "total_token_throughput": 18,
        "mean_ttft_ms": 200,
        "p75_ttft_ms": 250,
        "std_ttft_ms": 100,
        "p99.9_e2el_ms": 499.8,
        "mean_tpot_ms": 100,
        "median_itl_ms": 200,
        "request_goodput": 0.5,
    }
    assert {name: result[name] for name in expected} == pytest.approx(expected)
    short, chunked, late = result["notes"]
    assert "1 answers were shorter" in short
    assert "1.5 tokens" in chunked
    assert "--max-concurrency for up to 1.0 s" in late


@pytest.mark.parametrize("burstiness", [0.25, 1, 4])
def test_arrivals_have_the_rate_and_the_spread_asked_for(burstiness):
    gaps = [b - a for a, b in itertools.pairwise(arrivals(20_000, 8, burstiness, seed=0))]
    assert statistics.fmean(gaps) == pytest.approx(1 / 8)
    assert statistics.stdev(gaps) * 8 == pytest.approx(burstiness**-0.5, rel=0.05)


def test_the_first_token_is_neither_a_comment_nor_the_role_and_usage_counts_the_rest(bench):
    def script(body):
        yield b": keep-alive\n\n"
        yield delta(role="assistant", content="")
        time.sleep(0.05)
        yield delta(reasoning_content="Hm")
        yield from say(body, "a b c", tokens=7)

    with scripted(script) as server:
        (point,) = bench(server.url, f"{SMALL} --num-prompts 2 --endpoint /v1/chat/completions")
    assert server.last.path == "/v1/chat/completions"
    assert point["median_ttft_ms"] >= 50
    assert (point["total_input_tokens"], point["total_output_tokens"]) == (40, 14)


@given(st.lists(st.integers(0, 90)), st.sampled_from(["\n", "\r\n"]))
async def test_events_are_the_same_however_they_are_cut(cuts, newline):
    text = (
        ': hi\n\nevent: x\ndata: {"é":\ndata:1}\n\ndata:\n\n: data: no\nid: 3\ndata: 2\n\ndata: 3'
    )
    raw = text.replace("\n", newline).encode()

    async def pieces():
        for start, end in itertools.pairwise([0, *sorted(cuts), len(raw)]):
            yield raw[start:end]

    assert [json.loads(data) async for data in events(pieces())] == [{"é": 1}, 2]


def test_nothing_but_the_flag_limits_how_many_requests_are_open(bench):
    together, open_now, most = threading.Barrier(130, timeout=60), [], []

    def script(body):
        if body["max_tokens"] > 1:
            open_now.append(1)
            most.append(len(open_now))
            together.wait()
            open_now.pop()
        return fill(body)

    with scripted(script) as server:
        (point,) = bench(server.url, f"{SMALL} --num-prompts 130 --num-warmups 0")
        assert (point["completed"], max(most)) == (130, 130)
        together, most = threading.Barrier(3, timeout=60), []
        (point,) = bench(server.url, f"{SMALL} --max-concurrency 3 --num-warmups 0")
        assert (point["completed"], max(most)) == (30, 3)


def test_points_and_runs_share_their_lengths_and_no_prefix(bench, mock):
    flags = "--random-input-len 20 --random-output-len 10 --random-range-ratio 0.5"
    flags += " --random-prefix-len 6 --num-prompts 8 --num-warmups 0 --max-concurrency 1"
    batches = []
    for _ in range(2):
        points = bench(mock.url, f"{flags} --request-rate 500,inf")
        assert [point["request_rate"] for point in points] == [500, "inf"]
        batches += [mock.bodies[-16:-8], mock.bodies[-8:]]
    lengths = [[(count_tokens(body), body["max_tokens"]) for body in each] for each in batches]
    assert lengths == [lengths[0]] * 4
    assert len(set(lengths[0])) > 1
    assert all(16 <= prompt <= 36 and 5 <= output <= 15 for prompt, output in lengths[0])
    prefixes = [{tuple(body["prompt"].split()[:6]) for body in each} for each in batches]
    assert [*map(len, prefixes)] == [1] * 4
    assert len(set.union(*prefixes)) == 4
    assert len({body["prompt"] for body in mock.bodies}) == len(mock.bodies)


def test_a_files_prompts_go_in_order_behind_a_tag_that_changes_with_each_pass(
    bench, mock, tmp_path
):
    talk = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    records = [{"prompt": "One", "output_tokens": 2}, {"messages": talk}]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, records)))
    flags = "--dataset-path p.jsonl --num-warmups 0 --max-concurrency 1"
    assert 'line 2 has "messages"' in bench(mock.url, flags, status=1)
    bench(mock.url, f"{flags} --backend openai-chat --num-prompts 3")
    tags, texts = zip(*(b["messages"][0]["content"].split("\n") for b in mock.bodies), strict=True)
    assert texts == ("One", "Be brief.", "One")
    assert tags[0] == tags[1] != tags[2]
    assert [body["max_tokens"] for body in mock.bodies] == [2, 128, 2]
    assert mock.bodies[1]["messages"][1:] == talk[1:]
    assert "ignore_eos" not in mock.bodies[0]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("p.txt", "café\u2028au lait\n\n  two \n".encode()),
        ("p.txt", "café\u2028au lait\r\ntwo".encode("utf-16")),
        ("p.jsonl", '\ufeff{"prompt": "café\u2028au lait"}\r\n\r\n\ufeff"two"\r\n'.encode()),
        ("p.jsonl.txt", b'{"prompt": "caf\\u00e9\\u2028au lait", "id": 1}\n{"prompt": "two"}'),
        ("p.json", json.dumps([{"prompt": "café\u2028au lait"}, "two"], indent=2).encode()),
    ],
)
def test_a_prompts_file_is_read_as_people_save_it(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert [entry.prompt for entry in read_prompts(tmp_path / name)] == ["café\u2028au lait", "two"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("p.txt", b"\n \n", "has no prompts"),
        ("p.txt", b"caf\xe9", "not UTF-8"),
        ("p.txt", "two".encode("utf-16-le"), "not UTF-8"),
        ("p.csv", b"prompt\nhello", "is a table"),
        ("p.jsonl", b'{"prompt": "a"}\n\n{"prompt": "b"', "line 3: this is not valid JSON"),
        ("p.jsonl", b'{"text": "a"}', 'line 1 should have either "prompt" or .* It has text'),
        ("p.jsonl", b'{"prompt": [1, 2]}', "should be some text"),
        ("p.jsonl", b'{"messages": ["a"]}', "list of objects"),
        ("p.json", b'["a", {"prompt": "b", "output_tokens": 0}]', "item 2: .* above 0, not 0"),
    ],
)
def test_a_bad_prompts_file_is_refused_with_the_place(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(StartupError, match=message):
        read_prompts(tmp_path / name)


def test_failures_are_counted_by_cause_and_add_no_tokens(capsys, tmp_path):
    def stall():
        yield b": keep-alive\n\n"
        time.sleep(30)

    word = {"choices": [{"text": "x"}]}
    faults = [
        (refusal(429, "Queue\x1b[2J full"), "HTTP 429: Queue\\x1b[2J full"),
        ([word, {"error": {"message": "Engine died"}}, DONE], "ended in an error: Engine died"),
        ([word], "ended before the answer did"),
        ([word, delta("stop"), DONE], "reported no usage"),
        ([b"data: <html>\n\n"], "not OpenAI's"),
        (Refusal(200, word), "for other causes"),
        (stall(), "for other causes"),
    ]
    replies = iter([None, *(reply for reply, _ in faults), None])
    flags = f"{SMALL} --num-prompts 8 --num-warmups 0 --max-concurrency 1 --request-timeout 2"
    with scripted(lambda body: next(replies) or fill(body)) as server:
        assert not main(["bench", "serve", server.url, *flags.split(), f"--result-dir={tmp_path}"])
    report = capsys.readouterr().out
    assert "1 of 8 requests succeeded" in report
    assert [shown for _, shown in faults if shown not in report] == []
    point = json.loads(next(tmp_path.iterdir()).read_text())
    assert (point["failed"], point["total_output_tokens"]) == (7, 3)
    assert "not a stream" in [*point["failures"]][5]
    assert point["failures"]["The reply took more than 2 s."] == 1


def test_a_vllm_command_line_runs_and_its_fields_are_sent(bench, mock, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    flags = "--backend vllm --model /models/x --served-model-name x --tokenizer /models/x"
    flags += " --trust-remote-code --dataset-name random --random-input-len 9 --random-output-len 2"
    flags += " --num-prompts 2 --request-rate inf --max-concurrency 2 --ignore-eos --top-p 0.5"
    flags += " --percentile-metrics ttft,tpot,itl,e2el --metric-percentiles 25,99 --header x-a=b=c"
    flags += ' --save-result --result-dir new --result-filename r.json --extra-body {"top_p":null}'
    (point,) = bench(f"--port={mock.server_port}", f"{flags} --host 127.0.0.1 --temperature 0")
    assert json.loads((tmp_path / "new/r.json").read_text()) == point
    assert "secret" not in str(point)
    assert mock.bodies[-1] | {"prompt": ""} == {
        "model": "x",
        "prompt": "",
        "max_tokens": 2,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    assert (mock.last.path, mock.last.headers["x-a"]) == ("/v1/completions", "b=c")
    assert mock.last.headers["Authorization"] == "Bearer secret"


@pytest.mark.parametrize(
    ("base", "flags", "path"),
    [
        ("/v1/", "", "/v1/completions"),
        ("/v1", "--endpoint /v1/chat/completions", "/v1/chat/completions"),
        ("/team", "--backend openai-chat", "/team/v1/chat/completions"),
        ("/api/v3", "", "/api/v3/completions"),
        ("", "--endpoint /completions", "/completions"),
    ],
)
def test_a_url_may_be_written_with_or_without_its_version(bench, mock, base, flags, path):
    bench(mock.url.removeprefix("http://") + base, f"{SMALL} --num-prompts 1 {flags}")
    assert mock.last.path == path


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            "--input-len 1900 --random-range-ratio 0.1",
            "2090 tokens in and 141 out, but the context",
        ),
        ("--request-rate 0", "should be greater than 0"),
        ("--request-rate nan", "should be greater than 0"),
        ("--goodput fast", "as ttft:500"),
        ("--dataset-name custom", "needs --dataset-path"),
        ("--dataset-path p.txt", "Cannot read p.txt"),
        ("--dataset-path p.txt --input-len 4", "--input-len is for random prompts"),
        ("--input-len 4 --random-input-len 5", "differ"),
        ("--plot curve.doc", ".png, .svg or .pdf"),
        ("--result-filename .", "Cannot write ."),
        ("--api-key clé", "one line of ASCII"),
    ],
)
def test_a_mistake_is_refused_before_any_request(bench, mock, flags, message):
    assert message in bench(mock.url, flags, status=1)
    assert not mock.bodies


def test_a_server_that_cannot_be_measured_is_explained(bench, mock):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        error = bench(f"127.0.0.1:{unheard.getsockname()[1]}", status=1)
    assert "Connection refused. Start the server" in error
    assert "Leave out /chat/completions" in bench(f"{mock.url}/v1/chat/completions", status=1)
    mock.listing = refusal(401, "Bad key.")
    assert "HTTP 401: Bad key. (The key comes from --api-key" in bench(mock.url, status=1)
    assert bench(mock.url, f"{SMALL} --model named --num-prompts 1")[0]["completed"] == 1
    mock.script = lambda body: Refusal(404, {"detail": "No such model"})
    assert "failed. HTTP 404: No such model" in bench(mock.url, "--model named", status=1)


def test_a_sweep_that_fails_keeps_its_points_and_their_curve(bench, mock, tmp_path):
    mock.script = lambda body: fill(body) if len(mock.bodies) <= 6 else refusal(503, "Gone")
    flags = "--num-prompts 2 --max-concurrency 1 2 3 4 --result-filename r.jsonl --plot c.svg"
    assert "Every request failed. HTTP 503: Gone" in bench(mock.url, f"{SMALL} {flags}", status=1)
    points = map(json.loads, (tmp_path / "r.jsonl").read_text().splitlines())
    assert [point["completed"] for point in points] == [2, 2, 0]
    assert "mock: latency against throughput, by concurrency" in (tmp_path / "c.svg").read_text()


def test_a_missing_matplotlib_is_found_before_the_run(bench, mock, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in bench(mock.url, "--plot c.png", status=1)
    assert not mock.bodies


def test_the_client_imports_no_torch_and_the_settings_no_client(mock):
    script = f"""
import sys
import core_api.clients.bench.settings, core_api.clients.chat.settings
assert not {{"aiohttp", "matplotlib", "numpy"}} & sys.modules.keys()
from core.cli import main
assert main(["bench", "serve", "{mock.url}", "--num-prompts=1"]) == 0
assert main(["chat", "--url={mock.url}", "--max-tokens=1", "-q", "Hi"]) == 0
assert not {{"torch", "transformers", "matplotlib"}} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.full
def test_ctrl_c_keeps_the_finished_points(mock, tmp_path):
    flags = f"{SMALL} --num-prompts 2 --request-rate inf 0.001 --result-filename r --plot c.png"
    command = [*CORE, "bench", "serve", mock.url, *flags.split()]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        wait_for(lambda: len(mock.bodies) == 5)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 130
    assert json.loads((tmp_path / "r").read_text())["completed"] == 2
    assert (tmp_path / "c.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_a_self_signed_certificate_needs_a_flag(bench, mock):
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=mock -keyout key -out certificate"
    subprocess.run(make.split(), check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("certificate", "key")
    with scripted(fill, tls=tls) as server:
        assert "--insecure" in bench(server.url, status=1)
        assert bench(server.url, f"{SMALL} --insecure --num-prompts 1")[0]["completed"] == 1
    assert "use http://" in bench(mock.url.replace("http", "https"), status=1)


def test_throughput_generates_every_token_and_shares_only_the_prefix(bench, tiny_llama, tmp_path):
    flags = "--skip-tokenizer-init --input-len 40 --output-len 50 --num-prompts 3 --n 2"
    flags += " --random-prefix-len 32 --max-num-seqs 2 --output-json r.json"
    (result,) = bench(tiny_llama, flags, "throughput")
    assert result == json.loads((tmp_path / "r.json").read_text())
    counts = [result[f"total_{kind}_tokens"] for kind in ("input", "cached", "output", "num")]
    assert counts == [3 * 72, 2 * 32, 300, 516]
    assert result["tokens_per_second"] == pytest.approx(516 / result["elapsed_time"])


def test_throughput_refuses_what_the_context_cannot_hold(bench, tiny_llama, tmp_path):
    flags = "--skip-tokenizer-init --input-len 500 --output-len 13 --output-json r.json"
    error = bench(tiny_llama, flags, "throughput", status=1)
    assert "500 tokens in and 13 out, but the context holds 512" in error
    assert not (tmp_path / "r.json").exists()


@pytest.mark.full
def test_throughput_takes_a_small_batch_on_a_cpu(bench, tiny_llama):
    flags = f"--skip-tokenizer-init {SMALL} --platform cpu"
    assert bench(tiny_llama, flags, "throughput")[0]["num_requests"] == 32


@pytest.mark.full
def test_throughput_of_gpt2_at_random_and_from_a_file(bench, tmp_path):
    flags = ["--model=gpt2", "--input-len=256", "--output-len=256", "--num-prompts=2"]
    done = run_core("bench", "throughput", *flags)
    assert "512 tokens in (0 cached) and 512 out\nThroughput: " in done.stdout, done.stderr
    (tmp_path / "p.txt").write_text("Once upon a time\n" + "word " * 900)
    (result,) = bench("gpt2", "--dataset-path p.txt --output-len 2 --num-prompts 3", "throughput")
    assert (result["total_cached_tokens"], result["total_output_tokens"]) == (0, 6)
    assert "p.txt, line 2 needs 90" in bench("gpt2", "--dataset-path p.txt", "throughput", status=1)


@pytest.mark.full
def test_throughput_under_torchrun_reports_once(tiny_llama):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-port {port} -m core"
    flags = f"bench throughput {tiny_llama} --skip-tokenizer-init {SMALL} --num-prompts 2 --json"
    command = [sys.executable, *torchrun.split(), *flags.split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["total_output_tokens"] == 6

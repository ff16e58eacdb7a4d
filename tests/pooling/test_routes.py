"""The pooling routes of a real server, and `core run-batch`."""

import base64
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import numpy as np
import openai
import pytest

from core.cli import main
from tests.pooling.checkpoints import texts
from tests.pooling.test_models import CHAT_TEMPLATE, LONG, QUERY, TEXTS, assert_close
from tests.support.processes import serve, wait_for


@pytest.fixture(scope="module")
def server(embedder, tmp_path_factory):
    flags = ["--served-model-name", "bert", "--max-choices", "600", "--max-body-bytes", "1M"]
    flags += ["--server-dev-mode"]
    with serve(tmp_path_factory.mktemp("server"), embedder[0], *flags) as running:
        yield running


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.url, timeout=120) as client:
        yield client


def post(http, path, **body):
    return http.post(path, json=body).raise_for_status().json()


def test_the_openai_client_gets_embeddings(server, embedder):
    oracle, client = embedder[1], openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
    ids = oracle.tokenizer(TEXTS).input_ids
    answers = [
        client.embeddings.create(model="bert", input=TEXTS),  # which asks for base64
        client.embeddings.create(model="bert", input=TEXTS, encoding_format="float"),
        client.embeddings.create(model="bert", input=ids),
    ]
    for answer in answers:
        assert answer.data == answers[0].data
        assert [each.index for each in answer.data] == [*range(len(TEXTS))]
        assert answer.usage.prompt_tokens == answer.usage.total_tokens == sum(map(len, ids))
    assert_close([each.embedding for each in answers[0].data], oracle.encode(TEXTS))
    for single in (TEXTS[1], ids[1]):
        (data,) = client.embeddings.create(model="bert", input=single, dimensions=8).data
        assert len(data.embedding) == 8
    wait_for(lambda: f"prompt_tokens={len(ids[1])} " in server.log.read_text())


def test_vllms_options(http, embedder):
    options = {"encoding_format": "base64", "embed_dtype": "float16", "endianness": "big"}
    (data,) = post(http, "/v1/embeddings", input=LONG[1], truncate_prompt_tokens=-1, **options)[
        "data"
    ]
    vector = np.frombuffer(base64.b64decode(data["embedding"]), ">f2")
    assert_close(vector, embedder[1].encode(LONG[1]), 1e-3)
    (raw,) = post(http, "/v1/embeddings", input="the cat", normalize=False)["data"]
    tokens = embedder[1].encode("the cat", output_value="token_embeddings")
    assert_close(raw["embedding"], tokens.mean(0))


def test_an_embedding_model_scores_and_reranks_by_cosine(http, embedder):
    expected = embedder[1].encode(TEXTS) @ embedder[1].encode(QUERY)
    for first, second in (("queries", "documents"), ("text_1", "text_2"), ("data_1", "data_2")):
        data = post(http, "/score", **{first: QUERY, second: TEXTS})["data"]
        assert_close([each["score"] for each in data], expected)
    documents, best = [{"text": TEXTS[0]}, *TEXTS[1:]], np.argsort(-expected)[:3].tolist()
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        results = post(http, path, query=QUERY, documents=documents, top_n=3)["results"]
        assert [each["index"] for each in results] == best
        assert [each["document"]["text"] for each in results] == [TEXTS[i] for i in best]
        assert_close([each["relevance_score"] for each in results], expected[best])


CHAT = [{"role": "user", "content": "the"}]


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/v1/embeddings", {}, 400, "either input or messages"),
        ("/v1/embeddings", {"input": []}, 400, "input is empty"),
        ("/v1/embeddings", {"input": [[]]}, 400, "input is empty"),
        ("/v1/embeddings", {"input": ["a", 1]}, 400, "input should be a text"),
        ("/v1/embeddings", {"input": [-1]}, 400, "token id -1"),
        ("/v1/embeddings", {"input": ["a"] * 601}, 400, "--max-choices"),
        ("/v1/embeddings", {"input": ["a", LONG[0]]}, 400, "truncate_prompt_tokens"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, 400, "dimensions"),
        ("/v1/embeddings", {"input": "a", "priority": 2**63}, 400, "priority"),
        ("/v1/embeddings", {"input": "a", "model": "other"}, 404, "not served here"),
        ("/v1/embeddings", {"messages": CHAT}, 400, "no chat template"),
        ("/classify", {"input": "a"}, 400, "has no labels"),
        ("/score", {"text_1": "a"}, 400, "documents is required"),
        ("/score", {"queries": ["a", "a"], "items": "a"}, 400, "2 queries and 1 documents"),
        ("/rerank", {"query": "a", "documents": []}, 400, "at least one text"),
        ("/rerank", {"query": LONG[1], "documents": ["a"] * 600}, 400, "--max-body-bytes"),
        ("/v1/completions", {"prompt": "a"}, 400, "Use /v1/embeddings"),
        ("/v1/chat/completions", {"messages": CHAT}, 400, "Use /v1/embeddings"),
    ],
)
def test_a_bad_request_is_told_why(http, path, body, status, message):
    answer = http.post(path, json=body)
    assert answer.status_code == status
    assert message in answer.json()["error"]["message"]


def metric(http, name):
    lines = http.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))


def test_the_metrics_count_prompt_tokens(http):
    before = metric(http, "prompt_tokens_total")
    usage = post(http, "/v1/embeddings", input=TEXTS)["usage"]
    assert metric(http, "prompt_tokens_total") - before == usage["prompt_tokens"]


@contextmanager
def held_up(server, http, inputs):
    """A request that waits in a stopped engine, as a future of its response."""
    with ThreadPoolExecutor() as threads:
        os.kill(engine := server.engine, signal.SIGSTOP)
        try:
            answer = threads.submit(http.post, "/v1/embeddings", json={"input": inputs})
            wait_for(lambda: metric(http, "num_requests_waiting") == len(inputs), 30)
            yield answer, threads
        finally:
            with suppress(ProcessLookupError):
                os.kill(engine, signal.SIGCONT)


def test_a_request_that_sleep_aborts_may_be_sent_again(server, http):
    before = post(http, "/v1/embeddings", input=TEXTS)["data"]
    with held_up(server, http, TEXTS) as (answer, threads):
        asleep = threads.submit(http.post, "/sleep?level=0")
        assert answer.result().status_code == 503
        assert "retry-after" in answer.result().headers
    asleep.result().raise_for_status()
    http.post("/wake_up").raise_for_status()
    assert post(http, "/v1/embeddings", input=TEXTS)["data"] == before


@pytest.mark.full
def test_requests_outlive_the_engine(server, http):
    inputs = texts(*[90] * 600)
    before = post(http, "/v1/embeddings", input=inputs)["data"]
    with held_up(server, http, inputs) as (answer, _):
        os.kill(server.engine, signal.SIGKILL)
        assert answer.result().json()["data"] == before


def test_a_batch_scores_reranks_and_classifies(cross_encoder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("core_api.batch.command.exit_on_sigterm", lambda status: None)
    folder, oracle = cross_encoder
    bodies = {
        "/v1/score": {"queries": QUERY, "documents": TEXTS},
        "/v1/rerank": {"query": QUERY, "documents": TEXTS, "return_documents": False},
        "/classify": {"input": TEXTS[2]},
        "/v1/embeddings": {"input": TEXTS},
    }
    lines = [json.dumps({"custom_id": url, "url": url, "body": b}) for url, b in bodies.items()]
    (tmp_path / "in").write_text("\n".join(lines))
    assert main(["run-batch", folder, "-i", f"{tmp_path}/in", "-o", f"{tmp_path}/out"]) == 0
    assert "3 answered, 1 failed" in capsys.readouterr().err
    results = map(json.loads, (tmp_path / "out").read_text().splitlines())
    score, rerank, classify, embed = (each["response"]["body"] for each in results)

    expected = oracle.predict([(QUERY, text) for text in TEXTS])
    assert_close([each["score"] for each in score["data"]], expected)
    assert [each["index"] for each in rerank["results"]] == np.argsort(-expected).tolist()
    assert "document" not in rerank["results"][0]
    logits = oracle.model(**oracle.tokenizer(TEXTS[2], return_tensors="pt")).logits
    assert_close(classify["data"][0]["probs"], logits[0].sigmoid().tolist())
    assert (classify["data"][0]["label"], classify["data"][0]["num_classes"]) == ("LABEL_0", 1)
    assert "--convert embed" in embed["error"]["message"]


@pytest.mark.full
def test_a_conversation_is_embedded_as_its_template_writes_it(decoder, tmp_path):
    (folder, oracle), chat = decoder, [{"role": "user", "content": "Why the cat"}]
    (template := tmp_path / "template.jinja").write_text(CHAT_TEMPLATE)
    with serve(tmp_path, folder, "--chat-template", str(template), "--dtype", "float32") as server:
        answer = httpx.post(f"{server.url}/v1/embeddings", json={"messages": chat}, timeout=120)
    expected = oracle.encode("<|im_start|>user\nWhy the cat<|im_end|>")
    assert_close(answer.json()["data"][0]["embedding"], expected)

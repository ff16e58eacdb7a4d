"""Adapters over HTTP, and in ranks that are other processes."""

import asyncio
import json
import os
import shutil
import signal

import anthropic
import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from core import AsyncLLM, LoRARequest, SamplingParams
from tests.api.mock_engine import mock_server, write_checkpoint
from tests.lora.adapters import (
    DENSE,
    EXPERTS,
    LIMIT,
    MLA,
    assert_matches_peft,
    no_adapter,
    write_adapter,
)
from tests.parallel.test_equivalence import ranks
from tests.rollouts.test_serving import kill_a_rank
from tests.support.checkpoints import random_tokens, write_family
from tests.support.oracle import expected_logprobs, tiny
from tests.support.processes import serve, wait_for

FULL = pytest.mark.full
PROMPT = random_tokens(40)
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.fixture(scope="module")
def server(tiny_llama, adapters, tmp_path_factory):
    tokenizer = write_checkpoint(tmp_path_factory.mktemp("tokenizer"), TEMPLATE)
    flags = f"--tokenizer {tokenizer} --dtype float32 --served-model-name base --max-num-seqs 4"
    modules = [f"dense={adapters[0].folder}"]
    modules += [json.dumps({"name": "org/rs", "path": str(adapters[1].folder)})]
    with serve(
        *(tmp_path_factory.mktemp("server"), tiny_llama, *flags.split()),
        *("--enable-lora", "--max-loras", 1, "--lora-modules", *modules),
        env=os.environ | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"},
    ) as running:
        yield running


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.url, timeout=120) as connection:
        yield connection


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


def is_from(adapter, tokens, logprobs):
    expected = expected_logprobs(adapter.oracle, PROMPT + tokens)[len(PROMPT) - 1 :]
    return logprobs == pytest.approx(expected.tolist(), abs=LIMIT)


def complete(client, model, max_tokens=5, **options):
    extra = {"return_token_ids": True, "ignore_eos": True}
    options |= {"max_tokens": max_tokens, "logprobs": 0, "seed": 0, "extra_body": extra}
    return client.completions.create(model=model, prompt=PROMPT, **options)


def serves(client, model, adapter):
    reply = complete(client, model)
    assert reply.model == model
    return is_from(adapter, reply.choices[0].token_ids, reply.choices[0].logprobs.token_logprobs)


def load(http, name, path, **more):
    body = {"lora_name": name, "lora_path": str(path), **more}
    return http.post("/v1/load_lora_adapter", json=body)


def unload(http, name):
    return http.post("/v1/unload_lora_adapter", json={"lora_name": name})


def lora_info(http):
    families = text_string_to_metric_families(http.get("/metrics").text)
    (info,) = next(each for each in families if each.name == "vllm:lora_requests_info").samples
    return info.labels


def test_a_request_names_its_adapter_as_its_model(client, adapters):
    cards = {card.id: card for card in client.models.list()}
    assert list(cards) == ["base", "dense", "org/rs"]
    assert (cards["dense"].parent, cards["dense"].root) == ("base", str(adapters[0].folder))
    for name, index in (("dense", 0), ("org/rs", 1), ("base", -1)):
        assert serves(client, name, adapters[index])
    assert not serves(client, "dense", adapters[-1])
    with pytest.raises(openai.NotFoundError, match="Use base, dense, org/rs"):
        complete(client, "other")


def test_every_chat_protocol_takes_an_adapter(server, client):
    claude = anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)
    messages, texts = [{"role": "user", "content": "Hello"}], set()
    for model in ("base", "dense"):
        greedy = {"model": model, "extra_body": {"temperature": 0}}
        (expected,) = client.completions.create(prompt="Hello", max_tokens=16, **greedy).choices
        chat = client.chat.completions.create(messages=messages, max_tokens=16, **greedy)
        assert {
            chat.choices[0].message.content,
            client.responses.create(input="Hello", max_output_tokens=16, **greedy).output_text,
            claude.messages.create(messages=messages, max_tokens=16, **greedy).content[0].text,
        } == {expected.text}
        texts.add(expected.text)
    assert len(texts) == 2


def test_the_routes_load_replace_and_unload(http, client, adapters, tiny_llama):
    assert load(http, "new", adapters[2].folder).status_code == 200
    for name, path, options, message in [
        ("new", adapters[3].folder, {}, "Set load_inplace"),
        ("new", tiny_llama, {"load_inplace": True}, "no adapter_config.json"),
        ("base", adapters[3].folder, {}, "base model's name"),
    ]:
        refusal = load(http, name, path, **options)
        assert (refusal.status_code, message in refusal.text) == (400, True)
    assert serves(client, "new", adapters[2])
    assert load(http, "new", adapters[3].folder, load_inplace=True).status_code == 200
    assert serves(client, "new", adapters[3])  # and not from the other's cached pages
    assert [unload(http, "new").status_code for _ in range(2)] == [200, 404]
    with pytest.raises(openai.NotFoundError):
        complete(client, "new")


def test_the_metric_names_the_adapters_that_run_and_wait(http):
    idle = {"max_lora": "1", "running_lora_adapters": "", "waiting_lora_adapters": ""}
    busy = idle | {"running_lora_adapters": "dense", "waiting_lora_adapters": "dense,org/rs"}
    body = {"prompt": PROMPT, "max_tokens": 400, "n": 100, "ignore_eos": True, "stream": True}
    with (
        http.stream("POST", "/v1/completions", json=body | {"model": "dense"}),
        http.stream("POST", "/v1/completions", json=body | {"model": "org/rs"}),
    ):
        wait_for(lambda: lora_info(http) == busy, 60)
    wait_for(lambda: lora_info(http) == idle)


def test_adapters_survive_a_restart_without_their_files(server, http, client, adapters, tmp_path):
    load(http, "gone", shutil.copytree(adapters[2].folder, tmp_path / "a")).raise_for_status()
    shutil.rmtree(tmp_path / "a")
    os.kill(engine := server.engine, signal.SIGKILL)
    assert serves(client, "gone", adapters[2])
    assert serves(client, "dense", adapters[0])
    assert server.engine != engine
    unload(http, "gone").raise_for_status()


def test_the_routes_are_off_by_default(tiny_llama, tmp_path):
    with mock_server(write_checkpoint(tmp_path, TEMPLATE), enable_lora=True) as mock:
        for refusal in (load(mock.http, "a", tiny_llama), unload(mock.http, "a")):
            assert refusal.status_code == 404
            assert "--allow-runtime-lora-updating" in refusal.text


@FULL
def test_a_request_keeps_its_adapter_through_a_replacement_and_a_crash(tiny_llama, adapters):
    params = SamplingParams(max_tokens=400, seed=0, ignore_eos=True, logprobs=0)

    async def answer(llm, midway=None):
        tokens, logprobs = [], []
        async for output in llm.generate(PROMPT, params, lora_request=LoRARequest("a")):
            (choice,) = output.outputs
            if midway and not tokens:
                await midway(llm)
            tokens += choice.token_ids
            logprobs += [
                p[t].logprob for t, p in zip(choice.token_ids, choice.logprobs, strict=True)
            ]
        return tokens, logprobs

    async def disturb(llm):
        ids = llm._client._output_processor.unfinished_ids()
        assert ids
        llm._pool.pause(ids, True)  # as for a slow reader
        await llm.add_lora(LoRARequest("a", 2, adapters[1].folder, load_inplace=True))
        kill_a_rank(llm)
        llm._pool.pause(ids, False)

    async def scenario():
        settings = {"skip_tokenizer_init": True, "dtype": "float32", "enable_lora": True}
        async with AsyncLLM(tiny_llama, **settings) as llm:
            await llm.add_lora(LoRARequest("a", 1, adapters[0].folder))
            answers = [await answer(llm), await answer(llm, disturb), await answer(llm)]
            assert llm.stats.restarts == 1
            return answers

    calm, disturbed, later = asyncio.run(scenario())
    assert disturbed == calm
    assert (is_from(adapters[0], *calm), is_from(adapters[1], *later)) == (True, True)


EVERYTHING = {"target_modules": [*DENSE, "embed_tokens", "lm_head"]}
DEEPSEEK = {"target_modules": [*MLA, "embed_tokens", "lm_head"], "target_parameters": EXPERTS}


@pytest.mark.parametrize(
    ("family", "flags", "config"),
    [
        ("deepseek-v3", "tp2", DEEPSEEK),
        pytest.param("deepseek-v3", "tp2 ep", DEEPSEEK, marks=FULL),
        pytest.param("deepseek-v3", "dp2 dpa", {"target_modules": MLA}, marks=FULL),
        pytest.param("llama-tied-biased", "pp2", EVERYTHING, marks=FULL),
        pytest.param("llama", "tp4", EVERYTHING, marks=FULL),
        pytest.param("qwen3.5", "tp2", {"target_modules": "all-linear"}, marks=FULL),
    ],
)
def test_over_several_ranks(tmp_path, family, flags, config):
    base = write_family(tmp_path / "base", family)
    written = [write_adapter(base, tmp_path / f"a{n}", n, r=4 + 4 * n, **config) for n in range(2)]
    with tiny(base, dtype="float32", enable_lora=True, max_loras=2, **ranks(flags)) as llm:
        assert_matches_peft(llm, [*written, no_adapter(base)])

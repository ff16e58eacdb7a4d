"""A live server, through the official client."""

import math
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from transformers import AutoTokenizer

from tests.support.checkpoints import SMOL
from tests.support.oracle import PROSE, expected_logprobs, reference_model

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
COUNTING = "1, 2, 3, 4,"


def complete(client, prompt=COUNTING, **options):
    return client.completions.create(model="smol", prompt=prompt, **{"temperature": 0} | options)


def chat(client, messages=QUESTION, **options):
    options = {"temperature": 0} | options
    return client.chat.completions.create(model="smol", messages=messages, **options)


def test_the_default_model_is_announced_and_listed(server, client):
    assert "Choose another with --model" in server.log.read_text()
    assert [model.id for model in client.models.list()] == ["smol", "alias"]
    assert client.models.retrieve("alias").max_model_len == 4096
    assert httpx.get(f"{server.url}/health").status_code == 200
    with pytest.raises(openai.NotFoundError, match="Use smol, alias"):
        client.completions.create(model="other", prompt="a")


def test_chat_whole_and_streamed(client):
    whole = chat(client)
    assert whole.choices[0].message.content == "The capital of France is Paris."
    assert (whole.choices[0].finish_reason, whole.usage.completion_tokens) == ("stop", 8)

    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(c.choices[0].delta.content for c in chunks) == whole.choices[0].message.content
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert not any(chunk.usage for chunk in chunks)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_chat_options(client):
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    reply = chat(client, parts, max_completion_tokens=3, logprobs=True, top_logprobs=2).choices[0]
    assert (reply.message.content, reply.finish_reason) == ("The capital of", "length")
    assert bytes(b for each in reply.logprobs.content for b in each.bytes) == b"The capital of"
    for each in reply.logprobs.content:
        best, second = each.top_logprobs
        assert each.logprob == best.logprob > second.logprob

    begun = [*QUESTION, {"role": "assistant", "content": "It is"}]
    continued = chat(client, begun, max_tokens=4, extra_body={"continue_final_message": True})
    assert continued.choices[0].message.content.startswith(" ")


def test_the_clients_stream_helper_rebuilds_the_whole_answer(client):
    options = {"n": 2, "seed": 1, "logprobs": True, "max_tokens": 5, "temperature": 1}
    with client.chat.completions.stream(model="smol", messages=QUESTION, **options) as stream:
        for _ in stream:
            pass
        rebuilt = stream.current_completion_snapshot.choices
    assert [c.logprobs.content for c in rebuilt] == [
        c.logprobs.content for c in chat(client, **options).choices
    ]


def test_completion_options(client):
    body = {"max_completion_tokens": 2, "prompt_logprobs": 1, "return_token_ids": True}
    for choice in complete(client, logprobs=False, n=2, extra_body=body).choices:
        assert (choice.logprobs, len(choice.token_ids)) == (None, 2)
        scored = zip(choice.prompt_token_ids[1:], choice.prompt_logprobs[1:], strict=True)
        assert all(position[str(token)]["logprob"] < 0 for token, position in scored)


def test_every_form_of_prompt(client):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    texts = [COUNTING, "Once upon a"]
    ids = tokenizer(texts)["input_ids"]
    alone = [complete(client, text, max_tokens=5).choices[0].text for text in texts]
    assert complete(client, ids[1], max_tokens=5).choices[0].text == alone[1]
    for listed in (texts, ids):
        reply = complete(client, listed, max_tokens=5, n=2, echo=True)
        expected = [texts[i // 2] + alone[i // 2] for i in range(4)]
        assert [(c.index, c.text) for c in reply.choices] == list(enumerate(expected))
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
            sum(map(len, ids)),
            20,
        )


def test_a_streamed_stop_string_does_not_leak(client):
    chunks = [chunk.choices[0] for chunk in complete(client, stop="6, 7", stream=True)]
    assert (
        "".join(c.text for c in chunks) == complete(client, stop="6, 7").choices[0].text == " 5, "
    )
    assert chunks[-1].finish_reason == "stop"


def test_a_character_split_over_tokens_is_held_until_whole(client):
    halves = {"10813": 50, "38887": 50}  # of the character
    stream = complete(client, "🙂" * 40, max_tokens=8, logit_bias=halves, stream=True)
    chunks = [chunk.choices[0].text for chunk in stream]
    assert "🙂" in chunks
    assert not any("\ufffd" in chunk for chunk in chunks[:-1])


def test_echo_with_logprobs_and_no_output(client):
    prompt, options = "Naïve 🙂 text, scored.", {"echo": True, "logprobs": 1, "max_tokens": 0}
    reply = complete(client, prompt, **options)
    (choice,) = reply.choices
    (chunk,) = complete(client, prompt, stream=True, **options)
    assert chunk.choices == [choice]
    tokens = AutoTokenizer.from_pretrained(SMOL)(prompt)["input_ids"]
    first, *rest = choice.logprobs.token_logprobs
    assert (choice.text, first, choice.logprobs.top_logprobs[0]) == (prompt, None, None)
    assert rest == pytest.approx(
        expected_logprobs(reference_model(SMOL), tokens).tolist(), abs=0.004
    )
    assert prompt[choice.logprobs.text_offset[-2] :] == " scored."
    assert reply.usage.completion_tokens == 0


def test_echo_with_top_k_and_several_choices(client):
    reply = complete(client, echo=True, logprobs=2, n=2, temperature=1, extra_body={"top_k": 1})
    for choice in reply.choices:
        assert "".join(choice.logprobs.tokens) == choice.text
        assert all(map(math.isfinite, choice.logprobs.token_logprobs[1:]))


def test_seeded_choices_all_finish_in_a_stream(client):
    options = {"prompt": "Once upon a", "n": 4, "seed": 1, "temperature": 1, "max_tokens": 8}
    texts, finished = [""] * 4, set()
    for chunk in complete(client, stream=True, **options):
        (choice,) = chunk.choices
        texts[choice.index] += choice.text
        finished |= {choice.index} if choice.finish_reason else set()
    assert len(set(texts)) == len(finished) == 4
    assert texts == [choice.text for choice in complete(client, **options).choices]


def test_the_prefix_cache_changes_nothing_and_respects_the_salt(client):
    def ask(salt):
        reply = complete(
            client, [*range(500, 564)], logprobs=1, max_tokens=4, extra_body={"cache_salt": salt}
        )
        return reply.usage.prompt_tokens_details.cached_tokens, reply.choices

    counts, answers = zip(ask("a"), ask("a"), ask("b"), strict=True)
    assert counts == (0, 48, 0)
    assert answers[0] == answers[1] == answers[2]


def test_concurrent_requests_do_not_affect_each_other(client):
    variants = [{}, {"logit_bias": {"100": 100}}, {"presence_penalty": 2}, {"logprobs": 3}]
    variants = [each | {"max_tokens": 6} for each in variants]
    alone = [complete(client, **each).choices for each in variants]
    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(lambda each: complete(client, **each).choices, variants)] == alone


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("completions", '{"prompt": [49152]}', "token id 49152"),
        ("completions", '{"prompt": [[1], [-1]]}', "token id -1"),
        ("completions", '{"prompt": [1, "a"]}', "prompt should be text"),
        ("completions", '{"prompt": []}', "empty"),
        ("completions", '{"prompt": "\\ud800"}', "surrogate"),
        ("completions", "{}", "prompt is required"),
        ("completions", '{"prompt": "a", "logit_bias": {"-1": 1}}', "logit_bias"),
        ("completions", '{"prompt": "a", "temperature": NaN}', "temperature should be a finite"),
        ("completions", '{"prompt": "a", "max_tokens": 5000}', "at most 4095"),
        ("completions", '{"prompt": "a", "priority": 99999999999999999999}', "priority"),
        ("completions", '{"prompt": "a", "best_of": 3}', "best_of is not supported"),
        ("completions", '{"prompt": "a"', "not valid JSON"),
        ("completions", "[]", "JSON object"),
        ("chat/completions", '{"messages": []}', "empty"),
        ("chat/completions", '{"messages": [{"role": "user"}]}', "content is required"),
        ("chat/completions", '{"messages": [{"role": "user", "content": [{}]}]}', "Only text"),
        (
            "chat/completions",
            '{"messages": [{"role": "user", "content": "a"}], "chat_template_kwargs": '
            '{"chat_template": "x"}}',
            "may not set",
        ),
    ],
)
def test_bad_requests(server, route, body, message):
    headers = {"Content-Type": "application/json"}
    reply = httpx.post(f"{server.url}/v1/{route}", content=body, headers=headers)
    assert reply.status_code == 400
    assert message in reply.json()["error"]["message"]


def test_a_long_prompt_is_refused_before_the_stream_opens(client):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 4096"):
        complete(client, PROSE * 4, stream=True)

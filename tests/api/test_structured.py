"""Structured output from a real model."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest

ASK = [{"role": "user", "content": "Describe the capital of France."}]


class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=20)
    continent: Literal["Europe", "Asia"]
    rivers: int = pydantic.Field(ge=1, le=9)


def answer(client, **body):
    reply = client.chat.completions.create(
        model="smol", messages=ASK, max_tokens=80, seed=1, extra_body=body
    )
    assert reply.choices[0].finish_reason == "stop"
    return reply.choices[0].message.content


def test_a_parsed_pydantic_model(client):
    options = {"model": "smol", "messages": ASK, "response_format": City, "n": 2, "seed": 0}
    choices = client.chat.completions.parse(temperature=1, **options).choices
    assert all(isinstance(choice.message.parsed, City) for choice in choices)


def test_the_clients_stream_helper_follows_several_choices(client):
    schema = {"enum": ["first seen here"]}  # the choices wait for it, and start in any order
    options = {"model": "smol", "messages": ASK, "n": 6, "extra_body": {"guided_json": schema}}
    with client.chat.completions.stream(**options) as stream:
        choices = stream.get_final_completion().choices
    assert [json.loads(choice.message.content) for choice in choices] == schema["enum"] * 6


def test_every_kind_in_one_batch_with_a_plain_request(client):
    cases = [
        ({"structured_outputs": {"regex": r"[0-9]{3}/[é🙂]{2}"}}, r"[0-9]{3}/[é🙂]{2}"),
        ({"structured_outputs": {"choice": ['a "b"', "ç\\"]}}, r'a "b"|ç\\'),
        ({"structured_outputs": {"grammar": 'start: "x" ("+" "x"){2}'}}, r"x\+x\+x"),
        ({"structured_outputs": {"grammar": 'root ::= "y" [0-9]'}}, r"y\d"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"guided_json": '{"enum": [[1]]}'}, r"\[\s*1\s*\]"),
        ({"response_format": {"type": "json_object"}, "logit_bias": {"109": 100}}, r"\{\s*\}"),
        ({"structured_outputs": {"regex": "z", "disable_any_whitespace": None}}, "z"),
        ({"structured_outputs": {"json": {"const": [1]}, "whitespace_pattern": ""}}, r"\[1\]"),
        ({"stop": " "}, re.escape(answer(client, stop=" "))),
    ]
    with ThreadPoolExecutor(len(cases)) as pool:
        texts = [*pool.map(lambda case: answer(client, **case[0]), cases)]
    for text, (_, pattern) in zip(texts, cases, strict=True):
        assert re.fullmatch(pattern, text)


def chain(length):
    """Deep enough, this overflows the compiler's stack."""
    links = {f"a{i}": {"$ref": f"#/$defs/a{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/a0", "$defs": links | {f"a{length}": {"type": "null"}}}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"structured_outputs": {"json": {"type": "objec"}}}, "Invalid type: objec"),
        ({"structured_outputs": {"json": "{"}}, "JSON schema cannot be enforced"),
        ({"structured_outputs": {"json": {"$ref": "other.json"}}}, "not present"),
        ({"structured_outputs": {"json": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
        ({"structured_outputs": {"json": chain(10_000)}}, "too deeply"),
        ({"structured_outputs": {"regex": "("}}, "regex"),
        ({"structured_outputs": {"regex": r"[^\s\S]"}}, "no text can satisfy"),
        ({"structured_outputs": {"grammar": "start: missing"}}, "missing"),
        ({"structured_outputs": {"grammar": 'root ::= "a'}}, "grammar cannot be enforced"),
        ({"structured_outputs": {"regex": "a\\"}}, "lone backslash"),
        ({"structured_outputs": {"choice": []}}, "choice"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one"),
        ({"structured_outputs": {"structural_tag": "a"}}, "structural_tag"),
        ({"response_format": {"type": "json_schema"}}, "no schema"),
        ({"response_format": {"type": "json_object"}, "guided_regex": "a"}, "conflict"),
        ({"guided_regex": "a", "min_tokens": 3}, "Leave min_tokens out"),
        pytest.param({"guided_regex": "a?" * 100_000}, "cannot be enf", marks=pytest.mark.full),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_grammar_is_refused_before_the_stream_opens(client, body, message):
    with pytest.raises(openai.BadRequestError, match=message):
        client.chat.completions.create(model="smol", messages=ASK, stream=True, extra_body=body)


def test_the_server_is_none_the_worse(client, server):
    assert json.loads(answer(client, guided_json=chain(3))) is None
    assert not re.search("Traceback|Restarting|Fatal", server.log.read_text())

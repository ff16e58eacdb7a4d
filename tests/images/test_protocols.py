"""Images in the three chat protocols, through their official clients."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import anthropic
import openai
import pytest

from core import SamplingParams
from core_api.conversation import Conversation, start_chat
from core_api.errors import ApiError
from core_api.service import RequestOptions, Service
from core_api.settings import ServeSettings
from tests.api.actor import write_actor
from tests.api.mock_engine import mock_server, write_checkpoint
from tests.images.checkpoints import checkpoint
from tests.images.pictures import as_base64, data_url, noise, said
from tests.support.processes import serve, wait_for
from tests.support.templates import TEMPLATES

PICTURE, OTHER = noise(90, 40), noise(25, 60, seed=1)
CHAT = [said("Look: ", PICTURE, " What is it?")]


def input_image(picture):
    return {"type": "input_image", "image_url": data_url(picture), "detail": "auto"}


def image_block(picture):
    source = {"type": "base64", "media_type": "image/png", "data": as_base64(picture)}
    return {"type": "image", "source": source}


def as_input(*parts):
    content = [{"type": "input_text", "text": p} if isinstance(p, str) else p for p in parts]
    return [{"role": "user", "content": content}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = "--served-model-name vl --max-num-seqs 4 --kv-cache-dtype float32"
    folder = tmp_path_factory.mktemp("server")
    with serve(folder, checkpoint("qwen3.5").folder, *flags.split()) as running:
        options = {"api_key": "unused", "max_retries": 0}
        running.gpt = openai.OpenAI(base_url=f"{running.url}/v1", **options)
        running.claude = anthropic.Anthropic(base_url=running.url, **options)
        yield running


def test_each_protocol_gives_transformers_answer(server):
    model = checkpoint("qwen3.5")
    inputs = model.inputs(CHAT, [PICTURE])
    length = inputs["input_ids"].shape[1]
    tokens = model.model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, length:]
    expected = model.tokenizer.decode(tokens, skip_special_tokens=True)
    greedy = {"model": "vl", "extra_body": {"temperature": 0}}

    chat = server.gpt.chat.completions.create(messages=CHAT, max_tokens=12, logprobs=True, **greedy)
    assert (chat.choices[0].message.content, chat.usage.prompt_tokens) == (expected, length)
    logprobs = [each.logprob for each in chat.choices[0].logprobs.content]
    assert logprobs == pytest.approx(model.logprobs(inputs, tokens.tolist())[-12:], abs=2e-4)

    items = as_input("Look: ", input_image(PICTURE), " What is it?")
    response = server.gpt.responses.create(input=items, max_output_tokens=12, **greedy)
    assert (response.output_text, response.usage.input_tokens) == (expected, length)

    blocks = [said("Look: ", image_block(PICTURE), " What is it?")]
    message = server.claude.messages.create(messages=blocks, max_tokens=12, **greedy)
    assert message.content[0].text == expected
    assert server.claude.messages.count_tokens(model="vl", messages=blocks).input_tokens == length
    assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()


def test_a_stream_with_images_survives_a_crash(server):
    request = {"model": "vl", "messages": [said(OTHER, "and", PICTURE)], "max_tokens": 350}
    request |= {"seed": 1, "n": 2, "logprobs": True, "extra_body": {"ignore_eos": True}}
    logprobs, engine = [[] for _ in range(2)], server.engine
    for chunk in server.gpt.chat.completions.create(**request, stream=True):
        for choice in (each for each in chunk.choices if each.logprobs):
            if not any(logprobs):
                os.kill(engine, signal.SIGKILL)
            logprobs[choice.index] += [each.logprob for each in choice.logprobs.content]
    assert wait_for(lambda: server.engine) != engine
    whole = server.gpt.chat.completions.create(**request)
    assert logprobs == [[each.logprob for each in c.logprobs.content] for c in whole.choices]


def screenshots(server):
    """Send a tool's result with an image in each protocol, and yield the engine's request."""
    call = {"id": "1", "type": "function", "function": {"name": "shoot", "arguments": "{}"}}
    messages = [said("Go."), {"role": "assistant", "tool_calls": [call]}]
    text = {"type": "text", "text": "Done.", "image_url": None}
    result = said(text, PICTURE, role="tool") | {"tool_call_id": "1"}
    server.gpt.chat.completions.create(model="mock", messages=[*messages, result])
    yield server.llm.request

    items = [*as_input("Go."), {"type": "function_call", "call_id": "1", **call["function"]}]
    output = as_input("Done.", input_image(PICTURE))[0]["content"]
    items.append({"type": "function_call_output", "call_id": "1", "output": output})
    server.gpt.responses.create(model="mock", input=items)
    yield server.llm.request

    use = {"type": "tool_use", "id": "1", "name": "shoot", "input": {}}
    content = said("Done.", image_block(PICTURE))["content"]
    result = {"type": "tool_result", "tool_use_id": "1", "content": content}
    messages = [said("Go."), said(use, role="assistant"), said(result)]
    server.claude.messages.create(model="mock", messages=messages, max_tokens=9)
    yield server.llm.request


@pytest.mark.parametrize("template", [None, "qwen3.5"], ids=["takes parts", "takes only text"])
def test_the_model_sees_an_image_that_a_tool_returned(front_end, template):
    server = front_end(**{"chat_template": TEMPLATES[template]} if template else {})
    for request in screenshots(server):
        (span,) = request.images
        tokens = "<|image_pad|>" * span.tokens
        assert f"Done.<|vision_start|>{tokens}<|vision_end|>" in server.llm.prompt


def test_a_text_model_reads_a_note_in_its_place_and_refuses_a_users_image(tmp_path):
    with mock_server(write_checkpoint(tmp_path, TEMPLATES["qwen3"])) as server:
        for request in screenshots(server):
            assert not request.images
            assert "Done.\n[The result has a part of the type" in server.llm.prompt
        with pytest.raises(openai.BadRequestError, match=r"only text\. It has no vision tower"):
            server.gpt.chat.completions.create(model="mock", messages=CHAT)


def test_images_keep_their_places_in_every_role(front_end):
    server, pictures = front_end(), [noise(16 * side, 16, side) for side in (1, 2, 3)]
    roles = ("system", "user", "assistant")
    messages = [said(role, each, role=role) for role, each in zip(roles, pictures, strict=True)]
    server.gpt.chat.completions.create(model="mock", messages=[*messages, said("Well?")])
    assert [span.grid for span in server.llm.request.images] == [(2, 2), (2, 4), (2, 6)]
    for role, count in zip(roles, (4, 8, 12), strict=True):
        assert f"{role}<|vision_start|>{'<|image_pad|>' * count}<|vision_end|>" in server.llm.prompt


def test_a_stored_response_keeps_its_images(front_end):
    server = front_end()
    first = server.gpt.responses.create(model="mock", input=as_input(input_image(PICTURE)))
    before, items = server.llm.request.images, as_input(input_image(OTHER))
    server.gpt.responses.create(model="mock", input=items, previous_response_id=first.id)
    assert len(server.llm.request.images) == 2
    assert server.llm.request.images[:1] == before


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        (
            "chat/completions",
            {"messages": CHAT, "truncate_prompt_tokens": 30},
            "Truncation may not",
        ),
        (
            "chat/completions",
            {"messages": CHAT, "mm_processor_kwargs": {"max_pixels": 99}},
            "by --mm-processor-kwargs",
        ),
        ("responses", {"input": as_input({"type": "input_image", "file_id": "a"})}, "no files"),
        (
            "messages",
            {"messages": [said({"type": "image", "source": {"type": "file"}})], "max_tokens": 1},
            "'base64' or 'url'",
        ),
        ("messages", {"messages": [said(image_block(b"text"))], "max_tokens": 1}, "Image 1 is in"),
    ],
)
def test_what_cannot_be_served_is_refused(front_end, route, body, message):
    response = front_end().http.post(f"/v1/{route}", json={"model": "mock"} | body)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


async def test_the_images_of_open_requests_have_a_limit(front_end):
    settings = ServeSettings.create(max_open_image_bytes=3 * 32 * 32 * 3)  # three, once resized
    service = Service(front_end("gemma3").llm, settings, None)

    async def start(count):
        chat = Conversation([said("Look: ", *(noise(1, 1, seed) for seed in range(count)))])
        return (await start_chat(service, chat, RequestOptions(SamplingParams())))[0]

    held = await start(2)
    for count, status in ((2, 429), (4, 400)):
        with pytest.raises(ApiError, match="--max-open-image-bytes is 9216") as refused:
            await start(count)
        assert refused.value.status == status
    await held.aclose()
    held = await start(3)
    await (await start(0)).aclose()
    await held.aclose()


@pytest.mark.parametrize("name", [None, pytest.param("gemma3", marks=pytest.mark.full)])
def test_a_server_starts_without_pillow(tmp_path, name):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nsys.modules['PIL'] = None\nimport skip_trials\nskip_trials.install()\n"
    )
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}"}
    probe = [sys.executable, "-c", "import PIL"]
    assert subprocess.run(probe, env=environment, capture_output=True).returncode
    folder = checkpoint(name).folder if name else write_actor(tmp_path / "text")
    with serve(tmp_path, folder, "--served-model-name", "text", env=environment) as server:
        chat = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused").chat.completions
        assert chat.create(model="text", messages=[said("Hi.")], max_tokens=2).usage.total_tokens
        reason = "pip install pillow" if name else "no vision tower"
        with pytest.raises(openai.BadRequestError, match=reason):
            chat.create(model="text", messages=CHAT)

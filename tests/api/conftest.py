"""Two servers serve nearly every test here. Each starts once, when it is first needed."""

import signal
from contextlib import ExitStack
from functools import cache

import httpx
import openai
import pytest

from core.cli import main
from tests.api.actor import KEY, ORIGIN, write_actor
from tests.api.mock_engine import mock_server, write_checkpoint
from tests.support.processes import serve
from tests.support.templates import TEMPLATES


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A server of the default model, SmolLM2."""
    flags = ["--served-model-name", "smol", "alias", "--max-model-len", "4096"]
    with serve(tmp_path_factory.mktemp("server"), *flags) as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


@pytest.fixture(scope="session")
def actor_model(tmp_path_factory):
    return write_actor(tmp_path_factory.mktemp("actor"))


@pytest.fixture(scope="session")
def actor(actor_model, tmp_path_factory):
    """A server with a key and tight limits, whose scripted model reasons and calls tools."""
    flags = f"""--served-model-name actor --api-key {KEY} second --allowed-origins {ORIGIN}
        --max-num-seqs 4 --max-queue-length 16 --max-choices 16 --max-body-bytes 8M
        --max-json-values 100k --max-json-objects 20k --max-schema-bytes 4k
        --max-tokenize-chars 100k"""
    with serve(tmp_path_factory.mktemp("guarded"), actor_model, *flags.split()) as running:
        yield running


@pytest.fixture(scope="session")
def http(actor):
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
    with httpx.Client(base_url=actor.url, headers=headers, timeout=120) as connection:
        yield connection


@pytest.fixture(scope="session")
def gpt(actor):
    return openai.OpenAI(
        base_url=f"{actor.url}/v1", api_key=KEY, max_retries=0, _strict_response_validation=True
    )


@pytest.fixture
def run_command(capsys):
    """Runs a `core` command in this process, and returns its status and standard error."""
    handler = signal.getsignal(signal.SIGTERM)
    yield lambda *arguments: (main([*map(str, arguments)]), capsys.readouterr().err)
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture(scope="session")
def mock(tmp_path_factory):
    """Gives an app over the mock engine, for a template or the name of one. It is made once."""
    with ExitStack() as stack:

        @cache
        def start(template, **flags):
            folder = write_checkpoint(
                tmp_path_factory.mktemp("mock"), TEMPLATES.get(template, template)
            )
            return stack.enter_context(mock_server(folder, **flags))

        def get(template="qwen3", reply="Fine.", **flags):
            server = start(template, **flags)
            server.llm.reply, server.llm.step = reply, 1
            return server

        yield get

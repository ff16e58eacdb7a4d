import httpx
import openai
import pytest

from tests.api.actor import KEY, ORIGIN, write_actor
from tests.support.processes import serve


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """No model is named, so this is SmolLM2."""
    flags = ["--served-model-name", "smol", "alias", "--max-model-len", "4096"]
    with serve(tmp_path_factory.mktemp("server"), *flags) as running:
        yield running


@pytest.fixture(scope="package")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


@pytest.fixture(scope="package")
def actor_model(tmp_path_factory):
    return write_actor(tmp_path_factory.mktemp("actor"))


@pytest.fixture(scope="package")
def actor(actor_model, tmp_path_factory):
    """A guarded server with tight limits, whose model reasons and calls tools."""
    flags = f"""--served-model-name actor --api-key {KEY} second --allowed-origins {ORIGIN}
        --max-num-seqs 4 --max-queue-length 16 --max-choices 16 --max-body-bytes 8M
        --max-json-values 100k --max-json-objects 20k --max-schema-bytes 4k
        --max-tokenize-chars 100k"""
    with serve(tmp_path_factory.mktemp("guarded"), actor_model, *flags.split()) as running:
        yield running


@pytest.fixture(scope="package")
def http(actor):
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
    with httpx.Client(base_url=actor.url, headers=headers, timeout=120) as connection:
        yield connection


@pytest.fixture(scope="package")
def gpt(actor):
    return openai.OpenAI(
        base_url=f"{actor.url}/v1", api_key=KEY, max_retries=0, _strict_response_validation=True
    )

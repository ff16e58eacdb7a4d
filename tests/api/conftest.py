import openai
import pytest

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

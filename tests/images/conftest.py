from contextlib import ExitStack
from functools import cache

import pytest

from tests.api.mock_engine import mock_server
from tests.images.checkpoints import checkpoint


@pytest.fixture(scope="module")
def front_end():
    """Gives the real app and front end, over a mock engine, for a family and flags."""
    with ExitStack() as stack:

        @cache
        def start(name="qwen3.5", **flags):
            return stack.enter_context(mock_server(checkpoint(name).folder, **flags))

        yield start

import pytest
import torch

from tests.support import checkpoints


@pytest.fixture(scope="package")
def llama(tmp_path_factory):
    """Its widths are multiples of 32 and not of 128, so blocks are ragged and parts unaligned."""
    shape = {"hidden_size": 160, "intermediate_size": 288}
    return checkpoints.write(tmp_path_factory.mktemp("llama"), "llama", torch.bfloat16, **shape)

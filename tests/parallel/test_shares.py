"""Each rank's slices, put together, are the codes and scales of one rank."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from core.inspection import inspect_model
from core.parallel import Group
from core.parallel.shares import split, split_heads
from core.plugins import Registry
from core.settings import ModelSettings
from core.weights import Capabilities, Part
from core.weights.matrix import plan_matrices
from tests.support import checkpoints
from tests.support import quantized as q

RANKS = 8


@given(st.integers(1, 9), st.integers(1, 7), st.integers(1, 16))
def test_every_query_head_is_on_one_rank_with_its_kv_head(kv_heads, readers, size):
    shares = [split_heads(kv_heads * readers, kv_heads, Group(rank, size)) for rank in range(size)]
    assert [h for own, _ in shares for h in range(own.start, own.stop)] == [
        *range(kv_heads * readers)
    ]
    assert len({(own.width, kv.width) for own, kv in shares}) == 1
    for own, kv in shares:
        for place, head in enumerate(range(own.start, own.stop)):
            assert kv.start + place // (own.width // kv.width) == head // readers


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root, shape = (
        tmp_path_factory.mktemp("wide"),
        {"intermediate_size": 1408, "num_hidden_layers": 1},
    )
    plain = checkpoints.write(root / "plain", "llama", **shape)
    (root / "a").mkdir(), (root / "b").mkdir()
    return {
        "plain": plain,
        "block": q.convert(plain, root / "a", q.BLOCK_FP8, lambda _: q.block_fp8)[0],
        "mx": q.convert(plain, root / "b", q.QUARK_MXFP4, lambda _: q.mxfp4())[0],
    }


@pytest.mark.parametrize("unit", [None, 20], ids=["on blocks", "across blocks"])
@pytest.mark.parametrize(
    ("stored", "quantization"),
    [
        ("plain", None),
        ("block", None),
        ("mx", None),
        ("block", "mxfp4"),
        *(("plain", each) for each in ("fp8", "mxfp4", "fp5")),
    ],
)
@pytest.mark.parametrize("module", ["up_proj", "down_proj"])
def test_eight_ranks_hold_the_weights_of_one(folders, module, stored, quantization, unit):
    settings = ModelSettings(model=folders[stored], quantization=quantization)
    format = inspect_model(settings, Registry.discover()).format
    by_rows, name = module == "up_proj", f"model.layers.0.mlp.{module}"
    barrier, peaks = Barrier(RANKS, timeout=60), []

    def widest(own):
        peaks.append(own)
        barrier.wait()
        return torch.stack(peaks).amax(0)

    def load(group):
        share = split(1408, unit or format.granule, group)
        part = (
            Part(name, 1408, 96, row_share=share)
            if by_rows
            else Part(name, 96, 1408, column_share=share)
        )
        (matrix,) = plan_matrices([part], format, None, Capabilities())
        values = matrix.load(format, widest).dequantize(slice(None), torch.float32)
        return values if by_rows else values.T

    whole, once = load(Group()), format.checkpoint.bytes_read
    with ThreadPoolExecutor(RANKS) as pool:
        joined = torch.cat(list(pool.map(load, (Group(rank, RANKS) for rank in range(RANKS)))))
    assert torch.equal(joined[:1408], whole)
    assert joined[1408:].isfinite().all()
    if not unit:
        assert not joined[1408:].any()
        assert format.checkpoint.bytes_read - once <= once * 1.01  # each read only its own

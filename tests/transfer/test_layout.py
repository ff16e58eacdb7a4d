"""Reading pages that another TP size has sharded, against slices of the unsharded cache."""

import ctypes

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from core.connectors.nixl.agent import AgentAddress, TransferError
from core.connectors.nixl.layout import RankLayout, TensorLayout, plan_reads
from core.parallel.group import Group
from core.parallel.shares import split_heads

PAGES = 9


def shard(whole, size, sections):
    """Each rank's layout and arrays. `whole` is [pages, outer, sections * heads, inner]."""
    heads, ranks = whole.shape[2] // sections, []
    for rank in range(size):
        own = split_heads(heads, heads, Group(rank, size))[1]
        shares = tuple(own + section * heads for section in range(sections))
        padding = ((0, 0), (0, 0), (0, own.width - len(own)), (0, 0))
        sharded = np.concatenate([np.pad(whole[:, :, s.span], padding) for s in shares], axis=2)
        arrays = {"sharded": (np.ascontiguousarray(sharded), shares), "copied": (whole.copy(), ())}
        tensors = {
            name: TensorLayout(0, "plain", array.shape[1:], 2, shares, array.ctypes.data)
            for name, (array, shares) in arrays.items()
        }
        layout = RankLayout(AgentAddress("", b"", -1), rank, size, tensors)
        ranks.append((layout, [array for array, _ in arrays.values()]))
    return ranks


def cache(heads, outer=1):
    return np.arange(1, 1 + PAGES * outer * heads * 7, dtype=np.int16).reshape(PAGES, outer, -1, 7)


@given(
    heads=st.integers(1, 8),
    sections=st.sampled_from([1, 3]),
    outer=st.sampled_from([1, 4]),
    sizes=st.tuples(st.integers(1, 8), st.integers(1, 8)),
    pages=st.lists(st.integers(1, PAGES - 1), min_size=1, unique=True),
)
def test_every_rank_gets_its_own_heads_of_every_page(heads, sections, outer, sizes, pages):
    prefiller, decoder = (shard(cache(sections * heads, outer), n, sections) for n in sizes)
    for layout, arrays in decoder:
        plan = plan_reads(layout, [each for each, _ in prefiller], 0)
        expected = np.concatenate([array[pages].ravel() for array in arrays])
        buffer = np.full_like(expected, 0 if plan.has_padding else -1)
        for rank in plan.pieces:
            for source, target, length in plan.runs(rank, pages, buffer.ctypes.data).tolist():
                assert 0 <= target - buffer.ctypes.data <= buffer.nbytes - length
                assert any(
                    0 <= source - a.ctypes.data <= a.nbytes - length for a in prefiller[rank][1]
                )
                ctypes.memmove(target, source, length)
        np.testing.assert_array_equal(buffer, expected)


def test_neighbouring_pages_move_as_one_run_and_each_rank_reads_from_its_counterpart():
    ranks = shard(cache(4), 2, 1)
    plan = plan_reads(ranks[1][0], [each for each, _ in ranks], 0)
    assert [*plan.pieces] == [1]
    assert len(plan.runs(1, [1, 2, 3, 4], 0)) == 2  # one for each tensor
    assert len(plan.runs(1, [1, 2, 4, 5], 0)) == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "blocked"}, "stores sharded as plain and this server as blocked"),
        ({"shares": None}, "does not say how TP shards it"),
        ({"shape": (1, 14)}, "have the shape"),
        ({"shape": (2, 2, 7)}, "have the shape"),
    ],
)
def test_pages_that_cannot_be_cut_safely_are_refused(change, message):
    prefiller, (own, _) = shard(cache(4), 1, 1), shard(cache(4), 2, 1)[0]
    own.tensors["sharded"] = replace(own.tensors["sharded"], **change)
    with pytest.raises(TransferError, match=message):
        plan_reads(own, [prefiller[0][0]], 0)

"""Decodes and prefills launch apart, and MLA's prefill is expanded in bounded pieces."""

from dataclasses import replace
from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from core.attention import Batch, Cache, DeltaRuleSpec, Prefill, mla
from core.attention.latent import run_with_expansion, sample_expansion
from core.attention.recurrent_trial import state_batch
from core.attention.trial import rotated, sample_prefills
from core.kernels import workloads
from core.ops import Samples
from core_triton import device
from tests.plugins.triton_kernels.cases import BF16, F32, grouped, latent, recurrent
from tests.plugins.triton_kernels.launches import launches
from tests.support.gpus import emulated

PAGES = 64


def batch_of(*requests):
    """Each request is its row, its tokens and its context length. A row has `PAGES` pages."""
    rows, counts, lengths = map(list, zip(*requests, strict=True))
    table = torch.arange((max(rows) + 1) * PAGES).view(-1, PAGES)
    positions = [torch.arange(length - count, length) for _, count, length in requests]
    slots = torch.cat([row * PAGES * 16 + at for row, at in zip(rows, positions, strict=True)])
    lists = ([0, *accumulate(counts)], lengths, rows)
    tensors = (slots * 0, torch.cat(positions), slots, *map(torch.tensor, lists), table)
    return Batch(*(each.int() for each in tensors), prefills=sample_prefills(counts, lengths))


def cache_for(backend, rows):
    dtype, shapes = getattr(torch, backend.spec.cache.dtype), backend.page_shapes().items()
    tensors = {name: torch.zeros(rows * PAGES, *shape, dtype=dtype) for name, shape in shapes}
    return Cache(tensors, dict.fromkeys(tensors, 1.0))


def test_a_mixed_step_launches_its_decodes_and_its_prefills_each_with_its_own_tile():
    emulated("sm_90")
    from core_triton.kernels.attention import PagedAttention

    backend = PagedAttention(grouped(BF16, 4, 1, 128, BF16))
    batch = batch_of((0, 1, 900), (1, 1, 700), (2, 100, 100))
    backend.prepare(batch)
    with launches(run=False) as seen:
        backend(batch, cache_for(backend, 3), *torch.zeros(102, 6, 128).split([4, 1, 1], 1))
    store, decodes, prefill = seen
    assert store.name == "rotate_and_cache"
    assert (decodes.constants["ROWS"], prefill.constants["ROWS"]) == (16, 128)
    assert decodes.grid[2] > prefill.grid[2] == 1  # only the decodes' keys are split


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ((8, 8, 8), {"scan_tokens": 3}),
        ((1, 1, 9, 12), {"scan_tokens": 4}),
        ((1, 1, 40), {"scan_tokens": 2, "prepare_chunks": 3, "scan_chunks": 1}),
        ((40, 90), {"prepare_chunks": 4, "scan_chunks": 2}),
    ],
)
def test_a_scan_launches_each_kernel_only_for_its_own_requests(counts, expected):
    spec = recurrent(DeltaRuleSpec, F32, 1, 1, 16, 16)
    samples = Samples(spec, emulated("sm_90"))
    from core_triton.kernels.recurrent import GatedDeltaRule

    backend, batch = GatedDeltaRule(spec), state_batch(samples, [(0, n, {}) for n in counts])
    backend.prepare(batch)
    x, gate = torch.zeros(sum(counts), 1, 16), torch.zeros(sum(counts), 1)
    with launches(run=False) as seen:
        backend(batch, Cache({"state": x}, {}), x, x, x, gate, gate, gate[0], gate[0])
    assert {each.name: each.grid[0] for each in seen} == expected


@given(st.lists(st.tuples(st.integers(2, 40), st.integers(0, 90)), min_size=1, max_size=6))
def test_pieces_are_bounded_and_cover_each_key_once(requests):
    from core_triton.kernels.pieces import plan_pieces

    prefills = tuple(Prefill(count, count + cached) for count, cached in requests)
    batch = replace(batch_of(*((row, *p) for row, p in enumerate(prefills))), prefills=prefills)
    covered = [[] for _ in prefills]
    for piece in plan_pieces(batch, 32):
        assert piece.keys == piece.key_starts[-1] <= max(32, piece.most_queries)
        starts = batch.query_starts[piece.rows[0] : piece.rows[-1] + 2]
        assert torch.equal(piece.query_starts + piece.tokens.start, starts)
        for row, keys in zip(piece.rows.tolist(), piece.key_starts.diff().tolist(), strict=True):
            covered[row] += range(piece.first_key, piece.first_key + keys)
            (count, length), end = prefills[row], piece.first_key + keys
            assert (end == length and keys >= count) if piece.causal else end <= length - count
    assert covered == [list(range(length)) for _, length in prefills]


def test_a_context_of_several_pieces_beside_decodes_and_a_fresh_prompt():
    spec, platform = latent(F32, 2, (32, 8), F32, head=(8, 12)), emulated("sm_90")
    from core_triton.kernels.latent import LatentAttention

    steps = [[(0, 600, 600), (1, 9, 9)], [(1, 1, 10), (2, 30, 30), (3, 5, 5), (0, 50, 650)]]

    def run(backend):
        samples, cache = Samples(spec, platform), cache_for(backend, 4)
        expansion = sample_expansion(spec, samples)
        for batch in (batch_of(*step) for step in steps):
            q, q_rope = samples.normal(len(batch.slots), 2, 16, std=4).split(8, -1)
            latents, keys = samples.normal(len(batch.slots), 1, 40).split([32, 8], -1)
            q_rope, keys, table = rotated(backend, samples, batch, q_rope, keys, 8)
            backend.prepare(batch)
            inputs = (q, q_rope, latents[:, 0], keys[:, 0], None, *table)
            yield run_with_expansion(backend, expansion, batch, cache, *inputs)

    with launches() as seen:
        ours = list(run(LatentAttention(spec)))
    torch.testing.assert_close(ours, list(run(mla.reference(spec))), atol=2e-5, rtol=0)
    # The two prompts; then the two short ones together, and 650 keys in parts of up to 256.
    assert [each.name for each in seen].count("attend_expanded") == 2 + 1 + 3


def test_a_short_chunk_after_a_long_context_stays_absorbed():
    emulated("gfx942")
    from core_triton.kernels.latent import LatentAttention

    backend = LatentAttention(latent(BF16, 1, (512, 64), BF16, head=(128, 128)))
    expansion = torch.zeros(1, 256, 512).bfloat16()
    for tokens, kernel in ((100, "attend"), (300, "attend_expanded")):
        batch, zeros = batch_of((0, tokens, 1000)), torch.zeros(tokens, 1, 512).bfloat16()
        inputs = (zeros[..., :128], zeros[..., :64], zeros[:, 0], zeros[:, 0, :64], None)
        backend.prepare(batch)
        with launches(run=False) as seen:
            backend(batch, cache_for(backend, 1), *inputs, expansion, zeros[:, 0, :64])
        assert seen[-1].name == kernel


@pytest.mark.parametrize("tokens", [1024, pytest.param(8192, marks=pytest.mark.full)])
def test_the_arithmetic_of_an_mla_prefill(monkeypatch, tokens):
    """One of R1's heads on an MI300X. Every dot that the kernels execute is counted, masked parts
    included, and so is every multiply through torch. Short prompts waste the most."""
    spec, platform = latent(BF16, 1, (512, 64), BF16, head=(128, 128)), emulated("gfx942")
    monkeypatch.setattr(device, "current", replace(device.current, gpu=platform.find_gpu("gfx942")))
    from triton.runtime.interpreter import InterpreterBuilder

    from core_triton.kernels.latent import LatentAttention

    dots = []

    def count(_, a, b, sums, *options):
        dots.append(a.data.size * b.data.shape[1])
        return sums

    monkeypatch.setattr(InterpreterBuilder, "create_dot", count)
    size = workloads.Size(tokens, decoding=False)
    workload = workloads.build(mla, spec, LatentAttention, Samples(spec, platform), size)
    with FlopCounterMode(display=False) as torch_multiplies:
        workload.call()
    expanded_form = tokens * (tokens + 1) // 2 * (192 + 128) + tokens * 512 * (128 + 128)
    ratio = (sum(dots) + torch_multiplies.get_total_flops() / 2) / expanded_form
    print(f"{tokens} tokens: {ratio:.3f} times the expanded form's arithmetic")
    assert 1 <= ratio <= 1.15

"""DP attention's dispatch and combine over gloo: what they compute, and how many rows they move."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from core import SamplingParams, ops
from core.engine.rendezvous import Rendezvous, open_store
from core.layers import Experts
from core.layers.token_exchange import TokenExchange
from core.parallel.dp_step import DPStep
from core.parallel.layout import ParallelLayout
from core.platforms.reference import ReferencePlatform
from core.settings import EngineSettings
from core_triton import vendor
from tests.parallel.test_equivalence import MTP, PARAMS, PROMPTS, assert_same, ranks
from tests.support import hub
from tests.support.checkpoints import random_tokens
from tests.support.mtp import DeepseekMTP
from tests.support.oracle import tiny

EXPERTS, TOP_K, WIDTH = 30, 3, 4  # eight ranks do not divide the experts
MATRICES = torch.randn(EXPERTS, WIDTH, generator=torch.Generator().manual_seed(0))


def mixture(x, ids, weights):
    return (x[:, None] * MATRICES[ids] * weights[..., None]).sum(1)


def exchanged(counts, per_rank, ragged, kernels=None, experts=EXPERTS):
    """Run a thread for each rank. Returns the results, the right ones, and the experts' rows."""
    server, platform = open_store("127.0.0.1"), ReferencePlatform(EngineSettings())

    def site(op, spec):
        return SimpleNamespace(run=(kernels or {}).get(op, op))

    def rank_main(rank):
        store, rows = open_store("127.0.0.1", server.port), []
        layout = ParallelLayout(1, 1, 1, len(counts))
        groups = Rendezvous(layout, rank, store, "127.0.0.1").connect_groups(platform)
        context = SimpleNamespace(groups=groups, dp_step=DPStep(ragged), dtype="float32", site=site)

        def own_experts(x, ids, weights):
            rows.append(len(x))
            share = ids // per_rank == rank if per_rank else 1 / len(counts)
            return mixture(x, ids, weights * share)

        seeded, tokens = torch.Generator().manual_seed(rank), counts[rank]
        x, weights = (torch.randn(tokens, n, generator=seeded) for n in (WIDTH, TOP_K))
        ids = torch.rand(tokens, experts, generator=seeded).topk(TOP_K).indices.int()
        found = TokenExchange(context, WIDTH, TOP_K, per_rank)(x, ids, weights, own_experts)
        ops.all_gather(torch.zeros(1), groups.attention)  # so that no rank hangs up early
        return found, mixture(x, ids, weights), sum(rows)

    with ThreadPoolExecutor(len(counts)) as pool:
        return zip(*pool.map(rank_main, range(len(counts))), strict=True)


@pytest.mark.parametrize("per_rank", [0, 4])
def test_one_long_prompt_among_eight_ranks_is_not_multiplied(per_rank):
    found, expected, rows = exchanged([1, 1, 8192, 1, 1, 1, 1, 1], per_rank, ragged=True)
    torch.testing.assert_close(found, expected)
    print(f"rows through each rank's experts: {rows}")
    assert max(rows) <= 8199
    assert not per_rank or sum(rows) <= TOP_K * 8199


def test_a_rank_whose_experts_nobody_chose_runs_none():
    found, expected, rows = exchanged([5, 1, 2], 10, ragged=True, experts=10)
    torch.testing.assert_close(found, expected)
    assert rows == (8, 0, 0)


def test_a_decode_gets_the_same_bits_beside_a_prefill():
    (padded, expected, _), (ragged, _, _) = (exchanged([6] * 3, 10, each) for each in (False, True))
    torch.testing.assert_close(padded, expected)
    torch.testing.assert_close(padded, ragged, atol=0, rtol=0)


def test_the_gpu_platforms_calls_of_the_library():
    kernels = {ops.all_gather: vendor.all_gather, ops.reduce_scatter: vendor.reduce_scatter}
    found, expected, _ = exchanged([6] * 3, 10, False, kernels)
    torch.testing.assert_close(found, expected)


COUNTING = """
import os
from core.layers import Experts
mix = Experts._mix

def counted(self, x, *rest, **options):
    with open(f"{os.environ['ROWS_FOLDER']}/{os.getpid()}", "a") as file:
        print(len(x), file=file)
    return mix(self, x, *rest, **options)

Experts._mix = counted
"""


@pytest.mark.parametrize(
    ("count", "tokens"), [(2, 400), pytest.param(8, 8192, marks=pytest.mark.full)]
)
def test_no_rank_is_padded_to_anothers_prompt(install_plugin, monkeypatch, tmp_path, count, tokens):
    (folder := tmp_path / "rows").mkdir()
    settings = {"max_num_batched_tokens": tokens, "max_num_seqs": 1, "dtype": "float32"}
    settings["hf_overrides"] = {"max_position_embeddings": tokens + 16}
    prompt, params = random_tokens(tokens), SamplingParams(max_tokens=3, seed=0, logprobs=0)
    (expected,) = tiny(hub.saved("minimax-m2"), **settings).generate(prompt, params)

    monkeypatch.setenv("ROWS_FOLDER", str(folder))
    monkeypatch.setattr(Experts, "_mix", Experts._mix)  # the plugin loads in this process too
    install_plugin("counting", COUNTING)
    with tiny(hub.saved("minimax-m2"), **settings, **ranks(f"dp{count} dpa")) as llm:
        (found,) = llm.generate(prompt, params)
    assert found.outputs[0].token_ids == expected.outputs[0].token_ids
    wanted = pytest.approx(expected.outputs[0].cumulative_logprob, abs=1e-4)
    assert found.outputs[0].cumulative_logprob == wanted
    most = [max(map(int, file.read_text().split())) for file in folder.iterdir()]
    print(
        f"most rows through the experts: {max(most)}, {max(most) / tokens:.3f} times the real ones"
    )
    assert most == [tokens + count - 1] * count


WHOLE_STEPS = """
import pytest
from tests.core.test_whole_steps import whole_steps

patch = pytest.MonkeyPatch()
whole_steps.__wrapped__(patch)
"""


@pytest.mark.full
def test_captured_decodes_and_drafts_between_ragged_prefills(install_plugin, tmp_path, capfd):
    """Whole steps are captured as on a GPU, but by the CPU's capturer."""
    start = partial(tiny, DeepseekMTP(tmp_path).folder, dtype="float32", max_num_seqs=4, **MTP)
    expected = start().generate(PROMPTS, PARAMS)
    install_plugin("whole", WHOLE_STEPS)
    try:
        with start(max_num_batched_tokens=24, **ranks("dp2 dpa ep")) as llm:
            assert_same(llm.generate(PROMPTS, PARAMS), expected)
    finally:
        sys.modules.pop("whole").patch.undo()
    assert "cannot be captured" not in capfd.readouterr().err

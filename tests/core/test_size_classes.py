"""Where rivals are timed, each size of step gets its fastest kernel; and first-start tuning."""

import sys
from functools import partial

import pytest
import torch

from core import ops
from core.attention import attention
from core.kernels import tuning, workloads
from core.kernels.selection import adopt_kernels, choose_kernels
from core.kernels.trial_process import run_trial
from core.kernels.trials import TrialRunner
from core.platforms.reference import ReferencePlatform
from core.plugins import Registry
from core.settings import EngineSettings
from core.weights import Packing
from core_triton.runtime.platform import GpuPlatform
from tests.plugins.triton_kernels.cases import BF16, F32, FN, fp8, grouped
from tests.support.gpus import emulated

KERNELS = """
from dataclasses import replace
from core import attention, ops

calls = []  # each is a provider, and what its call would cost

def multiply(name, cost):
    def linear(x, weight, bias):
        calls.append((name, cost(len(x))))
        return ops.linear(x, weight, bias)
    return linear

small, large = multiply("small", lambda n: n), multiply("large", lambda n: 20 + n / 8)
niche = multiply("niche", lambda n: 0.5 if n <= 4 else 9 * n)
allround = multiply("allround", lambda n: 2 + n / 2)
untouched, copied = (lambda weight: weight), (lambda weight: replace(weight))

class decodes(attention.attention.reference):
    layout, costs = "plain", (1, 9)
    def __call__(self, batch, *inputs):
        calls.append((type(self).__name__, self.costs[bool(batch.prefills)]))
        return super().__call__(batch, *inputs)

class prefills(decodes):
    costs = (9, 1)

class loner(decodes):
    layout, costs = None, (9, 0.5)
"""
ENTRY = """
from core.plugins import Kernel, hookimpl
@hookimpl
def core_kernels():
    repacks = {{"large": "untouched", "niche": "copied", "allround": "copied"}}
    for name in {names}:
        op = "attention" if name in ("decodes", "prefills", "loner") else "linear"
        repack = "rival_kernels:" + repacks[name] if name in repacks else None
        yield Kernel(op, name, "rival_kernels:" + name, platforms=("reference",), repack=repack)
"""
LINEAR = ops.LinearSpec(F32, 8, 8, Packing(F32), False)


def site_of(op, spec):
    site = ops.Site(op, spec)
    site.unless.add(None)
    return site


@pytest.fixture
def in_process(monkeypatch, tmp_path):
    """Trials run here, over an empty cache."""
    monkeypatch.setenv("CORE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(TrialRunner, "_run", lambda self, trial: run_trial(trial, self._platform))


class Clocked(ReferencePlatform):
    times_rivals = True

    def time(self, call):
        call()
        return sys.modules["rival_kernels"].calls[-1][1]


@pytest.fixture
def rivals(install_plugin, in_process):
    def install(*names):
        install_plugin("rivals", ENTRY.format(names=names), rival_kernels=KERNELS)
        settings = EngineSettings(model="m", max_num_seqs=8, max_num_batched_tokens=64)
        return Registry.discover(), Clocked(settings)

    yield install
    for module in ("rivals", "rival_kernels"):
        sys.modules.pop(module, None)


def served_by(choice, platform, *sizes):
    choice.bind(None)
    site, names = choice.site, []
    run = (lambda spec: site.run) if site.op.stateful else site.run
    for size in sizes:
        workloads.build(site.op, site.spec, run, ops.Samples(site.spec, platform), size).call()
        names.append(sys.modules["rival_kernels"].calls[-1][0])
    return names


def test_each_size_gets_its_fastest_kernel_on_every_rank(rivals):
    registry, platform = rivals("large", "small", "niche")
    (choice,) = choose_kernels([site_of(ops.linear, LINEAR)], registry, platform)
    assert choice.provider == "small+large"
    assert "wins at other sizes, but needs a layout of its own" in choice.rejected["niche"]
    decided = {choice.site.name: choice.decision}
    (adopted,) = adopt_kernels([site_of(ops.linear, LINEAR)], registry, platform, decided)
    for each in (choice, adopted):
        sizes = map(workloads.Size, (1, 16, 17, 64, 500))
        assert served_by(each, platform, *sizes) == ["small"] * 2 + ["large"] * 3


def test_a_layout_of_its_own_serves_every_size_or_none(rivals):
    registry, platform = rivals("small", "large", "allround")
    (choice,) = choose_kernels([site_of(ops.linear, LINEAR)], registry, platform)
    assert choice.provider == "allround"  # 4, 10, 18 and 34, against 4, 16, 24 and 28
    assert choice.site.layout == "rival_kernels:copied"


def test_backends_with_one_layout_share_the_decodes_and_the_prefills(rivals):
    registry, platform = rivals("loner", "prefills", "decodes")
    (choice,) = choose_kernels([site_of(attention, grouped(F32, 1, 1, 8, F32))], registry, platform)
    sizes = (workloads.Size(3, context=20), workloads.Size(30, decoding=False))
    assert served_by(choice, platform, *sizes) == ["decodes", "prefills"]
    assert "needs a layout of its own" in choice.rejected["loner"]


@pytest.fixture
def clock(monkeypatch, in_process):
    """Each timing takes a second, and wider tiles are faster. Returns the tiles that were timed."""
    timed = []

    def time(platform, call):
        (tile,) = platform.tiles.last_used.values()
        timed.append(tile)
        return 1 / tile.columns

    monkeypatch.setattr(GpuPlatform, "time", time)
    monkeypatch.setattr("time.monotonic", partial(len, timed))
    return timed


def test_a_first_start_tunes_for_a_bounded_time_and_a_second_does_not(clock):
    sites = [site_of(ops.linear, ops.LinearSpec(BF16, 16, 32, fp8(FN), False))]
    first, registry = (
        emulated("sm_90", tuning_seconds=6, max_num_batched_tokens=4),
        Registry.discover(),
    )
    tuning.tune_kernels(sites, registry, first)
    assert 6 <= len(clock) <= 7
    (tile,) = first.tiles.tuned.values()
    assert tile.columns > clock[0].columns

    clock.clear()
    second = emulated("sm_90", tuning_seconds=6)
    tuning.tune_kernels(sites, registry, second)
    assert (clock, second.tiles.tuned) == ([], first.tiles.tuned)


def test_a_rank_on_another_host_takes_the_first_ranks_tiles(clock, tmp_path):
    sites = [site_of(ops.linear, ops.LinearSpec(BF16, 16, 32, fp8(FN), False))]
    first = emulated("sm_90", tuning_seconds=3, max_num_batched_tokens=4)
    tuning.tune_kernels(sites, Registry.discover(), first)
    other = emulated("sm_90", cache_dir=tmp_path / "elsewhere")
    other.use_tuning(first.saved_tuning())
    assert other.tiles.tuned == first.tiles.tuned != {}


def test_tuning_refuses_a_tile_that_changes_the_result(clock, monkeypatch):
    platform = emulated("sm_90", tuning_seconds=9, max_num_batched_tokens=4)
    from core_triton.kernels import linear

    def wrong_when_wide(x, weight, bias, real=linear.linear):
        out = real(x, weight, bias)
        (tile,) = platform.tiles.last_used.values()
        return torch.zeros_like(out) if tile.columns > 64 else out

    monkeypatch.setattr(linear, "linear", wrong_when_wide)
    sites = [site_of(ops.linear, ops.LinearSpec(BF16, 16, 32, fp8(FN), False))]
    tuning.tune_kernels(sites, Registry.discover(), platform)
    assert [tile.columns for tile in platform.tiles.tuned.values()] == [64]

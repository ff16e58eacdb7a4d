"""Graphs, memory, pinning and tiles, on the emulator or with a made-up device."""

import json
import os
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from core.cli import main
from core.parallel import Group
from core.platforms import CaptureError, Platform
from core_triton.runtime import numa, timing
from core_triton.tiles import Tile, Tiles
from tests.support.gpus import emulated


def test_a_replay_has_the_scalars_and_addresses_of_its_capture():
    capturer = emulated("gfx942").capturer()
    from core_triton.kernels.norms import rms_norm

    state = SimpleNamespace(x=torch.full((2, 16), 3.0), eps=16.0)
    captured = state.x
    out, replay = capturer.capture(lambda: rms_norm(state.x, None, captured[0], None, state.eps)[0])
    assert out[0, 0] == pytest.approx(1.8)
    state.x, state.eps = torch.zeros(2, 16), 0.0
    replay()
    assert out[0, 0] == pytest.approx(1.8)
    captured.fill_(0)
    replay()
    assert out[0, 0] == 0


def test_a_change_in_place_after_a_break_happens_once():
    capturer, x = emulated("sm_90").capturer(), torch.ones(3)
    on_the_host = capturer.split(lambda tensor: tensor + tensor.sum().item())
    out, replay = capturer.capture(lambda: on_the_host(x * 2).mul_(10))
    assert out.tolist() == [80] * 3
    x += 1
    replay()
    assert out.tolist() == [160] * 3


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x * x[0].item(),
        lambda x: x[x > 0],
        lambda x: x.tolist(),
        lambda x: x + torch.tensor([1.0]),
    ],
)
def test_what_a_graph_cannot_hold_is_refused_before_capturing(step):
    platform = emulated("sm_90")
    platform.runtime.CUDAGraph = pytest.fail
    with pytest.raises(CaptureError):
        platform.capturer().capture(lambda: step(torch.ones(3)))


@pytest.fixture
def as_if_on_a_gpu():
    """An emulated platform that connects as a real one does."""
    platform = emulated("gfx942")
    platform.settings = platform.settings.model_copy(update={"emulate": None})
    return platform


def test_no_graph_begins_while_a_watchdog_polls_a_collective(as_if_on_a_gpu, monkeypatch):
    platform, polled, began = as_if_on_a_gpu, [], []

    class ProcessGroup(Mock):
        BackendType = torch.distributed.ProcessGroup.BackendType

        def _register_backend(self, device, kind, backend):
            self._wait_for_pending_works = backend.clear

    def backend(*_):
        polled.append([])
        return polled[-1]

    def graph(make=platform.runtime.CUDAGraph):
        began.append(sum(map(len, polled)))
        return make()

    def all_reduce(x):
        if not platform.runtime.capturing:  # a captured collective is not given to the watchdog
            for events in polled:
                events.append("event")
        return x + 1

    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(torch.distributed, "ProcessGroup", lambda *_: ProcessGroup())
    torch.distributed.ProcessGroup.BackendType = ProcessGroup.BackendType
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", Mock(side_effect=backend), False)
    platform.runtime.CUDAGraph = graph
    capturer, x = platform.capturer(), torch.ones(3)
    for _ in range(2):
        platform.connect(None, Group(), "127.0.0.1", 1)
    capturer.capture(lambda: all_reduce(capturer.split(all_reduce)(all_reduce(x))))
    assert began == [0, 0]


def test_the_wait_for_a_watchdog_reaches_the_backend(as_if_on_a_gpu, monkeypatch):
    """Through torch's real ProcessGroup. Gloo stands in for NCCL, and says when it is asked."""
    platform, store = as_if_on_a_gpu, torch.distributed.HashStore()
    gloo = Platform.connect(platform, store, Group(), "127.0.0.1", 10)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", Mock(return_value=gloo), False)
    platform.connect(store, Group(), "127.0.0.1", 10)
    with pytest.raises(CaptureError, match="supports waitForPendingWorks, but got gloo"):
        platform.capturer().capture(lambda: None)


def test_a_rank_is_pinned_within_its_mask_to_its_gpus_node(tmp_path, monkeypatch):
    (tmp_path / "0001:c1:00.0").mkdir()
    (tmp_path / "0001:c1:00.0/local_cpulist").write_text("4-7,12\n")
    masks = []
    monkeypatch.setattr(numa, "PCI", tmp_path)
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, mask: masks.append(mask))
    for bus, allowed in ((0xC1, {0, 5, 6, 12}), (0xC1, {0, 1}), (3, {5})):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, allowed=allowed: allowed)
        numa.pin_near(SimpleNamespace(pci_domain_id=1, pci_bus_id=bus, pci_device_id=0))
    assert masks == [{5, 6, 12}]


def test_tuning_walks_to_the_best_tile_past_ones_that_fail_and_keeps_it(tmp_path):
    tiles = Tiles("gfx942", file := tmp_path / "tiles.json")

    def cost():
        tile = tiles.get("fp8", 0, "a shape")
        if tile.rows > 16:
            raise RuntimeError("out of shared memory")
        return 1 + abs(tile.columns - 256) / 100 + abs(tile.stages - 3)

    timing.tune(tiles, cost)
    assert Tiles("gfx942", file).get("fp8", 0, "a shape") == Tile(16, 256, 256, 4, 3)
    assert Tiles("gfx942", file).get("fp8", 0, "another").columns == 64


@pytest.mark.parametrize(
    "text", ["{", '{"fp8 0 a": {"rows": 17, "columns": 64, "depth": 64, "warps": 4, "stages": 1}}']
)
def test_damaged_tiles_are_ignored_aloud(tmp_path, caplog, text):
    (file := tmp_path / "tiles.json").write_text(text)
    assert Tiles("gfx942", file).get("fp8", 0, "a").rows == 16
    assert "Ignoring the tuned tiles" in caplog.text


@pytest.mark.full
def test_bench_kernels_times_each_beside_torch_and_the_roofline(
    tiny_llama, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("CORE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("core.platforms.platform.timeit.repeat", lambda *_, **__: [1e-3])
    flags = "--platform cuda --emulate sm_90 --decode 2 --prefill 40 --context 50 --json --tune"
    assert main(["bench", "kernels", str(tiny_llama), *flags.split()]) == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert {row["op"] for row in rows} == {
        "activation",
        "attention",
        "linear",
        "rms_norm",
        "sample",
    }
    decode = next(row for row in rows if row["op"] == "attention")
    cached, queries = 2 * 64 * 2 * 2 * 24 * 2, 2 * 4 * 24 * 2  # four whole pages each, and bf16
    assert decode["roofline_microseconds"] == pytest.approx((cached + 2 * queries) / 3.35e6)
    assert decode["microseconds"] == decode["torch_microseconds"] == 1000
    assert (tmp_path / "tiles/sm_90-emulated.json").exists()

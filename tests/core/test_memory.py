import os

import pytest

from core.engine.cache_size import Budget, explain_length, size_cache
from core.errors import StartupError
from core.platforms.resources import host_memory, usable_cores
from core.settings import EngineSettings

GIB = 1 << 30
MEMINFO = f"MemTotal: {64 << 20} kB\nMemAvailable: {48 << 20} kB\n"


def machine(root, files):
    for name, text in {"proc/meminfo": MEMINFO, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    return root


def test_no_control_group(tmp_path):
    assert host_memory(machine(tmp_path, {})) == (64 * GIB, 48 * GIB)


def test_a_version_2_limit_on_an_ancestor(tmp_path, monkeypatch):
    files = {
        "proc/self/cgroup": "0::/pod/app\n",
        "sys/fs/cgroup/pod/app/memory.max": "max",
        "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/memory.max": 8 * GIB,
        "sys/fs/cgroup/pod/memory.current": 5 * GIB,
        "sys/fs/cgroup/pod/memory.stat": f"anon {2 * GIB}\ninactive_file {3 * GIB}\n",
        "sys/fs/cgroup/pod/cpu.max": "350000 100000",
    }
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    assert host_memory(machine(tmp_path, files)) == (8 * GIB, 6 * GIB)
    assert usable_cores(tmp_path) == 3


def test_version_1_limits_and_sibling_threads(tmp_path, monkeypatch):
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    files = {
        "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 4 * GIB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": GIB,
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": -1,
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
        **{siblings.format(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)},
    }
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 4})
    assert host_memory(machine(tmp_path, files)) == (4 * GIB, 3 * GIB)
    assert usable_cores(tmp_path) == 2


def sized(weights=150, **settings):
    """800 bytes are spare: 80 pages, of which the platform would take 20."""
    budget = Budget(2000, 1000, weights, 50, page=10, default_cache=lambda spare: spare // 4)
    return size_cache(EngineSettings(**settings), budget, model_limit=4096, max_num_seqs=4)


def test_an_unset_length_shrinks_and_says_so(caplog):
    assert sized() == (20, 320)
    explain_length(EngineSettings(), 320, model_limit=4096)
    assert "--max-model-len is 320" in caplog.text


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"max_model_len": 32}, (8, 32)),  # no more than every request could use
        ({"max_model_len": 800}, (50, 800)),
        ({"gpu_memory_utilization": 0.25}, (30, 480)),
        ({"gpu_memory_utilization": 1}, (80, 1280)),  # never more than is available
        ({"kv_cache_memory_bytes": 125}, (12, 192)),
    ],
)
def test_sizes(settings, expected):
    assert sized(**settings) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_model_len": 2000}, "Use --max-model-len 1280"),
        ({"weights": 5000}, "for weights"),
        ({"kv_cache_memory_bytes": "1k"}, "Lower it"),
        ({"gpu_memory_utilization": 0.05}, "Raise --gpu-memory-utilization"),
    ],
)
def test_what_cannot_fit_is_refused(settings, message):
    with pytest.raises(StartupError, match=message):
        sized(**settings)

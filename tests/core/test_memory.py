import os

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from core.engine.cache_size import (
    MemoryBudget,
    common_cache_size,
    size_cache,
    warn_of_lowered_limits,
)
from core.engine.cache_split import RequestLimits
from core.errors import StartupError
from core.platforms.resources import host_memory, usable_cores
from core.settings import EngineSettings
from core.step.cache_group import CacheGroup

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


FULL, WINDOW, STATE = CacheGroup(), CacheGroup("window", 128), CacheGroup("state")


def sized(weights=150, on_host=True, **settings):
    """800 bytes are spare: 80 pages, of which the platform would take 20."""
    budget = MemoryBudget(2000, 1000, weights, 50, {FULL: 10}, lambda n: n // 4, on_host=on_host)
    limits = RequestLimits(settings.get("max_model_len", 4096), 4, 512, 16)
    cache = size_cache(EngineSettings(**settings), budget, limits)
    return cache.pages[FULL], cache.max_len


def divided(page_bytes, memory, max_len=32768, lookahead=0, default=None, **settings):
    budget = MemoryBudget(memory, memory, 0, 0, page_bytes, lambda spare: default or spare)
    limits = RequestLimits(
        settings.get("max_model_len", max_len), settings.get("max_num_seqs", 64), 512, 16, lookahead
    )
    cache = size_cache(EngineSettings(**settings), budget, limits)
    assert budget.nbytes(cache.pages) <= memory
    return cache


def test_unset_limits_shrink_and_say_so(caplog):
    assert sized() == (20, 320)
    cache = divided({FULL: 1, STATE: 100}, 2000)
    warn_of_lowered_limits(EngineSettings(), cache, RequestLimits(32768, 64, 512, 16))
    assert "--max-model-len is 14400" in caplog.text
    assert "--max-num-seqs is 7" in caplog.text


def test_only_a_host_stops_at_what_its_requests_could_fill():
    """A GPU's spare memory has no other use, and is the prefix cache."""
    assert sized(max_model_len=32) == (8, 32)
    assert sized(max_model_len=32, on_host=False) == (20, 32)


def test_windows_take_what_the_requests_need_and_leave_the_rest():
    pages = divided({FULL: 1, WINDOW: 1}, 100_000).pages
    assert 64 * 128 // 16 < pages[WINDOW] < 2000
    assert pages[FULL] == 100_000 - pages[WINDOW]


def test_costly_windows_give_way_to_a_long_request():
    costly = {FULL: 1, CacheGroup("window", 1024): 10}
    assert divided(costly, 4000).max_len >= 4000 // 3 * 16  # equal pages would give 363 * 16
    assert divided(costly, 4000, max_model_len=40_000).max_len == 40_000
    with pytest.raises(StartupError, match="Use --max-model-len"):
        divided(costly, 4000, max_model_len=60_000)


def test_large_windows_leave_the_full_group_its_share():
    """Gemma 4's window pages are ten times as large, but a long request holds few of them."""
    window = CacheGroup("window", 1024)
    pages = divided({FULL: 1, window: 10}, 60_000).pages
    assert min(pages[FULL] // (8192 // 16), pages[window] // 70) >= 36  # equal pages would give 10


def test_a_model_with_only_windows_serves_requests_longer_than_its_cache():
    cache = divided({WINDOW: 1}, 100)
    assert (cache.pages, cache.max_len) == ({WINDOW: 100}, 32768)
    assert divided({WINDOW: 1}, 20).max_len == 320  # too few for a window and a chunk


def test_state_has_a_slot_for_each_draft_and_checkpoints_only_for_prefix_caching():
    groups = {FULL: 1, STATE: 100}
    assert divided(groups, 200_000, lookahead=2).pages[STATE] == 64 * 3 + 64 * 4
    assert divided(groups, 100_000, enable_prefix_caching=False).pages[STATE] == 64
    with pytest.raises(StartupError, match=r"recurrent state.*Use --max-num-seqs 7"):
        divided(groups, 2000, max_num_seqs=64)


def test_given_limits_exceed_the_default_share_only_as_far_as_they_need():
    groups = {FULL: 1, STATE: 100}
    within = divided(groups, 10_000, default=8000, max_num_seqs=50).pages
    assert within[FULL] + 100 * within[STATE] == 8000
    long = divided(groups, 10_000, default=2000, max_model_len=48_000).pages
    assert long == {FULL: 3000, STATE: 1 + 4}  # it still has checkpoints
    assert divided(groups, 10_000, default=8000, num_gpu_blocks_override=7000).pages == {
        FULL: 7000,
        STATE: 10,
    }


def test_a_length_that_cannot_fit_is_not_blamed_on_the_state():
    with pytest.raises(StartupError, match="Use --max-model-len"):
        divided({FULL: 1, STATE: 100}, 2000, max_num_seqs=4, max_model_len=48_000)


@given(
    page_bytes=st.dictionaries(
        st.sampled_from(
            [FULL, WINDOW, STATE, CacheGroup("window", 1024), CacheGroup("compressed", ratio=128)]
        ),
        st.integers(1, 100),
        min_size=1,
    ),
    memory=st.integers(500, 200_000),
    lookahead=st.sampled_from([0, 3]),
)
def test_a_restart_can_keep_the_length_that_the_first_start_chose(page_bytes, memory, lookahead):
    try:
        first = divided(page_bytes, memory, lookahead=lookahead)
    except StartupError:
        assume(False)
    again = divided(page_bytes, memory, lookahead=lookahead, max_model_len=first.max_len)
    assert again.max_len == first.max_len


def test_stages_with_different_groups_agree_on_all_of_them():
    first, second = divided({STATE: 100}, 2000), divided({WINDOW: 1, FULL: 1}, 1000)
    both = common_cache_size([first, second], 16)
    assert list(both.pages) == [FULL, WINDOW, STATE]
    assert (both.max_seqs, both.max_len) == (first.max_seqs, second.max_len)
    assert list(common_cache_size([first], 16).pages) == [FULL, STATE]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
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

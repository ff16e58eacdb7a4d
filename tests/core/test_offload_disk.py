"""The disk tier's files and budget."""

import fcntl
import hashlib
import shutil
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from core.connectors.offload.disk import DiskTier

PAGE = 4000  # with its header, one block
BLOCK = 4096


def key(number):
    return 1, number.to_bytes(32)


def page(number):
    return key(number), memoryview(hashlib.shake_128(b"%d" % number).digest(PAGE))


def read(tier, number):
    buffer = memoryview(bytearray(PAGE))
    return tier.read(key(number), buffer) and buffer == page(number)[1]


def files(folder):
    return sorted(folder.glob("pages/??/*.kv"))


def test_the_format_is_as_documented(tmp_path):
    DiskTier(tmp_path, BLOCK, b"model").write([((1, b"hash"), memoryview(b"bytes"))])
    name = hashlib.sha256(b"model\0\1hash").hexdigest()
    sizes = (5).to_bytes(8, "little") + zlib.crc32(b"bytes").to_bytes(4, "little")
    expected = b"COREKV\1\0" + bytes.fromhex(name) + sizes + b"bytes"
    assert (tmp_path / "pages" / name[:2] / f"{name}.kv").read_bytes() == expected


@pytest.mark.parametrize(
    "damage",
    [
        lambda good, _: b"",
        lambda good, _: good[:-1],
        lambda good, _: good[:52] + bytes(PAGE),
        lambda good, _: good[:6] + b"\2" + good[7:],
        lambda _, other: other,
    ],
    ids=["empty", "short", "zeroed", "newer version", "another page"],
)
def test_a_bad_file_is_not_served_and_makes_way(tmp_path, damage):
    tier = DiskTier(tmp_path, 9 * BLOCK, b"")
    tier.write([page(0)])
    (file,) = files(tmp_path)
    tier.write([page(1)])
    (other,) = set(files(tmp_path)) - {file}
    file.write_bytes(damage(file.read_bytes(), other.read_bytes()))
    assert not tier.read(key(0), memoryview(bytearray(PAGE)))
    tier.write([page(0)])
    assert read(tier, 0)
    assert read(tier, 1)


def test_unused_pages_go_first_and_a_prefix_goes_from_its_end(tmp_path):
    tier = DiskTier(tmp_path, 10 * BLOCK, b"")
    tier.write([*map(page, range(10))])
    assert tier.touch([(key(n), n) for n in (*range(8), 99)]) == [True] * 8 + [False]
    tier.write([*map(page, range(10, 13))])
    assert [n for n in range(13) if read(tier, n)] == [0, 1, 2, 3, 4, 5, 10, 11, 12]


def test_writers_share_one_budget_and_delete_nothing_else(tmp_path):
    (bystander := tmp_path / "pages/ab/notes.txt").parent.mkdir(parents=True)
    bystander.write_text("mine")
    (tmp_path / "pages/usage").write_text("garbage")

    def fill(writer):
        tier = DiskTier(tmp_path, 20 * BLOCK, b"%d" % writer)
        for first in range(0, 60, 3):
            tier.write([*map(page, range(first, first + 3))])
        tier.write([*map(page, range(100, 130))])  # more than all of the budget

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(fill, range(4)))
    assert len(files(tmp_path)) == 20
    DiskTier(tmp_path, 10 * BLOCK, b"a smaller budget")
    assert len(files(tmp_path)) == 9
    assert bystander.read_text() == "mine"


def test_a_lock_that_is_never_released_fails_writes_after_one_wait(tmp_path, monkeypatch):
    tier = DiskTier(tmp_path, 10 * BLOCK, b"", lock_timeout=0.02)
    with (tmp_path / "pages/usage").open() as suspended:
        fcntl.flock(suspended, fcntl.LOCK_EX)
        with pytest.raises(TimeoutError, match="kept it locked"):
            tier.write([page(0)])
        with monkeypatch.context() as patch, pytest.raises(TimeoutError):  # noqa: PT012
            patch.setattr(time, "sleep", lambda _: pytest.fail("it waited again"))
            tier.write([page(1)])
    tier.write([page(2)])
    assert [read(tier, number) for number in range(3)] == [False, False, True]


def test_the_folder_may_be_deleted_while_in_use(tmp_path):
    tier = DiskTier(tmp_path / "kv", 2 * BLOCK, b"")
    tier.write([page(0), page(1)])
    shutil.rmtree(tmp_path / "kv")
    assert not read(tier, 0)
    tier.write([page(0), page(2)])
    assert read(tier, 0)


def test_it_leaves_a_twentieth_of_a_small_disk_free(tmp_path, monkeypatch):
    def disk_usage(_):
        used = (others + len(files(tmp_path))) * BLOCK
        return 100 * BLOCK, used, 100 * BLOCK - used

    others = 85
    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    tier = DiskTier(tmp_path, 1000 * BLOCK, b"")
    for number in range(30):
        tier.write([page(number)])
        assert read(tier, number)
        assert len(files(tmp_path)) <= 10
    others = 96
    with pytest.raises(OSError, match="nearly filled its disk"):
        tier.write([page(30)])
    assert not files(tmp_path)

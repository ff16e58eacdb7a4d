"""Hub models, from a hub on loopback that can be slow, stall, or move on."""

import shutil
import threading
import time

import pytest
from filelock import FileLock
from huggingface_hub import hf_hub_download, snapshot_download

from core.errors import StartupError
from core.frontend.assets import Assets
from core.loading.repository import Repository
from core.loading.source import download_weights
from core.plugins.configuration import configure
from tests.support.checkpoints import SMOL
from tests.support.fake_hub import etag, fake_hub

NAME = "some/model"
CHAT = [{"role": "user", "content": "Hello"}]
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


@pytest.fixture
def hub(folder, tmp_path):
    with fake_hub(tmp_path / "cache") as hub:
        hub.push(NAME, folder)
        yield hub


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def load(name=NAME, **settings):
    return Assets.load(*configure(model=name, **{"skip_tokenizer_init": True} | settings))


def download(source, **settings):
    return download_weights(source, configure(**settings)[0])


def test_offline_a_missing_generation_config_is_named(hub, go_offline):
    for file in ("config.json", "model.safetensors"):
        hf_hub_download(NAME, file)
    go_offline()
    with pytest.raises(StartupError, match=r"generation_config\.json of some/model is not in the"):
        load()


@pytest.mark.parametrize("cached_by", ["core", "snapshot_download"])
def test_offline_a_model_that_has_no_generation_config_starts(hub, folder, go_offline, cached_by):
    (folder / "generation_config.json").unlink()
    commit = hub.push(NAME, folder)
    download(load().source) if cached_by == "core" else snapshot_download(NAME)
    go_offline()
    assert load().source.commit == commit


def test_named_chat_templates_give_the_same_prompt_as_from_a_folder(folder, tmp_path, go_offline):
    for file in Repository(SMOL, None, None).folder.glob("tokenizer*.json"):
        shutil.copy(file, folder)
    (folder / "additional_chat_templates").mkdir()
    (folder / "chat_template.jinja").write_text("plain {{ messages[0].content }}")
    tool_use = "{{ tools[0].function.name }} for {{ messages[0].content }}"
    (folder / "additional_chat_templates/tool_use.jinja").write_text(tool_use)
    with fake_hub(tmp_path / "cache") as hub:
        hub.push(NAME, folder)
        for name in (folder, NAME):
            tokenizer = load(name, skip_tokenizer_init=False).tokenizer.pretrained
            assert tokenizer.apply_chat_template(CHAT, [TOOL], tokenize=False) == "f for Hello"

        other = tmp_path / "partial"
        snapshot_download(NAME, cache_dir=other, ignore_patterns="additional*")
        go_offline()
        with pytest.raises(StartupError, match=r"additional_chat_templates/.* is not in the cache"):
            load(download_dir=other, skip_tokenizer_init=False)


@pytest.mark.parametrize("answers", [0, 1])
def test_a_stalled_hub_gives_way_to_the_cached_copy(hub, folder, answers, monkeypatch, caplog):
    cached = download(load().source)
    (folder / "generation_config.json").write_text('{"temperature": 0.5}')
    hub.push(NAME, folder)
    monkeypatch.setattr("core.loading.hub.CACHED_TIMEOUT", 0.3)
    hub.requests.clear()
    hub.before = lambda *_: len(hub.requests) > answers and hub.stall()
    for _ in range(2):  # the second shows that the cache still names the whole copy
        assert load().source.shards == cached.shards
    assert "Using the cached copy" in caplog.text


def test_a_cached_model_costs_one_request(hub):
    download(load().source)
    hub.requests.clear()
    download(load().source)
    assert len(hub.requests) == 1


def test_a_slow_hub_is_waited_for_when_nothing_is_cached(hub, monkeypatch):
    monkeypatch.setattr("core.loading.hub.CACHED_TIMEOUT", 0.05)
    hub.before = lambda method, path: path.startswith("/api") and time.sleep(0.3)
    assert download(load().source).shards[0].endswith("model.safetensors")


def test_a_stalled_download_ends(hub):
    source = load().source
    hub.before = hub.stall
    with pytest.raises(StartupError, match=r"no progress for 0\.3 s.*--download-timeout"):
        download(source, download_timeout=0.3)


def test_a_lock_is_waited_for_only_while_its_holder_makes_progress(hub, folder, tmp_path):
    source, blob = load().source, etag((folder / "model.safetensors").read_bytes())
    storage = tmp_path / "cache/models--some--model"
    lock = FileLock(storage.parent / ".locks" / storage.name / f"{blob}.lock", thread_local=False)
    lock.acquire()
    with pytest.raises(StartupError, match=r"no progress .* holds a lock in .*\.locks"):
        download(source, download_timeout=0.3)

    def hold_and_write():
        for size in range(30):
            (storage / f"blobs/{blob}.other.incomplete").write_bytes(bytes(size))
            time.sleep(0.1)
        lock.release()

    threading.Thread(target=hold_and_write).start()
    assert download(source, download_timeout=2).shards == source.shards


def test_every_rank_and_restart_loads_the_commit_that_was_first_resolved(hub, folder, tmp_path):
    source, weights = load().source, (folder / "model.safetensors").read_bytes()
    (folder / "model.safetensors").write_bytes(b"pushed later")
    assert hub.push(NAME, folder) != source.commit
    for host in ("first", "second"):
        (shard,) = download(source, download_dir=tmp_path / host).shards
        assert (tmp_path / host / shard).read_bytes() == weights
        assert shard.startswith(str(tmp_path / host))

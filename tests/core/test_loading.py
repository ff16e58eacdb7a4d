import json
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from core import SamplingParams
from core.errors import StartupError
from core.kernels.selection import choose_kernels
from core.loading import shards
from core.loading.model import PlannedModel
from core.loading.repository import Repository
from core.loading.source import describe_without_download
from core.parallel.layout import Groups, Place
from core.platforms import Platform
from core.platforms.reference import ReferencePlatform
from core.plugins.configuration import configure
from tests.support import checkpoints
from tests.support.oracle import errors, reference_model, scored, tiny
from tests.support.processes import run_core

PROMPT = checkpoints.random_tokens(40)


@pytest.fixture
def sharded(tmp_path):
    return checkpoints.write(tmp_path / "model", "llama", shard_size="200KB")


def shard(folder):
    return sorted(folder.glob("*.safetensors"))[1]


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def drop_tensor(folder):
    tensors = load_file(shard(folder))
    tensors.popitem()
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, shard(folder))


def test_shards_are_read_in_slices(sharded, monkeypatch):
    monkeypatch.setattr("core.loading.shards.SLICE_BYTES", 5000)
    assert errors(tiny(sharded, dtype="float32"), reference_model(sharded), PROMPT).max() < 2e-4


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: shard(f).unlink(), r"shard .*00002-of.* is missing"),
        (lambda f: shard(f).write_bytes(shard(f).read_bytes()[:-9]), r"00002-of.* is truncated"),
        (lambda f: shard(f).write_text("version https://git-lfs"), "is truncated, damaged"),
        (drop_tensor, "has no tensor model"),
        (lambda f: edit_config(f, intermediate_size=64), r"gate_proj.*\[200, 96\].*\[64, 96\]"),
        (lambda f: edit_config(f, architectures=["Novel"]), "Novel: .*install a plugin"),
        (lambda f: edit_config(f, hidden_size="wide"), "config of .* is not valid"),
        (lambda f: edit_config(f, hidden_act="swoosh"), "activation 'swoosh'"),
        (lambda f: edit_config(f, quantization_config={"quant_method": "hqq"}), "'hqq'"),
        (lambda f: edit_config(f, rope_scaling={"type": "novel", "factor": 2}), "'novel'"),
        (lambda f: (f / "config.json").write_text("{"), "Cannot read .*config.json"),
        (
            lambda f: edit_config(f, rope_scaling={"type": "yarn", "factor": "4"}),
            "numbers|not valid",
        ),
        (
            lambda f: (f / "generation_config.json").write_text('{"eos_token_id": "2"}'),
            "should be ids",
        ),
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: [p.unlink() for p in f.glob("model*")], "no .safetensors"),
        (shutil.rmtree, "no folder"),
    ],
)
def test_each_fault_has_its_message(sharded, damage, message):
    damage(sharded)
    with pytest.raises(StartupError, match=message):
        tiny(sharded, platform="reference")


def test_a_fault_found_in_the_engine_is_one_line_from_the_server(sharded):
    shard(sharded).write_bytes(b"cut")
    result = run_core("serve", sharded, "--port=0", "--skip-tokenizer-init", "--log-level=error")
    assert result.returncode == 1
    assert result.stderr.startswith("core serve: The shard")
    assert result.stderr.count("\n") == 1


def test_tensors_that_the_config_leaves_out_are_reported(sharded, caplog):
    tiny(sharded, platform="reference", hf_overrides={"num_hidden_layers": 1})
    assert "no use for 9 of the checkpoint's tensors" in caplog.text


def test_remote_code_is_never_run(sharded, caplog):
    (sharded / "custom.py").write_text("raise SystemExit('it ran')")
    edit_config(sharded, auto_map={"AutoConfig": "custom.A", "AutoTokenizer": ["custom.B", None]})
    llm = tiny(sharded, platform="reference", trust_remote_code=True, log_level="info")
    assert llm.generate(PROMPT)[0].finished
    assert "never runs a checkpoint's code" in caplog.text


def test_an_override_of_the_scaling_keeps_the_base(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    plain = checkpoints.write(tmp_path / "plain", "llama", rope_theta=77.0)
    scaled = checkpoints.write(tmp_path / "yarn", "llama", rope_theta=77.0, rope_scaling={**yarn})
    llm = tiny(plain, dtype="float32", hf_overrides={"rope_scaling": yarn})
    assert llm.max_model_len == 2048
    assert errors(llm, reference_model(scaled), PROMPT).max() < 2e-4


def test_dummy_weights_need_only_a_config_and_are_random_and_finite(tiny_llama, tmp_path):
    shutil.copy(tiny_llama / "config.json", tmp_path)
    llm = tiny(tmp_path, load_format="dummy", skip_tokenizer_init=False)
    values = scored(llm.generate(PROMPT, SamplingParams(logprobs=0, prompt_logprobs=0))[0])
    assert values.isfinite().all()
    assert values.std() > 0.01


def test_a_shard_is_not_opened_again_for_each_tensor(tiny_llama, monkeypatch):
    opened, safe_open = [], shards.safe_open
    monkeypatch.setattr(shards, "SLICE_BYTES", 5000)
    monkeypatch.setattr(shards, "safe_open", lambda *a, **k: opened.append(a) or safe_open(*a, **k))
    llm = tiny(tiny_llama, platform="reference")
    assert 0 < len(opened) <= 3  # for its header, and by the loader and its prefetching thread
    held = {path.resolve() for path in Path("/proc/self/fd").iterdir() if path.exists()}
    assert llm.max_model_len
    assert (tiny_llama / "model.safetensors").resolve() not in held


def test_ranks_divide_the_hosts_cores_while_they_load(tiny_llama, monkeypatch):
    class DevicePlatform(ReferencePlatform):
        """Like a GPU's platform, it leaves torch's threads as they are."""

        __init__ = Platform.__init__

    threads, seen, read_into = [64], set(), shards.ShardedCheckpoint.read_into
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.setattr("core.loading.model.usable_cores", lambda: 32, raising=False)
    monkeypatch.setattr(
        shards.ShardedCheckpoint, "read_into", lambda *a: seen.add(threads[-1]) or read_into(*a)
    )
    settings, registry = configure(model=tiny_llama)
    platform, source = (
        DevicePlatform(settings, Place(3, 8)),
        describe_without_download(settings, registry),
    )
    planned = PlannedModel.build(source, platform, registry, Groups())
    for choice in choose_kernels([*planned.context.sites.values()], registry, platform):
        choice.bind(None)
    planned.load(64)
    assert (seen, threads[-1]) == ({4}, 64)


@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "NovelForCausalLM"])
def test_a_model_type_that_transformers_lacks_may_scale_its_rope(sharded, architecture):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    edit_config(sharded, model_type="novel", architectures=[architecture], rope_scaling=yarn)
    source = describe_without_download(*configure(model=sharded))
    assert (source.config["model_type"], source.max_len) == ("novel", 2048)
    assert source.fallback == (architecture == "NovelForCausalLM")


def test_another_tokenizer_can_be_named(tiny_llama):
    with pytest.raises(StartupError, match="--tokenizer"):
        tiny(tiny_llama, skip_tokenizer_init=False)
    llm = tiny(tiny_llama, skip_tokenizer_init=False, tokenizer="gpt2")
    assert llm.generate("a")[0].prompt_token_ids == [64]


PEAK = """
import re, sys, pathlib, core.frontend.llm
from tests.support.oracle import tiny
def kib(name): return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
tiny(sys.argv[1]).close()
pathlib.Path("/proc/self/clear_refs").write_text("5")
before = kib("VmRSS")
llm = tiny(sys.argv[2], load_format=sys.argv[3], num_gpu_blocks_override=4)
print((kib("VmHWM") - before) * 1024, (kib("VmRSS") - before) * 1024)
"""


@pytest.mark.parametrize("load_format", ["auto", pytest.param("dummy", marks=pytest.mark.full)])
def test_weights_are_resident_once(tiny_llama, tmp_path, load_format):
    shape = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 10}
    folder = checkpoints.write(tmp_path, "llama", torch.float32, **shape)
    stored = (folder / "model.safetensors").stat().st_size
    command = [sys.executable, "-c", PEAK, tiny_llama, folder, load_format]
    peak, resident = map(int, subprocess.check_output(command).split())
    assert 0.97 * stored < resident <= peak < 1.3 * stored


class _Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        code = "GatedRepo" if "gated" in self.path else "RepoNotFound"
        code = "RevisionNotFound" if "revision" in self.path else code
        self.send_response(403 if code == "GatedRepo" else 404)
        self.send_header("X-Error-Code", code)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("some/gated", None, "gated. Accept its terms"),
        ("some/misspelt", None, "Check the spelling"),
        ("some/model", "v9", "no revision 'v9'"),
        ("not a name", None, "neither a folder nor a hub name"),
    ],
)
def test_the_hubs_refusals(monkeypatch, name, revision, message):
    with HTTPServer(("127.0.0.1", 0), _Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", endpoint)
        with pytest.raises(StartupError, match=message):
            Repository(name, revision, None)
        hub.shutdown()


def test_a_start_with_no_network_uses_the_download_dir(monkeypatch, tmp_path):
    online = Repository("gpt2", "main", tmp_path)
    assert online.folder.is_relative_to(tmp_path)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", endpoint)
        offline = Repository("gpt2", None, tmp_path)
        assert offline.read_json("config.json")["n_embd"] == 768
        with pytest.raises(StartupError, match=r"not in the cache.*cannot be reached"):
            offline.download_weights()
        (online.folder / "model.safetensors").touch()
        assert offline.download_weights() == [online.folder / "model.safetensors"]
        with pytest.raises(StartupError, match="cannot be reached"):
            Repository("some/other", None, tmp_path)

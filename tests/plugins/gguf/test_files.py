"""Naming, finding and refusing GGUF files."""

import json
import os
import random
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from core import SamplingParams
from core.cli import main
from core.errors import StartupError
from core.frontend.assets import Assets
from core.inspection import inspect_model
from core.plugins.configuration import configure
from core_quant_int.gguf import entries
from tests.support import checkpoints
from tests.support.fake_hub import fake_hub
from tests.support.gguf_files import convert, write_gguf
from tests.support.oracle import errors, reference_model, scored, tiny
from tests.support.processes import wait_for

PROMPT = checkpoints.random_tokens(20)


@pytest.fixture(scope="module")
def model(tiny_llama):
    return convert(tiny_llama)


def assets(name, **settings):
    return Assets.load(*configure(model=str(name), **{"skip_tokenizer_init": True} | settings))


def check(name):
    """Everything that is done before weights load."""
    return inspect_model(*configure(model=str(name)))


@pytest.fixture(scope="module")
def repository(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    (folder / "F32").mkdir()
    (folder / "config.json").write_text('{"model_type": "llama"}')  # as some publishers leave
    write_gguf(folder / "F32/Tiny-F32.gguf", *model, parts=3)
    for name in ("Tiny-Q4_K_M", "Tiny-UD-Q4_K_M", "Tiny.Q6_K_L", "mmproj-F32", "A-Q8_0", "B-Q8_0"):
        write_gguf(folder / f"{name}.gguf", *model, lambda _: Type.Q8_0)
    return folder


@pytest.mark.parametrize(
    ("suffix", "first", "count"),
    [
        (":q4_k_m", "Tiny-Q4_K_M.gguf", 1),
        (":UD-Q4_K_M", "Tiny-UD-Q4_K_M.gguf", 1),
        (":Q6_K_L", "Tiny.Q6_K_L.gguf", 1),
        (":F32", "Tiny-F32-00001-of-00003.gguf", 3),
        (":B-Q8_0.gguf", "B-Q8_0.gguf", 1),
        ("/F32", "Tiny-F32-00001-of-00003.gguf", 3),
        ("/F32/Tiny-F32-00002-of-00003.gguf", "Tiny-F32-00001-of-00003.gguf", 3),
    ],
)
def test_a_name_chooses_its_files(repository, suffix, first, count):
    shards = assets(f"{repository}{suffix}").source.shards
    assert (shards[0].rpartition("/")[2], len(shards)) == (first, count)


@pytest.mark.parametrize(
    ("suffix", "message"),
    [
        ("", "several model files: A-Q8_0.gguf, .*Choose one"),
        (":Q8_0", r"several model files: A-Q8_0.gguf, B-Q8_0.gguf\. "),
        (":Q6_K", "no model file for 'Q6_K'. It has A-Q8_0.gguf"),
        ("/absent.gguf", "There is no file"),
    ],
)
def test_a_name_that_chooses_no_one_file(repository, suffix, message):
    with pytest.raises(StartupError, match=message):
        assets(f"{repository}{suffix}")


def test_a_variant_from_the_hub_and_then_offline(repository, tiny_llama, tmp_path, monkeypatch):
    with fake_hub(tmp_path) as hub:
        hub.push("some/Tiny-GGUF", repository)
        llm = tiny("some/Tiny-GGUF:F32", dtype="float32")
        assert errors(llm, reference_model(tiny_llama), PROMPT).max() < 2e-4
        fetched = {path for _, path in hub.requests if ".gguf" in path}
        assert len(fetched) == 3
        assert assets("some/Tiny-GGUF/A-Q8_0.gguf").source.shards[0].endswith("A-Q8_0.gguf")

        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        assert len(assets("some/Tiny-GGUF:F32").source.shards) == 3
        with pytest.raises(StartupError, match=r"'Q4_K_M' .* not in the cache, and HF_HUB_OFFLINE"):
            assets("some/Tiny-GGUF:Q4_K_M")


def test_a_hub_file_is_planned_or_refused_from_its_header(model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(entries, "CONTAINER", replace(entries.CONTAINER, header_bytes=4096))
    (folder := tmp_path / "repository").mkdir()
    path = write_gguf(folder / "a-Q8_0.gguf", *model, lambda _: Type.Q8_0)
    write_gguf(folder / "a-F32.gguf", model[0] | {"general.architecture": "rwkv7"}, model[1])
    with fake_hub(tmp_path / "cache") as hub:
        hub.push("some/model", folder)
        assert main(["plan", "some/model:Q8_0", "--json", "--max-model-len=16"]) == 0
        planned = json.loads(capsys.readouterr().out)["weight_bytes_per_device"]
        assert planned == pytest.approx(path.stat().st_size, rel=0.03)
        with pytest.raises(StartupError, match="is a rwkv7 model"):
            assets("some/model:F32")
    assert not list(tmp_path.glob("cache/**/*.gguf"))


def test_a_killed_process_leaves_no_unpacked_files(repository, tmp_path):
    script = f"""
import os, signal
from core.loading.source import open_repository
from core.plugins.configuration import configure
for _ in range(2):
    folder = open_repository(*configure(model="{repository}:F32")).folder
    print(folder / "config.json", (folder / "config.json").exists(), flush=True)
os.killpg(0, signal.SIGKILL)
"""
    (temporary := tmp_path / "a b\nc").mkdir()
    (kept := temporary / "core-model-of-another").mkdir()
    ended = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"TMPDIR": str(temporary)},
        capture_output=True,
        text=True,
        process_group=0,
    )
    assert ended.returncode == -signal.SIGKILL, ended.stderr
    assert ended.stdout.count(str(temporary)) == ended.stdout.count("config.json True") == 2
    wait_for(lambda: list(temporary.iterdir()) == [kept], seconds=30)


def without(mapping, key):
    return {name: value for name, value in mapping.items() if name != key}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda m, t: (m | {"general.architecture": "rwkv7"}, t),
            "a rwkv7 model.* it reads .*llama",
        ),
        (lambda m, t: (m | {"general.type": "adapter"}, t), "is an adapter"),
        (lambda m, t: (without(m, "embedding_length"), t), "has no llama.embedding_length"),
        (lambda m, t: (m | {"embedding_length": "wide"}, t), "damaged"),
        (lambda m, t: (m | {"block_count": 2**31 - 1}, t), "claims 2147483647 layers"),
        (lambda m, t: (m | {"feed_forward_length": 64}, t), r"ffn_gate.*\[200, 96\].*\[64, 96\]"),
        (lambda m, t: (m | {"rope.scaling.type": "longrope"}, t), "rope scaling 'longrope'"),
        (lambda m, t: (m | {"attention.temperature_scale": 0.1}, t), "sets attention.temperature"),
        (
            lambda m, t: (m, without(t, "blk.1.ffn_up.weight")),
            "no tensor for model.layers.1.mlp.up",
        ),
        (
            lambda m, t: (m, t | {"blk.0.attn_q.scale": np.ones(1, "f")}),
            "tensor blk.0.attn_q.scale",
        ),
    ],
)
def test_an_unsupported_model_is_named(model, tmp_path, change, message):
    with pytest.raises(StartupError, match=message) as refusal:
        check(write_gguf(tmp_path / "odd.gguf", *change(*model)))
    assert "odd.gguf" in str(refusal.value)


def with_type(data, number):
    at = data.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 2 * 8
    return data[:at] + number.to_bytes(4, "little") + data[at + 4 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-40], "is truncated"),
        (lambda data: data[:300], "is truncated"),
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"version https://git-lfs", "not a GGUF file.*Git LFS"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "not little-endian"),
        (lambda data: with_type(data, 200), "type that the gguf library does not know"),
        (lambda data: with_type(data, Type.I8), "token_embd.weight .* is stored as I8"),
    ],
)
def test_a_damaged_file_is_named(model, tmp_path, damage, message):
    path = write_gguf(tmp_path / "bad.gguf", *model)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(StartupError, match=message) as refusal:
        check(path)
    assert "bad.gguf" in str(refusal.value)


def test_any_damage_to_the_header_is_a_refusal_or_harmless(model, tmp_path):
    vocabulary = {"tokenizer.ggml.tokens": ["a", "b"], "tokenizer.ggml.token_type": [1, 1]}
    path = write_gguf(tmp_path / "bad.gguf", model[0] | vocabulary, model[1])
    data, seeded, refused = path.read_bytes(), random.Random(0), 0
    settings, registry = configure(model=str(path))
    for _ in range(60):
        at = seeded.randrange(data.index(b"blk.1"))
        path.write_bytes(data[:at] + bytes([seeded.choice((0, 1, 9, 255))]) + data[at + 1 :])
        try:
            inspect_model(settings, registry)
        except StartupError:
            refused += 1
    assert refused > 20


def test_the_parts_of_a_split_file_must_belong_together(model, tmp_path):
    first = write_gguf(tmp_path / "m.gguf", *model, parts=2)
    second = tmp_path / "m-00002-of-00002.gguf"
    with pytest.raises(StartupError, match="is part 2 of 2, but its name makes it part 1 of 1"):
        check(second.rename(tmp_path / "renamed.gguf"))
    with pytest.raises(StartupError, match=r"00002-of-00002\.gguf, a part of .* is missing"):
        check(first)


def test_quantising_a_full_precision_file(repository, tiny_llama, tmp_path):
    """At load and into a folder, it gives what the checkpoint that it was made from gives."""
    params, name = SamplingParams(max_tokens=0, prompt_logprobs=0), f"{repository}:F32"
    assert main(["quantize", name, "-q", "fp8", "--output", str(tmp_path / "fp8")]) == 0
    expected = scored(tiny(tiny_llama, quantization="fp8").generate(PROMPT, params)[0])
    for llm in (tiny(name, quantization="fp8"), tiny(tmp_path / "fp8")):
        assert (scored(llm.generate(PROMPT, params)[0]) - expected).abs().max() < 1e-4


def test_without_the_wheel_its_name_is_given(repository):
    with pytest.raises(StartupError, match="Install the core-llm-quant-int wheel"):
        assets(repository / "A-Q8_0.gguf", disable_plugin=["quant_int"])


def test_plan_counts_the_packed_size(tmp_path, capsys):
    model = convert(checkpoints.write(tmp_path, "llama", intermediate_size=512))
    path, sizes = write_gguf(tmp_path / "model.gguf", *model, lambda _: Type.Q8_0), []
    for flags in ([], ["--load-format=dummy"]):
        assert main(["plan", str(path), "--json", "--max-model-len=16", *flags]) == 0
        sizes.append(json.loads(capsys.readouterr().out)["weight_bytes_per_device"])
    assert sizes == pytest.approx([path.stat().st_size] * 2, rel=0.03)


@pytest.mark.full
def test_the_front_ends_modules_import_no_torch():
    code = "import sys, core_quant_int.gguf.config; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)

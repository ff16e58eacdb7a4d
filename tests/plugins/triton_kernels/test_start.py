"""A GPU platform starts and answers, whatever is wrong with its kernels."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from openai import OpenAI

import core_triton
from core.cli import main
from core.errors import StartupError
from core_triton.runtime.emulation import Emulator
from tests.support.checkpoints import random_tokens, write_family
from tests.support.gpus import emulating, providers
from tests.support.oracle import errors, reference_model, tiny
from tests.support.processes import serve

SMALL = {"max_num_seqs": 2, "max_num_batched_tokens": 32, "dtype": "float32"}
LEAN = ["--max-num-seqs=2", "--max-num-batched-tokens=32", "--skip-tokenizer-init"]


def assert_answers(llm, folder):
    assert errors(llm, reference_model(folder), random_tokens(40), decode=4).max() < 1e-4


@pytest.mark.full
@pytest.mark.trials
def test_a_segfault_in_the_moe_kernel_leaves_a_server_that_answers(tmp_path, monkeypatch):
    copy = shutil.copytree(Path(core_triton.__file__).parent, tmp_path / "site/core_triton")
    with (copy / "kernels/experts.py").open("a") as source:
        source.write("\nimport ctypes\nalign = lambda *_: ctypes.string_at(0)\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    monkeypatch.setenv("CORE_CACHE_DIR", str(tmp_path / "cache"))
    folder = write_family(tmp_path / "model", "deepseek-v2-lite")
    flags = ["--platform=cuda", "--emulate=sm_89", "--dtype=float32", "--kernel=mla=reference"]
    with serve(tmp_path, folder, *flags, *LEAN) as server:
        client, prompt = OpenAI(base_url=f"{server.url}/v1", api_key="-"), random_tokens(9)
        options = {"max_tokens": 4, "temperature": 0, "extra_body": {"return_token_ids": True}}
        reply = client.completions.create(model=str(folder), prompt=prompt, **options)
    log = server.log.read_text()
    assert re.search("experts=triton is set aside .* killed by SIGSEGV", log)
    assert "No kernel serves grouped_linear" in log
    expected = reference_model(folder).generate(torch.tensor([prompt]), max_new_tokens=4)
    assert reply.choices[0].token_ids == expected[0, 9:].tolist()


@pytest.fixture
def broken_triton(tmp_path, monkeypatch):
    """For the trials' process. This one has imported the real one already."""
    (package := tmp_path / "site/triton").mkdir(parents=True)
    (package / "__init__.py").write_text("__version__ = '3.9.0'\nraise OSError('libtriton.so')")
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setenv("CORE_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.parametrize("family", ["deepseek-v3", pytest.param("dbrx", marks=pytest.mark.full)])
def test_with_every_triton_kernel_failing(broken_triton, tmp_path, caplog, family):
    folder = write_family(tmp_path / "model", family)
    llm = tiny(folder, **emulating("gfx942"), **SMALL)
    ours = {op for op, home in providers(llm) if home == "core_triton"}
    assert ours <= {"linear", "head_linear", "embedding"}  # which go through torch
    assert "but SLOW" in caplog.text
    assert_answers(llm, folder)
    with pytest.raises(StartupError, match=r"No kernel serves .*(attention|mla)"):
        tiny(folder, strict_kernels=True, **emulating("gfx942"), **SMALL)


def test_a_memory_query_that_raises(tmp_path, monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("HIP error: invalid argument")

    monkeypatch.setattr(Emulator, "mem_get_info", fail)
    folder = write_family(tmp_path, "gpt2")
    llm = tiny(folder, kernel={"attention": "reference"}, **emulating("gfx90a"), **SMALL)
    assert "free memory failed (RuntimeError: HIP error: invalid argument)" in caplog.text
    assert_answers(llm, folder)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("serve --platform rocm --emulate sm_90", "sm_90 is a target of --platform cuda"),
        ("serve --platform auto --emulate gfx924", "There are sm_80, "),
        ("kernels --compile", "--compile needs a GPU to compile for"),
    ],
)
def test_a_wrong_target_is_named(arguments, message, capsys):
    assert main([*arguments.split(), *["--port=0"] * arguments.startswith("serve")]) == 1
    assert message in capsys.readouterr().err

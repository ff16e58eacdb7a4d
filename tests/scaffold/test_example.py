"""examples/granite, and the tutorial that makes it."""

import re
from pathlib import Path

import pytest
import torch
from openai import OpenAI

from core.cli.scaffold.command import render
from core.cli.scaffold.names import Names
from core.testing import write_checkpoint
from tests.support import quantized as q
from tests.support.checkpoints import random_tokens
from tests.support.oracle import expected_logprobs, reference_model
from tests.support.packages import pip, run_tests, seeing
from tests.support.processes import serve

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/granite"
TUTORIAL = (ROOT / "docs/tutorial.md").read_text()
GRANITE = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.05,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
}

# A plugin that notes which class each process runs. It waits for torch: a front end has none.
WITNESS = """
import os, sys
from pathlib import Path

CORE_API = 1

def note(module, *_):
    if isinstance(module, sys.modules["core.layers"].Model):
        Path(f"ran.{os.getpid()}").write_text(sys.modules[type(module).__module__].__file__)

def watch(event, arguments):
    if event == "exec" and getattr(arguments[0], "co_filename", "").endswith("layers/model.py"):
        import torch
        torch.nn.modules.module.register_module_forward_hook(note)

if "core.layers" in sys.modules:
    sys.modules["torch"].nn.modules.module.register_module_forward_hook(note)
else:
    sys.addaudithook(watch)
"""


def tutorial_stages():
    """The generated package after each of the tutorial's diffs."""
    files = render("model", Names.of("granite"))
    for name, diff in re.findall(r"```diff\n--- (\S+)\n(.*?)```", TUTORIAL, re.DOTALL):
        for hunk in diff.split("@@\n"):
            lines = hunk.splitlines(keepends=True)
            old, new = ("".join(x[1:] for x in lines if x[0] != sign) for sign in "+-")
            assert files[Path(name)].count(old) == 1, f"{name} should have, once:\n{old}"
            files = files | {Path(name): files[Path(name)].replace(old, new)}
        yield files


def test_the_tutorial_turns_the_generated_package_into_the_example():
    *_, files = tutorial_stages()
    del files[Path("README.md")]
    assert files == {path: (EXAMPLE / path).read_text() for path in files}
    assert len(files[Path("granite/model.py")].splitlines()) <= 100


@pytest.mark.full
@pytest.mark.parametrize("stage", [0, 1])
def test_each_stage_of_the_tutorial_fails_as_it_says(tmp_path, stage):
    for path, text in list(tutorial_stages())[stage].items():
        (file := tmp_path / "granite" / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    pip("install", "--target", tmp_path / "site", tmp_path / "granite")
    message = " ".join(re.findall(r"```text\n(.*?)```", TUTORIAL, re.DOTALL)[stage].split())
    with pytest.raises(AssertionError, match=re.escape(message)):
        run_tests(tmp_path / "granite", tmp_path / "site", "-x")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    pip("wheel", "--wheel-dir", folder, EXAMPLE)
    pip("install", "--target", folder / "site", *folder.glob("*.whl"))
    return folder / "site"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("granite"), "granite", **GRANITE)


@pytest.fixture
def served(site, checkpoint, tmp_path, install_plugin):
    """The differences from a reference's logprobs, and the log, of a server on the example."""
    install_plugin("witness", WITNESS)

    def ask(reference, *flags, ranks=1):
        prompt, ids = random_tokens(70), {"return_token_ids": True, "ignore_eos": True}
        lean = ["--skip-tokenizer-init", "--max-num-seqs=2", "--max-num-batched-tokens=32"]
        with serve(
            tmp_path, checkpoint, "--dtype=float32", *lean, *flags, env=seeing(site)
        ) as server:
            client = OpenAI(base_url=f"{server.url}/v1", api_key="-")
            (choice,) = client.completions.create(
                model=str(checkpoint),
                prompt=prompt,
                max_tokens=8,
                echo=True,
                logprobs=0,
                extra_body=ids,
            ).choices
        ran = [path.read_text() for path in tmp_path.glob("ran.*")]
        assert ran == [str(site / "granite/model.py")] * ranks
        expected = expected_logprobs(reference_model(reference), prompt + choice.token_ids)
        differences = torch.tensor(choice.logprobs.token_logprobs[1:]) - expected
        log = server.log.read_text()
        assert "WARNING" not in log
        return differences.abs(), log

    return ask


@pytest.mark.full
def test_its_own_tests_pass_on_its_wheel(site):
    assert "4 passed" in run_tests(EXAMPLE, site)


@pytest.mark.full
def test_it_matches_transformers_on_two_ranks(served, checkpoint):
    assert served(checkpoint, "-tp", 2, ranks=2)[0].max() < 2e-5


@pytest.mark.full
def test_in_fp8_it_matches_transformers_on_the_rounded_weights(served, checkpoint, tmp_path):
    _, rounded = q.convert(checkpoint, tmp_path, None, lambda _: q.fp8((1, None)))
    assert served(rounded, "-q", "fp8")[0].max() < 2e-5
    tokens = random_tokens(70)
    exact, coarse = (expected_logprobs(reference_model(m), tokens) for m in (checkpoint, rounded))
    assert (exact - coarse).abs().max() > 0.01  # so it did not serve the plain weights


@pytest.mark.full
def test_it_matches_transformers_on_a_gpus_kernels(served, checkpoint):
    differences, log = served(checkpoint, "--platform=auto", "--emulate=gfx942", "--strict-kernels")
    assert differences.max() < 2e-5
    assert re.search(r"Platform rocm: .*gfx942", log)
    assert re.search(r"Kernels: .*\d+ triton", log)

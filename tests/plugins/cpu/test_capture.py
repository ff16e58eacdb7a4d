"""A replayed step equals an eager one."""

import json
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from core import SamplingParams
from core_models_common.llama import Llama
from tests.support import checkpoints, families, hub
from tests.support.oracle import tiny

PROMPTS = [checkpoints.random_tokens(length, seed=length) for length in (3, 15, 40)]
PARAMS = [
    SamplingParams(max_tokens=n, seed=n, logprobs=2, ignore_eos=True, presence_penalty=0.5)
    for n in (8, 14, 20)
]
# These have no logits processors or logprobs, so one graph runs the model and samples.
ALONE = [SamplingParams(max_tokens=6, seed=1, temperature=t, ignore_eos=True) for t in (0, 1)]


def replayed_and_eager(folder, **settings):
    """Checks that both agree, and returns the captures."""
    replaying, eager = tiny(folder, **settings), tiny(folder, enforce_eager=True, **settings)
    expected = [output.outputs for output in eager.generate(PROMPTS, PARAMS)]
    for _ in range(2):  # the second time, the captures have overwritten each other's memory
        assert [output.outputs for output in replaying.generate(PROMPTS, PARAMS)] == expected
    for params in ALONE:
        got, want = (llm.generate(PROMPTS[1], params)[0].outputs for llm in (replaying, eager))
        assert got == want
    assert not eager._engine.model_runner.graph_runner._captures
    return replaying._engine.model_runner.graph_runner._captures


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_native_step_is_one_call(tmp_path, family):
    captures = replayed_and_eager(checkpoints.write(tmp_path, family))
    assert set(captures) == {(1, 1), (2, 1), (3, 1)}
    assert all(len(capture.replay.calls) == 1 for capture in captures.values())


def test_a_request_that_runs_alone_samples_in_the_models_call(tiny_llama):
    llm = tiny(tiny_llama)
    graphs, replays = llm._engine.model_runner._single_decode_graphs, []
    graph = graphs[1, 1]
    assert [type(call).__name__ for call in graph.replay.calls] == ["Program"]
    graphs[1, 1] = graph._replace(replay=lambda: replays.append(graph.replay()))
    llm.generate(PROMPTS[0], ALONE[1])
    assert len(replays) == ALONE[1].max_tokens - 1  # the first token is the prefill's
    replays.clear()
    llm.generate(PROMPTS[0], PARAMS[0])
    assert not replays


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=[] if name in ("qwen3-next", "gemma4-moe") else pytest.mark.full)
        for name in families.HYBRIDS
    ],
)
def test_a_hybrid_step_is_one_call(family):
    captures = replayed_and_eager(hub.saved(family))
    assert {len(capture.replay.calls) for capture in captures.values()} == {1}


@pytest.mark.parametrize(
    "op", ["embedding", "linear", "rms_norm", "layer_norm", "rope", "activation", "attention"]
)
def test_with_a_model_op_on_the_reference(tmp_path, op):
    folder = checkpoints.write(tmp_path, "gpt2" if op == "layer_norm" else "llama")
    captures = replayed_and_eager(folder, kernel={op: "reference"}, enable_prefix_caching=False)
    assert len(captures[3, 1].replay.calls) > 1


@pytest.mark.parametrize("op", ["penalize", "sample", "logprobs"])
def test_with_a_sampling_op_on_the_reference(tiny_llama, op):
    assert replayed_and_eager(tiny_llama, kernel={op: "reference"})


GUEST = """
from core.plugins import ModelEntry, hookimpl
@hookimpl
def core_models():
    yield ModelEntry("Guest", "guest_model:Guest")
"""
MODEL = """
import torch
from core_models_common.llama import Llama

class Guest(Llama):
    def __init__(self, config):
        super().__init__(config)
        self.gain = torch.nn.Parameter(torch.empty(config.hidden_size))

    def forward(self, batch):
        decoder = self.model
        x, residual = decoder.embed_tokens(batch.token_ids) * self.gain, None
        for layer in decoder.layers:
            x, residual = layer(x, residual, batch)
            {}
        return decoder.norm(x, residual)[0]

    def logits(self, hidden):
        return torch.tanh(super().logits(hidden) / 30) * 30
"""


@pytest.fixture
def guest(install_plugin, tmp_path):
    def build(statements):
        install_plugin("guest", GUEST, guest_model=MODEL.format(statements))
        folder = checkpoints.write(tmp_path / "model", "llama")
        tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
        save_file(tensors | {"gain": torch.linspace(1, 2, 96)}, folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_text()) | {"architectures": ["Guest"]}
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    yield build
    for module in ("guest", "guest_model"):
        sys.modules.pop(module, None)


@pytest.mark.parametrize(
    "statements",
    [
        "x = x * 0.7 + torch.sin(batch.positions.float())[:, None]",
        "x.mul_(0.5); x[:, :4] = residual[:, 4:8]",
        "t = torch.tensor([1.0]); t += 1; z = torch.zeros_like(x); z += x * t; x = z",
        "x = x.double().T.contiguous().T; x = torch.cat(x.chunk(2, -1)[::-1], -1)",
        "x = x + 1; x.unsqueeze_(0); x = x.reshape(-1, 96) - x.sort().values[0]",
        "x = x + self.gain[batch.token_ids % 96, None]",
    ],
)
def test_with_bare_torch_arithmetic_in_a_model(guest, statements):
    assert replayed_and_eager(guest(statements), enable_prefix_caching=False)


@pytest.mark.parametrize(
    "statements",
    [
        "x = x * x.mean().item()",
        "x = x + batch.positions.tolist()[0]",
        "x = x + x[x > 0].mean()",
        "x = x * 2 if x.sum() > 0 else x",
    ],
)
def test_a_model_that_reads_values_runs_eagerly_and_says_so(guest, caplog, statements):
    assert not replayed_and_eager(guest(statements), enable_prefix_caching=False)
    assert "cannot be captured" in caplog.text


def test_a_head_that_reads_values_leaves_the_model_captured(tiny_llama, monkeypatch, caplog):
    monkeypatch.setattr(Llama, "logits", lambda model, x: model.lm_head(x) * x.abs().max().item())
    llm, eager = (tiny(tiny_llama, enforce_eager=each) for each in (False, True))
    got, want = (each.generate(PROMPTS[0], ALONE[1])[0].outputs for each in (llm, eager))
    assert got == want
    assert (1, 1) in llm._engine.model_runner.graph_runner._captures
    assert "the LM head reads a tensor's value" in caplog.text

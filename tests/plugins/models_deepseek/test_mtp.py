"""MTP drafts against an implementation made of transformers' own layers."""

import pytest
import torch
from torch.nn.functional import rms_norm

from core import SamplingParams
from core.errors import StartupError
from core.worker.request_table import RequestTable
from core.worker.sampler import Sampler
from tests.core.test_batching import stress
from tests.support import checkpoints
from tests.support import quantized as q
from tests.support.families import DEEPSEEK
from tests.support.oracle import assert_no_leak, reference_model, tiny

MTP = {"method": "mtp", "num_speculative_tokens": 3}
LAYER = "model.layers.2"


def soften(folder):
    """Shrink what layers add to the embedding, so that the next token is partly predictable."""
    tensors = q.read_tensors(folder)
    for name, tensor in tensors.items():
        if "o_proj" in name or "down_proj" in name:
            tensor *= 0.004
    q.rewrite(folder, folder, tensors)
    return tensors


class Fixture:
    def __init__(self, root):
        self.plain = checkpoints.write(root / "main", "deepseek_v3", **DEEPSEEK)
        one_layer = DEEPSEEK | {"num_hidden_layers": 1, "first_k_dense_replace": 0}
        block = checkpoints.write(root / "block", "deepseek_v3", **one_layer)
        tensors, own = soften(self.plain), soften(block)
        own["model.norm.weight"] = tensors["model.norm.weight"] + torch.randn(96) * 0.05
        q.rewrite(block, block, own)
        self.extra = {
            "enorm.weight": 1 + torch.randn(96) * 0.05,
            "hnorm.weight": 1 + torch.randn(96) * 0.3,
            "eh_proj.weight": torch.eye(96, 192) * 0.15 + torch.randn(96, 192) * 0.001,
            "shared_head.norm.weight": own["model.norm.weight"],
            "shared_head.head.weight": tensors["lm_head.weight"].clone(),
            "embed_tokens.weight": tensors["model.embed_tokens.weight"].clone(),
        }
        tensors |= {k.replace("model.layers.0", LAYER): v for k, v in own.items() if "layers" in k}
        tensors |= {f"{LAYER}.{name}": tensor for name, tensor in self.extra.items()}
        self.folder = q.rewrite(self.plain, root / "mtp", tensors, num_nextn_predict_layers=1)
        self.main, self.block = reference_model(self.plain), reference_model(block).model

    @torch.no_grad()
    def draft_logits(self, tokens, drafts):
        """For the token after `tokens`, of which the last `drafts` are themselves drafts."""
        ids = torch.tensor([tokens])
        hidden = self.main.model(ids[:, : len(tokens) - drafts - 1]).last_hidden_state
        for _ in range(drafts + 1):
            embedded = self.main.model.embed_tokens(ids[:, 1 : hidden.shape[1] + 1])
            halves = [
                rms_norm(x, [96], self.extra[f"{name}.weight"], 1e-6)
                for x, name in ((embedded, "enorm"), (hidden, "hnorm"))
            ]
            joined = torch.cat(halves, -1) @ self.extra["eh_proj.weight"].T
            last = self.block(inputs_embeds=joined).last_hidden_state[:, -1:]
            hidden = torch.cat([hidden, last], 1)
        return self.main.lm_head(last)[0, 0]


@pytest.fixture(scope="module")
def mtp(tmp_path_factory):
    return Fixture(tmp_path_factory.mktemp("mtp"))


@pytest.fixture
def drafts_seen(monkeypatch):
    """Each draft's context, how many drafts end that context, and the logits it was drawn from."""
    seen, latest, sample, offer = [], [], Sampler.sample, RequestTable.offer

    def watch_sample(self, logits, *rest):
        latest[:] = [logits.clone()]
        return sample(self, logits, *rest)

    def watch_offer(self, rows, after, drafts, offered):
        for row, position, count, logits in zip(rows, after, offered, latest[0], strict=True):
            seen.append((self.tokens[row, : position + 1].tolist(), int(count) - 1, logits))
        offer(self, rows, after, drafts, offered)

    monkeypatch.setattr(Sampler, "sample", watch_sample)
    monkeypatch.setattr(RequestTable, "offer", watch_offer)
    return seen


@pytest.mark.parametrize("platform", ["cpu", "reference"])
@pytest.mark.usefixtures("always_draft")
def test_drafts_with_overlap_a_prefix_hit_and_preemption(mtp, drafts_seen, platform):
    llm = tiny(
        mtp.folder,
        platform=platform,
        dtype="float32",
        speculative_config=MTP,
        num_gpu_blocks_override=9,
        max_num_batched_tokens=24,
    )
    drafts_seen.clear()  # of the warm-up
    stem = checkpoints.random_tokens(40)
    # The third shares two whole pages, but not the token that the second page's last entry saw.
    prompts = [[*stem, 5], [*stem, 6], [*stem[:32], 7, 8]]
    params = SamplingParams(max_tokens=45, temperature=0, frequency_penalty=1, ignore_eos=True)
    outputs = llm.generate(prompts, params)

    assert [output.num_cached_tokens for output in outputs] == [0, 32, 16]
    assert llm._engine.scheduler.preemptions > 0
    assert_no_leak(llm)
    rate = sum(o.num_accepted_tokens for o in outputs) / sum(o.num_drafted_tokens for o in outputs)
    print(f"accepted {rate:.0%}")
    assert 0.3 < rate < 0.9

    finals = [o.prompt_token_ids + o.outputs[0].token_ids for o in outputs]
    useful = [  # a step in flight when its request ends drafts from tokens that are dropped
        (tokens, drafts, logits)
        for tokens, drafts, logits in drafts_seen
        if any(
            len(tokens) < len(f) and tokens[: len(tokens) - drafts] == f[: len(tokens) - drafts]
            for f in finals
        )
    ]
    assert len(useful) > 100
    assert {drafts for _, drafts, _ in useful} == {0, 1, 2}
    for tokens, drafts, logits in useful:
        torch.testing.assert_close(logits, mtp.draft_logits(tokens, drafts), atol=2e-4, rtol=0)


@pytest.mark.usefixtures("always_draft")
def test_greedy_and_seeded_output_is_unchanged(mtp, caplog):
    solo = tiny(mtp.folder, enable_prefix_caching=False)
    assert "no use for" not in caplog.text
    llm = tiny(
        mtp.folder, speculative_config=MTP, num_gpu_blocks_override=26, max_num_batched_tokens=50
    )
    assert stress(llm, solo, seed=0) > 0
    assert llm._engine.scheduler.preemptions > 0


def test_asking_for_a_layer_that_is_not_there(mtp, tiny_llama):
    with pytest.raises(StartupError, match=r"no MTP layer.*ngram"):
        tiny(tiny_llama, speculative_config=MTP)
    with pytest.raises(StartupError, match=rf"has no {LAYER}.*ngram"):
        tiny(mtp.plain, speculative_config=MTP, hf_overrides={"num_nextn_predict_layers": 1})

"""Checkpoints with an MTP layer, and their drafts as transformers' own layers compute them."""

from contextlib import contextmanager

import pytest
import torch
from torch.nn.functional import rms_norm

from core.worker.request_table import RequestTable
from core.worker.sampler import Sampler
from tests.support import checkpoints, hub
from tests.support import quantized as q
from tests.support.families import FAMILIES, narrowed
from tests.support.oracle import reference_model

MTP = {"method": "mtp", "num_speculative_tokens": 3}


def _predictable(folder, factor):
    """Loads the model, and shrinks what its layers add to the embedding, so that a draft is often
    right."""
    model = reference_model(folder).requires_grad_(False)
    for name, tensor in model.named_parameters():
        if any(each in name for each in ("o_proj", "out_proj", "down_proj")):
            tensor *= factor
    return model


class DraftOracle:
    """An independent drafter. A subclass has `draft_logits(tokens, drafts)`."""

    reach = 0
    """How many positions beyond the newest token every draft of a step depends on."""

    def draft_errors(self, drafts_seen, outputs, every=1):
        """The largest logit error of each draft, by how many drafts came before it in its step."""
        finals, errors = [o.prompt_token_ids + o.outputs[0].token_ids for o in outputs], {}
        for tokens, drafts, logits in drafts_seen[::every]:
            # A step that is in flight when its request ends drafts from tokens that are dropped.
            known = len(tokens) - drafts
            end = max(len(tokens), known + self.reach)
            if any(end < len(f) and tokens[:known] == f[:known] for f in finals):
                error = (logits - self.draft_logits(tokens, drafts)).abs().max().item()
                errors.setdefault(drafts, []).append(error)
        return errors


class _MTPCheckpoint(DraftOracle):
    """transformers has no MTP layer, so a model of one layer, `block`, stands in for its block.

    `folder` is the checkpoint with the MTP layer, and `plain` the one without.
    """

    def __init__(self, main, block):
        self.main, self.block = main, block
        width, seeded = main.config.hidden_size, torch.Generator().manual_seed(0)

        def noise(std, *shape):
            return torch.randn(*shape, generator=seeded) * std

        self.embedding_gain, self.hidden_gain = 1 + noise(0.05, width), 1 + noise(0.3, width)
        self.projection = torch.eye(width, 2 * width) * 0.15 + noise(0.001, width, 2 * width)
        block.model.norm.weight.copy_(main.model.norm.weight + noise(0.05, width))

    @torch.no_grad()
    def draft_logits(self, tokens, drafts):
        """For the token after `tokens`, of which the last `drafts` are themselves drafts."""
        ids = torch.tensor([tokens])
        hidden = self.main.model(ids[:, : len(tokens) - drafts - 1]).last_hidden_state
        for _ in range(drafts + 1):
            embedded = self.main.model.embed_tokens(ids[:, 1 : hidden.shape[1] + 1])
            halves = [
                rms_norm(x, gain.shape, gain, self.main.config.rms_norm_eps)
                for x, gain in ((embedded, self.embedding_gain), (hidden, self.hidden_gain))
            ]
            joined = torch.cat(halves, -1) @ self.projection.T
            last = self.block.model(inputs_embeds=joined).last_hidden_state[:, -1:]
            hidden = torch.cat([hidden, last], 1)
        return self.main.lm_head(last)[0, 0]


class DeepseekMTP(_MTPCheckpoint):
    """DeepSeek V3 or GLM-5, whose MTP layer is stored as one more layer."""

    def __init__(self, root, family="deepseek-v3"):
        model_type, config = FAMILIES[family]
        self.LAYER = f"model.layers.{config.get('num_hidden_layers', 2)}"
        one_layer = config | {"num_hidden_layers": 1, "first_k_dense_replace": 0}
        one_layer.pop("indexer_types", None)  # the MTP layer has an indexer of its own
        self.plain = checkpoints.write(root / "main", model_type, **config)
        block = checkpoints.write(root / "block", model_type, **one_layer)
        super().__init__(_predictable(self.plain, 0.004), _predictable(block, 0.004))
        layer = self.block.model.layers[0].state_dict() | {
            "enorm.weight": self.embedding_gain,
            "hnorm.weight": self.hidden_gain,
            "eh_proj.weight": self.projection,
            "shared_head.norm.weight": self.block.model.norm.weight,
            "shared_head.head.weight": self.main.lm_head.weight.clone(),
            "embed_tokens.weight": self.main.model.embed_tokens.weight.clone(),
        }
        tensors = hub.unstacked(self.main.state_dict())
        q.rewrite(self.plain, self.plain, tensors)
        tensors |= hub.unstacked({f"{self.LAYER}.{name}": each for name, each in layer.items()})
        self.folder = q.rewrite(self.plain, root / "mtp", tensors, num_nextn_predict_layers=1)


class QwenMTP(_MTPCheckpoint):
    """Qwen3.5 or Qwen3-Next as on the hub, where the MTP layer's experts are never stacked."""

    def __init__(self, root, family="qwen3.5-moe"):
        model_type, config = narrowed(family, num_hidden_layers=1, layer_types=["full_attention"])
        block = checkpoints.write(root / "block", model_type, **config)
        super().__init__(_predictable(hub.saved(family), 0.004), _predictable(block, 0.004))
        layer = self.block.model.state_dict() | {
            "pre_fc_norm_embedding.weight": self.embedding_gain - 1,
            "pre_fc_norm_hidden.weight": self.hidden_gain - 1,
            "fc.weight": self.projection,
        }
        del layer["embed_tokens.weight"]
        self.tensors = self.main.state_dict()
        self.plain = hub.write_as_on_the_hub(root / "main", family, self.tensors)
        self.tensors |= hub.unstacked({f"mtp.{name}": each for name, each in layer.items()})
        self.folder = hub.write_as_on_the_hub(root / "mtp", family, self.tensors)


@contextmanager
def watching_drafts():
    """Records each draft's context, how many drafts end that context, and the draft's logits."""
    seen, latest, sample, offer = [], [], Sampler.sample, RequestTable.write_drafts

    def watch_sample(self, logits, *rest, **options):
        latest[:] = [logits.clone()]
        return sample(self, logits, *rest, **options)

    def watch_offer(self, rows, after, drafts, offered):
        offer(self, rows, after, drafts, offered)
        blocks = latest[0].unflatten(0, drafts.shape)
        for row, position, count, block in zip(rows, after, offered, blocks, strict=True):
            for index, logits in enumerate(block if row != self.null_row else ()):
                context = self.tokens[row, : position + 1 + index].tolist()
                seen.append((context, int(count) - len(block) + index, logits))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Sampler, "sample", watch_sample)
        patch.setattr(RequestTable, "write_drafts", watch_offer)
        yield seen

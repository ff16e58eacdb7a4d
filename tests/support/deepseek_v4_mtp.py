"""A V4 checkpoint with an MTP layer, and its drafts as transformers' own layers compute them."""

import torch
from torch.nn.functional import rms_norm

from core.testing.checkpoints import seeded_model
from tests.support.deepseek_v4 import DISTRIBUTIONS, SMALL, publish
from tests.support.mtp import _MTPCheckpoint


def _predictable(**changes):
    """A model whose layers add little to the embedding, so that a draft is often right."""
    model = seeded_model("deepseek_v4", SMALL | changes, DISTRIBUTIONS).eval().requires_grad_(False)
    for name, tensor in model.named_parameters():
        if "o_b_proj" in name or "down_proj" in name:
            tensor *= 0.008
    return model


def _run(model, streams=None, **inputs):
    """The final hidden states and the last layer's streams. `streams` replace the first's input."""
    layers, seen = model.model.layers, []
    with (
        layers[0].register_forward_pre_hook(lambda *_: streams),
        layers[-1].register_forward_hook(lambda _, __, out: seen.append(out)),
    ):
        return model.model(use_cache=False, **inputs).last_hidden_state, seen[0]


class V4MTP(_MTPCheckpoint):
    """The layer is stored under `mtp.0`. Its block has only a window, and ordinary routing."""

    def __init__(self, root):
        block = _predictable(num_hidden_layers=1, compress_ratios=[0], num_hash_layers=0)
        super().__init__(_predictable(), block)
        self.e_proj, self.h_proj = self.projection.chunk(2, dim=1)
        tensors = self.main.state_dict()
        self.plain = publish(root / "plain", tensors, SMALL)
        layer = block.model.state_dict() | {
            "enorm.weight": self.embedding_gain,
            "hnorm.weight": self.hidden_gain,
            "e_proj.weight": self.e_proj,
            "h_proj.weight": self.h_proj,
        }
        del layer["embed_tokens.weight"]
        tensors |= {f"mtp.0.{name.removeprefix('layers.0.')}": t for name, t in layer.items()}
        self.folder = publish(root / "mtp", tensors, SMALL)

    @torch.no_grad()
    def draft_logits(self, tokens, drafts):
        ids = torch.tensor([tokens])
        _, streams = _run(self.main, input_ids=ids[:, : len(tokens) - drafts - 1])
        for _ in range(drafts + 1):
            embedded = self.main.model.embed_tokens(ids[:, 1 : streams.shape[1] + 1])
            e, h = (
                rms_norm(x, gain.shape, gain, 1e-6)
                for x, gain in ((embedded, self.embedding_gain), (streams, self.hidden_gain))
            )
            joined = (e @ self.e_proj.T)[:, :, None] + h @ self.h_proj.T
            hidden, own = _run(self.block, joined, inputs_embeds=embedded)
            streams = torch.cat([streams, own[:, -1:]], 1)
        return self.main.lm_head(hidden)[0, -1]

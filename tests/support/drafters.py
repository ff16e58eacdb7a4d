"""Drafters made of transformers' own layers, which also write their checkpoints.

Each computes as its method's trainers do: with no cache, in one pass under an attention mask. They
are trained for a moment on their target's answers to `PROMPTS`, until about half of their drafts
are right. So a mistake in Core shows both in the drafts' logits and in their acceptance.
"""

import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import Qwen3Config
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from core import SamplingParams
from tests.support import checkpoints, hub
from tests.support import quantized as q
from tests.support.checkpoints import VOCABULARY, random_tokens
from tests.support.mtp import DraftOracle
from tests.support.oracle import reference_model, tiny

DRAFTS = 3
PROMPTS = [random_tokens(29), random_tokens(5, seed=1)]
GREEDY = [  # a step with logprobs samples its drafts by another path
    SamplingParams(max_tokens=36, temperature=0, ignore_eos=True),
    SamplingParams(max_tokens=14, temperature=0, ignore_eos=True, logprobs=1),
]
_MASK_TOKEN = 5
_UNKNOWN = -1e9


@cache
def _root():
    return TemporaryDirectory(prefix="core-drafters-")


class Target:
    """A seeded model, with its answers to `PROMPTS` when nothing drafts."""

    def __init__(self, family):
        self.family = family
        if family == "deep":  # enough for EAGLE-3's default layers to differ
            self.folder = checkpoints.write(
                Path(_root().name, family), "llama", num_hidden_layers=8
            )
        else:
            self.folder = hub.saved(family)
        self.model = reference_model(self.folder).requires_grad_(False)
        *_, norm = (m for m in self.model.base_model.children() if "Norm" in type(m).__name__)
        norm.register_forward_pre_hook(lambda _, inputs: setattr(self, "_final", inputs))
        self.llm = tiny(self.folder, dtype="float32")
        self.outputs = self.llm.generate(PROMPTS, GREEDY)

    def states(self, tokens, depths):
        """The inputs of those layers, side by side. The final norm counts as the last layer."""
        *states, _ = self.model(tokens[None], output_hidden_states=True).hidden_states
        states += self._final
        return torch.cat([states[depth][0] for depth in depths], -1)


target = cache(Target)


class _Drafter(DraftOracle):
    def config(self, **more):
        """The value of --speculative-config. The method follows from the checkpoint."""
        return {"model": str(self.folder), "num_speculative_tokens": DRAFTS} | more


class NoisyCopy(_Drafter):
    """A draft model: the target with a little noise in its weights, and perhaps more or fewer
    rows of padding in its vocabulary."""

    def __init__(self, target, folder, noise=0.03, padding=0):
        seeded, tensors = torch.Generator().manual_seed(0), q.read_tensors(target.folder)
        for name, tensor in sorted(tensors.items()):
            if tensor.is_floating_point():
                tensor *= 1 + noise * torch.randn(tensor.shape, generator=seeded)
            if name.endswith(("embed_tokens.weight", "lm_head.weight")):
                tensors[name] = torch.cat([tensor, 2 * tensor])[: VOCABULARY + padding]
        self.target, self.known = target, VOCABULARY + padding
        self.folder = q.rewrite(target.folder, folder, tensors, vocab_size=self.known)
        self.model = reference_model(folder).requires_grad_(False)

    def draft_logits(self, tokens, drafts):
        logits = self.model(torch.tensor([tokens]).clamp(max=self.known - 1)).logits[0, -1]
        return torch.cat([logits, torch.full((VOCABULARY,), _UNKNOWN)])[:VOCABULARY]


class _Trained(nn.Module, _Drafter):
    """What EAGLE-3 and DFlash share. Attributes have the names of the checkpoint's tensors.

    `forward(states, tokens, anchors, drafts)` returns the final states [anchors, DRAFTS, hidden] of
    the drafts that are made when the target has run up to each anchor. `tokens` has one more than
    `states`, and `drafts` are the tokens to take for each anchor's own.
    """

    def __init__(self, target, depths, *, windows=(None,), own_embedding=False, own_head=False):
        super().__init__()
        self.target, self.depths, self.windows = target, depths, windows
        self.width = width = target.model.config.hidden_size
        self.layer_config = {
            "hidden_size": width,
            "intermediate_size": 128,
            "vocab_size": VOCABULARY,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 32,
            "num_hidden_layers": len(windows),
            "rms_norm_eps": 1e-5,
            "rope_theta": 500.0,
            "max_position_embeddings": 32,  # real ones also know fewer than their targets
        }
        config = Qwen3Config(**self.layer_config, attn_implementation="sdpa")
        if any(windows):
            kinds = ["sliding_attention" if each else "full_attention" for each in windows]
            self.layer_config |= {
                "layer_types": kinds,
                "sliding_window": max(filter(None, windows)),
            }
        self.rotary = qwen3.Qwen3RotaryEmbedding(config)
        self.layers = nn.ModuleList(qwen3.Qwen3DecoderLayer(config, n) for n in range(len(windows)))
        self.fc, self.norm = nn.Linear(len(depths) * width, width, bias=False), self.rms_norm()
        self.ids = torch.tensor([n for n in range(VOCABULARY) if n % 17 or not own_head])
        if own_embedding:
            self.embed_tokens = nn.Embedding(VOCABULARY, width)
        if own_head:
            self.lm_head = nn.Linear(width, len(self.ids), bias=False)
            self.layer_config["draft_vocab_size"] = len(self.ids)

    def rms_norm(self, times=1):
        return qwen3.Qwen3RMSNorm(times * self.width, 1e-5)

    def embed(self, ids):
        return getattr(self, "embed_tokens", self.target.model.get_input_embeddings())(ids)

    def logits(self, hidden):
        known = getattr(self, "lm_head", self.target.model.lm_head)(hidden)
        logits = torch.full((*hidden.shape[:-1], VOCABULARY), _UNKNOWN)
        logits[..., self.ids] = known
        return logits

    def attend(self, index, x, length, anchors, causal=True):
        """Attention over x: `length` positions of context, then an entry for the first position
        after each anchor, then for the second, and so on. An entry sees the context up to its
        anchor, and its own anchor's entries."""
        entry = torch.arange(len(x) - length)
        anchor = torch.cat([torch.arange(length), anchors[entry % len(anchors)]])
        at = anchor + torch.cat([torch.zeros(length).long(), 1 + entry // len(anchors)])
        context = torch.arange(len(x)) < length
        own = ~context & ~context[:, None] & (anchor == anchor[:, None])
        seen = (context & (at <= anchor[:, None])) | (own & ((at <= at[:, None]) | (not causal)))
        if window := self.windows[index]:
            seen &= at > at[:, None] - window
        attention = self.layers[index].self_attn
        return attention(x[None], self.rotary(x, at[None]), seen[None, None])[0][0]

    def feed_forward(self, index, x):
        layer = self.layers[index]
        return x + layer.mlp(layer.post_attention_layernorm(x))

    @torch.no_grad()
    def draft_logits(self, tokens, drafts):
        known = torch.tensor(tokens[: len(tokens) - drafts])
        own = torch.tensor([(tokens[len(known) :] + [0] * DRAFTS)[:DRAFTS]])
        states = self.target.states(known[:-1], self.depths)
        return self.logits(self(states, known, torch.tensor([len(known) - 2]), own))[0, drafts]

    def fit(self):
        """Train until a step's leading right drafts are, on average, half of them."""
        examples = []
        for output in self.target.outputs:
            tokens = torch.tensor(output.prompt_token_ids + output.outputs[0].token_ids)
            anchors = torch.arange(len(output.prompt_token_ids) - 1, len(tokens) - DRAFTS - 1)
            right = tokens[anchors[:, None] + 2 + torch.arange(DRAFTS)]
            examples.append((self.target.states(tokens[:-1], self.depths), tokens, anchors, right))
        right = torch.cat([example[-1] for example in examples])
        possible = torch.isin(right, self.ids)
        for name, gain in self.named_parameters():
            if "norm" in name:
                gain.data.normal_(1, 0.15)
        optimizer = torch.optim.Adam(self.parameters(), lr=0.003)
        for _ in range(200):
            logits = self.logits(torch.cat([self(*example) for example in examples]))
            if (logits.argmax(-1) == right).cumprod(1).float().mean() > 0.5:
                return
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits[possible], right[possible]).backward()
            optimizer.step()
        raise AssertionError("the drafter did not learn")

    def tensors(self):
        tensors = dict(self.state_dict())
        if len(self.ids) < VOCABULARY:
            tensors["d2t"] = self.ids - torch.arange(len(self.ids))
            tensors["t2d"] = torch.isin(torch.arange(VOCABULARY), self.ids)
        return tensors

    def write(self, folder, nested):
        """Save it in the dialect of the `speculators` library, or else in its authors'."""
        self.folder, tensors = folder, self.tensors()
        folder.mkdir()
        if nested:
            layer = dict(self.layer_config)
            config = {"draft_vocab_size": layer.pop("draft_vocab_size", VOCABULARY)}
            config |= self.nested_config(layer) | {"target_hidden_size": None}
        else:
            config = self.layer_config | self.flat_config()
        (folder / "config.json").write_text(json.dumps(config))
        if nested or isinstance(self, DFlash):
            save_file(tensors, folder / "model.safetensors")
        else:
            renamed = {name.replace("layers.0.", "midlayer."): t for name, t in tensors.items()}
            torch.save(renamed, folder / "pytorch_model.bin")


class Eagle3(_Trained):
    def __init__(self, target, depths=None, *, head_norms=False, flags=(), **options):
        """`flags` are the keys of its config that are true."""
        layers = target.model.config.num_hidden_layers
        super().__init__(target, depths or [2, layers // 2, layers - 3], **options)
        self.named_depths, self.head_norms, self.flags = depths, head_norms, flags
        first = self.layers[0]
        first.hidden_norm = self.rms_norm()
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(first.self_attn, name).out_features
            setattr(first.self_attn, name, nn.Linear(2 * self.width, outputs, bias=False))
        for layer in () if head_norms else self.layers:
            layer.self_attn.q_norm = layer.self_attn.k_norm = nn.Identity()
        if "norm_before_fc" in flags:
            self.input_norm = self.rms_norm(len(self.depths))
        if "fc_norm" in flags:
            self.fc_norm = nn.ModuleList(self.rms_norm() for _ in self.depths)

    def forward(self, states, tokens, anchors, drafts):
        if "norm_before_fc" in self.flags:
            states = self.input_norm(states)
        if "fc_norm" in self.flags:
            parts = zip(self.fc_norm, states.split(self.width, -1), strict=True)
            states = torch.cat([norm(part) for norm, part in parts], -1)
        hidden, ids, finals = self.fc(states), tokens[1:], []
        for done in range(DRAFTS):
            x = self._layers(self.embed(ids), hidden, len(states), anchors)
            x = x[-len(anchors) :] if done else x[anchors]
            finals.append(self.norm(x))
            hidden = torch.cat([hidden, finals[-1] if "norm_output" in self.flags else x])
            ids = torch.cat([ids, drafts[:, done]])
        return torch.stack(finals, 1)

    def _layers(self, embedded, x, length, anchors):
        for index, layer in enumerate(self.layers):
            if index:
                inputs = layer.input_layernorm(x)
            else:
                normed = layer.hidden_norm(x)
                inputs = torch.cat([layer.input_layernorm(embedded), normed], -1)
                x = normed if "norm_before_residual" in self.flags else x
            x = self.feed_forward(index, x + self.attend(index, inputs, length, anchors))
        return x

    def flat_config(self):
        config = {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama"}
        if self.named_depths:
            config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": self.named_depths}
        return config | dict.fromkeys(self.flags, True)

    def nested_config(self, layer):
        kind = "qwen3" if self.head_norms else "llama"
        return {
            "architectures": ["Eagle3Speculator"],
            "speculators_model_type": "eagle3",
            "transformer_layer_config": layer | {"model_type": kind},
            "eagle_aux_hidden_state_layer_ids": self.named_depths,
            "norm_before_residual": False,
        } | dict.fromkeys(self.flags, True)


class DFlash(_Trained):
    reach = DRAFTS

    def __init__(self, target, depths, *, flags=(), windows=(None, None), **options):
        super().__init__(target, depths, windows=windows, **options)
        self.flags, self.hidden_norm = flags, self.rms_norm()

    def forward(self, states, tokens, anchors, drafts):
        context = self.hidden_norm(self.fc(states))
        masks = DRAFTS - ("sample_from_anchor" in self.flags)
        ids = torch.cat([tokens[anchors + 1], torch.full((masks * len(anchors),), _MASK_TOKEN)])
        x = self.embed(ids)
        for index, layer in enumerate(self.layers):
            causal = bool(self.windows[index]) and "sliding_window_non_causal" not in self.flags
            inputs = torch.cat([context, layer.input_layernorm(x)])
            attended = self.attend(index, inputs, len(context), anchors, causal)[len(context) :]
            x = self.feed_forward(index, x + attended)
        return self.norm(x).unflatten(0, (-1, len(anchors)))[-DRAFTS:].transpose(0, 1)

    def flat_config(self):
        outputs = [depth - 1 for depth in self.depths]
        return {
            "architectures": ["DFlashDraftModel"],
            "model_type": "qwen3",
            "block_size": 8,
            "auto_map": {"AutoModel": "dflash.DFlashDraftModel"},
            "dflash_config": {"mask_token_id": _MASK_TOKEN, "target_layer_ids": outputs},
            "num_target_layers": self.target.model.config.num_hidden_layers,
        }

    def nested_config(self, layer):
        return {
            "architectures": ["DFlashDraftModel"],
            "speculators_model_type": "dflash",
            "transformer_layer_config": layer | {"model_type": "llama"},  # its layers are Qwen3's
            "aux_hidden_state_layer_ids": self.depths,
            "mask_token_id": _MASK_TOKEN,
            "block_size": 8,
        } | dict.fromkeys(self.flags, True)


OWN = {"own_embedding": True, "own_head": True}
_CASES = {  # the class, the target, whether it is in the dialect of `speculators`, and the options
    "eagle3": (Eagle3, "deep", False, {"own_head": True}),
    "eagle3 speculators": (
        *(Eagle3, "qwen3.5", True),
        {"depths": [0, 1, 3], "head_norms": True, "flags": ["norm_before_residual"], **OWN},
    ),
    "eagle3.1": (Eagle3, "deep", False, {"depths": [1, 7], "flags": ["fc_norm", "norm_output"]}),
    "eagle3 of two layers": (
        *(Eagle3, "deep", True),
        {"windows": (20, None), "flags": ["norm_before_fc"], **OWN},
    ),
    "dflash": (DFlash, "deep", False, {"depths": [1, 4, 7]}),
    "dflash speculators": (
        *(DFlash, "qwen3.5", True),
        {"depths": [0, 2], "windows": (20, None), **OWN},
    ),
    # For Triton's interpreter, which takes seconds for each layer.
    "eagle3 small": (Eagle3, "llama", False, {"depths": [0, 1], "own_head": True}),
    "dflash small": (DFlash, "llama", False, {"depths": [1], "windows": (None,)}),
    "dflash from its anchor": (
        *(DFlash, "deep", True),
        {
            "depths": [2, 5],
            "windows": (20, 20),
            "flags": ["sample_from_anchor", "sliding_window_non_causal"],
        },
    ),
}


def train(kind, family, folder, nested=False, **options):
    served = target(family)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        trained = kind(served, **options)
        trained.fit()
    trained.write(folder, nested)
    return trained


@cache
def drafter(name):
    """One of `_CASES`, or "copy of FAMILY". Tests share it, and must not change it."""
    folder = Path(_root().name, name)
    if name.startswith("copy of "):
        return NoisyCopy(target(name.removeprefix("copy of ")), folder)
    kind, family, nested, options = _CASES[name]
    return train(kind, family, folder, nested, **options)


def drafting(drafter, config=None, **settings):
    """An engine for the drafter's target. Prompts are chunked, and some chunks run with decodes."""
    defaults = {"dtype": "float32", "max_num_batched_tokens": 24}
    config = drafter.config(**config or {})
    return tiny(drafter.target.folder, speculative_config=config, **defaults | settings)


def acceptance(outputs):
    return sum(o.num_accepted_tokens for o in outputs) / sum(o.num_drafted_tokens for o in outputs)

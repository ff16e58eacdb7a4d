"""Finds each of transformers' tensors in a GGUF file, undoing what llama.cpp's converter did.

The converter renames tensors, stacks experts, may fuse projections, and for some families reorders
rows or changes values to suit llama.cpp's kernels.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

import numpy as np

from core.errors import StartupError, printable
from core_quant_int.gguf.file import GgufFile, StoredTensor, damaged
from core_quant_int.gguf.hyperparameters import depth
from core_quant_int.gguf.names import DEFAULT, FAMILIES, Names
from core_quant_int.gguf.views import LatentExpansion, View

Block = dict[str, View]
"""One layer's tensors, or those outside the layers, by llama.cpp's names less `blk.N.`."""

_BLOCK = re.compile(r"blk\.(\d{1,6})\.(.*)")
_UNUSED = ("rope_freqs", "attn_rot_embd", "nextn.embed_tokens", "nextn.shared_head_head")
_VECTORS = ("ssm_a", "ssm_d", "ssm_norm.weight")
"""These may be stored with two dimensions."""
_ADJACENT_ROPE_PAIRS = ("llama", "mistral3")
_DELTA_NETS = ("qwen3next", "qwen35", "qwen35moe")
_NORMS_PLUS_ONE = ("gemma3", "minimax-m3", *_DELTA_NETS)


def find_tensors(file: GgufFile) -> dict[str, View]:
    """Every tensor by transformers' name for it."""
    names, views = FAMILIES.get(file.architecture, DEFAULT), dict[str, View]()
    blocks: dict[int | None, Block] = defaultdict(dict)
    try:
        for name, tensor in file.tensors.items():
            match = _BLOCK.fullmatch(name)
            index, name = (int(match[1]), match[2]) if match else (None, name)
            if not name.startswith(_UNUSED):
                blocks[index][name] = _whole(name, tensor)
        layers = depth(file)
        for index, block in blocks.items():
            layer = names.layer if index is None or index < layers else names.mtp_layer
            if layer and (index or 0) <= layers:
                _undo_conversion(file, block, names)
                views |= dict(_renamed(block, names, layer.format(index)))
    except (TypeError, ValueError, ArithmeticError, LookupError) as error:
        raise damaged(file.path, error) from None
    return views


def _whole(name: str, tensor: StoredTensor) -> View:
    width = tensor.shape[-1]
    if name == "ssm_conv1d.weight":
        return View(tensor, range(tensor.rows), (1, width))
    one_row = name == "ffn_gate_inp_shexp.weight"
    if not one_row and (len(tensor.shape) == 1 or name in _VECTORS or name.endswith(".bias")):
        return View(tensor, range(math.prod(tensor.shape)), ())
    return View(tensor, range(tensor.rows), (width,))


def _renamed(block: Block, names: Names, layer: str) -> Iterator[tuple[str, View]]:
    for stored, view in block.items():
        stem, _, kind = stored.rpartition(".")
        if stored in names.tensors:
            name = names.tensors[stored]
        elif stem in names.tensors and kind in ("weight", "bias"):
            name = f"{names.tensors[stem]}.{kind}"
        else:
            raise StartupError(
                f"{view.tensor.path} has the tensor {printable(view.tensor.name)}, which Core does "
                "not know, and could not do without. Use the safetensors checkpoint."
            )
        experts = view.tensor.shape[0] if "{expert}" in name else 1
        size = len(view.rows) // experts
        for expert in range(experts):
            own = view.select(slice(expert * size, (expert + 1) * size)) if experts > 1 else view
            yield name.format(layer=layer, expert=expert), own


def _undo_conversion(file: GgufFile, block: Block, names: Names) -> None:
    if "attn_qkv" not in names.tensors and "attn_qkv.weight" in block:
        _split_qkv(block)
    if fused := block.get("ffn_gate_up_exps.weight"):
        halves = {"ffn_gate_exps": fused.tensor.shape[1] // 2, "ffn_up_exps": None}
        _split(block, "ffn_gate_up_exps", halves, groups=fused.tensor.shape[0])
    if "attn_k_b.weight" in block:
        keys, values = block.pop("attn_k_b.weight").tensor, block.pop("attn_v_b.weight").tensor
        heads, latent, key_dim = keys.shape
        rows = range(heads * key_dim + values.rows)
        block["attn_kv_b.weight"] = LatentExpansion(values, rows, (latent,), keys=keys)
    if file.architecture in _ADJACENT_ROPE_PAIRS and "attn_q.weight" in block:
        _restore_rope_halves(file, block)
    if file.architecture in _DELTA_NETS and "ssm_a" in block:
        _restore_delta_net(file, block)
    for name, view in block.items():
        if name == "ssm_a":  # it is stored as the rate itself, -exp(A_log)
            block[name] = replace(view, restore=lambda rate: np.log(-rate))
        elif name.endswith("norm.weight") and name != "ssm_norm.weight":
            plus_one = file.architecture in _NORMS_PLUS_ONE
            block[name] = replace(view, restore=lambda gain: gain - 1) if plus_one else view


def _split(block: Block, fused: str, widths: dict[str, int | None], groups: int = 1) -> None:
    """Cut a fused tensor, and its bias, into parts. In each of `groups`, they follow one another.

    The last part's width may be None, for the rest.
    """
    for kind in ("weight", "bias"):
        if view := block.pop(f"{fused}.{kind}", None):
            rows = np.arange(len(view.rows)).reshape(groups, -1)
            edges = list(accumulate(width or 0 for width in widths.values()))[:-1]
            for name, own in zip(widths, np.split(rows, edges, axis=1), strict=True):
                block[f"{name}.{kind}"] = view.select(own.reshape(-1))


def _split_qkv(block: Block) -> None:
    queries = block["attn_output.weight"].shape[1]
    keys = (len(block["attn_qkv.weight"].rows) - queries) // 2
    _split(block, "attn_qkv", {"attn_q": queries, "attn_k": keys, "attn_v": None})


def _restore_rope_halves(file: GgufFile, block: Block) -> None:
    """llama.cpp rotates adjacent rows of a head. transformers pairs its two halves."""
    head_dim = len(block["attn_q.weight"].rows) // file.setting("attention.head_count")
    for name, view in block.items():
        if re.fullmatch(r"attn_[qk]\.(weight|bias)", name):
            rows = np.arange(len(view.rows)).reshape(-1, head_dim // 2, 2)
            block[name] = view.select(rows.swapaxes(1, 2).reshape(-1))


def _restore_delta_net(file: GgufFile, block: Block) -> None:
    """Arrange a gated delta net as Qwen3.5's checkpoints do: by section, then by key head."""
    key_heads, heads = file.setting("ssm.group_count"), file.setting("ssm.time_step_rank")
    keys, values = key_heads * file.setting("ssm.state_size"), file.setting("ssm.inner_size")
    _split(block, "attn_qkv_gate", {"attn_qkv": 2 * keys + values, "attn_gate": None})
    _split(block, "ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": None})
    _split(block, "ssm_ba", {"ssm_beta": heads // key_heads, "ssm_alpha": None}, key_heads)
    if grouped := block.pop("ssm_in.weight", None):  # older files of Qwen3-Next
        by_key_head = np.arange(len(grouped.rows)).reshape(key_heads, -1)
        edges = np.array([keys, 2 * keys, 2 * keys + values]) // key_heads
        *qkv, gate = (each.reshape(-1) for each in np.split(by_key_head, edges, axis=1))
        block["attn_qkv.weight"] = grouped.select(np.concatenate(qkv))
        block["attn_gate.weight"] = grouped.select(gate)
    if file.architecture == "qwen3next" or heads == key_heads:
        return

    # The file has every key head's first value head, then every second one, and so on.
    order = np.arange(heads).reshape(-1, key_heads).T.reshape(-1)
    block["ssm_out.weight"] = replace(block["ssm_out.weight"], columns=order)
    after_keys = dict.fromkeys(("attn_qkv.weight", "ssm_conv1d.weight"), 2 * keys)
    by_head = ("attn_gate.weight", "ssm_beta.weight", "ssm_alpha.weight", "ssm_a", "ssm_dt.bias")
    for name, start in (after_keys | dict.fromkeys(by_head, 0)).items():
        rows = np.arange(len(block[name].rows))
        rows[start:] = rows[start:].reshape(heads, -1)[order].reshape(-1)
        block[name] = block[name].select(rows)

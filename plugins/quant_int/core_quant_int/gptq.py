"""Reads GPTQ checkpoints, as AutoGPTQ and GPTQModel write them.

For N outputs and K inputs, `qweight` is int32 [K * bits / 32, N], `qzeros` is int32 [groups,
N * bits / 32], `scales` is [groups, N], and `g_idx` [K] gives each input's group.
"""

from dataclasses import replace

import torch
from torch import Tensor

from core.weights import Checkpoint, ModuleRules, Packing, Part, Weight, Window, unpack_bits
from core_quant_int.reader import (
    Config,
    IntegerCheckpoint,
    Scheme,
    as_bytes,
    group_size,
    group_span,
    unsupported,
    word_span,
    words,
)


class GptqCheckpoint(IntegerCheckpoint):
    """The format of a GPTQ checkpoint, of version 1 or 2."""

    group_index = "g_idx"

    def __init__(self, checkpoint: Checkpoint, config: Config) -> None:
        layout = config.get("checkpoint_format") or config.get("format") or "gptq"
        layout = "marlin" if config.get("is_marlin_format") else str(layout).lower()
        if layout not in ("gptq", "gptq_v2"):
            unsupported(f"GPTQ in the {layout} layout")
        self._version = 1 if layout == "gptq" else 2
        super().__init__(checkpoint, config)

    def parse(self, config: Config) -> ModuleRules[Scheme]:
        # `dynamic` maps regular expressions to overrides. Exclusions, marked `-:`, come first.
        dynamic = config.get("dynamic") or {}
        kept = [f"re:{pattern[2:]}" for pattern in dynamic if pattern.startswith("-:")]
        rules: list[tuple[list[str], Scheme | None]] = [(kept, None)]
        for pattern, overrides in dynamic.items():
            if not pattern.startswith("-:"):
                rules.append(
                    ([f"re:{pattern.removeprefix('+:')}"], _scheme({**config, **overrides}))
                )
        scheme = _scheme(config)
        rules.append((["lm_head"], scheme if config.get("lm_head") else None))
        return ModuleRules(rules, scheme)

    def holds(self, part: Part) -> bool:
        return f"{part.module}.qweight" in self.checkpoint

    def expect(self, part: Part, scheme: Scheme) -> tuple[Scheme, str]:
        module, bits, groups = part.module, scheme.bits, scheme.groups(part)
        self.expect_words(f"{module}.qweight", (words(part.inputs, bits), part.outputs))
        self.expect_words(f"{module}.qzeros", (groups, words(part.outputs, bits)))
        self.checkpoint.expect(f"{module}.scales", (groups, part.outputs))
        self.ignore(part, "bias")  # AutoGPTQ writes zeros for a layer that has none
        if scheme.symmetric:  # which is also what a config that does not say implies
            first = self._read_zeros(part, bits, slice(0, 1))
            scheme = replace(scheme, symmetric=bool(first.min() == first.max()))
        return scheme, f"{module}.scales"

    def read_stored(self, part: Part, packing: Packing, window: Window) -> Weight:
        (span, inside), groups = (
            word_span(window.columns, packing.bits),
            group_span(packing, window),
        )
        data = as_bytes(self.checkpoint.read(f"{part.module}.qweight", span, window.rows).T)
        scales = self.checkpoint.read(f"{part.module}.scales", groups, window.rows).T.contiguous()
        zeros = None
        if packing.offset:
            zeros = self._read_zeros(part, packing.bits, groups)[:, window.rows].T.contiguous()
        return Weight(packing, *window.shape, data[:, inside].contiguous(), scales, offsets=zeros)

    def _read_zeros(self, part: Part, bits: int, groups: slice) -> Tensor:
        """The zero points of those groups, as bytes [groups, outputs].

        Version 1 stores each less one. Where fields fill a word, that was subtracted from the
        word as a whole, so a zero point of 0 has borrowed from its neighbour.
        """
        packed = self.checkpoint.read(f"{part.module}.qzeros", groups)
        if self._version == 1 and bits != 3:
            packed += sum(1 << shift for shift in range(0, 32, bits))
        zeros = unpack_bits(as_bytes(packed), bits, part.outputs).to(torch.uint8)
        return (zeros + 1) & 7 if self._version == 1 and bits == 3 else zeros


def _scheme(config: Config) -> Scheme:
    if config["bits"] not in (2, 3, 4, 8):
        unsupported(f"GPTQ of {config['bits']!r} bits")
    for key in ("adapter", "rotation"):
        if config.get(key):
            unsupported(f"GPTQ with `{key}`")
    # With `static_groups`, inputs are rounded in another order, but groups stay contiguous.
    act_order = bool(config.get("desc_act")) and not config.get("static_groups")
    group = group_size(config.get("group_size"))
    return Scheme(int(config["bits"]), group, bool(config.get("sym", True)), act_order)

"""Reads AWQ checkpoints, in the GEMM layout that AutoAWQ and GPTQModel write.

For N outputs and K inputs, `qweight` is int32 [K, N / 8], `qzeros` is int32 [groups, N / 8] and
`scales` is [groups, N]. The nibbles of a word hold the outputs 0, 2, 4, 6, 1, 3, 5, 7.
"""

import re
from dataclasses import replace

import torch
from torch import Tensor

from core.weights import ModuleRules, Packing, Part, Weight, Window
from core_quant_int.reader import (
    Config,
    IntegerCheckpoint,
    Scheme,
    as_bytes,
    group_size,
    group_span,
    unsupported,
    words,
)


class AwqCheckpoint(IntegerCheckpoint):
    """The format of an AWQ checkpoint."""

    def parse(self, config: Config) -> ModuleRules[Scheme]:
        # Early releases of AutoAWQ say `w_bit` and `q_group_size`.
        bits = config["w_bit"] if "w_bit" in config else config["bits"]
        group = config["q_group_size"] if "q_group_size" in config else config["group_size"]
        layout = str(config.get("version") or config.get("format") or "gemm").lower()
        if bits != 4 or layout != "gemm":
            unsupported(f"{bits}-bit AWQ in the {layout} layout (and not 4-bit gemm)")
        if str(config.get("backend")).lower() == "llm-awq":
            unsupported("the layout of llm-awq")
        # Each entry is a substring of the modules' names.
        kept = [f"re:.*{re.escape(each)}" for each in config.get("modules_to_not_convert") or ()]
        scheme = Scheme(4, group_size(group), symmetric=not config.get("zero_point", True))
        return ModuleRules([(kept, None)], scheme)

    def holds(self, part: Part) -> bool:
        return f"{part.module}.qweight" in self.checkpoint

    def expect(self, part: Part, scheme: Scheme) -> tuple[Scheme, str]:
        zeros, scales = f"{part.module}.qzeros", f"{part.module}.scales"
        self.expect_words(f"{part.module}.qweight", (part.inputs, words(part.outputs, 4)))
        self.checkpoint.expect(scales, (scheme.groups(part), part.outputs))
        symmetric = scheme.symmetric and zeros not in self.checkpoint
        if not symmetric:
            self.expect_words(zeros, (scheme.groups(part), words(part.outputs, 4)))
        return replace(scheme, symmetric=symmetric), scales

    def read_stored(self, part: Part, packing: Packing, window: Window) -> Weight:
        groups = group_span(packing, window)
        codes = self._read_nibbles(f"{part.module}.qweight", window.columns, window.rows)
        codes = torch.nn.functional.pad(codes, (0, 0, 0, len(codes) % 2))
        data = (codes[0::2] | codes[1::2] << 4).T.contiguous()  # packed first, to transpose less
        scales = self.checkpoint.read(f"{part.module}.scales", groups, window.rows).T.contiguous()
        zeros = None
        if packing.offset:
            zeros = self._read_nibbles(f"{part.module}.qzeros", groups, window.rows).T.contiguous()
        return Weight(packing, *window.shape, data, scales, offsets=zeros)

    def _read_nibbles(self, name: str, rows: slice, outputs: slice) -> Tensor:
        """Those rows of a packed tensor, with a byte for each of those outputs."""
        span = slice(outputs.start // 8, words(outputs.stop, 4))
        # A word's first two bytes hold its even outputs, and its last two the odd ones.
        pairs = as_bytes(self.checkpoint.read(name, rows, span)).unflatten(1, (-1, 2, 2)).mT
        nibbles = torch.stack([pairs & 15, pairs >> 4], dim=-2).flatten(1)
        return nibbles[:, outputs.start % 8 : outputs.stop - 8 * span.start]

"""Reads the integer modules of a compressed-tensors checkpoint: W4A16, W8A16, W8A8 and their kin.

`pack-quantized` has `weight_packed`, int32 [N, K * bits / 32], whose codes are biased by half their
range, as Core's are. `int-quantized` has `weight`, int8 [N, K]. `weight_scale` is [N, groups].
"""

from dataclasses import replace

import torch
from torch import Tensor

from core.errors import StartupError
from core.weights import (
    Activations,
    Checkpoint,
    ModuleRules,
    Packing,
    Part,
    Weight,
    WeightFormat,
    Window,
    pack_bits,
    unpack_bits,
)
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


class CompressedCheckpoint(IntegerCheckpoint):
    """The format of a compressed-tensors checkpoint. It leaves floating-point modules to `rest`."""

    group_index = "weight_g_idx"

    def __init__(
        self, checkpoint: Checkpoint, config: Config, rest: WeightFormat | None = None
    ) -> None:
        self._reads_floats = rest is not None
        super().__init__(checkpoint, config, rest)

    def parse(self, config: Config) -> ModuleRules[Scheme]:
        sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
        if sparsity != "dense" or config.get("format") == "marlin-24":
            unsupported("sparse weights")
        if config.get("transform_config"):
            unsupported("weight transforms")
        stated = (config.get("config_groups") or {}).values()
        groups = [(group["targets"], self._scheme(group)) for group in stated]
        general = next((scheme for targets, scheme in groups if "Linear" in targets), None)
        return ModuleRules([(config.get("ignore") or (), None), *groups], general)

    def _scheme(self, group: Config) -> Scheme | None:
        if not (weights := group.get("weights")):
            return None
        if weights.get("type", "int") != "int":
            if self._reads_floats:
                return None
            raise StartupError(
                "The checkpoint has floating-point weights. Install the core-llm-quant-fp wheel."
            )
        bits, size = weights.get("num_bits", 8), group_size(weights.get("group_size"))
        strategy = weights.get("strategy") or ("group" if size else "channel")
        if bits not in range(2, 9) or strategy not in ("tensor", "channel", "group"):
            unsupported(f"int{bits} weights by {strategy}")
        scheme = Scheme(
            int(bits),
            size if strategy == "group" else 0,
            bool(weights.get("symmetric", True)),
            act_order=weights.get("actorder") in ("group", "dynamic", True),
        )
        return replace(scheme, activations=_activations(scheme, group.get("input_activations")))

    def synthetic_scales(self, part: Part) -> torch.dtype:
        return self.checkpoint.expect(f"{part.module}.weight_scale", ())  # the model's dtype

    def holds(self, part: Part) -> bool:
        name = self._codes(part)
        dtype = self.checkpoint.describe(name)[0] if name in self.checkpoint else None
        return dtype in (torch.int32, torch.int8)

    def expect(self, part: Part, scheme: Scheme) -> tuple[Scheme, str]:
        codes, outputs = self._codes(part), part.outputs
        packed = self.checkpoint.describe(codes)[0] == torch.int32
        columns = words(part.inputs, scheme.bits) if packed else part.inputs
        self.checkpoint.expect(codes, (outputs, columns))
        shapes: list[tuple[int, ...]] = [(outputs, scheme.groups(part))]
        if not scheme.group:
            shapes += [(outputs,), (1,), ()]
        self.checkpoint.expect(f"{part.module}.weight_scale", *shapes)
        if not scheme.symmetric:
            name = f"{part.module}.weight_zero_point"
            if name in self.checkpoint and self.checkpoint.describe(name)[0] == torch.int32:
                shapes = [(words(outputs, scheme.bits), scheme.groups(part))]
            self.checkpoint.expect(name, *shapes)
        if scheme.activations and scheme.activations.scale == "static":
            self.checkpoint.expect(f"{part.module}.input_scale", (), (1,))
        self.ignore(part, "weight_shape", "weight_zero_point", "input_scale", "input_zero_point")
        return scheme, f"{part.module}.weight_scale"

    def read_stored(self, part: Part, packing: Packing, window: Window) -> Weight:
        name, bits = self._codes(part), packing.bits
        if self.checkpoint.describe(name)[0] == torch.int32:
            span, inside = word_span(window.columns, bits)
            data = as_bytes(self.checkpoint.read(name, window.rows, span))[:, inside].contiguous()
        else:
            data = pack_bits(
                _biased(self.checkpoint.read(name, window.rows, window.columns), bits), bits
            )
        scales = self._read_table(f"{part.module}.weight_scale", packing, window)
        zeros = self._read_zeros(part, packing, window) if packing.offset else None
        return Weight(packing, *window.shape, data, scales, offsets=zeros)

    def _read_zeros(self, part: Part, packing: Packing, window: Window) -> Tensor:
        name = f"{part.module}.weight_zero_point"
        if self.checkpoint.describe(name)[0] != torch.int32:
            return _biased(self._read_table(name, packing, window), packing.bits)
        packed = self.checkpoint.read(name, slice(None), group_span(packing, window))
        zeros = unpack_bits(as_bytes(packed.T), packing.bits, part.outputs)  # packed by output
        return zeros[:, window.rows].T.byte().contiguous()

    def _read_table(self, name: str, packing: Packing, window: Window) -> Tensor:
        """A value for each row and group of the window, from one that may be shared more widely."""
        shape = self.checkpoint.describe(name)[1]
        if shape in ((), (1,)):
            return self.checkpoint.read(name).view(1, 1).repeat(window.shape[0], 1)
        table = self.checkpoint.read(name, window.rows, group_span(packing, window))
        return table.view(window.shape[0], -1)

    def _codes(self, part: Part) -> str:
        packed = f"{part.module}.weight_packed"
        return packed if packed in self.checkpoint else f"{part.module}.weight"


def _activations(weights: Scheme, inputs: Config | None) -> Activations | None:
    """The scheme of a plain W8A8 layer's inputs. Any other layer is served weight-only."""
    if not inputs or (weights.bits, weights.group, weights.symmetric) != (8, 0, True):
        return None
    kind = inputs.get("type", "int"), inputs.get("num_bits", 8), inputs.get("symmetric", True)
    if kind != ("int", 8, True) or inputs.get("group_size"):
        return None
    return Activations("int8", scale="dynamic" if inputs.get("dynamic") else "static")


def _biased(values: Tensor, bits: int) -> Tensor:
    """Signed values as codes, in bytes."""
    return (values.to(torch.int8).view(torch.uint8) + (1 << (bits - 1))) & ((1 << bits) - 1)

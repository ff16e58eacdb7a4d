"""Reads MXFP4 experts as gpt-oss publishes them, with all of a layer's experts in one tensor.

`{tensor}_blocks` is [experts, outputs, inputs / 32, 16] bytes, and `{tensor}_scales` is [experts,
outputs, inputs / 32]. Unlike the full-precision tensor, neither is transposed.
"""

import torch

from core.errors import StartupError
from core.weights import Checkpoint, Packing, Part, Weight, Window

_GROUP = 32
_GROUP_BYTES = 16


def holds(checkpoint: Checkpoint, part: Part) -> bool:
    """Whether the checkpoint stores the part in this layout."""
    return bool(part.slab) and f"{part.tensor}_blocks" in checkpoint


def expect(checkpoint: Checkpoint, part: Part) -> None:
    assert part.slab
    groups, rest = divmod(part.inputs, _GROUP)
    if rest:
        raise StartupError(
            f"{part.tensor}_blocks holds groups of {_GROUP} inputs, but the config implies "
            f"{part.inputs} inputs. Check that config.json belongs to these weights."
        )
    rows = part.slab[2] * part.section[1] * part.outputs
    for name, shape in (("blocks", (rows, groups, _GROUP_BYTES)), ("scales", (rows, groups))):
        dtype = checkpoint.expect(f"{part.tensor}_{name}", shape)
        if dtype != torch.uint8:
            raise StartupError(f"{part.tensor}_{name} is stored as {dtype}, but should be bytes.")


def read(checkpoint: Checkpoint, part: Part, packing: Packing, window: Window) -> Weight:
    assert part.slab
    outputs = part.stored_outputs(window.rows)
    corner = (
        part.slab[1] * part.section[1] * part.outputs + outputs.start,
        window.columns.start // _GROUP,
    )
    shape = (max(0, outputs.stop - outputs.start), window.shape[1] // _GROUP)
    blocks = torch.empty(*shape, _GROUP_BYTES, dtype=torch.uint8)
    scales = torch.empty(shape, dtype=torch.uint8)
    checkpoint.read_into(blocks, f"{part.tensor}_blocks", *corner)
    checkpoint.read_into(scales, f"{part.tensor}_scales", *corner)
    data, scales = (each[:: outputs.step].contiguous() for each in (blocks.flatten(1), scales))
    return Weight(packing, *window.shape, data, scales)

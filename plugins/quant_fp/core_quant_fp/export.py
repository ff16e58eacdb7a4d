"""`core quantize`."""

import dataclasses
import json
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path

from rich.console import Console
from rich.progress import track

from core import log
from core.errors import StartupError
from core.inspection import Inspection, inspect_model
from core.plugins import Registry
from core.weights import Checkpoint, Part, Window
from core_quant_fp import layouts, packed
from core_quant_fp.settings import QuantizeSettings
from core_quant_fp.writer import ShardWriter, atomic_folder, check_destination

_SMALL_FILE_SUFFIXES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".md", "")
_NOT_COPIED = ("config.json", "hf_quant_config.json", "quantize_config.json", "quant_config.json")
_QUANTIZED = (
    *("weight", "weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx", "scale"),
    *("weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale"),
    *("input_scale", "input_global_scale", "input_zero_point"),
    *("qweight", "qzeros", "scales", "g_idx"),
    *packed.SUFFIXES.values(),
)
"""What a module's matrix may be stored in, in any format that can be read."""


def run(settings: QuantizeSettings, registry: Registry) -> int:
    log.configure(settings.log_level)
    formats = [
        name
        for name, entry in registry.quant_formats.items()
        if "core_quant_fp" in (entry.makes or "")
    ]
    if not settings.model or settings.quantization not in formats:
        raise StartupError(f"Give a model, and -q with one of {', '.join(formats)}.")
    output = settings.output.expanduser().resolve()
    check_destination(output)
    model = _with_whole_parts(inspect_model(settings, registry))
    quantized = {part: packing for part, packing in model.parts.items() if packing.scale}
    if not quantized:
        raise StartupError(
            f"{settings.model} has no layer for -q {settings.quantization} to round."
        )
    for part, packing in quantized.items():
        if packing.block[0] > 1 or packing.permuted:  # -q leaves it alone, and no layout holds it
            raise StartupError(
                f"{part.module} is already {packing}. Serve this checkpoint as it is, or "
                "quantise the full-precision model."
            )
    layout = layouts.choose(quantized.values())

    with _exiting_on_sigterm(), atomic_folder(output) as folder:
        size = _write_weights(model, folder, layout)
        _write_small_files(model, folder, layout, settings)
    print(f"Wrote {log.size(size)} of weights. Serve them with: core serve {output}")
    return 0


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into an exception, so that the partial folder is removed."""
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _with_whole_parts(model: Inspection) -> Inspection:
    """A layer may read one matrix as several runs of rows, to reorder them. It is written once."""
    parts = {
        dataclasses.replace(part, row_share=None, column_share=None): packing
        for part, packing in model.parts.items()
    }
    return dataclasses.replace(model, parts=parts)


def _becomes_untied(part: Part, layout: layouts.Layout) -> bool:
    """Whether it is a tied head that is written apart from its embedding, which stays as it was.
    Other engines cannot look tokens up in a quantised matrix."""
    tied = part.role == "head" and not part.module.endswith("lm_head")
    return tied and layout != "core_packed"


def _stored_module(checkpoint: Checkpoint, part: Part, layout: layouts.Layout) -> str:
    """The part's module under the checkpoint's own prefix, such as a wrapper's."""
    if _becomes_untied(part, layout):
        return "lm_head"
    for name in _source_tensors(part):
        if stored := checkpoint.stored_name(name):
            ours, theirs = name.split("."), stored.split(".")
            while ours and theirs and ours[-1] == theirs[-1]:
                del ours[-1], theirs[-1]
            return ".".join([*theirs, *part.module.split(".")[len(ours) :]])
    return part.module


def _source_tensors(part: Part) -> list[str]:
    """Every tensor that may hold the part or its scales."""
    stacked = (part.tensor + suffix for suffix in ("", "_blocks", "_scales"))
    return [*stacked, *(f"{part.module}.{suffix}" for suffix in _QUANTIZED)]


def _write_weights(model: Inspection, folder: Path, layout: layouts.Layout) -> int:
    checkpoint, writer = model.format.checkpoint, ShardWriter(folder)
    quantized = [part for part, packing in model.parts.items() if packing.scale]
    replaced = {
        checkpoint.stored_name(name)
        for part in quantized
        if not _becomes_untied(part, layout)
        for name in _source_tensors(part)
    }
    copied = tuple(f"{name}." for name in model.module_folders)
    kept = [n for n in checkpoint.names() if n not in replaced and not n.startswith(copied)]
    for name in kept:
        if name.endswith((".weight_scale", ".weight_scale_inv", ".qweight")):
            raise StartupError(
                f"{name} belongs to a quantised layer that the model does not use, so it cannot "
                "be converted. Quantise the full-precision model."
            )

    for item in track([*kept, *quantized], "Quantising", console=Console(stderr=True)):
        if isinstance(item, Part):
            module = _stored_module(checkpoint, item, layout)
            weight = model.format.read(item, model.parts[item], Window.of(item))
            writer.add(layouts.tensors(layout, module, weight))
        elif isinstance(item, str):
            writer.add({item: checkpoint.read(item)})
    writer.finish()
    return writer.nbytes


def _write_small_files(
    model: Inspection, folder: Path, layout: layouts.Layout, settings: QuantizeSettings
) -> None:
    for path in model.folder.iterdir():
        wanted = path.suffix in _SMALL_FILE_SUFFIXES and not path.name.endswith(".index.json")
        if wanted and path.is_file() and path.name not in _NOT_COPIED:
            shutil.copyfile(path, folder / path.name)
    for name in model.module_folders:
        shutil.copytree(model.folder / name, folder / name, copy_function=shutil.copyfile)

    config = json.loads((model.folder / "config.json").read_bytes())
    config = deepcopy(model.config) if settings.hf_overrides else config
    plain = [p for p, packing in model.parts.items() if not packing.scale and p.role != "embedding"]
    ignore = [_stored_module(model.format.checkpoint, part, layout) for part in plain]
    unused = (name for name in model.format.checkpoint.unexpected() if name.endswith(".weight"))
    ignore += [name.removesuffix(".weight") for name in unused]  # an MTP layer, or a tower
    untied = any(
        _becomes_untied(part, layout) and packing.scale for part, packing in model.parts.items()
    )
    for level in (config, *(value for value in config.values() if isinstance(value, dict))):
        level.pop("quantization_config", None)
        if untied and (level is config or "tie_word_embeddings" in level):
            level["tie_word_embeddings"] = False
    modules = {
        _stored_module(model.format.checkpoint, part, layout): packing
        for part, packing in model.parts.items()
        if packing.scale
    }
    config["quantization_config"] = layouts.quantization_config(layout, modules, ignore)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")  # last of all

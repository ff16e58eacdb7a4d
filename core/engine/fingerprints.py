"""Hashes that tell whether a page that was computed elsewhere, or earlier, is valid here."""

import hashlib
import os
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

import msgspec

from core.engine.meta_model import MetaModel
from core.engine.rendezvous import Rendezvous
from core.errors import StartupError
from core.ipc import heartbeat
from core.kernels.verdicts import hash_package
from core.loading.source import ModelSource
from core.plugins import Registry

_VALUE_SETTINGS = {"block_size", "lora_dtype", "plugin_settings", "quantization", "quantize_head"}
"""The settings that change a page's values, and that show in neither the config nor the dtypes."""
_LIBRARIES = ("torch", "transformers")
_SETTLED_NS = 2 * 10**9  # a file that changed since may change again with the same timestamp


def model_fingerprint(model: MetaModel, rendezvous: Rendezvous) -> bytes:
    """Hash the weights and the settings that decide a page's values, however it is sharded."""
    settings = model.platform.settings
    drafts = settings.speculative_config
    return _hash(
        [
            _describe_source(source, rendezvous, f"weights {number}", settings.cache_dir)
            for number, source in enumerate(model.sources)
        ],
        settings.model_dump(mode="json", include=_VALUE_SETTINGS),
        model.planned.context.precision,
        drafts and drafts.quantization,
    )


def layout_fingerprint(model: MetaModel, kernels: Mapping[str, str], registry: Registry) -> bytes:
    """Hash all that decides the bytes of this rank's share of a page, given the model.

    Code counts by its content: a build from source may change a kernel and keep its version.
    """
    packages = {plugin.package for plugin in registry.plugins if plugin.declarations}
    code = {package: hash_package(package, thorough=True) for package in packages}
    groups, settings = model.planned.context.groups, model.platform.settings
    layers = [
        (name, type(layer.backend).__qualname__, layer.backend.layout, layer.backend.page_shapes())
        for name, layer in model.caching_layers().items()
        if layer.page_bytes
    ]
    return _hash(
        [groups.tensor.rank, groups.tensor.size, groups.stages.rank, groups.stages.size],
        [groups.attention.size, settings.enable_expert_parallel],
        [model.platform.name, model.platform.target, kernels, layers],
        [code, [version(library) for library in _LIBRARIES]],
    )


def _hash(*facts: object) -> bytes:
    plain = msgspec.to_builtins(facts, str_keys=True)  # only such keys can be sorted
    return hashlib.sha256(msgspec.json.encode(plain, order="sorted")).digest()


def _describe_source(
    source: ModelSource, rendezvous: Rendezvous, key: str, cache_dir: Path
) -> object:
    """A hub model is known by its commit, and a local one by its content, wherever it lies."""
    shards, files = source.shards or [], list[object]()
    if source.commit:
        files = [source.hub_name, source.commit, [Path(each).name for each in shards]]
    elif shards:
        own = shards[rendezvous.rank :: rendezvous.layout.size]
        digests = dict[str, str]()
        for part in rendezvous.gather(key, _hash_files(own, cache_dir)):
            digests |= part
        files = [digests[each] for each in shards]
    config = {name: value for name, value in source.config.items() if name != "_name_or_path"}
    # An image's hash is of its pixels before the tower's input is normalised.
    vision = None if isinstance(source.vision, str) else source.vision.spec
    return (
        [source.architecture, source.fallback, source.draft_method, config],
        [source.reader, source.quantizer, files],
        vision and [vision.scale, vision.shift, vision.two_way],
    )


def _hash_files(paths: Iterable[str], cache_dir: Path) -> dict[str, str]:
    with ThreadPoolExecutor(8) as threads:
        return dict(threads.map(partial(_hash_file, cache_dir / "weight-hashes"), paths))


def _hash_file(folder: Path, path: str) -> tuple[str, str]:
    """Hash a whole file, or recall its hash from `folder` if the file has not been touched."""
    digest = hashlib.sha256()
    try:
        with Path(path).open("rb") as file:
            stat = os.fstat(file.fileno())
            stamp = (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            note = folder / _hash(os.fsencode(path), stamp).hex()
            with suppress(OSError):
                if len(known := note.read_bytes()) == digest.digest_size:
                    return path, known.hex()
            settled = time.time_ns() - stat.st_ctime_ns > _SETTLED_NS
            while block := file.read(8 << 20):
                digest.update(block)
                heartbeat.tick()
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    if settled:
        with suppress(OSError):  # a read-only cache folder only makes the next start slower
            folder.mkdir(parents=True, exist_ok=True)
            note.write_bytes(digest.digest())
    return path, digest.hexdigest()

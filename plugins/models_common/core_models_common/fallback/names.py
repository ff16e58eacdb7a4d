"""Where a checkpoint keeps each tensor, since transformers renames and regroups as it loads."""

import re
from collections import defaultdict
from fnmatch import fnmatch

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from core_models_common.fallback.admission import UnfitError
from core_models_common.fallback.hollow import Hollow

_STACKING = [("MergeModulelist", 0), ("Concatenate", 1)]


class Names:
    def __init__(self, hollow: Hollow, stored: list[str]) -> None:
        rules = get_model_conversion_mapping(hollow.model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        known = (hollow.model.base_model_prefix, hollow.keys)

        self._renamed: dict[str, str] = {}
        self._stacked: defaultdict[str, dict[int, str]] = defaultdict(dict)
        for name in stored:
            name = re.sub(r"\.weight_packed$", ".weight", name)
            key, pattern = rename_source_key(name, renamings, converters, *known)
            if key not in hollow.keys and name in hollow.keys:
                key, pattern = name, None
            if key not in hollow.keys:
                continue
            if pattern is None:
                self._renamed[key] = name
                continue
            rule = by_pattern[pattern]
            steps = [(type(op).__name__, getattr(op, "dim", None)) for op in rule.operations]
            if steps not in (_STACKING, _STACKING[:1]) or not fnmatch(name, "*.*.*.weight"):
                raise UnfitError(f"transformers rearranges {name} as it loads, and Core cannot")
            self._stacked[key][rule.source_patterns.index(pattern)] = name

    def __contains__(self, key: str) -> bool:
        return key in self._renamed

    def tensor(self, key: str) -> str:
        return self._renamed.get(key, key)

    def module(self, path: str) -> str:
        name = self.tensor(f"{path}.weight")
        if not name.endswith(".weight"):
            raise UnfitError(f"the checkpoint keeps {path}.weight as {name}, not as a weight")
        return name.removesuffix(".weight")

    def experts(self, path: str) -> tuple[str, tuple[str, ...]]:
        """If each expert has tensors of its own: their module, and its three projections."""
        first, last = (self._stacked[f"{path}.{each}"] for each in ("gate_up_proj", "down_proj"))
        if (len(first), len(last)) != (2, 1):
            return path, ("gate_proj", "up_proj", "down_proj")
        pieces = [name.rsplit(".", 3) for name in (first[0], first[1], last[0])]
        return pieces[0][0], tuple(piece[2] for piece in pieces)

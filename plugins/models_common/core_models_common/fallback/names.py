"""Where a checkpoint keeps each tensor, since transformers renames and regroups as it loads."""

import re
from collections import defaultdict
from fnmatch import fnmatch
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from core.weights import Checkpoint
from core_models_common.fallback.checks import FallbackError
from core_models_common.fallback.skeleton import Skeleton

_STACKING = [("MergeModulelist", 0), ("Concatenate", 1)]


class NameMap:
    """A map from the keys of transformers' state dict to the names in a checkpoint's files."""

    def __init__(self, skeleton: Skeleton, checkpoint: Checkpoint) -> None:
        self._skeleton, self._checkpoint = skeleton, checkpoint
        rules = get_model_conversion_mapping(skeleton.model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._renamed: dict[str, str] = {}
        self._per_expert: defaultdict[str, dict[int, str]] = defaultdict(dict)
        self.transposed: set[str] = set()
        """The keys of stacked experts that transformers transposes as it loads."""
        # The decoder's tensors come last, so that they replace any of a tower with the same key.
        prefix = checkpoint.decoder_prefix
        for name in sorted(checkpoint.names(), key=lambda name: name.startswith(prefix)):
            self._add(re.sub(r"\.weight_packed$", ".weight", name))

    def __contains__(self, key: str) -> bool:
        return key in self._renamed

    def tensor(self, key: str) -> str:
        return self._renamed.get(key, key)

    def module(self, path: str) -> str:
        name = self.tensor(f"{path}.weight")
        if not name.endswith(".weight"):
            raise FallbackError(f"the checkpoint renames {path}.weight to {name}")
        return name.removesuffix(".weight")

    def per_expert(self, path: str) -> tuple[str, tuple[str, str, str]] | None:
        """If transformers stacks the experts as it loads: their module and three projections."""
        first, last = (self._per_expert[f"{path}.{each}"] for each in ("gate_up_proj", "down_proj"))
        if (len(first), len(last)) != (2, 1):
            return None
        gate, up, down = (name.rsplit(".", 3) for name in (first[0], first[1], last[0]))
        return gate[0], (gate[2], up[2], down[2])

    def _add(self, name: str) -> None:
        key, pattern = self._find_key(name)
        if key is None:
            return
        if pattern is None:
            self._renamed[key] = name
            return
        rule = next(rule for rule in self._converters if pattern in rule.source_patterns)
        steps = [(type(op).__name__, getattr(op, "dim", None)) for op in rule.operations]
        if steps in (_STACKING, _STACKING[:1]) and fnmatch(name, "*.*.*.weight"):
            self._per_expert[key][rule.source_patterns.index(pattern)] = name
        elif self._transposes_experts(rule):
            self._renamed[key] = name
            as_in_memory = self._checkpoint.describe(name)[1] == self._skeleton.keys[key].shape
            if not (as_in_memory and getattr(rule.operations[0], "check_dims", False)):
                self.transposed.add(key)
        else:
            raise FallbackError(f"transformers rearranges {name} as it loads, and Core cannot")

    def _find_key(self, name: str) -> tuple[str | None, str | None]:
        """The tensor's key, and the pattern of the rule that converts it if there is one."""
        keys, prefix = self._skeleton.keys, self._checkpoint.decoder_prefix
        spellings = [name]
        if prefix and name.startswith(prefix):
            inner = name.removeprefix(prefix)
            spellings += [inner, f"{self._skeleton.body_name}.{inner}"]
        for spelling in spellings:
            base = self._skeleton.model.base_model_prefix
            key, pattern = rename_source_key(
                spelling, self._renamings, self._converters, base, keys
            )
            if key in keys:
                return key, pattern
            if spelling in keys:
                return spelling, None
        return None, None

    @staticmethod
    def _transposes_experts(rule: Any) -> bool:
        operation, *others = rule.operations
        dims = {getattr(operation, "dim0", None), getattr(operation, "dim1", None)}
        return not others and type(operation).__name__ == "Transpose" and dims == {1, 2}

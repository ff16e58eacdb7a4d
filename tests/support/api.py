"""The public Python API, read from the source by griffe.

This module says which names are public. api_page.py turns them into docs/api.md, and api_check.py
compares them with a release's. Run this module to rewrite the page.
"""

import ast
from functools import cache
from pathlib import Path

import griffe

import core

MODULES = {
    "core.plugins": "What an entry module needs. It imports no torch.",
    "core.settings": "Options. It imports no torch.",
    "core.errors": "The errors that users see.",
    "core.log": 'Log through `logging.getLogger("core.NAME")`.',
    "core.layers": "What models are made of.",
    "core.attention": "The step's batch, the cache, and attention backends.",
    "core.ops": "The ops that kernels implement, and their specs.",
    "core.weights": "How weights are described, packed and read.",
    "core.parallel": "Ranks, and their shares of a layer.",
    "core.platforms": "What Core asks of a device.",
    "core.connectors": "KV connectors, which keep or fetch pages of the cache.",
    "core.parsers": "Syntaxes of reasoning and tool calls.",
    "core.speculation": "What a drafter is made of.",
    "core.inspection": "For commands that work on a checkpoint without running it.",
    "core.testing": "The conformance kit.",
    "core": "Running a model.",
}
"""Each offers its `__all__`, or without one, what it defines."""

INTERNAL = {
    "Batch": "groups",
    "CachePages": "__init__",
    "CacheView": "__init__",
    "CachingLayer": "page_bytes",
    "CallReader": "feed claim",
    "Capabilities": "rounds_input",
    "Checkpoint": "bytes_read close",
    "CompressedSpec": "entry_group",
    "ConnectorRequest": "__init__",
    "Context": "sites parts quantized_inputs dp_step lora",
    "Drafter": "lazy has_cache extra_hashed_tokens",
    "DraftStep": "__init__",
    "Experts": "hold_shared",
    "GateSpec": "gate_shape",
    "GatedDeltaNet": "plan_state",
    "LMHead": "is_tied",
    "LayerNorm": "op offset weighted",
    "Mamba2": "plan_state",
    "Part": "as_stored expect_bias read_bias",
    "PoolingJob": "__init__",
    "PoolingParams": "model_config",
    "RMSNorm": "op weighted",
    "Registry": "plugins discover owner blame overrides inventory explain wheel_for "
    "why_unsupported containers foreign_flags vision logits_processors connectors drafters",
    "Rotary": "site axes",
    "Router": "choose_shared",
    "Settings": "model_config settings_customise_sources",
    "SharedKVAttention": "source",
    "Site": "__init__ implementation repack",
    "Stack": "keep receive send first",
    "VisionTower": "rotary find_tensors attach workspace_bytes embeddings",
    "Weight": "zero_codes group_scales",
}
"""Members that only Core's own modules use, and that therefore may change."""

ATTRIBUTES = {
    "AsyncLLM": "*",
    "AttentionBackend": "*",
    "Block": "input_layernorm self_attn post_attention_layernorm",
    "CachePages": "page_bytes",
    "CacheView": "groups page_size",
    "Decoder": "embed_tokens layers norm",
    "Drafter": "*",
    "DraftStep": "*",
    "GatedMLP": "gate_up_proj act down_proj",
    "HostPlatform": "*",
    "InvalidRequestError": "param",
    "LLM": "*",
    "Platform": "*",
    "Samples": "*",
    "VisionTower": "config",
    "WorkerConnector": "context",
}
"""The public ones among the attributes that a constructor sets. Other classes have none."""

_HIDDEN_DUNDERS = ("__post_init__", "__str__", "__repr__")


class _Attributes(griffe.Extension):
    """Tells an attribute that a class body declares from one that only `__init__` sets."""

    def __init__(self):
        self.declared = {}

    def on_attribute_instance(self, *, attr, agent, **_):
        if agent.current.is_class:
            attr.labels.add("declared")
            self.declared[attr.path] = attr
        elif attr.path in self.declared:
            attr.parent.set_member(attr.name, self.declared[attr.path])

    def on_class_members(self, *, node, cls, **_):
        """Adds those of `self.a, self.b = ...`, which griffe overlooks."""
        for each in ast.walk(node):
            for target in each.elts if isinstance(each, ast.Tuple) else ():
                match target:
                    case ast.Attribute(ast.Name("self"), name, ast.Store()) if (
                        name not in cls.members
                    ):
                        cls.set_member(name, griffe.Attribute(name))


@cache
def package():
    return griffe.load(
        "core",
        search_paths=[Path(core.__file__).parents[1]],
        try_relative_path=False,
        allow_inspection=False,
        extensions=griffe.load_extensions(_Attributes()),
    )


def find(path):
    """The definition behind a dotted path in core, through any imports."""
    found = package() if path == "core" else package()[path.removeprefix("core.")]
    return found.final_target if found.is_alias else found


@cache
def public_objects(module):
    """What a module of MODULES offers, by name."""
    source = find(module)
    if source.exports is None:
        names = sorted(k for k, v in source.members.items() if not v.is_alias and k[0] != "_")
    else:
        names = [*map(str, source.exports), *{"__version__"} & source.members.keys()]
    return {name: _definition(source, name) for name in names}


def _definition(module, name):
    member = module.members[name]
    if member.is_module:  # a submodule hides the import of the same name, as in `ops.linear`
        return _definition(member, name)
    if not member.is_alias:
        return member
    home, _, original = member.target_path.rpartition(".")
    return _definition(find(home), original)


@cache
def public_paths():
    """Where each public object is defined."""
    return {each.path for module in MODULES for each in public_objects(module).values()}


def lineage(cls):
    """The class and its ancestors in core, nearest first."""
    return [cls, *cls.mro()]


def foreign_bases(cls):
    """The names of its ancestors in other libraries."""
    bases = (base for each in lineage(cls) for base in each.bases)
    return [*dict.fromkeys(str(b) for b in bases if not b.canonical_path.startswith("core."))]


def is_hidden(cls, name):
    private = name.startswith("_") and not name.endswith("__")
    internal = any(name in INTERNAL.get(each.name, "").split() for each in lineage(cls))
    return private or internal or name in _HIDDEN_DUNDERS


def own_members(cls):
    """The public members that this class defines itself."""
    offered = ATTRIBUTES.get(cls.name, "").split()

    def is_public(member):
        if member.is_alias or is_hidden(cls, member.name):
            return False
        return not is_set_by_constructor(member) or offered == ["*"] or member.name in offered

    return {name: member for name, member in cls.members.items() if is_public(member)}


def all_members(cls):
    """Its public members, inherited ones included."""
    members = {k: v for each in reversed(lineage(cls)) for k, v in own_members(each).items()}
    return {name: member for name, member in members.items() if not is_hidden(cls, name)}


def dataclass_decorator(cls):
    """As text, or "". It may be pydantic's, for which griffe makes no constructor."""
    return next((str(d.value) for d in cls.decorators if d.callable_path.endswith("dataclass")), "")


def is_set_by_constructor(member):
    return member.is_attribute and not member.labels & {"declared", "property"}


def op_backend(attribute):
    """For `name = Op("name", Backend, Spec, ...)`, the spec's name and the backend. Else None."""
    call = attribute.value
    if isinstance(call, griffe.ExprCall) and str(call.function) in ("Op", "_stateful"):
        _, backend, spec, *_ = call.arguments
        return str(spec), find(backend.canonical_path)
    return None


def markers(function):
    """The decorators that change how a function is called or overridden."""
    kept = ("abstractmethod", "classmethod", "staticmethod", "contextmanager")
    found = []
    for value in (each.value for each in function.decorators):
        if isinstance(value, griffe.ExprCall) and str(value.function) == "op":
            found.append(f"@op({value.arguments[0]})")
        elif str(value).rpartition(".")[2] in kept:
            found.append(f"@{str(value).rpartition('.')[2]}")
    return found


def signature(function):
    keyword = "async def" if "async" in function.labels else "def"
    # griffe leaves out the `self` of a function that has a class for its parent.
    alone = griffe.Function(function.name, parameters=function.parameters, returns=function.returns)
    return f"{keyword} {alone.signature()}"


if __name__ == "__main__":
    from tests.support import api_page

    api_page.PAGE.write_text(api_page.render())

"""Writes the public API as stubs, and compares two sets of stubs.

Stubs hold only what a plugin can rely on. Each class has all its members, so that one may move to a
base, and the names of private types and defaults are left out, so that those may change.
"""

import ast
import re
from functools import cache
from pathlib import Path

import griffe

from tests.support import api

HOOKS = "core.plugins.hooks.Hooks"
_WITH_FIELDS = {"Struct", "msgspec.Struct", "NamedTuple", "BaseModel"}
_SETTINGS = ("EngineSettings", "ModelSettings")
"""Their fields may move to a plugin, so interface.py checks those by using them."""
_KEYWORD = griffe.ParameterKind.keyword_only


@cache
def stubs():
    """The text of each public module's stub."""
    modules = {module: api.public_objects(module) for module in api.MODULES}
    modules["hooks"] = {"Hooks": api.find(HOOKS)}
    return {
        module: "".join(f"{line}\n" for each in objects.items() for line in _stub(*each))
        for module, objects in modules.items()
    }


def _stub(name, definition):
    if definition.is_class:
        return _class_stub(name, definition)
    if definition.is_function:
        return _function_stub(name, definition, definition.parameters)
    if op := api.op_backend(definition):
        call = api.all_members(op[1])["__call__"]
        return [f"@op({op[0]})", *_function_stub(name, call, [*call.parameters][1:])]
    return [f"{name}: {_type(definition.annotation) or 'Any'}"]


def _class_stub(name, cls):
    bases = [base.name for base in cls.mro() if base.path in api.public_paths()]
    members = api.all_members(cls)
    if name in _SETTINGS:
        members = {k: v for k, v in members.items() if k in api.all_members(cls.mro()[-1])}
    body = [line for each in members.items() if each[0] != "__init__" for line in _stub(*each)]
    if constructor := members.get("__init__") or _implied_constructor(cls):
        taken = [each for each in constructor.parameters if not _is_hidden_field(cls, each.name)]
        body = _function_stub("__init__", constructor, taken) + body
    head = f"class {name}({', '.join(bases + api.foreign_bases(cls))}):".replace("()", "")
    return [head, *(f"    {line}" for line in body or ["..."])]


def _is_hidden_field(cls, name):
    return "dataclass" in cls.labels and api.is_hidden(cls, name)


def _implied_constructor(cls):
    """The one that msgspec, pydantic or NamedTuple makes from the fields."""
    kinds, decorator = _WITH_FIELDS & {*api.foreign_bases(cls)}, api.dataclass_decorator(cls)
    if not (kinds or decorator):
        return None
    fields = {"self": griffe.Parameter("self", kind=griffe.ParameterKind.positional_or_keyword)}
    for owner in reversed(api.lineage(cls)):
        by_keyword = "BaseModel" in kinds or str(owner.keywords.get("kw_only")) == "True"
        by_keyword |= "kw_only=True" in decorator
        kind = _KEYWORD if by_keyword else griffe.ParameterKind.positional_or_keyword
        for name, field in api.own_members(owner).items():
            if {"declared", "instance-attribute"} <= field.labels and field.annotation:
                default = _field_default(field.value)
                fields[name] = griffe.Parameter(name, kind=kind, default=default)
    ordered = sorted(fields.values(), key=lambda each: each.kind is _KEYWORD)
    return griffe.Function("__init__", parameters=griffe.Parameters(*ordered))


def _field_default(value):
    if not (isinstance(value, griffe.ExprCall) and str(value.function).lower() == "field"):
        return value
    for argument in value.arguments:
        if not isinstance(argument, griffe.ExprKeyword):
            return argument
        if argument.name.startswith("default"):
            return argument.value
    return None


def _function_stub(name, function, parameters):
    plain = [
        griffe.Parameter(
            each.name, kind=each.kind, annotation=_type(each.annotation), default=_default(each)
        )
        for each in parameters
    ]
    bare = griffe.Function(
        name, parameters=griffe.Parameters(*plain), returns=_type(function.returns)
    )
    bare.labels = function.labels
    return [*api.markers(function), f"{api.signature(bare)}: ..."]


def _default(parameter):
    if parameter.default is None or parameter.kind.name.startswith("var_"):
        return None
    try:
        return repr(ast.literal_eval(str(parameter.default)))
    except ValueError:
        return "..."


def _type(annotation):
    """As text, without module prefixes. A private type of core's becomes `Private`."""
    if not isinstance(annotation, griffe.Expr):
        return annotation
    if isinstance(annotation, griffe.ExprName | griffe.ExprAttribute):
        path = annotation.canonical_path
        if path.startswith("core.") and api.find(path).path not in api.public_paths():
            return "Private"
        return path.rpartition(".")[2]
    if isinstance(annotation, griffe.ExprSubscript) and str(annotation.left) == "Annotated":
        return _type(annotation.slice.elements[0])
    return "".join(map(_type, annotation.iterate(flat=False)))


def _load(name, text):
    collection = griffe.ModulesCollection()
    module = griffe.visit(
        name.replace(".", "_"), Path(f"{name}.pyi"), text, modules_collection=collection
    )
    collection.set_member(module.name, module)
    return module


def _objects(module, name):
    """Every name and member, by its dotted path."""
    found = {}
    for each in module.members.values():
        found[f"{name}.{each.name}"] = each
        found |= {f"{name}.{each.name}.{k}": v for k, v in each.members.items() if each.is_class}
    return found


def breaks(old_stubs, new_stubs):
    """A sentence for each way in which code that was written for the old API may fail."""
    found = []
    for name, text in old_stubs.items():
        old, new = _load(name, text), _load(name, new_stubs.get(name, ""))
        for each in griffe.find_breaking_changes(old, new):
            values = (each.old_value, each.new_value)
            parameter = next((f" ({v.name})" for v in values if type(v) is griffe.Parameter), "")
            path = each.obj.path.replace(old.name, name, 1)
            found.append(f"{path}: {each.kind.value.lower()}{parameter}")
        before, after = _objects(old, name), _objects(new, name)
        for path in before.keys() & after.keys():
            if before[path].kind is after[path].kind:
                found += [f"{path}: {each}" for each in _unseen_breaks(before[path], after[path])]
    return sorted(set(found))


def _unseen_breaks(old, new):
    """Those that griffe does not look for."""
    if old.is_class:
        if lost := {*map(str, old.bases)} - {*map(str, new.bases)}:
            yield f"no longer derives from {', '.join(sorted(lost))}"
        for name in _abstract(new) - _abstract(old):
            yield f"subclasses must now define {name}"
        if "NamedTuple" in map(str, old.bases) and _arity(old) != _arity(new):
            yield "its length changed, so it cannot be unpacked as before"
    elif old.is_function:
        if _convention(old) != _convention(new):
            yield f"was {_convention(old) or 'plain'}, and is {_convention(new) or 'plain'}"
        if not _covers(old.returns, new.returns):
            yield f"returned {old.returns}, and returns {new.returns}"
        for each in old.parameters:
            now = new.parameters[each.name].annotation if each.name in new.parameters else None
            if not _covers(now, each.annotation):
                yield f"{each.name} took {each.annotation}, and takes {now}"
    elif not _covers(new.annotation, old.annotation):
        yield f"was {old.annotation}, and is {new.annotation}"


def _abstract(cls):
    return {k for k, v in cls.functions.items() if "@abstractmethod" in api.markers(v)}


def _arity(cls):
    return len(cls.members["__init__"].parameters)


def _convention(function):
    marks = {*api.markers(function), *{"async"} & function.labels} - {"@abstractmethod"}
    return " ".join(sorted(marks))


def _covers(wide, narrow):
    """Whether one type has every alternative of another. An unknown type goes with all."""
    if any(re.search(r"^Any$|\bPrivate\b", str(each or "Any")) for each in (wide, narrow)):
        return True
    offered = _alternatives(wide)
    return all(any(_same(each, other) for other in offered) for each in _alternatives(narrow))


def _same(first, second):
    """`tuple[X, ...]` does not give a length, so it goes with a tuple of any number of Xs."""
    loose = [re.sub(r"tuple\[(\w+)(, \1)+\]", r"tuple[\1, ...]", each) for each in (first, second)]
    return first in (second, loose[1]) or second == loose[0]


def _alternatives(annotation):
    if isinstance(annotation, griffe.ExprBinOp):
        return _alternatives(annotation.left) | _alternatives(annotation.right)
    if literal := re.fullmatch(r"Literal\[(.*)\]", str(annotation)):
        return {*literal[1].split(", ")}
    return {str(annotation)}


def additions(old_stubs, new_stubs):
    """The names, members and parameters that only the new API has."""
    return sorted(_names(new_stubs) - _names(old_stubs))


def _names(texts):
    found = set()
    for name, text in texts.items():
        for path, each in _objects(_load(name, text), name).items():
            parameters = each.parameters if each.is_function else ()
            found |= {path, *(f"{path}({parameter.name})" for parameter in parameters)}
    return found

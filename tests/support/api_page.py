"""Renders docs/api.md."""

import re
import textwrap
from pathlib import Path

import griffe

from core.plugins.hooks import API_VERSION
from tests.support import api

PAGE = Path(__file__).parents[2] / "docs/api.md"
MARK = "<!-- Generated from here on, by `make docs`. -->\n"

FIELDS_ELSEWHERE = {
    "ModelSettings": "settings.md",
    "EngineSettings": "settings.md",
    "SamplingParams": "python.md",
}


def render():
    sections = [f"This is API version **{API_VERSION}**.\n"]
    for module, summary in api.MODULES.items():
        entries = ("\n".join(_entry(*each)) for each in api.public_objects(module).items())
        body = "\n\n".join(entries)
        sections.append(f"## `{module}`\n\n{summary}\n\n```text\n{body}\n```\n")
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n" + "\n".join(sections)


def _entry(name, definition):
    if definition.is_class:
        return [*_comment(definition), *_class(name, definition)]
    if definition.is_attribute and (op := api.op_backend(definition)):
        spec, backend = op
        call = api.all_members(backend)["__call__"]
        head = f"@op({spec}) class {name}(AttentionBackend)"
        return [*_comment(backend, whole=True), head, f"    {_line(call)}"]
    if definition.is_attribute and not definition.annotation:
        is_type = isinstance(definition.value, griffe.ExprSubscript | griffe.ExprBinOp)
        return [*_comment(definition), _line(definition) if is_type else name]
    return [*_comment(definition), _line(definition)]


def _class(name, cls):
    """Members of a base that the page lists are shown there, and those of any other base here."""
    listed = [base for base in cls.mro() if base.path in api.public_paths()]
    above = {each.path for base in listed for each in base.mro()}
    foreign = {name for base in listed for name in api.foreign_bases(base)}
    bases = [base.name for base in listed if base.path not in above]
    bases += [each for each in api.foreign_bases(cls) if each not in foreign]
    is_dataclass = bool(api.dataclass_decorator(cls))
    lines = [f"{'@dataclass ' * is_dataclass}class {name}({', '.join(bases)})".removesuffix("()")]
    if name in FIELDS_ELSEWHERE:
        return [*lines, f"    # Its fields are in {FIELDS_ELSEWHERE[name]}."]

    inherited = {member for base in listed for member in api.all_members(base)}
    redefined = {"__init__", "forward"} & cls.members.keys()
    members = api.all_members(cls)
    keyword_only = [*members] if "kw_only=True" in api.dataclass_decorator(cls) else []
    if is_dataclass and "__init__" in members:
        parameters = members.pop("__init__").parameters
        keyword_only = [p.name for p in parameters if p.kind is griffe.ParameterKind.keyword_only]
    for member in sorted(members.values(), key=lambda each: _place(each, keyword_only)):
        if member.name in inherited - redefined:
            continue
        if member.name in keyword_only and "    _: KW_ONLY" not in lines:
            lines.append("    _: KW_ONLY")
        lines += [*_comment(member, "    "), f"    {_line(member)}{_remark(member)}"]
    return lines


def _remark(member):
    """The comment at the end of a field's line, which gives a tensor's shape."""
    if not (member.is_attribute and member.annotation and "declared" in member.labels):
        return ""
    found = re.search(r"  # \[.*", member.source)
    return found[0] if found else ""


def _place(member, keyword_only):
    """Fields come first, in the order that the constructor takes them."""
    is_code = member.is_function or "property" in member.labels
    return is_code, member.name in keyword_only


def _line(member):
    if member.is_function:
        return " ".join([*api.markers(member), api.signature(member)])
    if "property" in member.labels:
        return f"@property def {member.name}(self) -> {member.annotation}"
    if member.parent.is_class and api.is_set_by_constructor(member):
        return f"self.{member.name}"
    annotation = member.annotation
    if annotation and member.parent.is_class and "instance-attribute" not in member.labels:
        annotation = f"ClassVar[{annotation}]"
    text = f"{member.name}: {annotation}" if annotation else member.name
    built = re.match(r"field\(default_factory|_\w+\(", str(member.value))
    return text if member.value is None or built else f"{text} = {member.value}"


def _comment(definition, indent="", whole=False):
    text = definition.docstring.value if definition.docstring else ""
    words = " ".join((text if whole else text.partition("\n\n")[0]).split())
    prefix = f"{indent}# "
    return textwrap.wrap(
        words, 100, initial_indent=prefix, subsequent_indent=prefix, break_on_hyphens=False
    )

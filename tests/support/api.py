"""What plugins may import, read from the source. Run this module to rewrite docs/api.md."""

import ast
import re
from functools import cache
from pathlib import Path

from core.plugins.hooks import API_VERSION

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/api.md"
MARK = "<!-- Generated from here on, by `make docs`. -->\n"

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
    "core.parsers": "Syntaxes of reasoning and tool calls.",
    "core.inspection": "For commands that work on a checkpoint without running it.",
    "core.testing": "The conformance kit.",
    "core": "Running a model.",
}
"""Each offers its `__all__`, or without one, what it defines."""

INTERNAL = {
    "CachingLayer": "page_bytes",
    "CallReader": "feed claim",
    "Checkpoint": "bytes_read",
    "Context": "sites parts",
    "ExpertsSpec": "stand_ins",
    "LMHead": "is_tied",
    "LayerNorm": "op",
    "RMSNorm": "op",
    "Registry": "plugins discover owner blame overrides inventory",
    "Rotary": "site",
    "Settings": "model_config",
    "Site": "__init__ implementation repack",
    "Stack": "keep receive send",
}
"""Members that only Core's own modules use, and that therefore may change."""

WITH_ATTRIBUTES = ("AsyncLLM", "AttentionBackend", "HostPlatform", "LLM", "Platform", "Samples")
"""Classes whose constructors' attributes are public too."""

ELSEWHERE = {
    "ModelSettings": "settings.md",
    "EngineSettings": "settings.md",
    "SamplingParams": "python.md",
}


@cache
def _tree(module):
    path = ROOT.joinpath(*module.split("."))
    path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    return ast.parse(path.read_text())


def _definitions(body):
    """By name: the statement that defines it, and its documentation."""
    found = {}
    for node, following in zip(body, [*body[1:], None], strict=True):
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                found.setdefault(node.name, (node, ast.get_docstring(node) or ""))
            case ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(target=ast.Name(name)):
                text = getattr(following.value, "value", "") if type(following) is ast.Expr else ""
                found[name] = node, text if isinstance(text, str) else ""
    return found


def _find(module, name):
    """Follow imports to a name's definition. None if it is another library's."""
    if name in (defined := _definitions(_tree(module).body)):
        return module, *defined[name]
    for node in ast.walk(_tree(module)):
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "core":
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    return _find(node.module, alias.name)
    return None


def public_names(module):
    defined = _definitions(_tree(module).body)
    if "__all__" not in defined:
        return sorted(name for name in defined if not name.startswith("_"))
    extra = ["__version__"] if "__version__" in defined else []
    return [*ast.literal_eval(defined["__all__"][0].value), *extra]


def _stub(node):
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return re.sub(r" = (field\(default_factory|_\w+\().*", "", ast.unparse(node))
    marks = [ast.unparse(each) for each in node.decorator_list]
    kept = r"abstractmethod|classmethod|staticmethod|property|contextmanager"
    head = "".join(f"@{mark} " for mark in marks if re.fullmatch(kept, mark))
    if spec := next((m for mark in marks if (m := re.match(r"op\((\w+)", mark))), None):
        head = f"@op({spec[1]}) "
    keyword = "async def" if isinstance(node, ast.AsyncFunctionDef) else "def"
    returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    return f"{head}{keyword} {node.name}({ast.unparse(node.args)}){returns}"


def _members(module, node):
    """Its own, with those of bases that the page does not list. Overrides are the base's."""
    listed = {name for each in MODULES for name in public_names(each)}
    bases, members, inherited = [], {}, set()
    for base in node.bases:
        found = _find(module, base.id) if isinstance(base, ast.Name) else None
        if not found or not isinstance(found[1], ast.ClassDef):
            bases.append(ast.unparse(base))
            continue
        its_bases, its_members, its_inherited = _members(*found[:2])
        inherited |= its_inherited
        if base.id in listed:
            bases.append(base.id)
            inherited |= its_members.keys()
        else:
            bases, members = bases + its_bases, members | its_members
    own = _definitions(node.body)
    kept = {k: v for k, v in own.items() if k not in inherited or k in ("__init__", "forward")}
    if any("kw_only=True" in ast.unparse(each) for each in node.decorator_list):
        kept = _definitions(ast.parse("_: KW_ONLY").body) | kept
    return (
        list(dict.fromkeys(bases)),
        kept | {k: v for k, v in members.items() if k not in kept},
        inherited,
    )


def _attributes(constructor):
    stored = (n for n in ast.walk(constructor) if type(getattr(n, "ctx", None)) is ast.Store)
    return sorted(
        {m[1] for n in stored if (m := re.fullmatch(r"self\.([a-z]\w*)", ast.unparse(n)))}
    )


def _comment(text, indent=""):
    first = " ".join(text.partition("\n\n")[0].split())
    lines = re.findall(rf"\S.{{0,{96 - len(indent)}}}(?=\s|$)", first)
    return [f"{indent}# {line}" for line in lines]


def _describe(public, name):
    module, node, text = _find(public, name)
    match node:
        case ast.Assign(
            value=ast.Call(ast.Name("Op"), [_, ast.Name(reference), ast.Name(spec), *_])
        ):
            _, backend, text = _find(module, reference)
            call, _ = _definitions(backend.body)["__call__"]
            return [
                *_comment(text.replace("\n\n", " ")),
                f"@op({spec}) class {name}(AttentionBackend)",
                f"    {_stub(call)}",
            ]
    if not isinstance(node, ast.ClassDef):
        opaque = isinstance(node, ast.Assign) and not isinstance(
            node.value, ast.Subscript | ast.BinOp
        )
        return [*_comment(text), name if opaque else _stub(node)]
    bases, members, _ = _members(module, node)
    marks = "@dataclass " * any("dataclass" in ast.unparse(each) for each in node.decorator_list)
    lines = [*_comment(text), f"{marks}class {name}({', '.join(bases)})".removesuffix("()")]
    if name in ELSEWHERE:
        where = f"    # Its fields are in {ELSEWHERE[name]}."
        return [*_comment(text), f"class {name}({bases[-1]})", where]
    if name in WITH_ATTRIBUTES:
        lines += [f"    self.{each}" for each in _attributes(members["__init__"][0])]
    hidden = INTERNAL.get(name, "").split()
    for member, (definition, text) in members.items():
        if member in hidden or re.fullmatch(r"_\w*[^_]|__(post_init|str|repr)__", member):
            continue
        lines += [*_comment(text, "    "), f"    {_stub(definition)}"]
    return lines


def render():
    sections = [f"This is API version **{API_VERSION}**.\n"]
    for module, summary in MODULES.items():
        entries = ("\n".join(_describe(module, name)) for name in public_names(module))
        body = "\n\n".join(entries)
        sections.append(f"## `{module}`\n\n{summary}\n\n```text\n{body}\n```\n")
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n" + "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(render())

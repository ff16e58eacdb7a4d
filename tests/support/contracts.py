"""An import-linter contract that goes by name, where its own go by module."""

import ast
import re
from pathlib import Path

from importlinter import Contract, ContractCheck, fields, output

from tests.support.api import MODULES, public_objects


def uses_of_core(source):
    """Each line and dotted name by which the source imports, reaches or names a part of core."""
    tree, aliases = ast.parse(source), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                if isinstance(node, ast.Import):
                    name, top = alias.name, alias.name.partition(".")[0]
                    aliases[alias.asname or top] = name if alias.asname else top
                else:
                    name = f"{'.' * node.level}{node.module}.{alias.name}"
                    aliases[alias.asname or alias.name] = name
                yield node.lineno, name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            if first in aliases:
                yield node.lineno, f"{aliases[first]}.{rest}"
        elif isinstance(node, ast.Constant) and re.fullmatch(r"core\.[\w.]+:\w+", str(node.value)):
            yield node.lineno, node.value.replace(":", ".")


def trespasses(source):
    allowed = {f"{module}.{name}" for module in MODULES for name in public_objects(module)}
    for line, name in sorted(set(uses_of_core(source))):
        steps = name.split(".")
        within = (".".join(steps[:depth]) in allowed for depth in (2, 3))
        if steps[0] == "core" and name not in MODULES and not any(within):
            yield line, name


class PublicApi(Contract):
    folders = fields.ListField(subfield=fields.StringField())

    def check(self, graph, verbose):
        files = sorted(file for folder in self.folders for file in Path().glob(f"{folder}/**/*.py"))
        found = [
            f"{file}:{line}: {name}"
            for file in files
            if not any(part.startswith(".") or part == "build" for part in file.parts)
            for line, name in trespasses(file.read_text())
        ]
        return ContractCheck(kept=not found, metadata={"found": found})

    def render_broken_contract(self, check):
        for line in check.metadata["found"]:
            output.print_error(f"{line} is not in docs/api.md", bold=False)
        output.new_line()
        output.print("Use what is. Or export it from a public module, and run `make docs`.")

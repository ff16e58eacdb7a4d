"""Counts the `vllm serve` lines in a checkout of vllm-project/recipes that Core accepts.

    python benchmarks/vllm_recipes.py PATH

Each distinct line for a family that Core serves is checked for its flags, their values, its parsers
and its -q. No model is read. A shell variable stands for a plausible value, and a `--config` file,
which the recipes do not ship, is left out.
"""

import logging
import re
import shlex
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import yaml

from core.cli.flags import parse_settings
from core.errors import StartupError
from core.parsers import choose_syntaxes
from core.plugins import Registry
from core.settings import EngineSettings

SERVED = re.compile(
    r"deepseek-?(V3|V4|R1)|/gemma-?4|gpt-oss|Kimi-K2|MiniMax-M[23]|GLM-?5|Llama|granite"
    r"|Qwen(2\.5|3)(?!-TTS|-ASR)|Nemotron-(3|Nano)(?!.*VL)",
    re.IGNORECASE,
)


def launch_lines(path: Path) -> Iterator[tuple[str, ...]]:
    text = path.read_text()
    text = str(yaml.safe_load(text).get("guide", "")) if path.suffix == ".yaml" else text
    text = re.sub(r"\\[ \t]*\n", " ", text)
    # A quoted value may run over several lines.
    for match in re.finditer(r"(?m)^[^`\n#]*?vllm serve ((?:'[^']*'|[^\n])*)", text):
        with suppress(ValueError):
            words = shlex.split(re.sub(r"\s#.*", "", match[1]))
            words = [*takewhile(lambda word: not re.match(r"[&|>]|2>", word), words)]
            yield tuple(word for word in words if word not in ("```", "..."))


def with_values(line: tuple[str, ...]) -> list[str]:
    words = [re.sub(r"\$\{\w+:-([^}]*)\}", r"\1", word) for word in line]
    for index, word in enumerate(words[1:], 1):
        if re.fullmatch(r"\$\{?\w+\}?", word) and words[index - 1].startswith("-"):
            words[index] = "fp8" if "DTYPE" in word else "8"
    if "--config" in words:
        del words[(at := words.index("--config")) : at + 2]
    return words


def check(words: list[str], registry: Registry) -> None:
    settings = parse_settings(registry.commands["serve"], words, registry)
    assert isinstance(settings, EngineSettings)
    choose_syntaxes(registry, settings.reasoning_parser, settings.tool_call_parser, "", {})
    formats = {name for f in registry.quant_formats.values() for name in (f.name, *f.aliases)}
    if settings.quantization not in (None, *formats):
        raise StartupError(f"There is no -q {settings.quantization}.")


def main(root: Path) -> None:
    logging.disable(logging.INFO)
    registry, counts = Registry.discover(), Counter[str]()
    pages = sorted([*root.glob("*/*.md"), *root.glob("models/*/*.yaml")])
    served = [page for page in pages if SERVED.search(str(page.relative_to(root)))]
    sources = {line: each for each in served for line in launch_lines(each)}
    for line, page in sources.items():
        try:
            check(with_values(line), registry)
            counts["accepted"] += 1
        except StartupError as refusal:
            counts["refused"] += 1
            print(f"{page.relative_to(root)}: {str(refusal)[:100]}")
    print(f"{dict(counts)}: {counts['accepted'] / counts.total():.1%} are accepted")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""Declares DeepSeek's parsers. They are recognised by template, so the R1 distils get them too."""
# ruff: noqa: RUF001

from collections.abc import Callable, Mapping
from typing import Any

from core.plugins import OutputParserEntry


def _has(*texts: str) -> Callable[[str, Mapping[str, Any]], bool]:
    return lambda template, _: all(text in template for text in texts)


def _is_v4(template: str, _: Mapping[str, Any]) -> bool:
    return "｜DSML｜" in template and "function_calls" not in template


ENTRIES = [
    OutputParserEntry(
        "reasoning", "deepseek_v4", f"{__name__}.v3:THINK", recognizes=_is_v4, priority=3
    ),
    OutputParserEntry(
        "tool_call", "deepseek_v4", f"{__name__}.dsml:V4_CALLS", recognizes=_is_v4, priority=3
    ),
    OutputParserEntry(
        "reasoning",
        "deepseek_r1",
        f"{__name__}.v3:THINK",
        recognizes=_has("<｜Assistant｜>", "think>"),
        priority=1,
    ),
    OutputParserEntry(
        "reasoning",
        "deepseek_v3",
        f"{__name__}.v3:THINK",
        recognizes=_has("<｜Assistant｜>", "think>", "thinking"),
        priority=2,
    ),
    OutputParserEntry(
        "tool_call",
        "deepseek_v31",
        f"{__name__}.v3:V31_CALLS",
        recognizes=_has("<｜tool▁sep｜>"),
        priority=1,
    ),
    OutputParserEntry(
        "tool_call",
        "deepseek_v3",
        f"{__name__}.v3:V3_CALLS",
        recognizes=_has("<｜tool▁sep｜>", "```json"),
        priority=2,
    ),
    OutputParserEntry(
        "tool_call",
        "deepseek_v32",
        f"{__name__}.dsml:CALLS",
        recognizes=_has("｜DSML｜", "function_calls"),
        priority=3,
    ),
]

"""Declares this plugin's parsers, and how to recognise each by its chat template."""

from collections.abc import Mapping
from typing import Any, Literal

from core.plugins import OutputParserEntry


def _entry(
    kind: Literal["reasoning", "tool_call"],
    name: str,
    path: str,
    *signs: str,
    without: tuple[str, ...] = (),
    priority: int = 0,
) -> OutputParserEntry:
    """A parser for templates that have all the `signs`. With none, only a flag selects it."""

    def recognizes(template: str, _: Mapping[str, Any]) -> bool:
        return all(s in template for s in signs) and not any(s in template for s in without)

    load, test = f"{__name__}.{path}", recognizes if signs else None
    return OutputParserEntry(kind, name, load, recognizes=test, priority=priority)


# vLLM has a name for each family, and these all reason between <think> and </think>.
_THINK_ALIASES = (
    *("glm45", "glm47", "kimi_k2", "mimo", "minimax_m2", "minimax_m2_append_think"),
    "nemotron_v3",
)
_XML_SIGNS = ("<function=", "<arg_key>", "<invoke name=")

ENTRIES = [
    _entry("reasoning", "minimax_m3", "minimax:M3_THINK", "<mm:think>"),
    _entry("reasoning", "granite", "granite:THINK", "<|start_of_role|>", "<response></response>"),
    OutputParserEntry(
        "reasoning",
        "qwen3",
        f"{__name__}.hermes:THINK",
        recognizes=lambda template, _: "<think>" in template or "</think>" in template,
    ),
    _entry("reasoning", "mistral", "mistral:THINK", "[THINK]"),
    _entry("reasoning", "openai_gptoss", "gpt_oss:THINK", "<|channel|>final<|message|>"),
    _entry("reasoning", "gemma4", "gemma:THINK", "<|channel>", "<channel|>"),
    *(_entry("reasoning", name, "hermes:THINK") for name in _THINK_ALIASES),
    _entry("tool_call", "minimax_m3", "minimax:M3_CALLS", "]<]minimax[>["),
    _entry("tool_call", "minimax_m2", "minimax:M2_CALLS", "<minimax:tool_call>"),
    _entry("tool_call", "qwen3_coder", "qwen:CALLS", "<tool_call>", "<function="),
    _entry("tool_call", "glm47", "glm:GLM47_CALLS", "<tool_call>", "</arg_key><arg_value>"),
    _entry("tool_call", "glm45", "glm:GLM45_CALLS", "<tool_call>", "<arg_key>"),
    _entry("tool_call", "hermes", "hermes:CALLS", "<tool_call>", without=_XML_SIGNS),
    _entry("tool_call", "kimi_k2", "kimi:CALLS", "<|tool_call_argument_begin|>"),
    _entry("tool_call", "gemma4", "gemma:CALLS", "<|tool_call>", "<tool_call|>"),
    _entry("tool_call", "openai", "gpt_oss:CALLS", "<|channel|>", "functions."),
    _entry("tool_call", "granite", "granite:CALLS", "<|start_of_role|>", "<|tool_call|>"),
    _entry("tool_call", "phi4_mini_json", "granite:PHI_CALLS", "<|tool|>", "<|/tool|>"),
    _entry("tool_call", "mistral", "mistral:CALLS", "[TOOL_CALLS]"),
    _entry("tool_call", "llama4_pythonic", "pythonic:CALLS", "<|header_start|>", "[func_name1("),
    _entry("tool_call", "pythonic", "pythonic:CALLS", "[func_name1("),
    # A fine-tune may keep Llama's headers and bring its own syntax, so these come last.
    _entry(
        "tool_call", "llama4_json", "llama:CALLS", "<|header_start|>", '"parameters":', priority=-1
    ),
    _entry(
        "tool_call",
        "llama3_json",
        "llama:CALLS",
        "<|start_header_id|>",
        '"parameters":',
        priority=-1,
    ),
    _entry("tool_call", "qwen3_xml", "qwen:CALLS"),
    _entry("tool_call", "mimo", "qwen:CALLS"),
    _entry("tool_call", "granite4", "hermes:CALLS"),
]

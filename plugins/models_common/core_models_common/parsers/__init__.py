"""Declares this plugin's parsers, and how to recognise each by its chat template."""

from core.plugins import OutputParserEntry

# Qwen3-Coder, Qwen3.5, Nemotron 3 and GLM put XML, not JSON, between the same tags.
_NOT_HERMES = ("<function=", "<arg_key>")

ENTRIES = [
    OutputParserEntry(
        "reasoning",
        "qwen3",
        f"{__name__}.hermes:THINK",
        recognizes=lambda template, _: "<think>" in template or "</think>" in template,
    ),
    OutputParserEntry(
        "reasoning",
        "mistral",
        f"{__name__}.mistral:THINK",
        recognizes=lambda template, _: "[THINK]" in template,
    ),
    OutputParserEntry(
        "reasoning",
        "openai_gptoss",
        f"{__name__}.channels:GPT_OSS",
        recognizes=lambda template, _: "<|channel|>final<|message|>" in template,
    ),
    OutputParserEntry(
        "reasoning",
        "gemma4",
        f"{__name__}.channels:GEMMA4",
        recognizes=lambda template, _: "<|channel>" in template and "<channel|>" in template,
    ),
    OutputParserEntry(
        "tool_call",
        "hermes",
        f"{__name__}.hermes:CALLS",
        recognizes=lambda template, _: (
            "<tool_call>" in template and not any(tag in template for tag in _NOT_HERMES)
        ),
    ),
    OutputParserEntry(
        "tool_call",
        "llama3_json",
        f"{__name__}.llama:CALLS",
        recognizes=lambda template, _: (
            "<|start_header_id|>" in template and '"parameters":' in template
        ),
        priority=-1,  # a fine-tune may keep Llama's headers and bring its own syntax
    ),
    OutputParserEntry(
        "tool_call",
        "mistral",
        f"{__name__}.mistral:CALLS",
        recognizes=lambda template, _: "[TOOL_CALLS]" in template,
    ),
]

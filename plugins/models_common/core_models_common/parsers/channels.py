"""The reasoning syntaxes of gpt-oss and Gemma 4, which write reasoning to a named channel."""

from core.parsers import ReasoningSyntax

_FINAL = "<|channel|>final<|message|>"

GPT_OSS = ReasoningSyntax(
    start="<|channel|>analysis<|message|>", end=f"<|end|><|start|>assistant{_FINAL}", skip=_FINAL
)
"""Reasoning and answer are two messages of one turn. So `<|end|>` is not an end-of-text token."""

GEMMA4 = ReasoningSyntax("<|channel>thought", "<channel|>")

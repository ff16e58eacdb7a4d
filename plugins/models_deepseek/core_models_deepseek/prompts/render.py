"""Writes a conversation as V3.2 or V4 reads it. Both write tool calls in DSML."""
# ruff: noqa: RUF001

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby, takewhile
from typing import Any

from core_models_deepseek.prompts.instructions import V4_MAX_EFFORT, V4_TOOLS, V32_TOOLS

Message = Mapping[str, Any]
Tools = Sequence[Mapping[str, Any]] | None

_BEGIN, _END = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
_USER, _ASSISTANT = "<｜User｜>", "<｜Assistant｜>"

_json = partial(json.dumps, ensure_ascii=False)


def v4(
    messages: Sequence[Message], tools: Tools, *, add_generation_prompt: bool, **variables: Any
) -> str:
    """Tool results are part of a user's turn. Earlier answers keep their reasoning only if there
    are tools, or if `drop_thinking` is false."""
    thinking, system, turns = _thinking(variables), *_split(messages, tools, V4_TOOLS)
    keeps_all = bool(tools) or not variables.get("drop_thinking", True)
    effort = V4_MAX_EFFORT if thinking and variables.get("reasoning_effort") == "max" else ""
    text = [_BEGIN, effort, system]
    for index, (inputs, answer) in enumerate(turns):
        blocks = (
            f"<tool_result>{m['content']}</tool_result>" if m["role"] == "tool" else m["content"]
            for m in inputs
        )
        text += [_USER, "\n\n".join(blocks)] if inputs else []
        if answer or add_generation_prompt:
            reasons = thinking and (keeps_all or index == len(turns) - 1)
            text += [_ASSISTANT, _answer(answer, reasons, "tool_calls")]
    return "".join(text)


def v32(
    messages: Sequence[Message], tools: Tools, *, add_generation_prompt: bool, **variables: Any
) -> str:
    """Tool results continue the assistant's turn. Reasoning is kept since the last user message."""
    thinking, system, turns = _thinking(variables), *_split(messages, tools, V32_TOOLS)
    asked = [i for i, (inputs, _) in enumerate(turns) if any(m["role"] == "user" for m in inputs)]
    text = [_BEGIN, system]
    for index, (inputs, answer) in enumerate(turns):
        opening = _ASSISTANT
        for number, (role, run) in enumerate(groupby(inputs, lambda m: m["role"])):
            text += [opening, "</think>"] if number else []  # an empty answer to the run before
            contents = [m["content"] for m in run]
            if role == "tool":
                results = "".join(f"\n<result>{each}</result>" for each in contents)
                text.append(f"\n\n<function_results>{results}\n</function_results>")
            else:
                text.append(f"{_ASSISTANT}</think>".join(_USER + each for each in contents))
            opening = "\n\n" if role == "tool" else _ASSISTANT
        if answer or add_generation_prompt:
            reasons = thinking and index >= max(asked, default=0)
            text += [opening, _answer(answer, reasons, "function_calls")]
    return "".join(text)


def _thinking(variables: Mapping[str, Any]) -> bool:
    return bool(variables.get("thinking") or variables.get("enable_thinking"))


def _split(
    messages: Sequence[Message], tools: Tools, instructions: str
) -> tuple[str, list[tuple[list[Message], Message | None]]]:
    """Return the system prompt with any tools, and the turns that follow it."""
    leading = [m["content"] for m in takewhile(lambda m: m["role"] == "system", messages)]
    system = "\n\n".join(leading)
    if tools:
        schemas = "\n".join(_json(tool["function"]) for tool in tools)
        system += "\n\n" + instructions.format(schemas=schemas)
    return system, list(_turns(messages[len(leading) :]))


def _turns(messages: Sequence[Message]) -> Iterator[tuple[list[Message], Message | None]]:
    """Yield each answer with the messages that lead to it. The last turn may have no answer."""
    inputs: list[Message] = []
    calls: list[Message] = []
    for index, message in enumerate(messages):
        if message["role"] in ("user", "tool"):
            inputs.append(message)
        elif message["role"] == "assistant" and (inputs or not index):
            yield _in_order_of_calls(inputs, calls), message
            inputs, calls = [], message.get("tool_calls") or []
        else:
            raise ValueError(
                f"DeepSeek's prompts have no place for this {message['role']} message."
            )
    if inputs or not messages:
        yield _in_order_of_calls(inputs, calls), None


def _in_order_of_calls(inputs: list[Message], calls: Sequence[Message]) -> list[Message]:
    """A result has no id in the prompt, so only its place says which call it answers."""
    places = {call.get("id"): place for place, call in enumerate(calls)}
    results = [m for m in inputs if m["role"] == "tool"]
    ordered = iter(sorted(results, key=lambda m: places.get(m.get("tool_call_id"), 0)))
    return [next(ordered) if m["role"] == "tool" else m for m in inputs]


def _answer(message: Message | None, reasons: bool, calls_tag: str) -> str:
    """An assistant's message or, for None, the opening of one that is yet to be written."""
    if message is None:
        return "<think>" if reasons else "</think>"
    reasoning = f"<think>{message.get('reasoning_content') or ''}" if reasons else ""
    calls = "\n".join(_call(each["function"]) for each in message.get("tool_calls") or ())
    block = f"\n\n<｜DSML｜{calls_tag}>\n{calls}\n</｜DSML｜{calls_tag}>" if calls else ""
    return f"{reasoning}</think>{message['content']}{block}{_END}"


def _call(function: Mapping[str, Any]) -> str:
    parameters = "\n".join(
        f'<｜DSML｜parameter name="{name}" string="{_json(isinstance(value, str))}">'
        f"{value if isinstance(value, str) else _json(value)}</｜DSML｜parameter>"
        for name, value in function["arguments"].items()
    )
    return f'<｜DSML｜invoke name="{function["name"]}">\n{parameters}\n</｜DSML｜invoke>'

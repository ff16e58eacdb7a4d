"""The tool-call syntax of Llama 3.1 to 3.3, and the JSON one of Llama 4."""

import json
from collections.abc import Mapping

from core.parsers import CallReader, Layout, Reading, ToolSyntax

_TAGS, _END = ("<|python_tag|>", "<|python_start|>"), "<|python_end|>"


class Llama3Json(ToolSyntax):
    """Each call is `{"name": ..., "parameters": {...}}`, perhaps after `<|python_tag|>`."""

    markers = (*_TAGS, _END)
    openers = _TAGS
    leading_openers = ("{",)

    def read(self, reader: CallReader) -> Reading[None]:
        tagged = yield from reader.take(*_TAGS)
        yield from reader.take(_END)  # Llama 4's template writes calls after the pair of tags
        while True:
            yield from reader.json_call(offered_only=not tagged)
            yield from reader.drop(";", ",", _END)
            yield from reader.spaces()
            if not (yield from reader.peek("{")):
                return

    def layout(self, added_tokens: Mapping[str, int]) -> Layout:
        return Layout(
            lambda name: f'{{"name": {json.dumps(name, ensure_ascii=False)}, "parameters": ',
            tail="}",
            between="; ",
        )


CALLS = Llama3Json()

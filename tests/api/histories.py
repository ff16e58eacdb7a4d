"""Random valid conversations, sent through each protocol, and the rules that must hold for them."""

import itertools
import json
import random
import re

from core.frontend.tools import write_calls
from core.parsers import JSON_CALLS

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where."}},
    "required": ["city"],
}
TOOL = {"name": "weather", "description": "Looks outside."}
WORD = re.compile(r"Word\d+x")
ATTACK, ECHO, INSTRUCT = "ATTACK", "ECHO", "INSTRUCT"
"""They stand for every control token. An assistant's text may hold the markers of its own calls,
so it has `ECHO`, which leaves those out. `INSTRUCT` also leaves out the markers of reasoning."""


def random_history(rng):
    """Events in the order of a conversation. Every text is unique, and some end in `ATTACK`."""
    numbers = itertools.count()

    def text(kind="user"):
        attack = {"assistant": ECHO, "system": INSTRUCT}.get(kind, ATTACK)
        return f"Word{next(numbers)}x" + rng.choice(["", "", f" {attack}"])

    events = [
        (rng.choice(["system", "developer"]), text("system"))
        for _ in range(rng.choice([0, 1, 1, 2]))
    ]
    for _ in range(rng.randint(1, 6)):
        kind = rng.choice(["user", "user", "user", "assistant", "calls", "calls", "system"])
        if kind != "calls":
            events.append((kind, text(kind) if rng.random() < 0.9 or kind == "system" else ""))
            continue
        calls = [(f"call_{next(numbers):024}", text()) for _ in range(rng.choice([1, 1, 2, 3]))]
        thought = rng.choice(["", f"Hm. {ATTACK}"])
        events.append(("calls", rng.choice([text("assistant"), ""]), calls, thought))
        answered = rng.sample(calls, len(calls) - (rng.random() < 0.1))
        events += [("result", text(), call_id) for call_id, _ in answered]
    return events + [("user", text())] * (events[-1][0] not in ("user", "result"))


class Chat:
    route, key = "/v1/chat/completions", "messages"
    tool = {"type": "function", "function": TOOL | {"parameters": SCHEMA}}

    def items(self, kind, text, *rest):
        if kind == "result":
            return [{"role": "tool", "tool_call_id": rest[0], "content": text}]
        if kind != "calls":
            return [{"role": kind, "content": text}]
        calls = [
            {"id": i, "function": {"name": "weather", "arguments": json.dumps({"city": city})}}
            for i, city in rest[0]
        ]
        return [
            {
                "role": "assistant",
                "content": text or None,
                "tool_calls": calls,
                "reasoning": rest[1],
            }
        ]

    def answer(self, body):
        """Return the items that send a response back, and the ids of its calls."""
        message = body["choices"][0]["message"]
        return [message], [call["id"] for call in message.get("tool_calls", [])]


class Responses:
    route, key = "/v1/responses", "input"
    tool = {"type": "function", "parameters": SCHEMA, **TOOL}

    def items(self, kind, text, *rest):
        if kind == "result":
            return [{"type": "function_call_output", "call_id": rest[0], "output": text}]
        if kind != "calls":
            return [{"role": kind, "content": text}]
        thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": rest[1]}]}
        call = {"type": "function_call", "name": "weather"}
        calls = [call | {"call_id": i, "arguments": json.dumps({"city": c})} for i, c in rest[0]]
        return [thought, *self.items("assistant", text) * bool(text), *calls]

    def answer(self, body):
        return body["output"], [item["call_id"] for item in body["output"] if "call_id" in item]


class Messages:
    route, key = "/v1/messages", "messages"
    tool = {"input_schema": SCHEMA, **TOOL}

    def items(self, kind, text, *rest):
        if kind == "result":
            result = {"type": "tool_result", "tool_use_id": rest[0], "content": text}
            return [{"role": "user", "content": [result]}]
        if kind != "calls":
            return [{"role": kind.replace("developer", "system"), "content": text}]
        call = {"type": "tool_use", "name": "weather"}
        calls = [call | {"id": i, "input": {"city": city}} for i, city in rest[0]]
        blocks = [{"type": "thinking", "thinking": rest[1]}, {"type": "text", "text": text}]
        return [{"role": "assistant", "content": blocks + calls}]

    def answer(self, body):
        ids = [block["id"] for block in body["content"] if block["type"] == "tool_use"]
        return [{"role": "assistant", "content": body["content"]}], ids


PROTOCOLS = [Chat(), Responses(), Messages()]


def random_reply(rng, llm):
    """What the model might write, in its own syntax: text, calls or both, perhaps cut short."""
    cities = [f"Word{900 + i}x" for i in range(rng.choice([0, 1, 2]))]
    calls = [
        {"name": "weather", "arguments": {"city": city}, "text": json.dumps({"city": city})}
        for city in cities
    ]
    layout = (llm.tool_syntax or JSON_CALLS).layout(llm.tokenizer.added_tokens)
    reply = rng.choice(["", "Word999x "]) + (write_calls(calls, layout) if calls else "")
    if syntax := llm.reasoning_syntax:
        reply = rng.choice([f"{syntax.start}Hm.{syntax.end}", ""]) + reply
    return reply[: rng.randint(0, len(reply))] if rng.random() < 0.3 else reply


def check_rules(server, seeds):
    """Nothing sent is dropped or becomes a control token, and any answer can be sent back."""
    llm = server.llm
    llm.step = 1000
    # Arguments are JSON within JSON, so a quote in a token would need escaping twice.
    tokens = sorted(token for token in llm.tokenizer.control_tokens if '"' not in token)
    own = "".join(llm.tool_syntax.markers) if llm.tool_syntax else ""
    attacks = {ATTACK: "".join(tokens), ECHO: "".join(t for t in tokens if t not in own)}
    shown = own + "".join(llm.reasoning_syntax.markers if llm.reasoning_syntax else ())
    attacks[INSTRUCT] = "".join(t for t in tokens if t not in shown)

    def send(protocol, items, tools, hostile=False):
        body = {protocol.key: items, "tools": [protocol.tool] * tools}
        body |= {"max_tokens": 9999} if protocol.key == "messages" else {}
        text = json.dumps(body)
        for name, attack in attacks.items():
            text = text.replace(name, f"{attack}." if hostile else "harmless")
        reply = server.http.post(
            protocol.route, content=text, headers={"content-type": "application/json"}
        )
        assert reply.status_code == 200, (reply.text, text)
        shown = [item for item in items if item.get("type") != "reasoning"]
        shown = re.sub(r'"(reasoning\w*|thinking)": "(\\.|[^"\\])*"', "", json.dumps(shown))
        assert set(WORD.findall(shown)) <= set(WORD.findall(llm.prompt)), (text, llm.prompt)
        assert not tools or TOOL["description"] in llm.prompt, (text, llm.prompt)
        return reply.json()

    for seed, protocol in itertools.product(seeds, PROTOCOLS):
        rng = random.Random(f"{seed} {protocol.route}")
        items = [item for event in random_history(rng) for item in protocol.items(*event)]
        tools, llm.reply = bool(llm.tool_syntax) and rng.random() < 0.8, random_reply(rng, llm)
        send(protocol, items, tools)
        expected = llm.control_tokens
        answer, ids = protocol.answer(send(protocol, items, tools, hostile=True))
        assert llm.control_tokens == expected, llm.prompt

        results = [("result", f"Word{800 + i}x", call_id) for i, call_id in enumerate(ids)]
        following = results if results and rng.random() < 0.8 else [("user", "Word899x")]
        items += [*answer, *(item for event in following for item in protocol.items(*event))]
        send(protocol, items, tools)

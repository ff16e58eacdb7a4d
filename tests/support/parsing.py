"""Runs output parsers, and writes whatever a grammar allows with llguidance's own matcher."""

import re
from dataclasses import dataclass, field

import llguidance

from core.parsers import CallArguments, CallStart, Content, OutputParser, Reasoning


@dataclass
class Message:
    content: str = ""
    calls: list = field(default_factory=list)
    reasoning: str = ""


def merged(events):
    result = []
    for event in events:
        if isinstance(event, CallStart) or not result or type(result[-1]) is not type(event):
            result.append(event)
        else:
            result[-1] = type(event)(result[-1].text + event.text)
    return result


def events_of(chunks, tools=None, schemas=None, reasoning=None, tail=""):
    parser = OutputParser(reasoning, tools, tail, schemas or {})
    return merged([event for chunk in chunks for event in parser.push(chunk)] + parser.finish())


def parse(text, *args, **kwargs):
    """The message that a client would put together. It must not depend on the chunks."""
    events = events_of([text], *args, **kwargs)
    assert events == events_of(text, *args, **kwargs)
    message = Message()
    for event in events:
        match event:
            case Reasoning(piece):
                message.reasoning += piece
            case Content(piece):
                message.content += piece
            case CallStart(name):
                message.calls.append((name, ""))
            case CallArguments(piece):
                name, arguments = message.calls.pop()
                message.calls.append((name, arguments + piece))
    return message


class Vocabulary:
    """Every byte, a few longer pieces, and the given special tokens."""

    bos_token_id = None

    def __init__(self, special):
        pieces = [*(bytes([byte]) for byte in range(256)), b"</", b'"}', b'",', b"}}", b"\n\n"]
        ends = ["</\uff5cDSML\uff5cparameter>", "\n</parameter>", "</arg_value>", '<|"|>']
        pieces += [
            end.encode() for end in (*ends, "]<]minimax[>[")
        ]  # chance would never spell them
        self.added = {text: len(pieces) + at for at, text in enumerate(["<eos>", *special])}
        self.texts = pieces + [text.encode() for text in self.added]
        self.tokens = pieces + [b"\xff" + text.encode() for text in self.added]
        self.eos_token_id = self.added["<eos>"]
        self.special_token_ids = list(self.added.values())
        self.tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self))

    def __call__(self, data):
        return list(data)

    def matcher(self, grammar):
        matcher = llguidance.LLMatcher(self.tokenizer, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def accepts(self, grammar, text):
        ids = []
        for piece in re.split(f"({'|'.join(map(re.escape, self.added))})", text):
            ids += [self.added[piece]] if piece in self.added else piece.encode()
        matcher = self.matcher(grammar)
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    def walk(self, grammar, rng):
        """A random text that the grammar allows. It favours punctuation, so as to end."""
        matcher, written = self.matcher(grammar), []
        closing = [
            id_
            for id_, text in enumerate(self.texts)
            if text[:1] in b'"}],</\\\n' or id_ in self.special_token_ids
        ]
        while True:
            assert len(written) < 20_000, "the grammar has no way out"
            mask = matcher.compute_logit_bias()
            assert not matcher.is_error(), matcher.get_error()
            allowed = [id_ for id_ in closing if mask[id_]] if rng.random() < 0.4 else []
            token = rng.choice(allowed or [id_ for id_ in range(len(self.texts)) if mask[id_]])
            if token == self.eos_token_id:
                assert matcher.is_accepting()
                return b"".join(written).decode()
            assert matcher.consume_token(token), matcher.get_error()
            written.append(self.texts[token])

"""Rebuilds tokenizer.json and tokenizer_config.json from a GGUF file's metadata.

transformers can read a tokenizer from GGUF too, but it passes over a splitting rule that it does
not know, such as SmolLM's or DeepSeek's, and the prompts then differ without a word.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gguf import TokenType

from core.errors import StartupError, printable
from core_quant_int.gguf.file import GgufFile, damaged
from core_quant_int.gguf.pretokenizers import RULES

Json = dict[str, Any]

_SPACE = "\u2581"
_SPECIAL = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_ADDED = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
_ENDS_OF_TURN = {
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|eot|>"),
    *("<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>", "[EOS]"),
    "[e~[",
}
"""A file has one or two end tokens, where generation_config.json had more. Here are the rest."""


def stop_ids(file: GgufFile) -> list[int]:
    stated = (file.get(f"tokenizer.ggml.{kind}_token_id", None) for kind in ("eos", "eot", "eom"))
    tokens, types = (file.get(f"tokenizer.ggml.{key}", []) for key in ("tokens", "token_type"))
    known = (
        index
        for index, (token, kind) in enumerate(zip(tokens, types, strict=False))
        if token in _ENDS_OF_TURN and kind in _ADDED
    )
    return [each for each in dict.fromkeys((*stated, *known)) if each is not None]


def write_tokenizer(paths: Sequence[Path], folder: Path) -> None:
    file = GgufFile(paths)
    if file.get("tokenizer.ggml.model", "none") in ("none", "no_vocab"):
        return
    try:
        tokenizer, config = _describe(file)
    except (TypeError, ValueError, LookupError) as error:
        raise damaged(file.path, error) from None
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2))


def _describe(file: GgufFile) -> tuple[Json, Json]:
    kind, tokens = file.get("tokenizer.ggml.model"), file.get("tokenizer.ggml.tokens")
    types = file.get("tokenizer.ggml.token_type", [TokenType.NORMAL] * len(tokens))
    ids = {name: file.get(f"tokenizer.ggml.{key}_token_id", None) for name, key in _SPECIAL.items()}
    special = {name: index for name, index in ids.items() if index in range(len(tokens))}
    vocabulary: dict[str, int] = {}
    for index, token in enumerate(tokens):
        if token in vocabulary:  # every id needs a text of its own
            tokens[index] = f"[DUPLICATE{index}]"
        vocabulary[tokens[index]] = index

    if kind == "gpt2":
        tokenizer, adds_bos = _byte_level(file)
    elif kind in ("llama", "gemma4"):
        tokenizer, adds_bos = _sentencepiece(file, vocabulary, types), True
        tokenizer["model"]["unk_token"] = tokens[special["unk"]] if "unk" in special else None
    else:
        raise _unsupported(file, f"is of the kind {kind!r}")
    tokenizer["model"] |= {"type": "BPE", "vocab": vocabulary}
    tokenizer["added_tokens"] = [
        {
            "id": index,
            "content": token,
            "special": kind != TokenType.USER_DEFINED,
            **dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False),
        }
        for index, (token, kind) in enumerate(zip(tokens, types, strict=True))
        if token and kind in _ADDED
    ]
    added = {"bos": adds_bos, "eos": False}
    around = {
        name: (tokens[special[name]], special[name])
        for name, default in added.items()
        if name in special and file.get(f"tokenizer.ggml.add_{name}_token", default)
    }
    tokenizer["post_processor"] = _post_processor(around) if around else None
    config = {f"{name}_token": tokens[index] for name, index in special.items()}
    config |= {"tokenizer_class": "TokenizersBackend", "chat_template": _chat_template(file)}
    return {"version": "1.0", **tokenizer}, config


def _byte_level(file: GgufFile) -> tuple[Json, bool]:
    name = file.get("tokenizer.ggml.pre", "gpt-2" if file.architecture == "gpt2" else None)
    if name not in RULES:
        raise _unsupported(file, f"splits text by the rule {name!r}")
    rule = RULES[name]
    as_bytes = {
        "type": "ByteLevel",
        **dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False),
    }
    splits = [
        {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False}
        for each in rule.splits
    ]
    tokenizer = {
        "model": {"merges": _stored_merges(file), "ignore_merges": rule.whole_words},
        "normalizer": {"type": "NFC"} if rule.nfc else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, as_bytes]},
        "decoder": as_bytes,
    }
    return tokenizer, rule.adds_bos


def _sentencepiece(file: GgufFile, vocabulary: dict[str, int], types: list[int]) -> Json:
    normalizers: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if file.get("tokenizer.ggml.add_space_prefix", True):
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    if file.get("tokenizer.ggml.model") == "llama":
        merges = _implied_merges(vocabulary, file.get("tokenizer.ggml.scores"), types)
    else:
        merges = _stored_merges(file)
    return {
        "model": {"merges": merges, "byte_fallback": True, "fuse_unk": True},
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _stored_merges(file: GgufFile) -> list[tuple[str, str]]:
    spaces = ((merge, merge.index(" ", 1)) for merge in file.get("tokenizer.ggml.merges"))
    return [(merge[:at], merge[at + 1 :]) for merge, at in spaces]


def _implied_merges(
    vocabulary: dict[str, int], scores: list[float], types: list[int]
) -> list[tuple[str, str]]:
    """SentencePiece joins whichever two neighbours make the piece with the highest score."""
    pieces = (token for token, index in vocabulary.items() if types[index] == TokenType.NORMAL)
    merges = []
    for piece in sorted(pieces, key=lambda token: -scores[vocabulary[token]]):
        halves = ((piece[:at], piece[at:]) for at in range(len(piece) - 1, 0, -1))
        merges += [pair for pair in halves if pair[0] in vocabulary and pair[1] in vocabulary]
    return merges


def _post_processor(around: dict[str, tuple[str, int]]) -> Json:
    """Puts the `bos` and `eos` tokens, those that are given, around a plain prompt."""
    marks = {name: [{"SpecialToken": {"id": around[name][0], "type_id": 0}}] for name in around}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    single = [*marks.get("bos", ()), first, *marks.get("eos", ())]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, second],
        "special_tokens": {
            token: {"id": token, "ids": [index], "tokens": [token]}
            for token, index in around.values()
        },
    }


def _chat_template(file: GgufFile) -> str | list[dict[str, str]] | None:
    default = file.get("tokenizer.chat_template", None)
    names = file.get("tokenizer.chat_templates", [])
    if not names:
        return default
    named = {"default": default} | {n: file.get(f"tokenizer.chat_template.{n}") for n in names}
    return [{"name": name, "template": text} for name, text in named.items() if text]


def _unsupported(file: GgufFile, what: str) -> StartupError:
    return StartupError(
        f"The tokenizer in {file.path} {printable(what)}, which Core cannot rebuild. Name the "
        "original model with --tokenizer."
    )

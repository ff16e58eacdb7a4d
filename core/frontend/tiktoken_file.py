"""Builds a fast tokenizer from a `tiktoken.model`, without running the code that comes with it.

That file has only the tokens. The pattern that splits text into words is a constant in the
checkpoint's `tokenization_*.py`, which is parsed as data and never imported.
"""

import ast
import json
from base64 import b64decode
from pathlib import Path
from typing import Any

FILE = "tiktoken.model"
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")


def load_tiktoken(folder: Path, alphabet: dict[str, int]) -> Any:
    """Return a transformers tokenizer. `alphabet` gives the byte that each character stands for."""
    from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    config = json.loads((folder / "tokenizer_config.json").read_bytes())
    constants = _class_constants(folder)
    vocabulary = _read_vocabulary(folder / FILE, alphabet)
    backend = Tokenizer(models.BPE(vocabulary, _merges(vocabulary), ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(constants["pat_str"]), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()

    # Added tokens are numbered in order, so those that the config skips need placeholders.
    added = {int(key): token for key, token in config.get("added_tokens_decoder", {}).items()}
    end = len(vocabulary) + constants.get("num_reserved_special_tokens", 0)
    tokens = (
        added.get(token_id, {"content": f"<|reserved_token_{token_id}|>"})
        for token_id in range(len(vocabulary), end)
    )
    backend.add_tokens(
        [AddedToken(t["content"], special=t.get("special", True), normalized=False) for t in tokens]
    )
    if wrong := [t["content"] for i, t in added.items() if backend.token_to_id(t["content"]) != i]:
        raise ValueError(f"the id of {wrong[0]!r} is not among those that follow {FILE}'s")

    named = {key: token for key in _NAMED_TOKENS if (token := config.get(key))}
    template = folder / "chat_template.jinja"
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=template.read_text("utf-8")
        if template.exists()
        else config.get("chat_template"),
        **{key: t["content"] if isinstance(t, dict) else t for key, t in named.items()},
    )


def _read_vocabulary(path: Path, alphabet: dict[str, int]) -> dict[str, int]:
    """Each line has a token's bytes in base64, and its rank, which is also its id."""
    characters = {byte: character for character, byte in alphabet.items()}
    lines = (line.split() for line in path.read_bytes().splitlines() if line.strip())
    vocabulary = {
        b64decode(token, validate=True).decode("latin-1").translate(characters): int(rank)
        for token, rank in lines
    }
    if sorted(vocabulary.values()) != list(range(len(vocabulary))) or alphabet.keys() - vocabulary:
        raise ValueError(f"{FILE} lacks some tokens, so it may be truncated")
    return vocabulary


def _merges(vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    """tiktoken joins the neighbours that make the token of the lowest rank, however it is cut."""
    return [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=vocabulary.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]


def _class_constants(folder: Path) -> dict[str, Any]:
    """The constants of the checkpoint's tokenizer class, which is the one that sets `pat_str`."""
    for path in sorted(folder.glob("tokenization_*.py")):
        for node in ast.parse(path.read_bytes(), path.name).body:
            constants = {}
            for statement in node.body if isinstance(node, ast.ClassDef) else ():
                match statement:
                    case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                        ast.Name(name), _, value
                    ):
                        constants[name] = _literal(value)
            if isinstance(constants.get("pat_str"), str):
                return constants
    raise ValueError(f"{FILE} needs a tokenization_*.py beside it whose class spells out pat_str")


def _literal(node: ast.expr | None) -> Any:
    """The value of a constant, or of `"|".join([...])` over constants. None for anything else."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Call(
            ast.Attribute(ast.Constant(str(glue)), "join"), [ast.List(items) | ast.Tuple(items)]
        ):
            parts = [_literal(item) for item in items]
            return glue.join(parts) if all(isinstance(part, str) for part in parts) else None
    return None

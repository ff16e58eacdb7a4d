"""A `tiktoken.model` against tiktoken itself, in a folder that is laid out as Kimi's are."""

import json
import random
from base64 import b64encode
from collections import Counter
from itertools import pairwise

import pytest
import tiktoken

from core import SamplingParams, StructuredOutputsParams
from core.errors import StartupError
from core.frontend.tokenizer import Tokenizer
from tests.support.oracle import PROSE, tiny

# It uses what Kimi's does: a script, intersections of classes, a flag in a group and a lookahead.
LETTERS = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lo}\p{M}&&[^\p{Han}]]%s[\p{Ll}\p{Lo}\p{M}&&[^\p{Han}]]%s"
WORDS = [
    r"\p{Han}+",
    *(LETTERS % counts + "(?i:'s|'ll)?" for counts in (("*", "+"), ("+", "*"))),
    *(r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
]
CODE = f"""
import pathlib
pathlib.Path(__file__).with_name("ran").touch()

class TikTokenTokenizer(Base):
    special_tokens: dict
    num_reserved_special_tokens = 8
    pat_str = "|".join({WORDS!r})
"""
MIXED = "月之暗面的Kimi模型。IT'S 12345 naïve e\u0301 日本語です 한국어 🙂👍🏽"
MIXED += "\r\n\r\n\u3000\x85\x1c  x  \t"
TEMPLATE = "{% for m in messages %}<|im_user|>{{ m.content }}<|im_end|>{% endfor %}"


def trained_ranks(merges):
    """Byte-pair merges that ignore word boundaries, so that a wrong pattern changes the ids."""
    text, ranks = (PROSE[:1500] + MIXED * 4).encode(), {bytes([b]): b for b in range(256)}
    pieces = [bytes([byte]) for byte in text]
    for _ in range(merges):
        ((pair, _),) = Counter(pairwise(pieces)).most_common(1)
        ranks.setdefault(b"".join(pair), len(ranks))
        joined = []
        for piece in pieces:
            joined.append(joined.pop() + piece if (*joined[-1:], piece) == pair else piece)
        pieces = joined
    return ranks


def write_tokenizer(folder, merges):
    ranks = trained_ranks(merges)
    first = len(ranks)
    added = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 3: "<|im_user|>", 6: "<think>"}
    added = {first + offset: content for offset, content in added.items()}
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {
            i: {"content": text, "special": text != "<think>"} for i, text in added.items()
        },
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "tokenization_kimi.py").write_text(CODE)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    lines = (b"%s %d\n" % (b64encode(token), rank) for token, rank in ranks.items())
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    special = {added.get(i, f"<|reserved_token_{i}|>"): i for i in range(first, first + 8)}
    pattern = "|".join(WORDS)
    return tiktoken.Encoding("test", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)


def test_ids_and_bytes_are_tiktokens_and_no_code_runs(tmp_path):
    oracle, tokenizer, rng = write_tokenizer(tmp_path, 400), Tokenizer(tmp_path), random.Random(0)
    fragments = [*MIXED, *PROSE[:400].split(), " ", "  ", *oracle.special_tokens_set]
    shuffled = ("".join(rng.choices(sorted(fragments), k=40)) for _ in range(300))
    for text in ("", MIXED, PROSE, *shuffled):
        ids = tokenizer.encode(text)
        assert ids == oracle.encode(text, allowed_special="all"), text
        assert tokenizer.decode(ids) == text
    assert tokenizer.size == oracle.n_vocab
    assert all(
        tokenizer.token_bytes(i) == oracle.decode_single_token_bytes(i)
        for i in range(tokenizer.size)
    )
    assert oracle.encode_single_token("<think>") not in tokenizer.special_ids
    assert tokenizer.pretrained.eos_token_id == oracle.encode_single_token("[EOS]")
    assert not (tmp_path / "ran").exists()


def test_a_chat_with_a_grammar(tmp_path, tiny_llama):
    oracle = write_tokenizer(tmp_path, 30)
    llm = tiny(tiny_llama, tokenizer=str(tmp_path), skip_tokenizer_init=False)
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["月之", "暗面"]))
    (output,) = llm.chat([{"role": "user", "content": "the 模型"}], params)
    assert oracle.decode(output.prompt_token_ids) == "<|im_user|>the 模型<|im_end|>"
    assert output.outputs[0].text in ("月之", "暗面")


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("tiktoken.model", lambda text: "".join(text.splitlines(True)[:200]), "truncated"),
        ("tiktoken.model", lambda text: "".join(text.splitlines(True)[:-5]), "is not among"),
        ("tokenization_kimi.py", lambda text: text.replace('"|".join', "build"), "out pat_str"),
    ],
)
def test_files_that_would_give_wrong_ids_are_refused(tmp_path, file, change, message):
    write_tokenizer(tmp_path, 10)
    (tmp_path / file).write_text(change((tmp_path / file).read_text()))
    with pytest.raises(StartupError, match=message):
        Tokenizer(tmp_path)

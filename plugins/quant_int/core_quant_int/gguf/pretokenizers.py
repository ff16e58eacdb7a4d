"""How each byte-level vocabulary cuts text into words before it merges them.

A GGUF file has only a name for this rule, in `tokenizer.ggml.pre`.
"""

from dataclasses import dataclass

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


@dataclass(frozen=True)
class Rule:
    """The settings of a byte-level tokenizer that a GGUF file leaves out."""

    splits: tuple[str, ...]
    """Regular expressions, each of which cuts the pieces that the one before left."""
    whole_words: bool = False
    """Whether a word that is in the vocabulary is one token, whatever the merges make of it."""
    nfc: bool = False
    adds_bos: bool = False
    """The default, for a file that does not say."""


def _words(digits: str, letters: str = r"\p{L}") -> str:
    symbols = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return f"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}|{symbols}|{_SPACES}"


def _cased_words(digits: str, ending: str = "", excluding: str = "", breaks: str = "/") -> str:
    upper, lower = f"[{_UPPER}{excluding}]", f"[{_LOWER}{excluding}]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}|{_SYMBOLS}[\r\n{breaks}]*|{_SPACES}"


_KIMI = r"\p{Han}+|" + _cased_words(_THREE_DIGITS, f"{_CONTRACTION}?", r"&&[^\p{Han}]", "")
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)
_DEEPSEEK_V2 = (
    r"[\r\n]",
    r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+\z",
    _CJK,
    _DIGIT,
)

_RULES = {
    "gpt-2 phi-2 mpt olmo gigachat exaone4": Rule((_GPT2,)),
    "smollm starcoder refact codeshell exaone minerva-7b": Rule((_DIGIT, _GPT2)),
    "command-r": Rule((_DIGIT, _GPT2), nfc=True),
    "llama3 llama-v3 llama-bpe falcon3 midm-2.0": Rule(
        (_words(_THREE_DIGITS),), whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe": Rule((_words(_THREE_DIGITS),)),
    "glm4 glm5": Rule((_words(_THREE_DIGITS),), whole_words=True),
    "qwen2 deepseek-r1-qwen megrez": Rule((_words(_DIGIT),), nfc=True),
    "qwen35": Rule((_words(_DIGIT, r"\p{L}\p{M}"),), nfc=True),
    "tekken pixtral": Rule((_cased_words(_DIGIT),), whole_words=True, adds_bos=True),
    "gpt-4o llama4": Rule((_cased_words(_THREE_DIGITS, f"{_CONTRACTION}?"),), whole_words=True),
    "minimax-m2": Rule((_cased_words(_THREE_DIGITS, f"{_CONTRACTION}?"),), nfc=True),
    "kimi-k2": Rule((_KIMI,), whole_words=True),
    "deepseek-v3": Rule(_DEEPSEEK_V3),
    "deepseek-llm": Rule(_DEEPSEEK_V2),
    "deepseek-coder": Rule((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
}
RULES = {name: rule for names, rule in _RULES.items() for name in names.split()}

"""Tokenizers rebuilt from a file's metadata, against the ones that the files were made from."""

import io

import pytest
import sentencepiece
from tokenizers import Regex, Tokenizer, pre_tokenizers
from transformers import AutoTokenizer

from core.errors import StartupError
from core.frontend.assets import Assets
from core.loading.repository import Repository
from core.plugins.configuration import configure
from core_quant_int.gguf.pretokenizers import RULES
from tests.support.checkpoints import SMOL
from tests.support.gguf_files import byte_level_vocabulary, convert, write_gguf
from tests.support.oracle import PROSE

TEXTS = [PROSE[:3000], "In 2024, 1234567 + 89 isn't\n\n  3.14\t", "naïve 你好 🦙", " x", ""]
CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def assets(tiny_llama, tmp_path):
    metadata, tensors = convert(tiny_llama)

    def load(vocabulary, **settings):
        path = write_gguf(tmp_path / "model.gguf", metadata | vocabulary, tensors)
        return Assets.load(*configure(model=path, **settings))

    return load


def test_byte_level_with_its_chat_template(assets):
    folder = Repository(SMOL, None, None).folder
    original = AutoTokenizer.from_pretrained(folder)
    published = Tokenizer.from_file(str(folder / "tokenizer.json"))
    loaded = assets(byte_level_vocabulary(folder, "smollm") | {"general.sampling.temp": 0.6})
    prompt = original.apply_chat_template(CHAT, tokenize=False)
    assert loaded.tokenizer.pretrained.apply_chat_template(CHAT, tokenize=False) == prompt
    for text in (*TEXTS, prompt):
        ids = loaded.tokenizer.encode(text)
        assert ids == published.encode(text).ids
        assert loaded.tokenizer.decode(ids) == text
    assert loaded.eos_ids == {0, 2}  # <|endoftext|> and <|im_end|>
    assert loaded.defaults["temperature"] == 0.6


def test_sentencepiece(assets):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        user_defined_symbols=["<tool>"],
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(original.vocab_size())
    loaded = assets(
        {
            "tokenizer.ggml.model": "llama",
            "tokenizer.ggml.tokens": [original.id_to_piece(i) for i in ids],
            "tokenizer.ggml.scores": [original.get_score(i) for i in ids],
            "tokenizer.ggml.token_type": [
                2,
                3,
                3,
                4,
                *(6 if original.is_byte(i) else 1 for i in ids[4:]),
            ],
            "tokenizer.ggml.unknown_token_id": 0,
            "tokenizer.ggml.bos_token_id": 1,
            "tokenizer.chat_template": "default",
            "tokenizer.chat_templates": ["tool_use"],
            "tokenizer.chat_template.tool_use": "tools",
        }
    )
    for text in TEXTS:
        assert loaded.tokenizer.encode(text) == [1, *original.encode(text)]
        assert loaded.tokenizer.decode(original.encode(text)) == text
    assert loaded.tokenizer.encode("<tool></s>", add_special_tokens=False) == [3, 2]
    assert loaded.tokenizer.pretrained.chat_template == {"default": "default", "tool_use": "tools"}


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("llama-bpe", "It|'S| camelCase| |123|4|\n| |123"),
        ("qwen2", "It|'S| camelCase| |1|2|3|4"),
        ("gpt-4o", "It's| camel|Case| |123|4|:/\n/"),
        ("tekken", "It|'s| camel|Case| |1|2"),
        ("kimi-k2", "It's| camel|Case|你好|x|123|4"),
        ("deepseek-v3", "It|'s| camelCase|你好|123|4|.py"),
    ],
)
def test_a_rule_splits_words(rule, words):
    steps = [pre_tokenizers.Split(Regex(each), "isolated") for each in RULES[rule].splits]
    pieces = pre_tokenizers.Sequence(steps).pre_tokenize_str(words.replace("|", ""))
    assert [piece for piece, _ in pieces] == words.split("|")


def test_an_unknown_rule_is_refused_unless_a_tokenizer_is_named(assets):
    vocabulary = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "novel",
        "tokenizer.ggml.tokens": ["a"],
    }
    with pytest.raises(StartupError, match=r"by the rule 'novel'.* --tokenizer"):
        assets(vocabulary)
    assert assets(vocabulary, tokenizer=SMOL).tokenizer.size == 49152
    with pytest.raises(StartupError, match="has no tokenizer files"):
        assets({})

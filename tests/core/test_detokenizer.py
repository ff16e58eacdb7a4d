import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from core.frontend.chat import ChatTemplate
from core.frontend.detokenizer import Detokenizer
from core.frontend.stops import Stops, StopScanner
from core.frontend.tokenizer import Tokenizer
from core.loading.repository import Repository
from core.plugins import Registry
from core.settings import EngineSettings
from tests.support.checkpoints import SMOL


def write_sentencepiece_style(folder):
    """As Llama 2's: word marks, a BOS, and bytes for whatever has no token."""
    pieces = ["<s>", "\u2581", "a", "b", "\u2581a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    backend = Backend(models.BPE(vocabulary, [("\u2581", "a")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("\u2581", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>").save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def tokenizer(request, tmp_path_factory):
    if request.param == "byte-level":
        return Tokenizer(Repository(SMOL, None, None).folder)
    return Tokenizer(write_sentencepiece_style(tmp_path_factory.mktemp("tokenizer")))


@given(text=st.text("ab é日本語🙂\n", max_size=40))
def test_pieces_are_whole_characters_and_join_to_the_text(tokenizer, text):
    prompt = tokenizer.encode("b日b")
    tokens = tokenizer.encode("b日b " + text)[len(prompt) :]
    detokenizer = Detokenizer(tokenizer, prompt, skip_special=True)
    assert "".join(map(detokenizer.push, tokens)) == " " + text
    assert detokenizer.flush() == ""
    assert b"".join(map(tokenizer.token_bytes, tokens)).decode() == " " + text


def test_invalid_bytes_neither_stall_the_stream_nor_vanish(tokenizer):
    stray = tokenizer.encode("🙂", add_special_tokens=False)[-1]
    detokenizer = Detokenizer(tokenizer, [], skip_special=True)
    streamed = "".join(detokenizer.push(stray) for _ in range(100))
    assert streamed
    assert streamed + detokenizer.flush() == tokenizer.decode([stray] * 100)


@given(
    pieces=st.lists(st.text("abc", max_size=4), max_size=12),
    stops=st.lists(st.text("abc", min_size=1, max_size=5), max_size=3),
    include=st.booleans(),
)
def test_a_stream_ends_where_a_stop_is_first_complete(pieces, stops, include):
    text = expected = "".join(pieces)
    for end in reversed(range(len(text) + 1)):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end if include else end - max(lengths)]

    scanner, shown = StopScanner(Stops(stops), include), ""
    for piece in pieces:
        new, stop = scanner.push(piece)
        shown += new
        if stop:
            break
    assert shown + scanner.flush() == expected


def test_a_template_runs_in_the_sandbox(tokenizer):
    source = "{{ messages.__class__.__mro__ }}"
    template = ChatTemplate(tokenizer, source, None, EngineSettings(), Registry.discover(), {})
    with pytest.raises(ValueError, match="SecurityError"):
        template.render([{"role": "user", "content": "a"}], True, False, {}, None)

"""Chat with families whose turns are unusual: parser choice, end-of-turn ids and reasoning."""

import json
from contextlib import closing, nullcontext
from types import SimpleNamespace

import llguidance
import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from core import SamplingParams, StructuredOutputsParams
from core.errors import InvalidRequestError
from core.frontend.assets import Assets
from core.frontend.structured_outputs import GrammarBuilder
from core.parsers import choose_syntaxes
from core.plugins import Registry
from core.plugins.configuration import configure
from core_api.conversation import Conversation
from core_models_common.parsers import channels, hermes
from tests.support.parsing import Message, parse

ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"
HARMONY_TOKENS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"]


@pytest.mark.parametrize(
    ("template", "reasoning"),
    [
        (f"{ANALYSIS} {FINAL} tools to=functions. <|call|>", channels.GPT_OSS),
        ("<|think|> <|channel>thought <channel|> tools <|tool_call> <tool_call|>", channels.GEMMA4),
        ("<think> tools <tool_call> <function= <parameter=", hermes.THINK),
        ("<start_of_turn>model <end_of_turn>", None),
    ],
    ids=["gpt-oss", "gemma4", "qwen3.5 and nemotron3", "gemma3"],
)
def test_reasoning_is_recognised_and_no_other_familys_tool_parser_is_taken(template, reasoning):
    assert choose_syntaxes(Registry.discover(), "auto", "auto", template, {}) == (reasoning, None)


@pytest.mark.parametrize(
    ("syntax", "tail", "output", "reasoning"),
    [
        (channels.GPT_OSS, f"{FINAL}Old{NEXT}", f"{ANALYSIS}Hm.{NEXT}{FINAL}Yes.", "Hm."),
        (channels.GPT_OSS, NEXT, f"{FINAL}Yes.", ""),
        (channels.GPT_OSS, f"{NEXT}{ANALYSIS}So", f"Hm.{NEXT}{FINAL}Yes.", "Hm."),
        (channels.GPT_OSS, f"{NEXT}{FINAL}I say ", "Yes.", ""),
        (channels.GEMMA4, "<|turn>model\n", "<|channel>thought\nHm.\n<channel|>Yes.", "Hm."),
        (channels.GEMMA4, "<|turn>model\n<|channel>thought\n<channel|>", "Yes.", ""),
    ],
)
def test_channel_markers_reach_neither_reasoning_nor_content(syntax, tail, output, reasoning):
    assert parse(output, reasoning=syntax, tail=tail) == Message("Yes.", [], reasoning)


@pytest.mark.parametrize(
    ("template", "prompt", "refused"),
    [
        ("enable_thinking", "<|turn>model\n", False),
        ("enable_thinking", "<|turn>model\n<|channel>thought\n", True),
        ("", "<|turn>model\n", True),
        ("", "<|turn>model\n<|channel>thought\n<channel|>", False),
    ],
)
def test_turning_reasoning_off_is_refused_if_the_template_cannot(template, prompt, refused):
    llm = SimpleNamespace(
        reasoning_syntax=channels.GEMMA4,
        chat_template=template,
        render_chat=lambda *_, **__: [prompt],
    )
    with pytest.raises(InvalidRequestError, match="cannot turn") if refused else nullcontext():
        assert Conversation([], effort="none").render(llm) == prompt


def write_wrapped_checkpoint(folder):
    """A multimodal wrapper's small files. Each of the four states a different end of text."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([AddedToken(tag) for tag in ("<|return|>", *HARMONY_TOKENS)])
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|return|>").save_pretrained(
        folder
    )
    turn = (
        "<|start|>{{ m.role }}{{ '" + FINAL + "' if m.role == 'assistant' }}{{ m.content }}<|end|>"
    )
    files = {
        "chat_template": {
            "chat_template": "{% for m in messages %}" + turn + "{% endfor %}<|start|>assistant"
        },
        "generation_config": {"eos_token_id": [3]},
        "config": {
            "architectures": ["Gemma3ForConditionalGeneration"],
            "model_type": "gemma3",
            "eos_token_id": [2],
            "text_config": {"model_type": "gemma3_text", "vocab_size": 264, "eos_token_id": 1},
        },
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.fixture(scope="module")
def assets(tmp_path_factory):
    folder = write_wrapped_checkpoint(tmp_path_factory.mktemp("wrapped"))
    return Assets.load(*configure(model=folder, load_format="dummy"))


def test_a_wrapped_checkpoint_gives_every_end_id_and_its_processors_template(assets):
    tokenizer = assets.tokenizer
    assert assets.eos_ids == {1, 2, 3, tokenizer.added_tokens["<|return|>"]}
    prompt = assets.chat_template.render([{"role": "user", "content": "Hi"}], True, False, {}, None)
    assert prompt == f"<|start|>userHi{NEXT}"
    assert tokenizer.special_ids == {
        tokenizer.added_tokens["<|return|>"]
    }  # the parser sees the rest


def test_a_grammar_applies_to_the_final_channel_only(assets):
    builder, tokenizer = GrammarBuilder(assets), assets.tokenizer
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["Yes."]))
    with closing(builder):
        grammar, vocabulary = builder.build(params, tokenizer.encode(f"<|start|>userHi{NEXT}"))
    lexer = llguidance.LLTokenizer(
        vocabulary.tokenizer, eos_token=tokenizer.pretrained.eos_token_id
    )

    def accepts(text):
        matcher, tokens = llguidance.LLMatcher(lexer, grammar, log_level=0), tokenizer.encode(text)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    for opening in (f"{ANALYSIS}No?{NEXT}{FINAL}", FINAL, ""):
        assert (accepts(f"{opening}Yes."), accepts(f"{opening}No.")) == (True, False)

"""Chat with families whose turns are unusual: parser choice, end-of-turn ids and reasoning."""

import json
from contextlib import closing

import llguidance
import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from core import SamplingParams, StructuredOutputsParams
from core.frontend.assets import Assets
from core.frontend.structured_outputs import GrammarBuilder
from core.plugins.configuration import configure
from core_models_common.parsers import gemma, gpt_oss, granite, minimax
from tests.support.parsing import Message, parse

ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"
HARMONY_TOKENS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"]


@pytest.mark.parametrize(
    ("syntax", "tail", "output", "reasoning"),
    [
        (gpt_oss.THINK, f"{FINAL}Old{NEXT}", f"{ANALYSIS}Hm.{NEXT}{FINAL}Yes.", "Hm."),
        (gpt_oss.THINK, NEXT, f"{FINAL}Yes.", ""),
        (gpt_oss.THINK, f"{NEXT}{ANALYSIS}So", f"Hm.{NEXT}{FINAL}Yes.", "Hm."),
        (gpt_oss.THINK, f"{NEXT}{FINAL}I say ", "Yes.", ""),
        (gemma.THINK, "<|turn>model\n", "<|channel>thought\nHm.\n<channel|>Yes.", "Hm."),
        (gemma.THINK, "<|turn>model\n<|channel>thought\n<channel|>", "Yes.", ""),
        (gpt_oss.THINK, NEXT, f"{ANALYSIS}Hm{NEXT}{ANALYSIS}.{NEXT}{FINAL}Yes.<|end|>", "Hm."),
        (granite.THINK, "", "<think>Hm.</think><response>Yes.</response>\n", "Hm."),
        (minimax.M3_THINK, "", "</mm:think>Yes.", ""),
        (minimax.M3_THINK, "", "<mm:think>Hm.</mm:think>Yes.", "Hm."),
    ],
)
def test_channel_markers_reach_neither_reasoning_nor_content(syntax, tail, output, reasoning):
    assert parse(output, reasoning=syntax, tail=tail) == Message("Yes.", [], reasoning)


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

"""A real model, and the two photographs that scikit-learn ships."""

from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from core import LLM, SamplingParams
from tests.images.pictures import said

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION, TOKENS = "Describe this picture in one sentence.", 24


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "options", "word"),
    [("china.jpg", {}, "building"), ("flower.jpg", {"size": {"longest_edge": 1024}}, "flower")],
    ids=["china", "flower"],
)
def test_it_gives_transformers_greedy_answer(name, options, word):
    path = Path(find_spec("sklearn").origin).parent / "datasets/images" / name
    greedy = SamplingParams(temperature=0, max_tokens=TOKENS, logprobs=0)
    with LLM(MODEL, max_model_len=2048, mm_processor_kwargs=options) as llm:
        (output,) = llm.chat([said(path.read_bytes(), QUESTION)], greedy)
    answer = output.outputs[0]

    processor = AutoProcessor.from_pretrained(MODEL)
    text = processor.apply_chat_template(
        [said({"type": "image"}, QUESTION)], add_generation_prompt=True
    )
    inputs = processor(text=text, images=[Image.open(path)], return_tensors="pt", **options)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    (expected,) = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False).tolist()
    print(len(output.prompt_token_ids), repr(answer.text))
    assert output.prompt_token_ids + answer.token_ids == expected
    assert word in answer.text

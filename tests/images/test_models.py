"""Every family that takes images, against transformers' processor and model."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from core import LLM
from core.errors import InvalidRequestError, StartupError
from tests.images.checkpoints import VISION_FAMILIES, checkpoint
from tests.images.pictures import noise, said
from tests.support.families import LIMIT
from tests.support.gpus import emulating, providers
from tests.support.oracle import scored, scoring
from tests.support.wrappers import edit_config

FULL = pytest.mark.full
WIDE, TALL = noise(90, 40), noise(25, 60, seed=1)
CHAT = [
    said("Compare ", WIDE, " with"),
    said("Well?", role="assistant"),
    said(TALL, WIDE, "Go on."),
]
PICTURES = [WIDE, TALL, WIDE]
EXACT = {"kv_cache_dtype": "float32"}
USUAL = ("qwen3.5", "gemma3", "gemma4-moe", "idefics3")


def errors(llm, name, messages=CHAT, pictures=PICTURES, decode=6, **options):
    """Absolute logprob differences from transformers, through the prompt and an answer."""
    no_image_token = {"logit_bias": {checkpoint(name).image_token: -100}}  # the oracle counts them
    (output,) = llm.chat(messages, scoring(decode).model_copy(update=no_image_token))
    inputs = checkpoint(name).inputs(messages, pictures, **options)
    assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
    return (scored(output) - checkpoint(name).logprobs(inputs, output.outputs[0].token_ids)).abs()


def budget(name):
    """Few enough tokens to cut the prompt, and any image that may be cut."""
    return 75 if "gemma4" in name and "e2b" not in name else 19


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[FULL] * (each not in USUAL)) for each in VISION_FAMILIES]
)
def test_a_family_matches_transformers(name, caplog):
    with checkpoint(name).llm(max_num_batched_tokens=budget(name), **EXACT) as llm:
        print(name, error := errors(llm, name).max().item())
    assert error < LIMIT
    assert not [record for record in caplog.records if record.name.startswith("core")]


@FULL
@pytest.mark.parametrize("name", ["qwen3.5", "gemma4-moe"])
def test_on_the_reference_ops(name):
    settings = {"platform": "reference", "max_num_batched_tokens": budget(name)}
    assert errors(checkpoint(name).llm(**settings), name).max() < LIMIT


@FULL
@pytest.mark.parametrize(
    ("name", "target"), [("qwen3.5", "gfx942"), ("gemma3", "sm_90"), ("gemma4-moe", "gfx950")]
)
def test_on_triton_kernels_and_graphs(name, target):
    settings = {"max_num_seqs": 1, "max_num_batched_tokens": budget(name), "strict_kernels": True}
    llm = checkpoint(name).llm(**emulating(target) | settings)
    print(name, error := errors(llm, name, [said("A", WIDE, "B")], [WIDE], decode=3).max().item())
    assert error < LIMIT
    assert {provider for _, provider in providers(llm)} == {"core_triton"}


@FULL
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("qwen3.5", {"tensor_parallel_size": 2}),
        ("qwen3.5", {"pipeline_parallel_size": 2}),
        ("gemma4-moe", {"pipeline_parallel_size": 2}),
        ("qwen3.5-moe", {"data_parallel_size": 2, "enable_dp_attention": True}),
    ],
    ids=str,
)
def test_on_two_ranks(name, layout):
    with checkpoint(name).llm(max_num_batched_tokens=budget(name), **layout | EXACT) as llm:
        assert errors(llm, name).max() < LIMIT


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3.5", {"max_pixels": 800}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}),
        pytest.param("gemma4-e2b", {"max_soft_tokens": 140}, marks=FULL),
        pytest.param("idefics3", {"do_image_splitting": False}, marks=FULL),
    ],
    ids=str,
)
def test_processor_options_mean_what_they_do_in_transformers(name, options):
    messages, model = [said("Look: ", WIDE, "!")], checkpoint(name)
    usual, changed = (model.inputs(messages, [WIDE], **each) for each in ({}, options))
    assert usual["input_ids"].shape != changed["input_ids"].shape
    llm = model.llm(mm_processor_kwargs=options, **EXACT)
    assert errors(llm, name, messages, [WIDE], **options).max() < LIMIT


@pytest.mark.parametrize(
    ("options", "message"),
    [({"fps": 2}, "takes min_pixels, max_pixels, size"), ({"max_pixels": -1}, "are not valid")],
)
def test_wrong_processor_options_stop_the_start(options, message):
    with pytest.raises(StartupError, match=message):
        checkpoint("qwen3.5").llm(mm_processor_kwargs=options)


@pytest.fixture(scope="module")
def llm():
    with checkpoint("idefics3").llm(max_model_len=300) as engine:
        yield engine


def test_every_form_of_prompt_in_python_gives_the_same_answer(llm):
    (expected,) = llm.chat([said("A", WIDE, "B")], scoring(3))
    text = "<bos><|turn|>user\nA<image>B<|end|><|turn|>assistant:"
    prompts = [
        {"prompt": text},
        {"prompt_token_ids": llm.get_tokenizer().encode(text)},
        {"prompt_token_ids": expected.prompt_token_ids},
    ]
    outputs = llm.generate([p | {"multi_modal_data": {"image": WIDE}} for p in prompts], scoring(3))
    for part in ({"type": "image_pil", "image_pil": WIDE}, {"type": "image", "image": WIDE}):
        outputs += llm.chat([said("A", part, "B")], scoring(3))
    assert all(scored(output).equal(scored(expected)) for output in outputs)


@pytest.mark.parametrize(
    ("text", "data", "message"),
    [
        ("<image>a", {"image": [WIDE, TALL]}, "1 placeholders for 2 images. Write <image> once"),
        ("a", {"image": WIDE}, "0 placeholders for 1 images"),
        ("<image>a", {"video": WIDE}, "Audio and video are not supported"),
        ("<image>a", {"image": 5}, "Image 1 should be a URL, .* not a int"),
        ("<image>" * 30, {"image": [WIDE] * 30}, "The images alone have"),
        ("<image>" * 6 + "a" + "<image>" * 6 + "a", {"image": WIDE}, "4 tokens in a row"),
        ("<image>" * 12, {"image": WIDE}, "ends inside an image"),
    ],
)
def test_a_prompt_that_does_not_fit_its_images_is_refused(llm, text, data, message):
    with pytest.raises(InvalidRequestError, match=message):
        llm.generate({"prompt": text, "multi_modal_data": data})


def test_a_placeholder_in_a_users_text_stays_text(llm):
    plain, spelt = (llm.chat([said(text, WIDE)], scoring(1))[0] for text in ("", "<image>"))
    token = checkpoint("idefics3").image_token
    assert plain.prompt_token_ids.count(token) == spelt.prompt_token_ids.count(token) == 12
    assert len(spelt.prompt_token_ids) == len(plain.prompt_token_ids) + len("<image>")


def drop_a_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors[next(name for name in tensors if "patch_embedding.weight" in name)]
    save_file(tensors, folder / "model.safetensors")


def quantise_the_tower(folder):
    tensors = load_file(folder / "model.safetensors")
    name = next(name for name in tensors if name.endswith("fc1.weight"))
    save_file(tensors | {name: tensors[name].to(torch.float8_e4m3fn)}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("change", "settings", "reason"),
    [
        (None, {"language_model_only": True}, "--language-model-only"),
        (None, {"limit_mm_per_prompt": {"image": 0}}, "--limit-mm-per-prompt of 0"),
        (None, {"max_num_batched_tokens": 15}, "16 tokens must run in one step"),
        (drop_a_tensor, {}, "no tensor .*patch_embedding.weight of its vision tower"),
        (quantise_the_tower, {}, "fc1.weight is quantised"),
        (lambda f: (f / "preprocessor_config.json").unlink(), {}, "no preprocessor_config.json"),
        (lambda f: edit_config(f, lambda c: c.update(image_token_index=999)), {}, "999, is not in"),
    ],
)
def test_a_model_that_cannot_take_images_serves_text_and_says_why(
    tmp_path, change, settings, reason
):
    model = checkpoint("gemma3")
    folder = shutil.copytree(model.folder, tmp_path / "model")
    if change:
        change(folder)
    with LLM(folder, max_num_seqs=2, log_level="error", **EXACT | settings) as llm:
        with pytest.raises(InvalidRequestError, match=f"takes only text.*{reason}"):
            llm.chat([said(WIDE)])
        (output,) = llm.chat([said("Hello.")], scoring(2))
    inputs = {"input_ids": torch.tensor([output.prompt_token_ids])}
    assert (
        scored(output) - model.logprobs(inputs, output.outputs[0].token_ids)
    ).abs().max() < LIMIT


def test_without_pillow_the_advice_names_a_published_package(monkeypatch):
    monkeypatch.setattr("core.loading.vision.find_spec", lambda _: None)
    with (
        checkpoint("gemma3").llm() as llm,
        pytest.raises(InvalidRequestError, match=r"takes only text.*pip install pillow"),
    ):
        llm.chat([said(WIDE)])


def test_options_nested_in_the_whole_processors_file_are_found(tmp_path, llm):
    folder = shutil.copytree(checkpoint("idefics3").folder, tmp_path / "model")
    (folder / "preprocessor_config.json").unlink()
    nested = {"image_processor": VISION_FAMILIES["idefics3"].options}
    (folder / "processor_config.json").write_text(json.dumps(nested))
    engines = (llm, LLM(folder, max_num_seqs=2, dtype="float32"))
    outputs = [each.chat(CHAT, scoring(1))[0] for each in engines]
    assert scored(outputs[0]).equal(scored(outputs[1]))

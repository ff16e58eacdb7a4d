"""Small seeded checkpoints that take images, with transformers' processor and model as oracles."""

import json
from copy import deepcopy
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from core import LLM
from tests.api import mock_engine
from tests.support.families import FAMILIES
from tests.support.wrappers import TEXT

TEMPLATE = """<bos>{% for m in messages %}<|turn|>{{ m.role }}
{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}
{{- 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|end|>
{%- endfor %}{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"""

_ENCODER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "patch_size": 4}
_SIGLIP = _ENCODER | {"num_attention_heads": 2}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25]}
_CLIPS = {"*put_min": (-2, 0.1), "*put_max": (2, 0.1), "*.std_scale": (1, 0.15)}


@dataclass(frozen=True)
class Family:
    model_type: str
    text: dict
    vision: dict
    tokens: dict
    """The special tokens, by the key that has each one's id in config.json."""
    written: str
    """What the chat template writes for an image."""
    image_processor: str
    processor: str
    options: dict
    config: dict = field(default_factory=dict)
    other_tokens: tuple = ()


def _qwen(model_type, family):
    tokens = {
        "image_token_id": "<|image_pad|>",
        "video_token_id": "<|video_pad|>",
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
    }
    vision = {"depth": 1, "num_heads": 2, "out_hidden_size": 128, "num_position_embeddings": 16}
    vision |= {"hidden_size": 16, "intermediate_size": 24, "patch_size": 4}
    options = _COLOURS | {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 2304}}
    # With the real base, the later pairs would hardly turn over so few positions.
    text = FAMILIES[family][1]
    text = text | {"rope_parameters": text["rope_parameters"] | {"rope_theta": 50.0}}
    written = "<|vision_start|><|image_pad|><|vision_end|>"
    return Family(model_type, text, vision, tokens, written, "Qwen2VL", "Qwen3VL", options)


def _gemma4(model_type, family, vision):
    tokens = {"image_token_id": "<|image|>", "boi_token_id": "<|image>", "eoi_token_id": "<image|>"}
    options = {"patch_size": 4, "max_soft_tokens": 70}
    text = FAMILIES[family][1]
    return Family(model_type, text, vision, tokens, "<|image|>", "Gemma4", "Gemma4", options)


def _idefics3(model_type):
    options = _COLOURS | {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    labels = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    return Family(
        *(model_type, TEXT | {"model_type": "llama"}, _SIGLIP | {"image_size": 16}),
        *({"image_token_id": "<image>"}, "<image>", "Idefics3", "Idefics3", options),
        other_tokens=("<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *labels),
    )


_GEMMA4_VISION = _SIGLIP | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 256}
VISION_FAMILIES = {
    "qwen3.5": _qwen("qwen3_5", "qwen3.5"),
    "qwen3.5-moe": _qwen("qwen3_5_moe", "qwen3.5-moe"),
    "gemma3": Family(
        "gemma3",
        FAMILIES["gemma3"][1],
        _SIGLIP | {"image_size": 32, "vision_use_head": False},
        {
            "image_token_index": "<image_soft_token>",
            "boi_token_index": "<start_of_image>",
            "eoi_token_index": "<end_of_image>",
        },
        *("<start_of_image>", "Gemma3", "Gemma3", _COLOURS | {"size": {"height": 32, "width": 32}}),
        config={"mm_tokens_per_image": 16},
    ),
    # Its images' tokens see each other within a window, which is shorter than they are.
    "gemma4-moe": _gemma4("gemma4", "gemma4-moe", _GEMMA4_VISION | {"standardize": True}),
    "gemma4-e2b": _gemma4(
        "gemma4", "gemma4-shared-kv", _GEMMA4_VISION | {"use_clipped_linears": True}
    ),
    "gemma4-unified": _gemma4(
        "gemma4_unified",
        "gemma4-unified",
        {"patch_size": 4, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 80},
    ),
    "idefics3": _idefics3("idefics3"),
    "smolvlm": _idefics3("smolvlm"),
}


class Checkpoint:
    """One family's checkpoint, in `folder`. Tests share it, and must not change it."""

    def __init__(self, folder, family):
        self.folder, self.family = folder, family
        folder.mkdir()
        template = TEMPLATE.replace("IMAGE", family.written)
        tokens = (*family.tokens.values(), *family.other_tokens)
        mock_engine.write_checkpoint(folder, template, tokens=tokens)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.image_token = self.tokenizer.convert_tokens_to_ids(tokens[0])
        self.model = self._seeded_model()
        self.model.save_pretrained(folder)
        (folder / "preprocessor_config.json").write_text(json.dumps(family.options))

    def _seeded_model(self):
        family, token_id = self.family, self.tokenizer.convert_tokens_to_ids
        text = deepcopy(family.text) | {"eos_token_id": token_id("<eos>")}
        distributions = text.pop("distributions", {})
        config = AutoConfig.for_model(
            family.model_type,
            text_config=text,
            vision_config=dict(family.vision),
            **family.config | {key: token_id(token) for key, token in family.tokens.items()},
        )
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
            for name, tensor in model.state_dict().items():
                own = distributions if "language_model" in name or "lm_head" in name else _CLIPS
                given = (each for glob, each in own.items() if fnmatchcase(name, glob))
                gain = tensor.dim() == 1 and name.endswith("weight")
                tensor.normal_(*next(given, (float(gain), 0.15)))
        return model.requires_grad_(False)

    def llm(self, **settings):
        usual = {"log_level": "warning", "max_num_seqs": 8, "dtype": "float32"}
        return LLM(self.folder, **usual | settings)

    def processor(self, **options):
        """transformers' processor, without its parts for video, which need torchvision."""
        family, tokenizer = self.family, AutoTokenizer.from_pretrained(self.folder)
        tokenizer.pad_token = "<eos>"
        for key, token in family.tokens.items():
            name = key.removesuffix("_id").removesuffix("_index")
            tokenizer._set_model_specific_special_tokens({name: token})
        package = family.image_processor.lower().replace("vl", "_vl")
        module = import_module(f"transformers.models.{package}.image_processing_pil_{package}")
        kind = getattr(module, f"{family.image_processor}ImageProcessorPil")
        parts = {"image_processor": kind(**deepcopy(family.options | options))}
        parts |= {
            "Gemma3": {"image_seq_length": 16},
            "Gemma4": {"feature_extractor": None, "video_processor": None},
            "Idefics3": {"image_seq_len": 4},
            "Qwen3VL": {},
        }[family.processor]
        whole = getattr(transformers, f"{family.processor}Processor")
        with patch.object(whole, "check_argument_for_proper_class"):
            processor = whole(tokenizer=tokenizer, **parts)
        processor.audio_token = processor.boa_token = processor.eoa_token = "<unused>"
        return processor

    def inputs(self, messages, pictures, **options):
        """What transformers gives its model for a conversation with these pictures."""

        def marked(part):
            return {"type": "image"} if "image" in part["type"] else part

        plain = [m | {"content": [*map(marked, m["content"])]} for m in messages]
        text = self.tokenizer.apply_chat_template(plain, add_generation_prompt=True, tokenize=False)
        call = options if self.family.processor == "Gemma3" else {}  # its defaults would win
        inputs = self.processor(**options)(
            text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt", **call
        )
        return _merged(inputs) if self.family.model_type == "gemma4_unified" else dict(inputs)

    def logprobs(self, inputs, answer):
        """The logprob of every token of the prompt and of the answer, but the first."""
        answer, inputs = torch.tensor([answer], dtype=torch.int64), dict(inputs)
        ids = inputs["input_ids"] = torch.cat([inputs["input_ids"], answer], 1)
        inputs.pop("attention_mask", None)
        for key in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[key] = torch.cat([inputs[key], answer * 0], 1)
        if self.family.model_type == "gemma4_unified":
            # Its `forward` alone lets an image see ahead in full layers too. `generate` does not.
            embedded, kinds = self.model.get_input_embeddings()(ids), inputs["mm_token_type_ids"]
            inputs["attention_mask"] = self.model.create_masks_for_generate(
                self.model.config, embedded, None, None, None, mm_token_type_ids=kinds
            )
        logprobs = self.model(**inputs).logits[0].log_softmax(-1)
        return logprobs[:-1].gather(1, ids[0, 1:, None])[:, 0]


def _merged(inputs, patch=4, pool=3):
    """Gemma 4 12B's own processor needs torchvision. It joins these patches, three by three."""
    patches, positions = inputs["pixel_values"], inputs["image_position_ids"]
    squares = torch.zeros(len(patches), 70, pool * patch, pool * patch, 3)
    places = torch.full((len(patches), 70, 2), -1)
    for image, own in enumerate(positions):
        across = (int(own[:, 0].max()) + 1) // pool
        for index, (x, y) in enumerate(own[own[:, 0] >= 0].tolist()):
            token, top, left = y // pool * across + x // pool, y % pool * patch, x % pool * patch
            square = squares[image, token, top : top + patch, left : left + patch]
            square.copy_(patches[image, index].view_as(square))
            places[image, token] = torch.tensor([x // pool, y // pool])
    return {**inputs, "pixel_values": squares.flatten(2), "image_position_ids": places}


@cache
def _root():
    return TemporaryDirectory(prefix="core-vision-")


@cache
def checkpoint(name):
    return Checkpoint(Path(_root().name, name), VISION_FAMILIES[name])

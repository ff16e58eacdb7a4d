"""A real checkpoint with a scripted answer for each scene, and an adapter that changes one."""

import json

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoTokenizer

from tests.api import actor

BEFORE_THE_GATE, AFTER_THE_GATE = ["Once upon", " a time"], [" there was", " an engine."]
MARKDOWN = ["Use **bo", "ld** and `code`:\n\n``", "`python\nprint('hé')", "  # greet\n```"]
HTML = [
    ' <img src="/stolen" onerror="document.title=\'hacked\'">',
    " <script>document.title='hacked'</script>",
    " <b>not bold</b> [run](javascript:document.title='hacked')",
    " ![pixel](http://127.0.0.1/stolen)",
]
SCRIPTS = [
    *actor.SCRIPTS,
    ["<|story|>", *BEFORE_THE_GATE, *AFTER_THE_GATE, "<|end|>"],
    ["<|markdown|>", *MARKDOWN, "<|end|>"],
    ["<|html|>", *HTML, "<|end|>"],
    ["It rains.", "<|end|>"],
]
_LAST = "{%- elif enable_thinking is false %}"
TEMPLATE = actor.TEMPLATE.replace(
    _LAST,
    "".join(
        f'{{%- elif messages[-1].content.startswith("{scene}") %}}<|{scene}|>'
        for scene in ("story", "markdown", "html")
    )
    + _LAST,
)


def token_id(folder, piece):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return next(i for i in range(len(tokenizer)) if tokenizer.decode(i) == piece)


def write_model(folder):
    return actor.write_actor(folder, SCRIPTS, TEMPLATE)


def write_adapter(model, folder):
    """With it, the model answers "story" with "It rains."."""
    config = AutoConfig.from_pretrained(model)
    down, up = torch.zeros(1, config.hidden_size), torch.zeros(config.vocab_size, 1)
    down[0, token_id(model, "<|story|>")], up[token_id(model, "It rains."), 0] = 1, 10
    prefix = "base_model.model.lm_head"
    tensors = {f"{prefix}.lora_A.weight": down, f"{prefix}.lora_B.weight": up}
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["lm_head"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder

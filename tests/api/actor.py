"""A real checkpoint that recites a script: no small model that can be downloaded reasons or calls
tools. Its layers add nothing, so each token alone decides the next."""

import itertools

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

KEY, ORIGIN = "first-key", "https://app.example"
THOUGHT, PREFACE, FORECAST = "I should look it up.", "Let me check.", "It is sunny."
CALL = ['\n{"name": "weather", ', '"arguments": {"city"', ': "Paris"}}\n']
ASKING = ["<|ask|>", "<think>", "I should", " look it up.", "</think>", "\n\nLet me", " check."]
SCRIPTS = [
    [*ASKING, "<tool_call>", *CALL, "</tool_call>", "<|end|>"],
    ["<|tell|>", "It is", " sunny.", "<|end|>"],
]
TEMPLATE = """<|begin|>
{%- if tools %}Tools, to call within <tool_call></tool_call>: {{ tools | tojson }}{% endif %}
{%- for message in messages %}
{{ message.role }}: {{ message.content }}
{%- for call in message.tool_calls or [] %}
<tool_call>{{ call.function.name }} {{ call.function.arguments.city }}</tool_call>
{%- endfor %}
{%- endfor %}
{%- if messages[-1].role == "tool" %}<|tell|>
{%- elif enable_thinking is false %}<|ask|><think></think>
{%- else %}<|ask|>{% endif %}"""


def write_actor(folder, scripts=SCRIPTS, template=TEMPLATE):
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)

    def spelt(piece):
        return splitter.pre_tokenize_str(piece)[0][0]

    pieces = dict.fromkeys(["<|begin|>", *itertools.chain(*scripts)])
    tags = [piece for piece in pieces if piece.startswith("<")]
    words = [*sorted(splitter.alphabet()), *(spelt(p) for p in pieces if p not in tags)]
    backend = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, []))
    backend.pre_tokenizer, backend.decoder = splitter, decoders.ByteLevel()
    backend.add_special_tokens([AddedToken(tag, special=True) for tag in tags])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|begin|>", eos_token="<|end|>", add_bos_token=True
    )
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)

    config = LlamaConfig(
        vocab_size=len(tokenizer) + 3,  # as in many real models, more than the tokenizer has
        hidden_size=320,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=1,
        head_dim=32,
        max_position_embeddings=8192,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    model, token = LlamaForCausalLM(config), lambda piece: backend.token_to_id(spelt(piece))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        model.model.embed_tokens.weight.copy_(torch.eye(config.vocab_size, 320))
        head = model.lm_head.weight
        for rank, way_out in enumerate(["<|end|>", "}", '"']):  # for when a grammar leads it astray
            head[token(way_out)] = 3 - rank
        for script in scripts:
            for piece, following in itertools.pairwise(script):
                head[token(following), token(piece)] = 5
    model.save_pretrained(folder)
    return folder

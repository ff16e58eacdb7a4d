"""Small seeded embedding and scoring models, saved by transformers and sentence-transformers."""

import random

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import pre_tokenizers

MAX_LEN = 96
WORDS = (
    *("the", "a", "cat", "dog", "sat", "ran", "on", "under", "mat", "tree", "river", "stone"),
    *("quick", "slow", "red", "blue", "and", "why", "how"),
)
RERANKER_TEMPLATE = (
    '{% macro of(role) %}{{ messages | selectattr("role", "eq", role) | map(attribute="content") '
    "| first }}{% endmacro %}<|im_start|>{{ of('system') }}\nQ: {{ of('query') }}\n"
    "D: {{ of('document') }}<|im_end|>\nA:"
)
_SHAPE = {
    "hidden_size": 80,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def texts(*lengths, seed=0):
    generator = random.Random(seed)
    return [" ".join(generator.choices(WORDS, k=length)).capitalize() for length in lengths]


def _bert_tokenizer():
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    return transformers.BertTokenizer(vocab={token: i for i, token in enumerate(tokens)})


def _byte_level(kind, special):
    """Every word is one token after a space. "yes" and "no" are tokens too."""
    tokens, merges = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())], []
    for word in ("yes", "no", *(f"\u0120{word}" for word in WORDS)):
        for end in range(2, len(word) + 1):
            if word[:end] not in tokens:
                tokens.append(word[:end])
                merges.append((word[: end - 1], word[end - 1]))
    return kind(vocab={token: i for i, token in enumerate(tokens)}, merges=merges)


def write_model(folder, architecture, template=None, **config):
    """Save a model of one of transformers' classes, with a tokenizer."""
    kind = getattr(transformers, architecture)
    if architecture.startswith("Bert"):
        tokenizer, config = _bert_tokenizer(), {"max_position_embeddings": MAX_LEN} | config
    elif "Roberta" in architecture:
        tokenizer = _byte_level(transformers.RobertaTokenizer, ["<s>", "<pad>", "</s>", "<unk>"])
        config = {"max_position_embeddings": MAX_LEN + 2, "type_vocab_size": 1} | config
    else:
        tokenizer = _byte_level(transformers.Qwen2Tokenizer, ["<|endoftext|>"])
        tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>"]})
        heads = {"num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
        config = {"max_position_embeddings": MAX_LEN, **heads} | config
    tokenizer.model_max_length, tokenizer.chat_template = MAX_LEN, template
    model = kind(kind.config_class(vocab_size=len(tokenizer), **_SHAPE | config))
    _randomize(model).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def _randomize(model):
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.named_parameters():
        gain = name.endswith("weight") and tensor.dim() == 1
        tensor.data.normal_(float(gain), 0.15, generator=generator)
    return model


def write_embedder(folder, architecture, modes, dense=(), normalize=True, **options):
    """Return the folder, and the model as sentence-transformers runs it."""
    body = modules.Transformer(write_model(folder, architecture))
    parts = [body, modules.Pooling(_SHAPE["hidden_size"], modes)]
    width = parts[1].get_embedding_dimension()
    for outputs, activation in dense:
        parts.append(_randomize(modules.Dense(width, outputs, activation_function=activation)))
        width = outputs
    model = SentenceTransformer(modules=parts + [modules.Normalize()] * normalize, **options)
    model.save(str(folder), create_model_card=False)
    return str(folder), model


def write_cross_encoder(folder, architecture, template=None, save=False, **config):
    model = CrossEncoder(write_model(folder, architecture, template, **config))
    if save:
        model.save(str(folder), create_model_card=False)
    return str(folder), model

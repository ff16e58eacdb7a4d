"""Dense models."""


def _dense(layers, width, mlp_width, heads, kv_heads, vocabulary, context):
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
    }


LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
COHERE = {"model_type": "cohere", "architectures": ["CohereForCausalLM"], "dtype": "float16"}

SHAPES = {
    "llama-3.1-8b": LLAMA | _dense(32, 4096, 14336, 32, 8, 128256, 131072),
    "llama-3.1-405b": LLAMA | _dense(126, 16384, 53248, 128, 8, 128256, 131072),
    "c4ai-command-r-v01": COHERE | _dense(40, 8192, 22528, 64, 64, 256000, 8192),
}

"""GGUF, llama.cpp's container, presented to Core as a model in transformers' format.

`file`, `config` and `tokenizer` run in the front end and import no torch. In the engine, `layout`
finds each of transformers' tensors in the file, `blocks` unpacks the quantised types, and
`checkpoint` reads the two for Core.
"""

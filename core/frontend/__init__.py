"""The front end: everything between a caller's text and the engine's token ids.

`InputProcessor` validates and tokenises prompts, an engine runs them, and `OutputProcessor` turns
its outputs back into text. `LLM` and `AsyncLLM` differ only in how they drive the engine.
"""

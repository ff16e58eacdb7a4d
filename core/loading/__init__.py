"""Turns a hub name or a folder into a model with its weights on the device.

`hub`, `repository`, `container`, `config`, `rope`, `refusal` and `source` run in the front end and
import no torch. The other modules run in the engine.
"""

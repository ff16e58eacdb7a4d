"""From a name or a folder to a model with its weights on the device.

`repository` and `source` run in the front end and import no torch; the rest runs in the engine.
"""

"""The chat prompts of V3.2 and V4, whose checkpoints ship a Python script and no Jinja template."""

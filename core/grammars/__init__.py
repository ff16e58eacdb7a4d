"""Structured output, by llguidance. The front end writes a grammar and tries it in a disposable
process; the engine compiles it beside the step loop, and masks each step's logits with it."""

"""One rank's work in a step: prepare the inputs, run the model, sample, and draft."""

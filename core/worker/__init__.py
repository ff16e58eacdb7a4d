"""Runs a plan on the device: builds the batch, runs the model, and samples."""

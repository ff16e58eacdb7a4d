"""One engine step as data: what the scheduler decided, and the `Batch` that the model receives."""

"""`core bench throughput` and `core bench serve`."""

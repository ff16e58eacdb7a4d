"""`core chat`."""

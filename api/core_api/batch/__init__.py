"""`core run-batch`: runs a file in OpenAI's batch format through the server's own handlers."""

"""The front end of embedding, scoring and classification models."""

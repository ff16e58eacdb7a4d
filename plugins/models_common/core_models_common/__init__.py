"""The model families that ship with Core."""

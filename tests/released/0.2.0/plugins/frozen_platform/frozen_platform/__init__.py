"""A platform plugin for Core."""

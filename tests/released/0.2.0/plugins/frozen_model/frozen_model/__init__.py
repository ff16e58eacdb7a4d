"""A model plugin for Core."""

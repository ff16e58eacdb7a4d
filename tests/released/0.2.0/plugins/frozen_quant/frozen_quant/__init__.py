"""A quant plugin for Core."""

"""Choosing a kernel for each site, and the trials that a kernel must pass first."""

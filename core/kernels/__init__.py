"""Choosing a kernel for each site, and the trials that admit one."""

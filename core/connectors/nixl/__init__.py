"""Disaggregated prefill: a decode server reads a prompt's pages from a prefill server, by NIXL.

`leases` is the prefiller's side and `claims` the decoder's, and they talk over the `side_channel`.
On each rank of the decoder, a `reader` then moves the bytes that `layout` finds.
"""

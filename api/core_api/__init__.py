"""The HTTP server, batches and the client commands: a plugin built on the public API.

A generation request passes through `middleware`, a route in `app`, its handler in `protocols`, and
`service`, which starts an `OutputStream`. The protocol's `ResponseBuilder` then formats the output.
"""

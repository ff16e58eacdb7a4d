"""Checks a request body's size and shape before parsing, which blocks the event loop."""

import re

import numpy as np

from core_api.errors import ApiError
from core_api.settings import ServiceSettings

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[[*b"[{"]], _DEPTH_CHANGE[[*b"]}"]] = 1, -1
_HALF_PAIR = re.compile(
    rb"\\u[dD](?:[89abAB]..(?!\\u[dD][c-fC-F])|[c-fC-F](?<!\\u[dD][89abAB]..\\u[dD].))"
)


def too_large(limits: ServiceSettings) -> ApiError:
    return ApiError(413, f"The body is over --max-body-bytes, {limits.max_body_bytes}. Send less.")


def check_body(body: bytes, limits: ServiceSettings) -> None:
    """Raise ApiError unless the body is valid UTF-8 and within the limits on JSON."""
    if len(body) > limits.max_body_bytes:
        raise too_large(limits)
    try:
        if not body.isascii():
            body.decode()
    except UnicodeDecodeError as error:
        raise ApiError(400, f"The body is not UTF-8, at byte {error.start}.") from None
    if b"\0" in body:
        raise ApiError(400, "The body holds a zero byte. Send JSON as UTF-8, uncompressed.")
    # With escaped backslashes and quotes blanked out, every remaining quote delimits a string.
    unescaped = body.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    if half := _HALF_PAIR.search(unescaped):
        raise ApiError(400, f"The body has half a surrogate pair, at byte {half.start()}.")

    structure = unescaped.translate(None, _NOT_STRUCTURE)
    openings = structure.count(b"[") + structure.count(b"{")
    few_containers = openings <= min(limits.max_json_depth, limits.max_json_objects)
    if few_containers and len(structure) < limits.max_json_values:
        return
    symbols = np.frombuffer(structure, np.uint8)
    symbols = symbols[~np.logical_xor.accumulate(symbols == ord('"'))]  # drop those inside strings
    changes = _DEPTH_CHANGE[symbols]
    if (depth := changes.cumsum(dtype=np.int32).max(initial=0)) > limits.max_json_depth:
        limit = limits.max_json_depth
        raise ApiError(400, f"The body nests {depth} deep, and --max-json-depth is {limit}.")
    values = np.count_nonzero(symbols == ord(",")) + np.count_nonzero(changes > 0)
    if values > (limit := limits.max_json_values):
        raise ApiError(413, f"The body has {values} values, and --max-json-values is {limit}.")
    if (objects := np.count_nonzero(symbols == ord("{"))) > (limit := limits.max_json_objects):
        raise ApiError(413, f"The body has {objects} objects, and --max-json-objects is {limit}.")

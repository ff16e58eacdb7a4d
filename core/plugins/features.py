"""Names for `Kernel.supports`."""


def packing_features(*fields: str) -> tuple[str, ...]:
    """Return the names, for `Kernel.supports`, of all that API 2 adds to the `Packing` in those
    fields of a spec.

    It covers integer elements, offsets, outer scales, permuted columns, and scales in bfloat16,
    e4m3fn and int8. A later addition will not join it.
    """
    scales = ("scale=bfloat16", "scale=e4m3fn", "scale=int8")
    features = ("integer", "offset", "outer", "outer_group", "permuted", *scales)
    return tuple(f"{field}.{feature}" for field in fields for feature in features)

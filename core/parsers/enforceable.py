"""Rewrites the parts of a JSON schema that llguidance refuses but that need not be refused."""

from collections.abc import Mapping
from typing import Any

_CHECKED_FORMATS = (
    *("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"),
    "uri",
)
_HOLD_SCHEMAS = {
    *("items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames"),
    *("anyOf", "oneOf", "allOf"),
}
_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_VERSIONED_UUIDS = [f"uuid{version}" for version in range(1, 9)]  # pydantic's


def enforceable(schema: Any) -> Any:
    """Return an equivalent schema, for the purposes of whoever wrote it.

    An unknown `format`, such as pydantic's "path", is only an annotation. A union with a
    `discriminator` needs its tag, even if the tag has a default and so is not `required`.
    """
    if isinstance(schema, list):
        return [*map(enforceable, schema)]
    if not isinstance(schema, Mapping):
        return schema
    result = dict(schema)
    for key in result.keys() & _HOLD_SCHEMAS:
        result[key] = enforceable(result[key])
    for key in result.keys() & _HOLD_NAMED_SCHEMAS:
        if isinstance(result[key], Mapping):
            result[key] = {name: enforceable(each) for name, each in result[key].items()}

    if (name := result.get("format")) not in _CHECKED_FORMATS:
        result.pop("format", None)
    if name in _VERSIONED_UUIDS:
        groups = ("[0-9a-f]{8}", "[0-9a-f]{4}", name[-1] + "[0-9a-f]{3}", "[89ab][0-9a-f]{3}")
        result.setdefault("pattern", f"^{'-'.join(groups)}-[0-9a-f]{{12}}$")
    union = result.get("discriminator")
    tag = union.get("propertyName") if isinstance(union, Mapping) else None
    if isinstance(tag, str) and isinstance(result.get("oneOf"), list) and "anyOf" not in result:
        result["anyOf"] = [{"allOf": [each, {"required": [tag]}]} for each in result.pop("oneOf")]
    return result

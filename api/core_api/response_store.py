"""The responses that `previous_response_id` can continue, kept in memory up to a limit."""

import json
import secrets
from collections import Counter, OrderedDict
from dataclasses import dataclass

from core_api.errors import ApiError, Json

_ID_CHARS = 32
_ENTRY_BYTES = 1024  # Python's own cost of an entry, generously


def new_response_id() -> str:
    """Whoever has the id can read the response, so it cannot be guessed."""
    return f"resp_{secrets.token_hex(_ID_CHARS // 2)}"


@dataclass(frozen=True)
class StoredResponse:
    """A response, and the whole conversation up to its end, both as JSON."""

    body: bytes
    history: tuple[bytes, ...]
    """Lists of items. A conversation's responses share them, so none depends on another's entry."""

    @property
    def size(self) -> int:
        return _ENTRY_BYTES + len(self.body) + sum(map(len, self.history))


class ResponseStore:
    """Keeps the most recently used responses. Use it only from the event loop."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self._size = max_bytes, 0
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()

    def add(self, body: Json, history: tuple[bytes, ...]) -> bool:
        """Keep a finished response and what led to it, unless that alone exceeds the limit."""
        stored = StoredResponse(encode(body), (*history, encode(body["output"])))
        if stored.size > self.max_bytes:
            return False
        self._responses[body["id"]] = stored
        self._size += stored.size
        while self._size > self.max_bytes:
            self._size -= self._responses.popitem(last=False)[1].size
        return True

    def get(self, response_id: str, param: str | None = None) -> StoredResponse:
        """`param` is the request field that names the response, if the path does not."""
        if response_id not in self._responses:
            message = (
                f"The response {response_id[:100]!r} is not stored: it was deleted, made with "
                "store false, or lost to a restart or to --max-stored-response-bytes. Send its "
                "items again."
            )
            code = "previous_response_not_found" if param == "previous_response_id" else None
            raise ApiError(400 if param else 404, message, param, code)
        self._responses.move_to_end(response_id)
        return self._responses[response_id]

    def outputs(self, item_ids: list[str]) -> dict[str, Json]:
        """Return output items by id. An item's id holds that of its response."""
        for item_id, count in Counter(item_ids).most_common(1):
            if count > 1:  # repeats could multiply a request's size
                message = f"The item {item_id[:100]!r} is referred to {count} times. Keep one."
                raise ApiError(400, message, "input")
        response_ids = {f"resp_{each.partition('_')[2][:_ID_CHARS]}" for each in item_ids}
        outputs = (json.loads(self.get(each, "input").history[-1]) for each in response_ids)
        items = {item["id"]: item for output in outputs for item in output}
        for missing in set(item_ids) - items.keys():
            raise ApiError(400, f"There is no stored item {missing[:100]!r}.", "input")
        return items

    def delete(self, response_id: str) -> None:
        self._size -= self.get(response_id).size
        del self._responses[response_id]


def encode(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")

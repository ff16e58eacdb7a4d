"""The LoRA adapters that an engine has, by the names and paths that callers know them by."""

import hashlib
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary, WeakValueDictionary

from msgspec import structs

from core.engine.adapter_commands import CompareWithBase, LoadAdapter, UnloadAdapter
from core.engine.commands import CallRanks
from core.errors import CoreError, EngineDeadError, InvalidRequestError, StartupError, printable
from core.frontend.input_processor import per_prompt
from core.frontend.request_state import RequestState
from core.loading.peft import AdapterError, StoredAdapter, StoredUpdate, list_names, read_adapter
from core.messages import Adapter
from core.settings import EngineSettings

log = logging.getLogger(__name__)

MAX_NAMED_ADAPTERS = 4096
MAX_NAME_LENGTH = 256
_COMMAND_BYTES = 64 << 20  # steps run between the commands that bring a large adapter


@dataclass(frozen=True)
class LoRARequest:
    """A LoRA adapter for a request to use, as in vLLM. It is loaded on first use."""

    lora_name: str
    lora_int_id: int = 1
    """A request with a new id reads the files again, even if its name and path are known."""
    lora_path: str | os.PathLike[str] = ""
    """A folder or a hub name. Leave it out for an adapter that was loaded under this name."""
    base_model_name: str | None = None
    """It has no effect."""
    load_inplace: bool = False
    """Read the files again, and replace the adapter of this name."""


LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None


@dataclass(eq=False)
class _Loaded:
    """An adapter that the ranks have. They keep it while a name or a request refers to this."""

    digest: str


class AdapterRegistry:
    """Loads adapters on the ranks, and marks requests with them. Any thread may call it.

    The ranks know an adapter by its content. A request therefore ends with the weights that it
    began with, and shares cached pages only with requests that have the same.
    """

    def __init__(self, settings: EngineSettings) -> None:
        """This reads --lora-modules, so that a bad file is refused before the model loads."""
        self._settings = settings
        self.named: Mapping[str, LoRARequest] = {}
        """The adapters that stay until they are removed. It is replaced, and never changed."""
        self._named: dict[str, tuple[LoRARequest, _Loaded]] = {}
        self._recent: dict[LoRARequest, _Loaded] = {}  # the least recently used first
        self._in_use = WeakKeyDictionary[RequestState, _Loaded]()
        self._alive = WeakValueDictionary[str, _Loaded]()
        self._kept: dict[str, list[str]] = {}  # by digest: its commands that a restart repeats
        self._lock = threading.RLock()  # held while loading, and so never for a named adapter
        self._at_start: dict[LoRARequest, StoredAdapter] = {}
        for module in settings.lora_modules:
            name, _, path = module.partition("=")
            with _refusing(request := LoRARequest(name, 1, path), StartupError):
                self._at_start[request] = self._read(request)

    def start(self, call: CallRanks, close: Callable[[], object]) -> None:
        """Load --lora-modules on the ranks of an engine that is ready, or else `close` it."""
        self._call = call
        try:
            for request in list(self._at_start):
                with _refusing(request, StartupError):
                    self._name(request, self._load(self._at_start.pop(request)))
        except BaseException:
            close()
            raise

    def add(self, request: LoRARequest) -> None:
        """Load an adapter that stays until it is removed. A failure changes nothing."""
        with self._changing(), _refusing(request):
            if request.lora_name in self._named and not request.load_inplace:
                raise AdapterError("That name is taken. Set load_inplace to replace its adapter.")
            if request.lora_name not in self._named and len(self._named) >= MAX_NAMED_ADAPTERS:
                raise AdapterError(f"{MAX_NAMED_ADAPTERS} adapters are loaded. Unload one first.")
            self._name(request, self._load(self._read(request)))

    def remove(self, name: str) -> bool:
        """Forget an adapter's name, and return whether it had one. Its requests run on."""
        with self._changing():
            if removed := name in self._named:
                self.named = {key: each for key, each in self.named.items() if key != name}
                del self._named[name]
                log.info("Unloaded the adapter %r.", name)
        return removed

    def apply(self, states: list[RequestState], lora_request: LoRARequests) -> list[RequestState]:
        """Give each prompt its adapter, whose digest joins the salt of its cached pages."""
        if lora_request is None:
            return states
        found: dict[LoRARequest, _Loaded] = {}
        each = per_prompt(lora_request, len(states), "lora_request")  # type: ignore[arg-type]
        for state, request in zip(states, each, strict=True):
            if request is None:
                continue
            if not isinstance(request, LoRARequest):
                message = f"lora_request should be a LoRARequest, not a {type(request).__name__}."
                raise InvalidRequestError(message, "lora_request")
            if request not in found:
                found[request] = self._find(request)
            self._in_use[state] = found[request]
            adapter = Adapter(request.lora_name, found[request].digest)
            # No text encodes to this first byte, so no cache_salt hashes to an adapter's salt.
            key = b"\xff" + adapter.digest.encode() + state.requests[0].salt
            salt = hashlib.sha256(key).digest()
            state.requests = [
                structs.replace(r, salt=salt, adapter=adapter) for r in state.requests
            ]
        return states

    def _find(self, request: LoRARequest) -> _Loaded:
        if named := self._named.get(request.lora_name):
            if request.load_inplace and request.lora_path:
                self.add(request)
                return self._find(LoRARequest(request.lora_name))
            if str(request.lora_path) in ("", str(named[0].lora_path)):
                return named[1]
        with _refusing(request):
            self._check(request)
        key = replace(request, load_inplace=False)
        with self._changing(), _refusing(request):
            if request.load_inplace or key not in self._recent:
                self._recent[key] = self._load(self._read(request))
            self._recent[key] = loaded = self._recent.pop(key)
            if len(self._recent) > (self._settings.max_cpu_loras or self._settings.max_loras):
                del self._recent[next(iter(self._recent))]
            return loaded

    def _name(self, request: LoRARequest, loaded: _Loaded) -> None:
        request = replace(request, load_inplace=False)
        self._named[request.lora_name] = request, loaded
        self.named = {**self.named, request.lora_name: request}
        log.info("Loaded the adapter %r from %r.", request.lora_name, str(request.lora_path))

    def _check(self, request: LoRARequest) -> None:
        name = request.lora_name
        if not self._settings.enable_lora:
            raise AdapterError("LoRA is off. Start with --enable-lora, or enable_lora=True.")
        usable = isinstance(name, str) and name.isprintable() and "," not in name
        if not (usable and 0 < len(name) <= MAX_NAME_LENGTH):  # the metric joins names by commas
            raise AdapterError(f"A name has 1 to {MAX_NAME_LENGTH} printable characters, no comma.")
        if not request.lora_path:
            raise AdapterError("No adapter is loaded under that name, and there is no lora_path.")

    def _read(self, request: LoRARequest) -> StoredAdapter:
        self._check(request)
        return read_adapter(str(request.lora_path), self._settings)

    def _load(self, stored: StoredAdapter) -> _Loaded:
        """Send an adapter to the ranks, unless they have it. Some rank must use each tensor."""
        for name, tensor in stored.others.items():
            if all(self._call(CompareWithBase(name, tensor), None, ())):
                raise AdapterError(
                    f"Its tensor {list_names([tensor.name])} is neither a LoRA factor nor a copy "
                    "of the base model's. Saved modules, biases and added tokens are not "
                    "supported. Merge the adapter into the model, and serve that."
                )
        if loaded := self._alive.get(digest := stored.digest):
            return loaded
        self._unload_unused()
        chunks, keys = list(_chunks(stored.updates)), self._kept.setdefault(digest, [])
        for number, chunk in enumerate(chunks, 1):
            keys.append(f"lora:{digest}:{number}")
            unused = self._call(LoadAdapter(digest, chunk, number == len(chunks)), keys[-1], ())
        if unmatched := set(unused[0]).intersection(*unused):
            raise AdapterError(
                f"These tensors match no layer of the model: {list_names(unmatched)}. "
                f"{self._advice()}"
            )
        loaded = self._alive[digest] = _Loaded(digest)
        return loaded

    def _advice(self) -> str:
        if self._settings.lora_target_modules:
            return "Add their modules to --lora-target-modules, or check the base model."
        if self._settings.enable_dp_attention:
            return "Check the base model. Under --enable-dp-attention, experts take no adapter."
        return "Check that it was trained on this base model, and only on its language model."

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            finally:
                self._unload_unused()

    def _unload_unused(self) -> None:
        for digest in [each for each in self._kept if each not in self._alive]:
            self._call(UnloadAdapter(digest), None, self._kept.pop(digest))


@contextmanager
def _refusing(request: LoRARequest, kind: type[CoreError] = InvalidRequestError) -> Iterator[None]:
    """Turn any refusal into one that names the adapter."""
    try:
        yield
    except EngineDeadError:
        raise
    except CoreError as error:
        name, path = (str(each)[:300] for each in (request.lora_name, request.lora_path))
        source = f" from {path!r}" if path else ""
        raise kind(printable(f"Cannot load the adapter {name!r}{source}. {error}")) from None


def _chunks(updates: list[StoredUpdate]) -> Iterator[list[StoredUpdate]]:
    chunk, size = list[StoredUpdate](), 0
    for update in updates:
        if size >= _COMMAND_BYTES:
            yield chunk
            chunk, size = [], 0
        chunk.append(update)
        size += len(update.a.data) + len(update.b.data)
    yield chunk

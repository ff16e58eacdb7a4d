class Command:
    def __init__(self, name: str, load: str, *, override: bool = False, help: str, settings: str = 'core.settings:Settings', also_takes: str | None = None, spans_ranks: bool = False) -> None: ...
    override: bool
    name: str
    load: str
    help: str
    settings: str
    also_takes: str | None
    spans_ranks: bool
class Finding:
    def __init__(self, topic: str, detail: str, level: Literal['ok', 'warning', 'fault'] = 'ok', fix: str = '') -> None: ...
    topic: str
    detail: str
    level: Literal['ok', 'warning', 'fault']
    fix: str
class Kernel:
    def __init__(self, op: str, provider: str, load: str, *, override: bool = False, platforms: tuple[str, ...], priority: int = 0, check: Callable[[Any, Platform], str | None] = ..., repack: str | None = None, capturable: bool = True) -> None: ...
    override: bool
    op: str
    provider: str
    load: str
    platforms: tuple[str, ...]
    priority: int
    check: Callable[[Any, Platform], str | None]
    repack: str | None
    capturable: bool
    name: str
class ModelEntry:
    def __init__(self, name: str, load: str, *, override: bool = False) -> None: ...
    override: bool
    name: str
    load: str
class NotApplicableError(Exception):
    ...
class OutputParserEntry:
    def __init__(self, kind: Literal['reasoning', 'tool_call'], syntax: str, load: str, *, override: bool = False, recognizes: Callable[[str, Mapping[str, Any]], bool] | None = None, priority: int = 0) -> None: ...
    override: bool
    kind: Literal['reasoning', 'tool_call']
    syntax: str
    load: str
    recognizes: Callable[[str, Mapping[str, Any]], bool] | None
    priority: int
    name: str
class PlatformEntry:
    def __init__(self, name: str, load: str, *, override: bool = False, probe: Callable[[], str], priority: int = 0, diagnose: Callable[[], Iterable[Finding]] | None = None, targets: tuple[str, ...] = (), devices: tuple[str, ...] = (), count: Callable[[], int] | None = None, visibility: tuple[str, ...] = ()) -> None: ...
    override: bool
    name: str
    load: str
    probe: Callable[[], str]
    priority: int
    diagnose: Callable[[], Iterable[Finding]] | None
    targets: tuple[str, ...]
    devices: tuple[str, ...]
    count: Callable[[], int] | None
    visibility: tuple[str, ...]
class QuantFormatEntry:
    def __init__(self, name: str, *, override: bool = False, reads: str | None = None, makes: str | None = None) -> None: ...
    override: bool
    name: str
    reads: str | None
    makes: str | None
class Registry:
    def __init__(self) -> None: ...
    platforms: Mapping[str, PlatformEntry]
    kernels: tuple[Kernel, ...]
    quant_formats: Mapping[str, QuantFormatEntry]
    models: Mapping[str, ModelEntry]
    output_parsers: tuple[OutputParserEntry, ...]
    commands: Mapping[str, Command]
    def load(self, path: str, settings: ModelSettings | None = None) -> Any: ...
    def faults(self) -> str: ...
class SettingsEntry:
    def __init__(self, load: str) -> None: ...
    load: str
    name: str
class TorchBuild:
    def __init__(self, version: str, toolkits: dict[str, str]) -> None: ...
    version: str
    toolkits: dict[str, str]
hookimpl: Any
def package_folder(name: str) -> Path | None: ...
def torch_build() -> TorchBuild | None: ...

class Command:
    def __init__(self, name: str, load: str, *, override: bool = False, help: str, settings: str = 'core.settings:Settings', also_takes: str | None = None, spans_ranks: bool = False) -> None: ...
    override: bool
    name: str
    load: str
    help: str
    settings: str
    also_takes: str | None
    spans_ranks: bool
class ConnectorEntry:
    def __init__(self, name: str, load: str, *, override: bool = False, enabled: Callable[[EngineSettings], bool]) -> None: ...
    override: bool
    name: str
    load: str
    enabled: Callable[[EngineSettings], bool]
class ContainerEntry:
    def __init__(self, name: str, load: str, *, override: bool = False, suffix: str, write_config: str, write_tokenizer: str, ignores: tuple[str, ...] = (), header_bytes: int = 0) -> None: ...
    override: bool
    name: str
    load: str
    suffix: str
    write_config: str
    write_tokenizer: str
    ignores: tuple[str, ...]
    header_bytes: int
class DrafterEntry:
    def __init__(self, name: str, load: str, *, override: bool = False, has_checkpoint: bool = False, load_model: str | None = None, read_config: str | None = None, recognizes: Callable[[Mapping[str, Any]], bool] | None = None) -> None: ...
    override: bool
    name: str
    load: str
    has_checkpoint: bool
    load_model: str | None
    read_config: str | None
    recognizes: Callable[[Mapping[str, Any]], bool] | None
class Finding:
    def __init__(self, topic: str, detail: str, level: Literal['ok', 'warning', 'fault'] = 'ok', fix: str = '') -> None: ...
    topic: str
    detail: str
    level: Literal['ok', 'warning', 'fault']
    fix: str
class ForeignFlag:
    def __init__(self, name: str, translate: Callable[[Any], Mapping[str, Any]], *, override: bool = False, takes: Literal['nothing', 'value', 'values', 'optional value'] = 'value', short: str | None = None, note: str = '', amends: bool = False) -> None: ...
    override: bool
    name: str
    translate: Callable[[Any], Mapping[str, Any]]
    takes: Literal['nothing', 'value', 'values', 'optional value']
    short: str | None
    note: str
    amends: bool
class InstallHint:
    def __init__(self, kind: Literal['model', 'quant_format', 'output_parser', 'container'], pattern: str, wheel: str, unsupported: str = '', *, override: bool = False) -> None: ...
    override: bool
    kind: Literal['model', 'quant_format', 'output_parser', 'container']
    pattern: str
    wheel: str
    unsupported: str
    name: str
class Kernel:
    def __init__(self, op: str, provider: str, load: str, *, override: bool = False, platforms: tuple[str, ...], priority: int = 0, check: Callable[[Any, Platform], str | None] = ..., repack: str | None = None, capturable: bool = True, supports: tuple[str, ...] = (), trial_sizes: tuple[int, ...] | Callable[[Any, Platform], Iterable[int]] | None = None) -> None: ...
    override: bool
    op: str
    provider: str
    load: str
    platforms: tuple[str, ...]
    priority: int
    check: Callable[[Any, Platform], str | None]
    repack: str | None
    capturable: bool
    supports: tuple[str, ...]
    trial_sizes: tuple[int, ...] | Callable[[Any, Platform], Iterable[int]] | None
    name: str
class LogitsProcessorEntry:
    def __init__(self, name: str, load: str, *, override: bool = False, arguments: str | None, order: int = 5, applies_filters: bool = False) -> None: ...
    override: bool
    name: str
    load: str
    arguments: str | None
    order: int
    applies_filters: bool
class ModelEntry:
    def __init__(self, name: str, load: str, *, override: bool = False, selftest: str | None = None, prompt_format: str | None = None, encoder: bool = False, reserved_positions: Callable[[Mapping[str, Any]], int] | None = None) -> None: ...
    override: bool
    name: str
    load: str
    selftest: str | None
    prompt_format: str | None
    encoder: bool
    reserved_positions: Callable[[Mapping[str, Any]], int] | None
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
    def __init__(self, name: str, *, override: bool = False, reads: str | None = None, makes: str | None = None, selftest: str | None = None, fit_priority: int | None = None, extends: str | None = None, config_file: str | None = None, aliases: tuple[str, ...] = ()) -> None: ...
    override: bool
    name: str
    reads: str | None
    makes: str | None
    selftest: str | None
    fit_priority: int | None
    extends: str | None
    config_file: str | None
    aliases: tuple[str, ...]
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
class VisionEntry:
    def __init__(self, name: str, *, override: bool = False, processor: str, tower: str) -> None: ...
    override: bool
    name: str
    processor: str
    tower: str
hookimpl: Any
def package_folder(name: str) -> Path | None: ...
def packing_features(*fields: str) -> tuple[str, ...]: ...
def torch_build() -> TorchBuild | None: ...

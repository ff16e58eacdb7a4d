DEFAULT_MODEL: Any
Count: Any
class EngineSettings(ModelSettings, Settings, BaseSettings):
    positional: str | None
    short_flags: dict[str, str]
    help_groups: dict[str, tuple[str, ...]]
    @classmethod
    def create(cls, origins: Mapping[str, str] = {}, /, **values: Any) -> Self: ...
ExpandedPath: Any
JsonObject: Any
Listed: Any
class ModelSettings(Settings, BaseSettings):
    positional: str | None
    short_flags: dict[str, str]
    help_groups: dict[str, tuple[str, ...]]
    @classmethod
    def create(cls, origins: Mapping[str, str] = {}, /, **values: Any) -> Self: ...
class PluginSettings(Settings, BaseSettings):
    positional: str | None
    short_flags: dict[str, str]
    help_groups: dict[str, tuple[str, ...]]
    @classmethod
    def create(cls, origins: Mapping[str, str] = {}, /, **values: Any) -> Self: ...
    @classmethod
    def of(cls, settings: ModelSettings) -> Self: ...
    def check_against(self, settings: ModelSettings) -> None: ...
class ReportSettings(Settings, BaseSettings):
    positional: str | None
    short_flags: dict[str, str]
    help_groups: dict[str, tuple[str, ...]]
    @classmethod
    def create(cls, origins: Mapping[str, str] = {}, /, **values: Any) -> Self: ...
    as_json: bool
class Settings(BaseSettings):
    positional: str | None
    short_flags: dict[str, str]
    help_groups: dict[str, tuple[str, ...]]
    @classmethod
    def create(cls, origins: Mapping[str, str] = {}, /, **values: Any) -> Self: ...
def explain(error: Any) -> str: ...
def flag(field: str) -> str: ...
def read_text(path: Path) -> str: ...

class Inspection:
    def __init__(self, folder: Path, format: WeightFormat, parts: dict[Part, Packing], config: dict[str, Any] = ..., module_folders: list[str] = ...) -> None: ...
    folder: Path
    format: WeightFormat
    parts: dict[Part, Packing]
    config: dict[str, Any]
    module_folders: list[str]
def inspect_model(model: ModelSettings, registry: Registry) -> Inspection: ...

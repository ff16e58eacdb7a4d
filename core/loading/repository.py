"""A model's files in transformers' format, in a folder or on the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

from core.errors import StartupError, summarize
from core.loading.hub import Snapshot
from core.settings.model import DOWNLOAD_TIMEOUT
from core.settings.text import expand

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
"""In transformers' order of preference. Each may instead be shards, listed in NAME.index.json."""
_TOKENIZER_FILES = (
    "tokenizer_config.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
"""A tokenizer loads without these, but then makes other prompts."""


class Repository:
    """A model's files. The small ones are in `folder` at once, and weights come on request."""

    container: str | None = None
    """The name of the plugin's container that holds the model, if it is in one."""

    def __init__(
        self,
        name: str,
        revision: str | None,
        download_dir: Path | None,
        timeout: float = DOWNLOAD_TIMEOUT,
    ) -> None:
        self.name = name
        self.snapshot: Snapshot | None = None
        path = expand(name)
        if path.is_dir():
            self.folder = path.absolute()
        elif path.is_file():
            raise StartupError(f"{name} is a file. Name the folder that holds config.json.")
        elif name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise StartupError(f"There is no folder {name!r}. Check the path.")
        else:
            self.snapshot = Snapshot(name, download_dir, timeout)
            self.snapshot.resolve(revision)
            self.folder = self.snapshot.folder

    @property
    def commit(self) -> str | None:
        """The hub commit that the files come from, or None for a local folder."""
        return self.snapshot.commit if self.snapshot else None

    def files(self, pattern: str = "*") -> set[str]:
        """The files that match a glob, downloaded or not, as paths within the repository."""
        stored = (str(path.relative_to(self.folder)) for path in self.folder.glob(pattern))
        listed = self.snapshot.listing if self.snapshot else ()
        depth = pattern.count("/")
        return {*stored, *(f for f in listed if f.count("/") == depth and Path(f).match(pattern))}

    def read_json(self, file: str) -> dict[str, Any] | None:
        document = self.read_document(file)
        if not isinstance(document, dict) and (self.folder / file).exists():
            raise StartupError(f"{self.folder / file} should hold a JSON object.")
        return document

    def read_document(self, file: str) -> Any:
        """The value in a JSON file, or None if there is no such file."""
        self._require(file)
        path = self.folder / file
        if not path.exists():
            return None
        try:
            return json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise StartupError(f"Cannot read {path}: {summarize(error)}") from None

    def tokenizer_folder(self) -> Path:
        """A folder with the tokenizer's files and the chat templates, if the model has them."""
        for pattern in _TOKENIZER_FILES:
            self._require(pattern)
        return self.folder

    def shards(self) -> list[Path]:
        """Where the weights are, or will be once they are downloaded."""
        files = self.files()
        if isinstance(named := self._config().get("transformers_weights"), str) and named in files:
            return self._indexed(named) if named.endswith(".json") else [self.folder / named]
        for name in _WEIGHTS:
            if name in files:
                return [self.folder / name]
            if f"{name}.index.json" in files:
                return self._indexed(f"{name}.index.json")
        loose = (f for f in files if f.endswith(".safetensors") and not f.startswith("adapter_"))
        return [self.folder / name for name in sorted(loose)]

    def weights(self) -> list[Path]:
        """As `shards`, but raises StartupError if there are none."""
        if shards := self.shards():
            return shards
        if self.snapshot and self.snapshot.unreachable:
            raise StartupError(
                f"The weights of {self.name} are not in the cache, and {self.snapshot.unreachable}"
            )
        raise StartupError(
            f"{self.name} has no .safetensors files and no pytorch_model.bin. Convert its weights "
            "with transformers' save_pretrained, or try --load-format dummy."
        )

    def download_weights(self) -> list[Path]:
        shards = self.weights()
        if self.snapshot:
            self.snapshot.fetch(shards)
        return shards

    def refuse_adapter(self) -> None:
        """transformers would apply a PEFT adapter that lies beside the weights."""
        if (adapter := self.read_json("adapter_config.json")) is None:
            return
        base = adapter.get("base_model_name_or_path")
        instead = f"name {base!r}" if base else "move adapter_config.json away"
        raise StartupError(
            f"{self.name} holds a PEFT adapter (adapter_config.json), and not a model. To serve "
            f"the base model, {instead}; then add --enable-lora --lora-modules NAME={self.name}. "
            "Or merge it with PEFT's merge_and_unload(), and serve the result."
        )

    def _config(self) -> dict[str, Any]:
        return self.read_json("config.json") or {}

    def _indexed(self, index: str) -> list[Path]:
        shards = (self.read_json(index) or {}).get("weight_map")
        if not isinstance(shards, dict):
            raise StartupError(f"{self.folder / index} has no weight_map. Fetch it again.")
        return [self.folder / name for name in sorted(set(map(str, shards.values())))]

    def _require(self, pattern: str) -> None:
        if self.snapshot:
            self.snapshot.require(pattern)

"""The frozen fixtures of each release, in tests/released. snapshot.py writes them."""

import hashlib
import json
import tomllib
from dataclasses import dataclass
from pathlib import Path

from core import SamplingParams
from tests.support.oracle import scored, tiny

FOLDER = Path(__file__).parents[1] / "released"
SERVER_FLAGS = ["--skip-tokenizer-init", "--max-num-seqs=2"]
BATCH = ["run-batch", "checkpoints/plain", "--skip-tokenizer-init", "-i", "batch/requests.jsonl"]
"""To be run in a release's folder: a result's id depends on how the model is named."""


@dataclass(frozen=True)
class Release:
    folder: Path

    def __str__(self):
        return self.folder.name

    def json(self, name):
        return json.loads((self.folder / name).read_text())

    def facts(self, name):
        return set((self.folder / "interface" / f"{name}.txt").read_text().splitlines())

    def stubs(self):
        return {file.stem: file.read_text() for file in (self.folder / "api").glob("*.pyi")}

    def checksums(self):
        """Of its files as they are now, in the format of sha256sum."""
        names = sorted(file.relative_to(self.folder) for file in self.folder.rglob("*"))
        return [
            f"{hashlib.sha256((self.folder / name).read_bytes()).hexdigest()}  {name}"
            for name in names
            if (self.folder / name).is_file() and not {"SHA256SUMS", "__pycache__"} & {*name.parts}
        ]

    def install_plugins(self, site):
        """Registers its plugins in `site`, as an editable install would. Returns the folders that
        must be on the path."""
        projects = sorted((self.folder / "plugins").iterdir())
        for folder in projects:
            project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
            ((name, module),) = project["entry-points"]["core.plugins"].items()
            (info := site / f"{name}-{project['version']}.dist-info").mkdir(parents=True)
            (info / "entry_points.txt").write_text(f"[core.plugins]\n{name} = {module}\n")
            (info / "METADATA").write_text(
                f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n"
            )
        return [site, *projects]

    def offloading(self, folder, prompt, **settings):
        """Its plain checkpoint's output for a prompt, with this folder as the disk tier."""
        settings |= {"kv_offloading_dir": folder, "dtype": "float32"}
        with tiny(self.folder / "checkpoints/plain", **settings) as llm:
            return llm.generate(prompt, SamplingParams(temperature=0, max_tokens=6))[0]

    def answer(self, case):
        """A case's greedy tokens, and the logprobs of its prompt and of those tokens."""
        params = SamplingParams(
            temperature=0, max_tokens=6, ignore_eos=True, logprobs=0, prompt_logprobs=0
        )
        with tiny(self.folder / "checkpoints" / case["checkpoint"], **case["settings"]) as llm:
            (output,) = llm.generate(case["prompt"], params)
        return {"tokens": output.outputs[0].token_ids, "logprobs": scored(output).tolist()}


def releases():
    """Oldest first."""
    found = (Release(each.parent) for each in FOLDER.glob("*/SHA256SUMS"))
    return sorted(found, key=lambda release: [*map(int, str(release).split("."))])

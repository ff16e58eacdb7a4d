"""The manual against the code. Run this module to rewrite the generated tables."""

import re
from pathlib import Path

import pytest

from core import SamplingParams
from core.settings import EngineSettings
from core.settings.base import flag
from core_api.migration import ATOM, VLLM
from core_api.settings import ServeSettings
from tests.support.migration_page import verdict_tables

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def table(fields, spell):
    rows = ["| Name | Default | Meaning |", "|---|---|---|"]
    for name, field in fields.items():
        unset = field.default_factory or field.default in (None, {}, [], ())
        default = "" if unset else f"`{field.default}`"
        meaning = " ".join(field.description.split()).replace("|", r"\|")  # a bare one ends a cell
        rows.append(f"| `{spell(name)}` | {default} | {meaning} |")
    return "\n".join(rows)


def regenerated(text):
    engine = EngineSettings.model_fields
    tables = {
        "sampling": table(SamplingParams.model_fields, str),
        "vllm": verdict_tables(VLLM),
        "atom": verdict_tables(ATOM),
        "engine": table(engine, flag),
        "serve": table(
            {k: v for k, v in ServeSettings.model_fields.items() if k not in engine}, flag
        ),
    }
    pattern = r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda m: f"{m[1]}{tables[m[2]]}\n{m[3]}", text, flags=re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_tables_are_current_and_links_lead_to_what_they_name(page):
    text = page.read_text()
    assert text == regenerated(text), "run `python -m tests.test_docs`"
    for label, target in re.findall(r"\[([^\]]+)\]\(([^)#:]+)[^):]*\)", text):
        source = (page.parent / target).read_text(errors="replace")  # it may be a picture
        if target.endswith(".py") and label.startswith("`"):
            for name in label.strip("`").split("."):
                assert re.search(rf"(def|class) {name}\b", source), f"{name} is not in {target}"


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(regenerated(page.read_text()))

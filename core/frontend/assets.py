"""Loads everything that the front end needs from a model's files."""

import logging
import time
from dataclasses import dataclass
from typing import Any, Self

from pydantic import ValidationError

from core.errors import StartupError
from core.frontend.chat import ChatTemplate, read_template
from core.frontend.params import SamplingParams
from core.frontend.tokenizer import Tokenizer, has_tokenizer
from core.frontend.tools import lists_tools
from core.loading.repository import Repository
from core.loading.source import ModelSource, describe_model, open_repository, with_weights
from core.parsers import JSON_CALLS, ReasoningSyntax, ToolSyntax, choose_syntaxes
from core.plugins import Registry
from core.settings import EngineSettings, explain

log = logging.getLogger(__name__)

_NEUTRAL_SAMPLING = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}


@dataclass(frozen=True)
class Assets:
    """A model's config, tokenizer, chat template, sampling defaults and output syntaxes."""

    source: ModelSource
    tokenizer: Tokenizer | None
    chat_template: ChatTemplate | None
    defaults: dict[str, Any]
    """The values of the sampling parameters that a request leaves as None."""
    eos_ids: frozenset[int]
    reasoning_syntax: ReasoningSyntax | None
    tool_syntax: ToolSyntax | None

    @classmethod
    def load(cls, settings: EngineSettings, registry: Registry) -> Self:
        started_at = time.monotonic()
        repository = open_repository(settings, registry)
        source = describe_model(repository, settings, registry)
        tokenizer = _load_tokenizer(repository, settings)
        template, reasoning_syntax, tool_syntax = None, None, None
        if tokenizer:
            override = _template_override(repository, settings, tokenizer)
            text = str(override or tokenizer.pretrained.chat_template or "")
            names = (settings.reasoning_parser, settings.tool_call_parser)
            reasoning_syntax, tool_syntax = choose_syntaxes(registry, *names, text, source.config)
            if not tool_syntax and settings.tool_call_parser == "auto" and not lists_tools(text):
                tool_syntax = JSON_CALLS  # ToolFormatter describes this syntax in the prompt
            if reasoning_syntax:
                tokenizer.show(
                    (reasoning_syntax.start, reasoning_syntax.end, reasoning_syntax.skip)
                )
            if tool_syntax:
                tokenizer.show(tool_syntax.markers)
            template = ChatTemplate(tokenizer, override, tool_syntax)
        generation_config = repository.read_json("generation_config.json") or {}
        defaults = _sampling_defaults(
            generation_config if settings.generation_config == "auto" else {}
        )
        eos_ids = _eos_ids(generation_config, source.config, tokenizer)

        log.info("Config and tokenizer: %.1f s", time.monotonic() - started_at)
        if settings.load_format != "dummy":
            source = with_weights(source, repository)
        return cls(source, tokenizer, template, defaults, eos_ids, reasoning_syntax, tool_syntax)


def _load_tokenizer(repository: Repository, settings: EngineSettings) -> Tokenizer | None:
    if settings.skip_tokenizer_init:
        return None
    if settings.tokenizer and settings.tokenizer != settings.model:
        place = (settings.download_dir, settings.download_timeout)
        repository = Repository(settings.tokenizer, None, *place)
    if has_tokenizer(folder := repository.tokenizer_folder()):
        return Tokenizer(folder)
    if settings.load_format == "dummy" and not settings.tokenizer:
        log.warning("%s has no tokenizer, so prompts must be token ids.", repository.name)
        return None
    raise StartupError(
        f"{repository.name} has no tokenizer files. Name a tokenizer with --tokenizer, or work in "
        "token ids alone with --skip-tokenizer-init."
    )


def _template_override(
    repository: Repository, settings: EngineSettings, tokenizer: Tokenizer
) -> str | None:
    """Return the chat template to use in place of the tokenizer's, if there is one."""
    if settings.chat_template:
        return read_template(settings.chat_template)
    if tokenizer.pretrained.chat_template:
        return None
    # Some multimodal checkpoints keep their template only in this file of the processor's.
    return (repository.read_json("chat_template.json") or {}).get("chat_template")


def _eos_ids(
    generation_config: dict[str, Any], config: dict[str, Any], tokenizer: Tokenizer | None
) -> frozenset[int]:
    """Return every end-of-text id that is stated anywhere: often one file has the end of a turn,
    and another the end of a document."""
    stated = [generation_config.get("eos_token_id"), config.get("eos_token_id")]
    stated.append(tokenizer and tokenizer.pretrained.eos_token_id)
    listed = (token for each in stated for token in (each if isinstance(each, list) else [each]))
    ids = [token for token in listed if token is not None]
    if not all(isinstance(token, int) for token in ids):
        raise StartupError(
            f"eos_token_id in generation_config.json should be ids, not {stated[0]!r}."
        )
    return frozenset(token for token in ids if 0 <= token < config["vocab_size"])


def _sampling_defaults(generation_config: dict[str, Any]) -> dict[str, Any]:
    given: dict[str, Any] = {name: generation_config.get(name) for name in _NEUTRAL_SAMPLING}
    try:
        params = SamplingParams(**given, max_tokens=generation_config.get("max_new_tokens"))
    except ValidationError as failure:
        error = failure.errors()[0]
        raise StartupError(f"generation_config.json: {error['loc'][0]} {explain(error)}.") from None
    chosen = params.model_dump(include={*_NEUTRAL_SAMPLING, "max_tokens"}, exclude_none=True)
    if chosen:
        log.info("Sampling defaults from generation_config.json: %s", chosen)
    return _NEUTRAL_SAMPLING | chosen

"""Loads everything that the front end needs from a model's files."""

import logging
import time
from dataclasses import dataclass
from typing import Any, Self

from pydantic import ValidationError

from core.errors import StartupError
from core.frontend.chat import ChatTemplate, read_template
from core.frontend.images.loader import ImageLoader
from core.frontend.logits_processors import ProcessorChain
from core.frontend.params import SamplingParams
from core.frontend.tokenizer import Tokenizer, has_tokenizer
from core.loading.drafter import with_drafter
from core.loading.refusal import Obstacles
from core.loading.repository import Repository
from core.loading.source import (
    ModelSource,
    describe_model,
    open_repository,
    with_vision,
    with_weights,
)
from core.loading.vision import make_processor
from core.parsers import ReasoningSyntax, ToolSyntax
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
    logits_processors: ProcessorChain
    images: ImageLoader

    @classmethod
    def load(cls, settings: EngineSettings, registry: Registry) -> Self:
        started_at = time.monotonic()
        repository = open_repository(settings, registry)
        obstacles = Obstacles(repository.name)
        tokenizer = obstacles.check(_load_tokenizer, repository, settings)
        if settings.load_format != "dummy":
            obstacles.check(repository.weights)
        source = describe_model(repository, settings, registry, obstacles)
        source = with_vision(source, repository, settings, registry)
        images = ImageLoader(source, make_processor(source, registry), settings)
        source = with_drafter(source, repository, settings, registry)
        template, reasoning_syntax, tool_syntax = None, None, None
        if tokenizer:
            override = _template_override(repository, settings, tokenizer)
            entry = registry.models.get(source.architecture)
            path = entry.prompt_format if entry else None
            prompt_format = registry.load(path) if path else None
            template = ChatTemplate(
                tokenizer, override, prompt_format, settings, registry, source.config, images
            )
            reasoning_syntax, tool_syntax = template.reasoning_syntax, template.tool_syntax
        generation_config = repository.read_json("generation_config.json") or {}
        stated = generation_config if settings.generation_config == "auto" else {}
        defaults = _sampling_defaults(stated, settings.override_generation_config)
        eos_ids = _eos_ids(generation_config, source.config, tokenizer)
        if tokenizer and tool_syntax:
            added = tokenizer.added_tokens
            eos_ids |= {added[token] for token in tool_syntax.stop_tokens if token in added}

        log.info("Config and tokenizer: %.1f s", time.monotonic() - started_at)
        if settings.load_format != "dummy":
            source = with_weights(source, repository)
        syntaxes, processors = (reasoning_syntax, tool_syntax), ProcessorChain(registry)
        return cls(source, tokenizer, template, defaults, eos_ids, *syntaxes, processors, images)


def _load_tokenizer(repository: Repository, settings: EngineSettings) -> Tokenizer | None:
    if settings.skip_tokenizer_init:
        return None
    if settings.tokenizer not in (None, settings.model) or settings.tokenizer_revision:
        place = (settings.tokenizer_revision, settings.download_dir, settings.download_timeout)
        repository = Repository(settings.tokenizer or repository.name, *place)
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


def _sampling_defaults(stated: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    known = (*_NEUTRAL_SAMPLING, "max_new_tokens")
    if unknown := [name for name in overrides if name not in known]:
        raise StartupError(
            f"--override-generation-config takes {', '.join(known)}, and not {unknown[0]!r}."
        )
    generation_config = stated | overrides
    origin = "generation_config.json" + " and --override-generation-config" * bool(overrides)
    given: dict[str, Any] = {name: generation_config.get(name) for name in _NEUTRAL_SAMPLING}
    try:
        params = SamplingParams(**given, max_tokens=generation_config.get("max_new_tokens"))
    except ValidationError as failure:
        error = failure.errors()[0]
        raise StartupError(f"{origin}: {error['loc'][0]} {explain(error)}.") from None
    chosen = params.model_dump(include={*_NEUTRAL_SAMPLING, "max_tokens"}, exclude_none=True)
    if chosen:
        log.info("Sampling defaults from %s: %s", origin, chosen)
    return _NEUTRAL_SAMPLING | chosen

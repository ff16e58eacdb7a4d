"""The path from a request's messages to its prompt."""

import inspect
import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from core.errors import InvalidRequestError, StartupError, printable, summarize
from core.frontend.chat.effort import EffortScale
from core.frontend.chat.history import Fitted, HistoryFitter
from core.frontend.chat.images import ImageWriter, take_images
from core.frontend.chat.messages import Message, Turn, to_turn
from core.frontend.chat.probes import TOOL, Prober, conversation
from core.frontend.chat.renderers import Renderer, jinja_renderer
from core.frontend.control_tokens import ChatPrompt, Escaper, without_marks
from core.frontend.images.loader import ImageLoader
from core.frontend.tokenizer import Tokenizer
from core.frontend.tools import Tool
from core.parsers import JSON_CALLS, ReasoningSyntax, ToolSyntax, choose_syntaxes
from core.plugins import Registry
from core.settings import EngineSettings

log = logging.getLogger(__name__)

_KNOWN_ROLES = {"system", "developer", "user", "assistant", "tool"}
_CONTINUE = "Continue0from0here "  # templates that trim the content also remove the space
_USUAL_REASONING = ReasoningSyntax("<think>", "</think>")
_TAIL_CHARS = 400


class ChatTemplate:
    """A model's way of writing conversations, and the syntaxes of its reasoning and tool calls.

    The text comes from `override`, or the tokenizer's template, or else `prompt_format`. Rendering
    keeps two rules: any answer of the model's can be sent back, and no text is dropped silently.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        override: str | None,
        prompt_format: Renderer | None,
        settings: EngineSettings,
        registry: Registry,
        config: Mapping[str, Any],
        images: ImageLoader | None = None,
    ) -> None:
        pretrained = tokenizer.pretrained
        self.text = str(override or pretrained.chat_template or "")
        self._renderer = jinja_renderer(pretrained, override) if self.text else prompt_format
        parameters = inspect.signature(pretrained.apply_chat_template).parameters
        self._reserved = {*parameters, "self", "messages", "conversations"} - {
            "documents",
            "kwargs",
        }
        self._special_tokens = pretrained.special_tokens_map
        self._defaults = settings.default_chat_template_kwargs
        for name in self._reserved & self._defaults.keys():
            raise StartupError(f"--default-chat-template-kwargs may not set {name!r}.")

        # A prompt format has no source to read, so a sample of its prompts stands in for it.
        source = self.text or self._sample()
        names = (settings.reasoning_parser, settings.tool_call_parser)
        self.reasoning_syntax, self.tool_syntax = choose_syntaxes(registry, *names, source, config)
        self._effort = EffortScale(lambda variables: self._probe("u", variables), self.text)
        self._plain, self._with_tools = (self._learn(tokenizer, tools) for tools in ([], [TOOL]))
        if names[1] == "auto" and self._with_tools.traits.tools == "text":
            self.tool_syntax = self.tool_syntax or JSON_CALLS  # the syntax that Core describes
        self._reported_tools = False

        markers = [*_markers(self.reasoning_syntax), *_markers(self.tool_syntax)]
        tokenizer.show(markers)
        turns = self._probe("u a u", {})
        self._images, self._image_writer = images, None
        if images and images.processor:
            self._image_writer = ImageWriter(
                images.processor, tokenizer, partial(self._render, variables={})
            )
        image_markers = self._image_writer.markers if self._image_writer else ()
        tokenizer.find_control_tokens("\0".join([source, turns, *markers, *image_markers]))
        # The model's own markers stay tokens in its own text, unless they also delimit turns.
        self._call_markers = [each for each in _markers(self.tool_syntax) if each not in turns]
        thinking = self.reasoning_syntax or _USUAL_REASONING
        # Instructions often show the model those markers. Headers, though, delimit messages.
        shown = () if thinking.headers else thinking.markers
        self._instruction_markers = [*self._call_markers, *shown]
        self._trusted = settings.allow_control_tokens
        self._escaper = Escaper({*tokenizer.control_tokens, thinking.start, thinking.end})

    def render(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool,
        continue_final_message: bool,
        variables: Mapping[str, Any],
        tools: Sequence[Tool] | None,
    ) -> ChatPrompt:
        self._check(messages, variables)
        messages, sources = take_images(messages) if self._images else (messages, [])
        turns, tools = [*map(to_turn, messages)], [*map(_as_schema, tools or ())]
        images = self._images.load(sources, "messages") if self._images and sources else []
        writer = self._image_writer if images else None
        if not self._trusted:
            turns, tools, variables = self._escape(turns, tools, variables, continue_final_message)
        if continue_final_message:
            if "tool_calls" in turns[-1]:
                raise InvalidRequestError("A message with calls cannot be continued.", "messages")
            turns[-1]["content"] += _CONTINUE
        generating = add_generation_prompt and not continue_final_message
        merged = self._variables(variables)
        flagged = merged | {"add_generation_prompt": generating}
        text = self._fit_and_render(turns, tools, flagged, writer)
        if continue_final_message:
            text = _cut_at_continuation(text)
        elif generating and self._turns_reasoning_off(variables, merged):
            text += self._closing_of_reasoning(text)
        if writer:
            text, images = writer.expand(text, images)
        prompt = ChatPrompt(text) if self._trusted else without_marks(text)
        prompt.reasoning, prompt.images = self.reasoning_syntax, images
        return prompt

    def _check(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> None:
        if not self._renderer:
            raise InvalidRequestError(
                "This model has no chat template. Send a plain prompt, or start with "
                "--chat-template FILE.",
                "messages",
            )
        if not messages:
            raise InvalidRequestError("messages is empty. Send at least one.", "messages")
        for name in self._reserved & variables.keys():
            message = f"chat_template_kwargs may not set {name!r}."
            raise InvalidRequestError(message, "chat_template_kwargs")

    def _escape(
        self, turns: list[Turn], tools: list[Tool], variables: Mapping[str, Any], has_prefill: bool
    ) -> tuple[list[Turn], list[Tool], Mapping[str, Any]]:
        """Mark the control tokens in everything that the client sent."""
        escape_keys = self._escaper.escape_keys
        escaped, tools, given = self._escaper.escape([turns, tools, variables])
        for call in (call for turn in escaped for call in turn.get("tool_calls", ())):
            call["arguments"] = escape_keys(call["arguments"])
        given["documents"] = escape_keys(given.get("documents"))
        restored = [
            self._restore_markers(turn, each, has_prefill and turn is turns[-1])
            for turn, each in zip(turns, escaped, strict=True)
        ]
        return restored, escape_keys(tools), given

    def _restore_markers(self, turn: Turn, escaped: Turn, is_prefill: bool) -> Turn:
        """Let the markers that belong in this turn's content be control tokens again."""
        restore, syntax = self._escaper.restore, self.reasoning_syntax
        if turn["role"] in ("system", "developer"):
            return escaped | {"content": restore(escaped["content"], self._instruction_markers)}
        if turn["role"] != "assistant":
            return escaped
        content = restore(escaped["content"], self._call_markers)
        if is_prefill or not syntax:
            content = restore(content, _markers(syntax or _USUAL_REASONING))
        elif turn["content"].lstrip().startswith(syntax.start) and syntax.end in turn["content"]:
            content = restore(content, (syntax.start, syntax.end), count=1)  # inline reasoning
        return escaped | {"content": content}

    def _variables(self, given: Mapping[str, Any]) -> dict[str, Any]:
        defaults = self._effort.expand(self._defaults)
        if "reasoning_effort" in given:
            defaults.pop("reasoning_effort", None)
        return defaults | self._effort.expand(given)

    def _turns_reasoning_off(self, given: Mapping[str, Any], merged: Mapping[str, Any]) -> bool:
        effort = given.get("reasoning_effort", self._defaults.get("reasoning_effort"))
        return effort == "none" and not (merged["enable_thinking"] or merged["thinking"])

    def _closing_of_reasoning(self, text: str) -> str:
        """A template with no switch opens the reasoning regardless, so it is closed here."""
        syntax = self.reasoning_syntax
        return f"{syntax.end}\n\n" if syntax and syntax.phase(text[-_TAIL_CHARS:]) == "open" else ""

    def _fit_and_render(
        self,
        turns: list[Turn],
        tools: Sequence[Tool],
        variables: dict[str, Any],
        writer: ImageWriter | None,
    ) -> str:
        documents = _as_documents(variables.pop("documents", None))
        failures = []
        # A template may fail on a valid schema. Then Core describes the tools itself.
        for fitter in (self._with_tools, self._plain) if tools else (self._plain,):
            fitted = fitter.fit(turns, tools, documents)
            try:
                render = partial(self._render, variables=variables)
                text = writer.render(fitted, render) if writer else render(fitted)
            except Exception as error:  # a template may raise anything about what it is given
                failures.append(without_marks(summarize(error)))
                continue
            if failures and not self._reported_tools:
                self._reported_tools = True
                cause = printable(failures[0][:300])
                log.warning("The chat template failed on tools, so Core describes them: %s", cause)
            for turn in turns:
                if turn["role"] not in _KNOWN_ROLES and turn["content"].strip() not in text:
                    problem = f"The chat template does not show the role {turn['role'][:100]!r}."
                    raise InvalidRequestError(str(without_marks(problem)), "messages")
            return text
        raise InvalidRequestError(
            f"The chat template refused the messages: {failures[0]}", "messages"
        )

    def _render(self, fitted: Fitted, variables: Mapping[str, Any]) -> str:
        assert self._renderer
        documents = {"documents": fitted.documents} if fitted.documents else {}
        variables = {
            "add_generation_prompt": True,
            **self._special_tokens,
            **variables,
            **documents,
        }
        return self._renderer(fitted.messages, fitted.tools, **variables)

    def _learn(self, tokenizer: Tokenizer, tools: list[Tool]) -> HistoryFitter:
        variables, syntax = self._variables({}), self.tool_syntax or JSON_CALLS
        variables.pop("documents", None)
        prober = Prober(lambda f: self._render(f, variables), syntax, tokenizer.added_tokens, tools)
        fitter = prober.learn(names_developer=any(f"{q}developer{q}" in self.text for q in "'\""))
        log.debug("The chat template %s tools: %s", "with" if tools else "without", fitter.traits)
        return fitter

    def _probe(self, script: str, variables: Mapping[str, Any], tools: Any = None) -> str:
        try:
            return self._render(Fitted(conversation(script), tools, None), variables)
        except Exception:
            return ""

    def _sample(self) -> str:
        return "".join(
            self._probe("u a u", {"thinking": on, "enable_thinking": on}, [TOOL])
            for on in (True, False)
        )


def _markers(syntax: ReasoningSyntax | ToolSyntax | None) -> tuple[str, ...]:
    return syntax.markers if syntax else ()


def _as_schema(tool: Any) -> Tool:
    """Offline, transformers lets a tool be a function with type hints and a docstring."""
    from transformers.utils import get_json_schema

    if not (callable(tool) or isinstance(tool, Mapping)):
        raise InvalidRequestError("Each of tools should be a JSON schema of a function.", "tools")
    return get_json_schema(tool) if callable(tool) else tool


def _as_documents(documents: Any) -> list[dict[str, Any]]:
    documents = documents or []
    if not isinstance(documents, list) or not all(isinstance(d, Mapping) for d in documents):
        problem = 'documents should be a list of objects, each with a "title" and a "text".'
        raise InvalidRequestError(problem, "documents")
    return [{**document} for document in documents]


def _cut_at_continuation(text: str) -> str:
    before, found, after = text.rpartition(_CONTINUE.strip())
    if not found:
        problem = "The chat template does not show the last message, so it cannot be continued."
        raise InvalidRequestError(problem, "continue_final_message")
    return before if after.startswith(" ") else before.rstrip()

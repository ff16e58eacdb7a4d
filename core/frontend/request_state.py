"""What the front end keeps for one prompt while the engine generates for it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from core.frontend.control_tokens import ChatPrompt
from core.frontend.detokenizer import Detokenizer
from core.frontend.kv_transfer import write_params
from core.frontend.outputs import CompletionOutput, Logprob, Logprobs, RequestOutput
from core.frontend.params import SamplingParams
from core.frontend.stops import AnswerStopScanner, Stops, StopScanner
from core.frontend.tokenizer import Tokenizer
from core.messages import EngineOutput, EngineRequest, FinishReason, TokenLogprobs


def _logprobs(token: int, scores: TokenLogprobs, tokenizer: Tokenizer | None) -> Logprobs:
    """Convert the engine's logprobs for one position to the public form."""

    def entry(token: int, logprob: float, rank: int) -> Logprob:
        return Logprob(logprob, rank, tokenizer.token_text(token) if tokenizer else "")

    position = {token: entry(token, scores.logprob, scores.rank)}
    for index, other in enumerate(scores.top_ids):
        position[other] = entry(other, scores.top_logprobs[index], index + 1)
    return position


def _scanner_factory(
    text: str | None, prompt: list[int], params: SamplingParams, tokenizer: Tokenizer | None
) -> Callable[[], StopScanner]:
    stops, include = Stops(params.stop), params.include_stop_str_in_output
    syntax = text.reasoning if isinstance(text, ChatPrompt) else None
    if (
        stops
        and syntax
        and tokenizer
        and (phase := syntax.phase(tokenizer.tail(prompt))) != "closed"
    ):
        return partial(AnswerStopScanner, stops, include, syntax, phase == "open")
    return partial(StopScanner, stops, include)


class _ChoiceState:
    """One of a prompt's `n` choices: its detokenizer, stop check and undelivered output."""

    def __init__(
        self,
        index: int,
        prompt: list[int],
        params: SamplingParams,
        scanner: StopScanner,
        tokenizer: Tokenizer | None,
    ) -> None:
        self._index, self._params, self._tokenizer = index, params, tokenizer
        decoder = tokenizer if params.detokenize else None
        self._detokenizer = decoder and Detokenizer(decoder, prompt, params.skip_special_tokens)
        self._scanner = scanner
        self._num_generated = 0
        self._cumulative_logprob = 0.0
        self._stop_reason: str | int | None = None
        self.finish_reason: FinishReason | None = None
        # The output since the last `take`:
        self._text: list[str] = []
        self._tokens: list[int] = []
        self._logprobs: list[Logprobs] = []

    def apply(self, output: EngineOutput) -> None:
        for i, token in enumerate(output.tokens):
            self._tokens.append(token)
            self._num_generated += 1
            if output.logprobs:
                self._logprobs.append(_logprobs(token, output.logprobs[i], self._tokenizer))
                self._cumulative_logprob += output.logprobs[i].logprob
            if output.finish_reason == "stop" and i == len(output.tokens) - 1:
                self._stop_reason = token if token in self._params.stop_token_ids else None
                if not self._params.include_stop_str_in_output:
                    break
            if self._detokenizer and self._append_text(self._detokenizer.push(token)):
                return
        if output.finish_reason:
            self.finish_reason = output.finish_reason
            self._stop_reason = output.grammar_error or self._stop_reason
            if self._detokenizer and not self._append_text(self._detokenizer.flush()):
                self._text.append(self._scanner.flush())

    def _append_text(self, text: str) -> bool:
        """Return whether a stop string ended the choice."""
        visible, stop = self._scanner.push(text, self._num_generated > self._params.min_tokens)
        self._text.append(visible)
        if stop:
            self.finish_reason, self._stop_reason = "stop", stop
        return bool(stop)

    def take(self) -> CompletionOutput:
        # This runs for each streamed token. Positional arguments take half the time of keywords.
        text, tokens, logprobs, cumulative = "".join(self._text), self._tokens, None, None
        self._text, self._tokens = [], []
        if self._params.logprobs is not None:
            logprobs, cumulative, self._logprobs = self._logprobs, self._cumulative_logprob, []
        return CompletionOutput(
            self._index, text, tokens, logprobs, cumulative, self.finish_reason, self._stop_reason
        )


class RequestState:
    """Accumulates the engine's outputs for one prompt, until `take` returns them.

    Each of the prompt's `n` choices is a separate request to the engine.
    """

    def __init__(
        self,
        index: int,
        text: str | None,
        requests: list[EngineRequest],
        params: SamplingParams,
        tokenizer: Tokenizer | None,
    ) -> None:
        self.requests, self._id = requests, str(requests[0].id)
        self._index, self._text, self._tokenizer = index, text and str(text), tokenizer
        self._prompt = prompt = requests[0].prompt
        scanner = _scanner_factory(text, prompt, params, tokenizer)
        self._choices = {
            r.id: _ChoiceState(i, prompt, params, scanner(), tokenizer)
            for i, r in enumerate(requests)
        }
        self._prompt_logprobs: list[Logprobs | None] | None = (
            None if params.prompt_logprobs is None else [None]
        )
        self._cached_tokens = self._drafted = self._accepted = 0
        self._changed: set[int] = set()  # the choices with new output, by request id
        self._failed = self._finished = False
        self.pooled = b""
        """From a pooling model, once the prompt has finished: its vector."""
        self._kv_transfer_params: dict[str, Any] | None = None

    @property
    def has_output(self) -> bool:
        """Whether `take` has something to return. Every output carries the prompt's logprobs, so
        none is ready before they are complete."""
        scores = self._prompt_logprobs
        complete = scores is None or len(scores) == len(self._prompt) or self._failed
        return bool(self._changed) and complete

    def apply(self, output: EngineOutput) -> FinishReason | None:
        """Add an output of an unfinished choice. Returns its finish reason, if it ends here."""
        if output.id == self.requests[0].id and output.finish_reason != "abort":
            self._cached_tokens, self.pooled = output.cached_tokens, output.pooled
            if output.kv_lease:
                self._kv_transfer_params = write_params(output.kv_lease)
        self._failed |= output.finish_reason in ("error", "abort")
        self._drafted += output.drafted
        self._accepted += output.accepted
        if output.prompt_logprobs and (prompt_logprobs := self._prompt_logprobs):
            for scores in output.prompt_logprobs:
                prompt_logprobs.append(
                    _logprobs(self._prompt[len(prompt_logprobs)], scores, self._tokenizer)
                )
        if not (output.tokens or output.finish_reason):
            return None
        choice = self._choices[output.id]
        choice.apply(output)
        self._changed.add(output.id)
        if choice.finish_reason:
            self._finished = all(each.finish_reason for each in self._choices.values())
        return choice.finish_reason

    def take(self) -> RequestOutput:
        """Return everything that is new since the last call."""
        outputs = [self._choices[request_id].take() for request_id in sorted(self._changed)]
        self._changed.clear()
        return RequestOutput(
            self._id,
            self._index,
            self._text,
            self._prompt,
            self._prompt_logprobs,
            outputs,
            self._cached_tokens,
            self._drafted,
            self._accepted,
            self._finished,
            self._kv_transfer_params,
        )

"""Gathers the engine's updates for one prompt into outputs."""

from core.frontend.detokenizer import Detokenizer
from core.frontend.outputs import CompletionOutput, Logprob, Logprobs, RequestOutput
from core.frontend.params import SamplingParams
from core.frontend.stops import Stops, StopScanner
from core.frontend.tokenizer import Tokenizer
from core.messages import EngineOutput, EngineRequest, FinishReason, TokenLogprobs


def _logprobs(token: int, scores: TokenLogprobs, tokenizer: Tokenizer | None) -> Logprobs:
    def entry(token: int, logprob: float, rank: int) -> Logprob:
        return Logprob(logprob, rank, tokenizer.token_text(token) if tokenizer else "")

    position = {token: entry(token, scores.logprob, scores.rank)}
    for index, other in enumerate(scores.top_ids):
        position[other] = entry(other, scores.top_logprobs[index], index + 1)
    return position


class _Choice:
    def __init__(
        self,
        index: int,
        prompt: list[int],
        params: SamplingParams,
        stops: Stops,
        tokenizer: Tokenizer | None,
    ) -> None:
        self._index, self._params, self._tokenizer = index, params, tokenizer
        self._detokenizer = tokenizer and Detokenizer(tokenizer, prompt, params.skip_special_tokens)
        self._scanner = StopScanner(stops, params.include_stop_str_in_output)
        self._generated = 0
        self._cumulative = 0.0
        self._stop_reason: str | int | None = None
        self.finish_reason: FinishReason | None = None
        # Since the last `take`:
        self._text: list[str] = []
        self._tokens: list[int] = []
        self._logprobs: list[Logprobs] = []

    def apply(self, update: EngineOutput) -> None:
        for i, token in enumerate(update.tokens):
            self._tokens.append(token)
            self._generated += 1
            if update.logprobs:
                self._logprobs.append(_logprobs(token, update.logprobs[i], self._tokenizer))
                self._cumulative += update.logprobs[i].logprob
            if update.finish_reason == "stop" and i == len(update.tokens) - 1:
                self._stop_reason = token if token in self._params.stop_token_ids else None
                if not self._params.include_stop_str_in_output:
                    break
            if self._detokenizer and self._write(self._detokenizer.push(token)):
                return
        if update.finish_reason:
            self.finish_reason = update.finish_reason
            self._stop_reason = update.fault or self._stop_reason
            if self._detokenizer and not self._write(self._detokenizer.flush()):
                self._text.append(self._scanner.flush())

    def _write(self, text: str) -> bool:
        """Returns whether a stop string ended the choice."""
        shown, stop = self._scanner.push(text, self._generated > self._params.min_tokens)
        self._text.append(shown)
        if stop:
            self.finish_reason, self._stop_reason = "stop", stop
        return bool(stop)

    def take(self) -> CompletionOutput:
        # Here and below, fields go by position, at half the cost for every token.
        text, tokens, logprobs, cumulative = "".join(self._text), self._tokens, None, None
        self._text, self._tokens = [], []
        if self._params.logprobs is not None:
            logprobs, cumulative, self._logprobs = self._logprobs, self._cumulative, []
        return CompletionOutput(
            self._index, text, tokens, logprobs, cumulative, self.finish_reason, self._stop_reason
        )


class RequestState:
    """One prompt. Each of its choices is a request of its own to the engine."""

    def __init__(
        self,
        index: int,
        text: str | None,
        requests: list[EngineRequest],
        params: SamplingParams,
        tokenizer: Tokenizer | None,
    ) -> None:
        self.requests, self._id = requests, str(requests[0].id)
        self._index, self._text, self._tokenizer = index, text, tokenizer
        self._prompt = prompt = requests[0].prompt
        stops = Stops(params.stop)
        self._choices = {
            r.id: _Choice(i, prompt, params, stops, tokenizer) for i, r in enumerate(requests)
        }
        self._prompt_logprobs: list[Logprobs | None] | None = (
            None if params.prompt_logprobs is None else [None]
        )
        self._cached_tokens = self._drafted = self._accepted = 0
        self._changed: set[int] = set()
        self._failed = False
        self.unfinished = set(self._choices)

    @property
    def has_news(self) -> bool:
        """Nothing is reported until the prompt's logprobs, which every output carries, are in."""
        scores = self._prompt_logprobs
        complete = scores is None or len(scores) == len(self._prompt) or self._failed
        return bool(self._changed) and complete

    def finish_reason(self, request_id: int) -> str:
        return self._choices[request_id].finish_reason or ""

    def apply(self, update: EngineOutput) -> bool:
        """Returns True if a stop string ended the choice, and the engine should be told."""
        if update.id not in self.unfinished:
            return False
        if update.id == self.requests[0].id:
            self._cached_tokens = update.cached_tokens
        self._failed |= update.finish_reason == "error"
        self._drafted += update.drafted
        self._accepted += update.accepted
        if update.prompt_logprobs and (scored := self._prompt_logprobs):
            for scores in update.prompt_logprobs:
                scored.append(_logprobs(self._prompt[len(scored)], scores, self._tokenizer))
        if not (update.tokens or update.finish_reason):
            return False
        choice = self._choices[update.id]
        choice.apply(update)
        self._changed.add(update.id)
        if choice.finish_reason:
            self.unfinished.remove(update.id)
        return bool(choice.finish_reason and not update.finish_reason)

    def take(self) -> RequestOutput:
        """All that is new since the last call."""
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
            not self.unfinished,
        )

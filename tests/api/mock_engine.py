"""The real app and front end, in this process, over an engine that writes what a test tells it."""

import json
import re
from contextlib import closing, contextmanager
from functools import cache
from types import SimpleNamespace

import anthropic
import openai
from starlette.testclient import TestClient
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from core import AsyncLLM
from core.frontend.assets import Assets
from core.frontend.input_processor import InputProcessor
from core.frontend.pooling.processor import PoolingProcessor
from core.messages import EngineOutput, TokenLogprobs
from core.plugins import Registry
from core_api.app import create_app
from core_api.service import Service
from core_api.settings import ServeSettings

_SPECIAL = r"<\|[\w\"/]+\|?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|\]<\]minimax\[>\["
_PLAIN = r"<\uff5c\w[\w\u2581]*\uff5c>|\uff5cDSML\uff5c|</?(?:think|tool_call|arg_key|arg_value)>"
_registry = cache(Registry.discover)


def write_checkpoint(folder, template, architecture="LlamaForCausalLM", tokens=()):
    """A config, and a tokenizer of single bytes with a token for each tag in the template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted({"<bos>", "<eos>", *re.findall(_SPECIAL, template), *tokens}))
    plain = sorted(set(re.findall(_PLAIN, template)))  # not special, as in Qwen's and DeepSeek's
    backend.add_tokens([AddedToken(tag, normalized=True) for tag in plain])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>"
    )
    tokenizer.chat_template = template or None
    tokenizer.save_pretrained(folder)
    config = {"architectures": [architecture], "model_type": "llama", "vocab_size": len(tokenizer)}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class MockLLM(AsyncLLM):
    """Answers every request with `reply`, a token at a time, and records the latest request."""

    ready, stats = True, SimpleNamespace(running=0)

    def __init__(self, settings, registry):
        self.assets = assets = Assets.load(settings, registry)
        self.model_name, self.tokenizer = "mock", assets.tokenizer
        self.max_model_len = settings.max_model_len or 100_000
        self.chat_template = assets.chat_template.text
        self.reasoning_syntax, self.tool_syntax = assets.reasoning_syntax, assets.tool_syntax
        self._input_processor = InputProcessor(assets, settings, self.max_model_len)
        self._pooling = PoolingProcessor(
            assets, settings, self.max_model_len, self._input_processor
        )
        self.reply, self.request, self.params, self.step = "Fine.", None, None, 1

    @property
    def prompt(self):
        return self.tokenizer.decode(self.request.prompt)

    @property
    def control_tokens(self):
        """The added tokens in the latest prompt, in order."""
        names = {token_id: text for text, token_id in self.tokenizer.added_tokens.items()}
        return [names[token] for token in self.request.prompt if token in names]

    def check_health(self):
        pass

    def close(self):
        self._input_processor.close()

    def generate(self, prompts, sampling_params=None, *, priority=0, lora_request=None):
        assert lora_request is None
        states = self._input_processor.accept(prompts, sampling_params, priority)
        self.request, self.params = states[0].requests[0], sampling_params
        end = self.tokenizer.added_tokens["<eos>"]
        return self._stream(states, [*self.tokenizer.encode(self.reply, False), end])

    async def _stream(self, states, reply):
        for state in states:
            for request in state.requests:
                tokens = reply[: request.sampling.max_tokens]
                last = "stop" if tokens == reply else "length"
                for start in range(0, len(tokens), self.step):
                    reason = last if start + self.step >= len(tokens) else None
                    chunk = tokens[start : start + self.step]
                    output = EngineOutput(request.id, chunk, finish_reason=reason)
                    if request.sampling.logprobs is not None:
                        output.logprobs = [TokenLogprobs(0, 1, [t], [0]) for t in chunk]
                    done = state.apply(output)
                    yield state.take()
                    if done:
                        break


@contextmanager
def mock_server(folder, registry=None, **flags):
    """Yields the engine as `llm`, and clients of the app as `http`, `gpt` and `claude`."""
    settings = ServeSettings.create(model=str(folder), load_format="dummy", **flags)
    llm = MockLLM(settings, registry or _registry())
    http = TestClient(create_app(Service(llm, settings, None), settings), "http://127.0.0.1")
    options = {"api_key": "unused", "http_client": http, "_strict_response_validation": True}
    gpt = openai.OpenAI(base_url="http://127.0.0.1/v1", max_retries=0, **options)
    claude = anthropic.Anthropic(base_url="http://127.0.0.1", max_retries=0, **options)
    with closing(llm), closing(http):
        yield SimpleNamespace(llm=llm, http=http, gpt=gpt, claude=claude)

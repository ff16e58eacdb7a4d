"""The settings of `core bench throughput` and `core bench serve`."""

import math
import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from core.settings import (
    Count,
    EngineSettings,
    ExpandedPath,
    JsonObject,
    Listed,
    ReportSettings,
    flag,
)
from core_api.clients.settings import ClientSettings, First, Url

Metric = Literal["ttft", "tpot", "itl", "e2el"]

_MAX_AGENT_TOKENS = 1 << 28


def _words(value: Any) -> list[str]:
    """Split a list that is written with spaces or commas."""
    items = value if isinstance(value, list | tuple) else [value]
    return [word for item in items for word in str(item).replace(",", " ").split()]


def _goodput_limit(text: str) -> str:
    if not re.fullmatch(r"(ttft|tpot|e2el):\d+(\.\d*)?", text):
        raise ValueError(f"takes ttft, tpot or e2el and milliseconds, as ttft:500, not {text!r}")
    return text


def _header(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.-]+=[ -~]*", text):
        raise ValueError("takes NAME=VALUE, in ASCII")
    return text


SplitList = BeforeValidator(_words)
Rate = Annotated[float, Field(gt=0, allow_inf_nan=True)]
Percentile = Annotated[float, Field(ge=0, le=100)]


class DatasetSettings(ReportSettings):
    """The settings that choose a benchmark's prompts."""

    dataset_name: Literal["random", "custom", "agent"] | None = None
    """`custom` reads --dataset-path, and `agent` makes multi-turn conversations, for `core bench
    serve`. Unset, `custom` if there is a path."""

    dataset_path: ExpandedPath | None = None
    """A file of prompts: one on each line, as plain text or as JSON with a "prompt"."""

    input_len: Count | None = None
    """The tokens in a random prompt. Unset, 1024."""

    output_len: Count | None = None
    """The tokens to generate for each prompt. Unset, the file's "output_tokens", 64 in a turn of
    `agent`, or 128."""

    random_input_len: Count | None = None
    """The same as --input-len."""

    random_output_len: Count | None = None
    """The same as --output-len."""

    random_range_ratio: float = Field(default=0, ge=0, lt=1)
    """Vary random prompts' lengths and their outputs' by up to this share, either way."""

    random_prefix_len: int = Field(default=0, ge=0)
    """Put this many more tokens, the same for all, before random prompts."""

    disable_tqdm: bool = False
    """Show no progress bar."""

    @model_validator(mode="after")
    def _check_dataset(self) -> Self:
        if self.dataset_name == "custom" and not self.dataset_path:
            raise ValueError("--dataset-name custom needs --dataset-path FILE.")
        for name in ("input_len", "output_len"):
            if len({getattr(self, name), getattr(self, f"random_{name}")} - {None}) > 1:
                raise ValueError(f"{flag(name)} and {flag(f'random_{name}')} differ. Keep one.")
        shaping = ("input_len", "random_input_len", "random_range_ratio", "random_prefix_len")
        clashes = [flag(name) for name in shaping if getattr(self, name)]
        clashes += ["--dataset-name random"] * (self.dataset_name == "random")
        if self.dataset_path and clashes:
            raise ValueError(f"{clashes[0]} is for random prompts. Drop it or --dataset-path.")
        if self.dataset_name == "agent" and (clashes or self.dataset_path):
            clash = clashes[0] if clashes else "--dataset-path"
            raise ValueError(f"{clash} is not for --dataset-name agent, which has --agent-* flags.")
        return self


class AgentSettings(DatasetSettings):
    """The settings that shape the conversations of `--dataset-name agent`."""

    agent_conversations: Count = Field(default=16, le=4096)
    """How many conversations run. --request-rate is how many begin in a second."""

    agent_turns: Count = Field(default=8, le=1024)
    """The requests in each conversation."""

    agent_system_len: Count = Field(default=2048, ge=4, le=1 << 22)
    """The tokens in the system prompt, which all conversations share."""

    agent_task_len: Count = Field(default=128, le=1 << 20)
    """The tokens in a conversation's first message."""

    agent_tool_result_len: Count = Field(default=256, le=1 << 20)
    """The mean number of tokens in a tool's result, which each later turn adds."""

    agent_pause: float = Field(default=1, ge=0, le=3600)
    """The mean seconds between an answer and the next turn."""

    agent_tag: str | None = None
    """Runs with the same tag and --seed send the same text, so the later ones may find it cached.
    Unset, each run and each point of a sweep has a new tag."""

    @model_validator(mode="after")
    def _check_agent(self) -> Self:
        given = sorted(name for name in self.model_fields_set if name.startswith("agent_"))
        if given and self.dataset_name != "agent":
            raise ValueError(f"{flag(given[0])} needs --dataset-name agent.")
        each = self.agent_task_len + (self.agent_turns - 1) * self.agent_tool_result_len
        if (tokens := self.agent_conversations * each) > _MAX_AGENT_TOKENS:
            raise ValueError(
                f"The conversations would have about {tokens} tokens, and the limit is "
                f"{_MAX_AGENT_TOKENS}. Lower --agent-conversations or --agent-turns."
            )
        return self


class ThroughputSettings(DatasetSettings, EngineSettings):
    """The settings of `core bench throughput`."""

    num_prompts: Count | None = None
    """How many prompts to run. Default: all of a file's, or else 1000 on a GPU and 32 on a CPU."""

    n: int = Field(default=1, ge=1, le=1024)
    """How many choices to generate for each prompt."""

    num_warmups: int = Field(default=4, ge=0)
    """How many short requests run first, untimed."""

    output_json: ExpandedPath | None = None
    """Write the result to this file too."""

    @model_validator(mode="after")
    def _check_not_agent(self) -> Self:
        if self.dataset_name == "agent":
            raise ValueError("--dataset-name agent needs a server. Use `core bench serve`.")
        return self


class ServeBenchSettings(AgentSettings, ClientSettings):
    """The settings of `core bench serve`."""

    positional: ClassVar[str | None] = "base_url"

    base_url: Url | None = None
    """The server, with or without /v1, in place of --host and --port."""

    host: str = "127.0.0.1"
    """The server's address."""

    port: int = Field(default=8000, ge=1, le=65535)
    """The server's port."""

    backend: Literal["openai", "vllm", "openai-chat"] = "openai"
    """`openai-chat` sends chat requests. The others send completions."""

    endpoint: Annotated[str, Field(pattern="^/.*completions$")] | None = None
    """The route, such as /v1/chat/completions. Unset, the backend's usual one."""

    header: Annotated[list[Annotated[str, AfterValidator(_header)]], Listed] = []
    """NAME=VALUE: a header for every request."""

    model: str | None = None
    """The model to ask for. Unset, the first that the server lists."""

    served_model_name: Annotated[str | None, First] = None
    """Overrides --model."""

    request_rate: Annotated[list[Rate], SplitList, Field(min_length=1)] = [math.inf]
    """Requests per second, at random times. inf sends all at once. Several make a sweep."""

    burstiness: float = Field(default=1, ge=0.01)
    """1 is a Poisson process. Lower is burstier, and higher more even."""

    max_concurrency: Annotated[list[Count], SplitList] = []
    """The most requests open at once. Several make a sweep."""

    num_prompts: Count | None = None
    """Requests at each point of a sweep. Default: all of a file's prompts, or else the smaller of
    10 x --max-concurrency and 60 x --request-rate, or 100 if neither is set."""

    num_warmups: int = Field(default=1, ge=0)
    """How many short requests run first, untimed."""

    seed: int = 0
    """Seeds the lengths and arrival times. Random prompts' words are new on every run."""

    ignore_eos: bool = False
    """Generate past the end of text. Default: on for random prompts, off for a file's."""

    extra_body: JsonObject = {}
    """A JSON object of fields to add to each request. A null removes one."""

    request_timeout: float = Field(default=3600, gt=0)
    """A request that takes more than this many seconds fails."""

    percentile_metrics: Annotated[list[Metric], SplitList] = ["ttft", "tpot", "itl", "e2el"]
    """The latencies to print. JSON has all."""

    metric_percentiles: Annotated[list[Percentile], SplitList] = [90, 99]
    """The percentiles to report, beside the mean and the median."""

    goodput: Annotated[list[Annotated[str, AfterValidator(_goodput_limit)]], SplitList] = []
    """Also count the requests that meet these limits in milliseconds, as ttft:500 tpot:50."""

    save_result: bool = False
    """Write the results to a file too, as a line of JSON for each point."""

    result_dir: ExpandedPath | None = None
    """The folder of that file. Implies --save-result."""

    result_filename: ExpandedPath | None = None
    """The name of that file. Implies --save-result. Unset, it is made from the time."""

    plot: ExpandedPath | None = None
    """Draw latency against throughput in this .png, .svg or .pdf file. Needs matplotlib."""

    tokenizer: str | None = None
    """Accepted for compatibility. Tokens are counted by the server."""

    trust_remote_code: bool = False
    """Accepted for compatibility."""

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return self.base_url or f"http://{host}:{self.port}"

    @property
    def is_chat(self) -> bool:
        return self.backend == "openai-chat" or (self.endpoint or "").endswith("/chat/completions")

    @property
    def ignores_eos(self) -> bool:
        return self.ignore_eos if "ignore_eos" in self.model_fields_set else not self.dataset_path

    @model_validator(mode="after")
    def _check_address(self) -> Self:
        if not re.fullmatch(r"[\w.-]+|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*", self.host):
            raise ValueError(
                f"--host takes a name or an address, not {self.host!r}. Use --base-url."
            )
        return self

    @model_validator(mode="after")
    def _check_count(self) -> Self:
        if self.dataset_name == "agent" and self.num_prompts:
            raise ValueError(
                "--dataset-name agent sends --agent-conversations times --agent-turns requests. "
                "Drop --num-prompts."
            )
        return self

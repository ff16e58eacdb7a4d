class LLM:
    def __init__(self, model: str | PathLike[str] | None = None, **settings: Any) -> None: ...
    max_model_len: Any
    def generate(self, prompts: Private, sampling_params: Private = None, *, priority: int | Sequence[int] = 0, use_tqdm: bool = True) -> list[RequestOutput]: ...
    def chat(self, messages: Private, sampling_params: Private = None, *, add_generation_prompt: bool = True, continue_final_message: bool = False, chat_template_kwargs: Mapping[str, Any] | None = None, tools: Sequence[Private] | None = None, priority: int | Sequence[int] = 0, use_tqdm: bool = True) -> list[RequestOutput]: ...
    def get_tokenizer(self) -> Any: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_: object) -> None: ...
class AsyncLLM:
    def __init__(self, model: str | PathLike[str] | None = None, **settings: Any) -> None: ...
    max_model_len: Any
    model_name: Any
    tokenizer: Any
    chat_template: Any
    def generate(self, prompts: Private, sampling_params: Private = None, *, priority: int | Sequence[int] = 0) -> Private: ...
    def chat(self, messages: Private, sampling_params: Private = None, *, priority: int | Sequence[int] = 0, **template_options: Any) -> Private: ...
    def render_chat(self, messages: Private, *, add_generation_prompt: bool = True, continue_final_message: bool = False, chat_template_kwargs: Mapping[str, Any] | None = None, tools: Sequence[Private] | None = None) -> list[str]: ...
    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]: ...
    ready: bool
    stats: Stats
    def check_health(self) -> None: ...
    async def watch(self) -> NoReturn: ...
    def close(self) -> None: ...
    async def __aenter__(self) -> Self: ...
    async def __aexit__(self, *_: object) -> None: ...
    reasoning_syntax: Any
    tool_syntax: Any
class CompletionOutput:
    def __init__(self, index: int, text: str, token_ids: list[int], logprobs: list[Private] | None, cumulative_logprob: float | None, finish_reason: Private | None, stop_reason: str | int | None) -> None: ...
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[Private] | None
    cumulative_logprob: float | None
    finish_reason: Private | None
    stop_reason: str | int | None
class Logprob:
    def __init__(self, logprob: float, rank: int, decoded_token: str) -> None: ...
    logprob: float
    rank: int
    decoded_token: str
class RequestOutput:
    def __init__(self, request_id: str, prompt_index: int, prompt: str | None, prompt_token_ids: list[int], prompt_logprobs: list[Private | None] | None, outputs: list[CompletionOutput], num_cached_tokens: int, num_drafted_tokens: int, num_accepted_tokens: int, finished: bool) -> None: ...
    request_id: str
    prompt_index: int
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Private | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    num_drafted_tokens: int
    num_accepted_tokens: int
    finished: bool
class SamplingParams(BaseModel):
    def __init__(self, *, n=1, max_tokens=16, min_tokens=0, temperature=None, top_k=None, top_p=None, min_p=None, repetition_penalty=None, frequency_penalty=0, presence_penalty=0, logit_bias=None, seed=None, stop=[], stop_token_ids=[], include_stop_str_in_output=False, ignore_eos=False, skip_special_tokens=True, structured_outputs=None, logprobs=None, prompt_logprobs=None): ...
    model_config: Any
    n: int
    max_tokens: int | None
    min_tokens: int
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    frequency_penalty: float
    presence_penalty: float
    logit_bias: dict[int, float] | None
    seed: int | None
    stop: list[str]
    stop_token_ids: list[int]
    include_stop_str_in_output: bool
    ignore_eos: bool
    skip_special_tokens: bool
    structured_outputs: StructuredOutputsParams | None
    logprobs: int | None
    prompt_logprobs: int | None
class Stats:
    def __init__(self, running: int = 0, waiting: int = 0, pages: int = 0, held_pages: int = 0, prompt_tokens: int = 0, cached_tokens: int = 0, generated_tokens: int = 0, drafts: int = 0, drafted_tokens: int = 0, accepted_tokens: int = 0, preemptions: int = 0, restarts: int = 0, kernel_fallbacks: int = 0, finished: Counter[str] = ..., histograms: dict[str, Private] = ...) -> None: ...
    running: int
    waiting: int
    pages: int
    held_pages: int
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    drafts: int
    drafted_tokens: int
    accepted_tokens: int
    preemptions: int
    restarts: int
    kernel_fallbacks: int
    finished: Counter[str]
    histograms: dict[str, Private]
class StructuredOutputsParams:
    def __init__(self, *, json=None, json_object=None, regex=None, choice=None, grammar=None, disable_any_whitespace=False, whitespace_pattern=None): ...
    json: dict[str, Any] | str | None
    json_object: bool | None
    regex: str | None
    choice: list[str] | None
    grammar: str | None
    disable_any_whitespace: bool
    whitespace_pattern: str | None
__version__: Any

class LLM:
    def __init__(self, model: str | PathLike[str] | None = None, **settings: Any) -> None: ...
    max_model_len: Any
    def generate(self, prompts: Private, sampling_params: Private = None, *, priority: int | Sequence[int] | None = 0, use_tqdm: bool = True, lora_request: Private = None, **vllm_options: Any) -> list[RequestOutput]: ...
    def chat(self, messages: Private, sampling_params: Private = None, *, add_generation_prompt: bool = True, continue_final_message: bool = False, chat_template_kwargs: Mapping[str, Any] | None = None, tools: Sequence[Private] | None = None, priority: int | Sequence[int] | None = 0, use_tqdm: bool = True, chat_template: str | None = None, lora_request: Private = None, **vllm_options: Any) -> list[RequestOutput]: ...
    def embed(self, prompts: Private, *, pooling_params: PoolingParams | None = None, truncate_prompt_tokens: int | None = None, use_tqdm: bool = True, **vllm_options: Any) -> list[PoolingRequestOutput]: ...
    def classify(self, prompts: Private, *, pooling_params: PoolingParams | None = None, truncate_prompt_tokens: int | None = None, use_tqdm: bool = True, **vllm_options: Any) -> list[PoolingRequestOutput]: ...
    def score(self, queries: Private, documents: Private, *, pooling_params: PoolingParams | None = None, truncate_prompt_tokens: int | None = None, use_tqdm: bool = True, **vllm_options: Any) -> list[PoolingRequestOutput]: ...
    def get_default_sampling_params(self) -> SamplingParams: ...
    def reset_prefix_cache(self) -> bool: ...
    def sleep(self, level: int = 1, mode: Private = 'abort') -> None: ...
    def wake_up(self, tags: Sequence[str] | None = None) -> None: ...
    def is_sleeping(self) -> bool: ...
    def update_weights(self, weights: Private, *, partial: bool = False) -> int: ...
    def get_tokenizer(self) -> Any: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_: object) -> None: ...
class AsyncLLM:
    def __init__(self, model: str | PathLike[str] | None = None, **settings: Any) -> None: ...
    model_name: Any
    tokenizer: Any
    chat_template: Any
    def generate(self, prompts: Private, sampling_params: Private = None, *, priority: int | Sequence[int] = 0, lora_request: Private = None) -> Private: ...
    def chat(self, messages: Private, sampling_params: Private = None, *, priority: int | Sequence[int] = 0, lora_request: Private = None, **template_options: Any) -> Private: ...
    def embed(self, prompts: Private, pooling_params: PoolingParams | None = None, *, priority: int = 0) -> PoolingJob: ...
    def classify(self, prompts: Private, pooling_params: PoolingParams | None = None, *, priority: int = 0) -> PoolingJob: ...
    def score(self, queries: Private, documents: Private, pooling_params: PoolingParams | None = None, *, priority: int = 0) -> PoolingJob: ...
    def render_chat(self, messages: Private, *, add_generation_prompt: bool = True, continue_final_message: bool = False, chat_template_kwargs: Mapping[str, Any] | None = None, tools: Sequence[Private] | None = None) -> list[str]: ...
    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]: ...
    async def sleep(self, level: int = 1, mode: Private = 'abort') -> None: ...
    async def wake_up(self, tags: Sequence[str] | None = None) -> None: ...
    def is_sleeping(self) -> bool: ...
    async def update_weights(self, weights: Private, *, partial: bool = False, mode: Private = 'wait') -> int: ...
    async def reset_prefix_cache(self) -> bool: ...
    takes_images: bool
    async def add_lora(self, lora_request: LoRARequest) -> None: ...
    async def remove_lora(self, lora_name: str) -> bool: ...
    loras: Mapping[str, LoRARequest]
    ready: bool
    stats: Stats
    def describe(self) -> dict[str, Any]: ...
    def check_health(self) -> None: ...
    async def watch(self) -> NoReturn: ...
    def close(self) -> None: ...
    async def __aenter__(self) -> Self: ...
    async def __aexit__(self, *_: object) -> None: ...
    max_model_len: Any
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
    def finished(self) -> bool: ...
class ImageProcessor:
    def __init__(self, config: Mapping[str, Any], options: Mapping[str, Any]) -> None: ...
    tunable: tuple[str, ...]
    image_token: int
    placeholder: int
    frame: tuple[Sequence[int], Sequence[int]]
    two_way: Any
    normalization: Any
    def process(self, image: Image) -> tuple[list[Tile], list[int | str]]: ...
    def largest_tile(self, max_tokens: int) -> tuple[tuple[int, ...], tuple[int, int]]: ...
class LoRARequest:
    def __init__(self, lora_name: str, lora_int_id: int = 1, lora_path: str | PathLike[str] = '', base_model_name: str | None = None, load_inplace: bool = False) -> None: ...
    lora_name: str
    lora_int_id: int
    lora_path: str | PathLike[str]
    base_model_name: str | None
    load_inplace: bool
class Logprob:
    def __init__(self, logprob: float, rank: int, decoded_token: str) -> None: ...
    logprob: float
    rank: int
    decoded_token: str
class PoolingJob:
    prompt_lengths: list[int]
    def __await__(self) -> Generator[Any, None, list[PoolingRequestOutput]]: ...
class PoolingOutput:
    def __init__(self, data: NDArray[float32], label: str | None = None) -> None: ...
    data: NDArray[float32]
    label: str | None
    embedding: list[float]
    probs: list[float]
    score: float
class PoolingParams(BaseModel):
    def __init__(self, *, dimensions=None, use_activation=None, truncate_prompt_tokens=None, truncation_side='right', add_special_tokens=True, prompt_name=None, instruction=None, cache_salt=''): ...
    dimensions: int | None
    use_activation: bool | None
    truncate_prompt_tokens: int | None
    truncation_side: Literal['left', 'right']
    add_special_tokens: bool
    prompt_name: str | None
    instruction: str | None
    cache_salt: str
class PoolingRequestOutput:
    def __init__(self, request_id: str, outputs: PoolingOutput, prompt_token_ids: list[int], num_cached_tokens: int) -> None: ...
    request_id: str
    outputs: PoolingOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int
class ProcessorRequest:
    def __init__(self, params: SamplingParams, vocab_size: int, tokenizer: Private | None, reasoning: ReasoningSyntax | None, reasoning_phase: str) -> None: ...
    params: SamplingParams
    vocab_size: int
    tokenizer: Private | None
    reasoning: ReasoningSyntax | None
    reasoning_phase: str
    def encode(self, text: str, param: str) -> list[int]: ...
    def token_ids(self, values: Iterable[Any], param: str) -> list[int]: ...
class RequestOutput:
    def __init__(self, request_id: str, prompt_index: int, prompt: str | None, prompt_token_ids: list[int], prompt_logprobs: list[Private | None] | None, outputs: list[CompletionOutput], num_cached_tokens: int, num_drafted_tokens: int, num_accepted_tokens: int, finished: bool, kv_transfer_params: dict[str, Any] | None = None) -> None: ...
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
    kv_transfer_params: dict[str, Any] | None
class SamplingParams(BaseModel):
    def __init__(self, *, n=1, max_tokens=16, min_tokens=0, temperature=None, top_k=None, top_p=None, min_p=None, repetition_penalty=None, frequency_penalty=0, presence_penalty=0, logit_bias=None, allowed_token_ids=None, bad_words=[], thinking_token_budget=None, dry_multiplier=0, dry_base=1.75, dry_allowed_length=2, dry_sequence_breakers=[], dry_sequence_breaker_ids=[], dry_range=0, dry_max_ngram=12, dry_max_occurrences=8, dry_early_exit_match_len=8, xtc_probability=0, xtc_threshold=0.1, extra_args=None, seed=None, stop=[], stop_token_ids=[], include_stop_str_in_output=False, ignore_eos=False, skip_special_tokens=True, structured_outputs=None, logprobs=None, prompt_logprobs=None, detokenize=True, spaces_between_special_tokens=True): ...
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
    allowed_token_ids: list[int] | None
    bad_words: Private
    thinking_token_budget: int | None
    dry_multiplier: float
    dry_base: float
    dry_allowed_length: int
    dry_sequence_breakers: Private
    dry_sequence_breaker_ids: list[int]
    dry_range: int
    dry_max_ngram: int
    dry_max_occurrences: int
    dry_early_exit_match_len: int
    xtc_probability: float
    xtc_threshold: float
    extra_args: dict[str, Any] | None
    seed: int | None
    stop: list[str]
    stop_token_ids: list[int]
    include_stop_str_in_output: bool
    ignore_eos: bool
    skip_special_tokens: bool
    structured_outputs: StructuredOutputsParams | None
    logprobs: int | None
    prompt_logprobs: int | None
    detokenize: bool
    spaces_between_special_tokens: bool
    def clone(self) -> Self: ...
class Stats:
    def __init__(self, running: int = 0, waiting: int = 0, pages: int = 0, held_pages: int = 0, prompt_tokens: int = 0, cached_tokens: int = 0, generated_tokens: int = 0, drafts: int = 0, drafted_tokens: int = 0, accepted_tokens: int = 0, preemptions: int = 0, restarts: int = 0, kernel_fallbacks: int = 0, finished: Counter[str] = ..., histograms: dict[str, Private] = ..., pages_by_group: dict[str, int] = ..., held_pages_by_group: dict[str, int] = ..., ready: bool = False, replicas: list[Stats] = ..., connectors: dict[str, int] = ..., running_loras: list[str] = ..., waiting_loras: list[str] = ..., sleep_state: str = 'awake') -> None: ...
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
    pages_by_group: dict[str, int]
    held_pages_by_group: dict[str, int]
    ready: bool
    replicas: list[Stats]
    connectors: dict[str, int]
    running_loras: list[str]
    waiting_loras: list[str]
    sleep_state: str
    cache_usage: float
class StructuredOutputsParams:
    def __init__(self, *, json=None, json_object=None, regex=None, choice=None, grammar=None, disable_any_whitespace=False, whitespace_pattern=None, structural_tag=None): ...
    json: dict[str, Any] | str | None
    json_object: bool | None
    regex: str | None
    choice: list[str] | None
    grammar: str | None
    disable_any_whitespace: bool
    whitespace_pattern: str | None
    structural_tag: str | None
class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[Mapping[str, Any]]
class Tile(NamedTuple):
    def __init__(self, pixels, grid): ...
    pixels: ndarray
    grid: tuple[int, int]
class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[Mapping[str, Any]]
__version__: Any

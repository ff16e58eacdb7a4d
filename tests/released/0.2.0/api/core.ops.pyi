class ActivationQuantizeSpec(QuantizeSpec, Spec, Struct):
    def __init__(self, dtype, width, scheme, kind, gated, swiglu=None): ...
    dtype: str
    tolerance: float
    width: int
    scheme: Activations
    kind: str
    gated: bool
    swiglu: Swiglu | None
class ActivationSpec(Spec, Struct):
    def __init__(self, dtype, kind, width, gated, swiglu=None): ...
    dtype: str
    tolerance: float
    kind: str
    width: int
    gated: bool
    swiglu: Swiglu | None
class AllReduceNormSpec(Spec, Struct):
    def __init__(self, dtype, width, ranks, scheme=None, fp32_weight=False): ...
    dtype: str
    tolerance: float
    width: int
    ranks: int
    scheme: Activations | None
    fp32_weight: bool
class CollectiveSpec(Spec, Struct):
    def __init__(self, dtype, width): ...
    dtype: str
    tolerance: float
    width: int
class EmbeddingSpec(Spec, Struct):
    def __init__(self, dtype, vocabulary, width, packing): ...
    dtype: str
    tolerance: float
    vocabulary: int
    width: int
    packing: Packing
class EncoderAttentionSpec(Spec, Struct):
    def __init__(self, dtype, heads, kv_heads, head_dim): ...
    dtype: str
    tolerance: float
    heads: int
    kv_heads: int
    head_dim: int
class ExpertsSpec(Spec, Struct):
    def __init__(self, dtype, width, inner, experts, top_k, kind, gate_up, down, partial=False, gated=True, bias=False, swiglu=None, lora=False): ...
    dtype: str
    tolerance: float
    width: int
    inner: int
    experts: int
    top_k: int
    kind: str
    gate_up: Packing
    down: Packing
    partial: bool
    gated: bool
    bias: bool
    swiglu: Swiglu | None
    lora: bool
class GateSpec(Spec, Struct):
    def __init__(self, dtype, kind, width, per='value'): ...
    dtype: str
    tolerance: float
    kind: str
    width: int
    per: Literal['value', 'token', 'tensor']
class HeadLinearSpec(Spec, Struct):
    def __init__(self, dtype, heads, outputs, inputs, packing): ...
    dtype: str
    tolerance: float
    heads: int
    outputs: int
    inputs: int
    packing: Packing
class Heads(Struct):
    def __init__(self, count, width, normed=True, weighted=False, ratio=1): ...
    count: int
    width: int
    normed: bool
    weighted: bool
    ratio: int
class LinearSpec(Spec, Struct):
    def __init__(self, dtype, outputs, inputs, packing, bias, rounded=False, expert_bias=False): ...
    dtype: str
    tolerance: float
    outputs: int
    inputs: int
    packing: Packing
    bias: bool
    rounded: bool
    expert_bias: bool
class LogitsBatch:
    def __init__(self, indices: Tensor, rows: Tensor, prompt_lens: Tensor, starts: Tensor, ends: Tensor, arguments: Tensor, positions: Tensor, history: Tensor, seeds: Tensor) -> None: ...
    indices: Tensor
    rows: Tensor
    prompt_lens: Tensor
    starts: Tensor
    ends: Tensor
    arguments: Tensor
    positions: Tensor
    history: Tensor
    seeds: Tensor
    def each(self, logits: Tensor) -> Iterator[LogitsRow]: ...
class LogitsRow(NamedTuple):
    def __init__(self, logits, tokens, prompt_len, seed, ints, floats): ...
    logits: Tensor
    tokens: list[int]
    prompt_len: int
    seed: int
    ints: list[int]
    floats: list[float]
    def lists(self, at: int) -> list[list[int]]: ...
class LogitsSpec(Spec, Struct):
    def __init__(self, dtype, vocabulary): ...
    dtype: str
    tolerance: float
    vocabulary: int
class LookupSpec(Spec, Struct):
    def __init__(self, dtype, shortest, longest, drafts): ...
    dtype: str
    tolerance: float
    shortest: int
    longest: int
    drafts: int
class LoraSpec(Spec, Struct):
    def __init__(self, dtype, inputs, sections, rank, weight_dtype, matrices=1, top_k=0): ...
    dtype: str
    tolerance: float
    inputs: int
    sections: tuple[int, ...]
    rank: int
    weight_dtype: str
    matrices: int
    top_k: int
class LoraWeight(NamedTuple):
    def __init__(self, a, b, ranks, bounds, sections): ...
    a: Tensor
    b: Tensor
    ranks: Tensor
    bounds: Tensor
    sections: tuple[int, ...]
class MixtureSpec(Spec, Struct):
    def __init__(self, dtype, width, experts, top_k): ...
    dtype: str
    tolerance: float
    width: int
    experts: int
    top_k: int
class NormPairSpec(Spec, Struct):
    def __init__(self, dtype, first, second, fp32_weight=False, scheme=None): ...
    dtype: str
    tolerance: float
    first: int
    second: int
    fp32_weight: bool
    scheme: Activations | None
class NormQuantizeSpec(QuantizeSpec, Spec, Struct):
    def __init__(self, dtype, width, scheme, fp32_weight=False): ...
    dtype: str
    tolerance: float
    width: int
    scheme: Activations
    fp32_weight: bool
class NormRopeSpec(Spec, Struct):
    def __init__(self, dtype, tensors, rotary_dim, eps): ...
    dtype: str
    tolerance: float
    tensors: tuple[Heads, ...]
    rotary_dim: int
    eps: float
class NormSpec(Spec, Struct):
    def __init__(self, dtype, width, bias=False, heads=0, fp32_weight=False): ...
    dtype: str
    tolerance: float
    width: int
    bias: bool
    heads: int
    fp32_weight: bool
class Op:
    def __init__(self, name: str, reference: Callable[..., Any], spec: type[Spec], trial: Private, path: str, tolerance: float = 1e-05, outliers: float = 0, heavy: bool = False, fusion: bool = False, stateful: bool = False, capturable: bool = True, all_ranks: bool = False) -> None: ...
    name: str
    reference: Callable[..., Any]
    spec: type[Spec]
    trial: Private
    path: str
    tolerance: float
    outliers: float
    heavy: bool
    fusion: bool
    stateful: bool
    capturable: bool
    all_ranks: bool
    def __call__(self, *args: Any, **options: Any) -> Any: ...
class PoolSpec(Spec, Struct):
    def __init__(self, dtype, width, mode): ...
    dtype: str
    tolerance: float
    width: int
    mode: Private
class QKNormSpec(Spec, Struct):
    def __init__(self, dtype, widths, counts): ...
    dtype: str
    tolerance: float
    widths: tuple[int, int]
    counts: tuple[int, int]
class QuantizeSpec(Spec, Struct):
    def __init__(self, dtype, width, scheme): ...
    dtype: str
    tolerance: float
    width: int
    scheme: Activations
class RopeSpec(Spec, Struct):
    def __init__(self, dtype, heads, kv_heads, head_dim, rotary_dim, interleaved): ...
    dtype: str
    tolerance: float
    heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int
    interleaved: bool
class RouteSpec(Spec, Struct):
    def __init__(self, dtype, experts, top_k, scoring='softmax', bias=False, groups=1, top_groups=1, group_best=1, norm=0, scale=1, hashed=False, shared=0, shared_gate=False): ...
    dtype: str
    tolerance: float
    experts: int
    top_k: int
    scoring: Literal['softmax', 'sigmoid', 'sqrtsoftplus']
    bias: bool
    groups: int
    top_groups: int
    group_best: int
    norm: float
    scale: float
    hashed: bool
    shared: int
    shared_gate: bool
class Samples:
    def __init__(self, spec: Spec, platform: Platform, repack: Private | None = None, sizes: Sequence[int] = (), group: Group | None = None) -> None: ...
    generator: Any
    sizes: Any
    def token_counts(self, *usual: int) -> list[int]: ...
    def normal(self, *shape: int, std: float = 1, dtype: str | None = None) -> Tensor: ...
    def integers(self, below: int, *shape: int) -> Tensor: ...
    def tensor(self, values: Sequence[Any], dtype: dtype = ...) -> Tensor: ...
    def weight(self, packing: Packing, outputs: int, inputs: int, stack: int = 1) -> Weight: ...
    def input(self, tokens: int, width: int, packing: Packing) -> Tensor | Quantized: ...
    def group(self) -> Group: ...
    platform: Any
    device: Any
class Site:
    run: Callable[..., Any]
    name: str
    needed: bool
    def place(self, weight: Weight, device: device) -> Weight: ...
class SoftCapSpec(Spec, Struct):
    def __init__(self, dtype, width): ...
    dtype: str
    tolerance: float
    width: int
class Spec(Struct):
    def __init__(self, dtype): ...
    dtype: str
    tolerance: float
class StreamWeights(NamedTuple):
    def __init__(self, projection, scale, base, norm): ...
    projection: Tensor
    scale: Tensor
    base: Tensor
    norm: Tensor
class StreamsSpec(Spec, Struct):
    def __init__(self, dtype, streams, width, rounds, eps, norm_eps, scheme=None): ...
    dtype: str
    tolerance: float
    streams: int
    width: int
    rounds: int
    eps: float
    norm_eps: float
    scheme: Activations | None
    outputs: int
class Swiglu(Struct):
    def __init__(self, limit, alpha=1.0, offset=0.0): ...
    limit: float
    alpha: float
    offset: float
@op(ActivationSpec)
def activation(x: Tensor, kind: str, gated: bool, swiglu: Swiglu | None = None) -> Tensor: ...
@op(ActivationQuantizeSpec)
def activation_quantize(x: Tensor, kind: str, gated: bool, scheme: Activations, scale: float, swiglu: Swiglu | None = None) -> Quantized: ...
@op(CollectiveSpec)
def all_gather(x: Tensor, group: Group) -> Tensor: ...
@op(CollectiveSpec)
def all_reduce(x: Tensor, group: Group) -> Tensor: ...
@op(AllReduceNormSpec)
def all_reduce_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, group: Group, scheme: Activations | None, scale: float) -> tuple[Tensor, Tensor, Quantized | None]: ...
@op(CollectiveSpec)
def all_to_all(x: Tensor, group: Group, sent: Sequence[int], received: Sequence[int]) -> Tensor: ...
def ban_sequences(logits: Tensor, batch: LogitsBatch) -> None: ...
def bias_logits(logits: Tensor, batch: LogitsBatch) -> None: ...
@op(MixtureSpec)
def combine(y: Tensor, places: Tensor, weights: Tensor, shared: Tensor | None) -> Tensor: ...
@op(MixtureSpec)
def dispatch(x: Tensor, ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]: ...
@op(EmbeddingSpec)
def embedding(ids: Tensor, weight: Weight, dtype: dtype) -> Tensor: ...
@op(EncoderAttentionSpec)
def encoder_attention(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, scale: float) -> Tensor: ...
def exclude_top_choices(logits: Tensor, batch: LogitsBatch) -> None: ...
@op(ExpertsSpec)
def experts(x: Tensor, rounded: Quantized | None, gate_up: Weight, down: Weight, ids: Tensor, weights: Tensor, shared: Tensor | None, kind: str, gated: bool = True, biases: tuple[Tensor, Tensor] | None = None, swiglu: Swiglu | None = None, adapt: Callable[[int, Tensor, Tensor, Tensor | None], None] | None = None) -> Tensor: ...
@op(GateSpec)
def gated_mul(x: Tensor, gate: Tensor, kind: str) -> Tensor: ...
@op(LinearSpec)
def grouped_linear(x: Tensor | Quantized, weight: Weight, offsets: Tensor, bias: Tensor | None = None) -> Tensor: ...
@op(HeadLinearSpec)
def head_linear(x: Tensor, weight: Weight) -> Tensor: ...
@op(NormSpec)
def layer_norm(x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor]: ...
def limit_thinking(logits: Tensor, batch: LogitsBatch) -> None: ...
@op(LinearSpec)
def linear(x: Tensor | Quantized, weight: Weight, bias: Tensor | None) -> Tensor: ...
@op(LinearSpec)
def linear_fp32(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor: ...
@op(MixtureSpec)
def local_experts(ids: Tensor, weights: Tensor, start: int, stop: int, absent: int) -> tuple[Tensor, Tensor]: ...
def logits_processor(examples: Callable[[int], Sequence[Private]]) -> Callable[[Callable[[Tensor, LogitsBatch], None]], Op]: ...
@op(LogitsSpec)
def logprobs(logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor, Tensor]: ...
@op(LookupSpec)
def lookup(history: Tensor, rows: Tensor, newest: Tensor, spec: LookupSpec) -> tuple[Tensor, Tensor]: ...
@op(LoraSpec)
def lora(out: Tensor, x: Tensor, weight: LoraWeight, slots: Tensor, ids: Tensor | None = None, places: Tensor | None = None) -> None: ...
def mask_logits(logits: Tensor, batch: LogitsBatch) -> None: ...
@op(StreamsSpec)
def mix_streams(x: Tensor, streams: Tensor | None, mixing: Tensor | None, weights: StreamWeights, spec: StreamsSpec, static_scale: float) -> tuple[Tensor, Tensor, Tensor | None, Quantized | None]: ...
@op(NormRopeSpec)
def norm_rope(inputs: Sequence[Tensor], weights: Sequence[Tensor | None], positions: Tensor, table: Tensor, spec: NormRopeSpec) -> list[Tensor]: ...
def op(spec: type[Spec], trial: Private, **options: Any) -> Callable[[Callable[..., Any]], Op]: ...
@op(LogitsSpec)
def penalize(logits: Tensor, history: Tensor, rows: Tensor, prompt_lens: Tensor, positions: Tensor, repetition: Tensor, frequency: Tensor, presence: Tensor) -> None: ...
def penalize_repeats(logits: Tensor, batch: LogitsBatch) -> None: ...
@op(PoolSpec)
def pool_tokens(hidden: Tensor, state: Tensor, rows: Tensor, starts: Tensor, lengths: Tensor, mode: Private) -> Tensor: ...
@op(QKNormSpec)
def qk_norm(q: Tensor, k: Tensor, sums: Tensor, weights: Tensor, eps: float, spec: QKNormSpec) -> tuple[Tensor, Tensor]: ...
@op(QuantizeSpec)
def quantize(x: Tensor, scheme: Activations, scale: float) -> Quantized: ...
@op(CollectiveSpec)
def reduce_scatter(x: Tensor, group: Group) -> Tensor: ...
@op(NormSpec)
def rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor]: ...
@op(NormPairSpec)
def rms_norm_pair(x: Tensor, y: Tensor, weights: tuple[Tensor, Tensor], eps: float, scheme: Activations | None, scale: float) -> tuple[Tensor, Tensor, Quantized | None]: ...
@op(QuantizeSpec)
def rms_norm_quantize(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, scheme: Activations, scale: float) -> tuple[Tensor, Tensor, Quantized]: ...
@op(RopeSpec)
def rope(q: Tensor, k: Tensor, positions: Tensor, table: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]: ...
@op(RouteSpec)
def route(logits: Tensor, bias: Tensor | None, spec: RouteSpec, table: Tensor | None = None, token_ids: Tensor | None = None) -> tuple[Tensor, Tensor]: ...
@op(LogitsSpec)
def sample(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor, keys: Tensor, positions: Tensor) -> Tensor: ...
@op(SoftCapSpec)
def soft_cap(logits: Tensor, cap: float) -> Tensor: ...
@op(QKNormSpec)
def square_sums(q: Tensor, k: Tensor) -> Tensor: ...

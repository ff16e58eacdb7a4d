class ActivationQuantizeSpec(QuantizeSpec, Spec, Struct):
    def __init__(self, dtype, width, scheme, kind, gated): ...
    dtype: str
    tolerance: float
    width: int
    scheme: Activations
    kind: str
    gated: bool
class ActivationSpec(Spec, Struct):
    def __init__(self, dtype, kind, width, gated): ...
    dtype: str
    tolerance: float
    kind: str
    width: int
    gated: bool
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
class ExpertsSpec(Spec, Struct):
    def __init__(self, dtype, width, inner, experts, top_k, kind, gate_up, down, partial=False): ...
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
class HeadLinearSpec(Spec, Struct):
    def __init__(self, dtype, heads, outputs, inputs, packing): ...
    dtype: str
    tolerance: float
    heads: int
    outputs: int
    inputs: int
    packing: Packing
class LinearSpec(Spec, Struct):
    def __init__(self, dtype, outputs, inputs, packing, bias, rounded=False): ...
    dtype: str
    tolerance: float
    outputs: int
    inputs: int
    packing: Packing
    bias: bool
    rounded: bool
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
class MixtureSpec(Spec, Struct):
    def __init__(self, dtype, width, experts, top_k): ...
    dtype: str
    tolerance: float
    width: int
    experts: int
    top_k: int
class NormSpec(Spec, Struct):
    def __init__(self, dtype, width, bias=False, heads=0): ...
    dtype: str
    tolerance: float
    width: int
    bias: bool
    heads: int
class Op:
    def __init__(self, name: str, reference: Callable[..., Any], spec: type[Spec], trial: Private, path: str, tolerance: float = 1e-05, outliers: float = 0, heavy: bool = False, fusion: bool = False, stateful: bool = False, capturable: bool = True) -> None: ...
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
    def __call__(self, *args: Any) -> Any: ...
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
    def __init__(self, dtype, experts, top_k, scoring='softmax', bias=False, groups=1, top_groups=1, group_best=1, norm=0, scale=1): ...
    dtype: str
    tolerance: float
    experts: int
    top_k: int
    scoring: Literal['softmax', 'sigmoid']
    bias: bool
    groups: int
    top_groups: int
    group_best: int
    norm: float
    scale: float
class Samples:
    def __init__(self, spec: Spec, platform: Platform, repack: Private | None = None) -> None: ...
    generator: Any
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
class Spec(Struct):
    def __init__(self, dtype): ...
    dtype: str
    tolerance: float
@op(ActivationSpec)
def activation(x: Tensor, kind: str, gated: bool) -> Tensor: ...
@op(ActivationQuantizeSpec)
def activation_quantize(x: Tensor, kind: str, gated: bool, scheme: Activations, scale: float) -> Quantized: ...
@op(CollectiveSpec)
def all_gather(x: Tensor, group: Group) -> Tensor: ...
@op(CollectiveSpec)
def all_reduce(x: Tensor, group: Group) -> Tensor: ...
@op(MixtureSpec)
def combine(y: Tensor, places: Tensor, weights: Tensor, shared: Tensor | None) -> Tensor: ...
@op(MixtureSpec)
def dispatch(x: Tensor, ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]: ...
@op(EmbeddingSpec)
def embedding(ids: Tensor, weight: Weight, dtype: dtype) -> Tensor: ...
@op(ExpertsSpec)
def experts(x: Tensor, rounded: Quantized | None, gate_up: Weight, down: Weight, ids: Tensor, weights: Tensor, shared: Tensor | None, kind: str) -> Tensor: ...
@op(LinearSpec)
def grouped_linear(x: Tensor | Quantized, weight: Weight, offsets: Tensor) -> Tensor: ...
@op(HeadLinearSpec)
def head_linear(x: Tensor, weight: Weight) -> Tensor: ...
@op(NormSpec)
def layer_norm(x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor]: ...
@op(LinearSpec)
def linear(x: Tensor | Quantized, weight: Weight, bias: Tensor | None) -> Tensor: ...
@op(LogitsSpec)
def logprobs(logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor, Tensor]: ...
@op(LookupSpec)
def lookup(history: Tensor, rows: Tensor, newest: Tensor, spec: LookupSpec) -> tuple[Tensor, Tensor]: ...
def op(spec: type[Spec], trial: Private, **options: Any) -> Callable[[Callable[..., Any]], Op]: ...
@op(LogitsSpec)
def penalize(logits: Tensor, history: Tensor, rows: Tensor, prompt_lens: Tensor, positions: Tensor, repetition: Tensor, frequency: Tensor, presence: Tensor) -> None: ...
@op(QuantizeSpec)
def quantize(x: Tensor, scheme: Activations, scale: float) -> Quantized: ...
@op(NormSpec)
def rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor]: ...
@op(QuantizeSpec)
def rms_norm_quantize(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, scheme: Activations, scale: float) -> tuple[Tensor, Tensor, Quantized]: ...
@op(RopeSpec)
def rope(q: Tensor, k: Tensor, positions: Tensor, table: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]: ...
@op(RouteSpec)
def route(logits: Tensor, bias: Tensor | None, spec: RouteSpec) -> tuple[Tensor, Tensor]: ...
@op(LogitsSpec)
def sample(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor, keys: Tensor, positions: Tensor) -> Tensor: ...

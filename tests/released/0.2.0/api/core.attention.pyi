class AdvanceSpec(Spec, Struct):
    def __init__(self, dtype, page_size): ...
    dtype: str
    tolerance: float
    page_size: int
class AttentionBackend(ABC):
    def __init__(self, spec: Any) -> None: ...
    rotates: Any
    absorbs: Any
    layout: str | None
    captures_prepare: Any
    splits_itself: Any
    spec: Any
    def page_shapes(self) -> dict[str, tuple[int, ...]]: ...
    def prepare(self, batch: Batch) -> None: ...
    @abstractmethod
    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor: ...
class AttentionSpec(Spec, Struct):
    def __init__(self, dtype, heads, kv_heads, head_dim, scale, cache, rotary_dim=0, interleaved=False, sinks=False, soft_cap=0, chunked=False, shared_kv=False, block_size=0, top_blocks=0, two_way=False, rope_positions=False, write_only=False): ...
    dtype: str
    tolerance: float
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    cache: CacheSpec
    rotary_dim: int
    interleaved: bool
    sinks: bool
    soft_cap: float
    chunked: bool
    shared_kv: bool
    block_size: int
    top_blocks: int
    two_way: bool
    rope_positions: bool
    write_only: bool
class Batch:
    def __init__(self, token_ids: Tensor, positions: Tensor, slots: Tensor, query_starts: Tensor, context_lens: Tensor, rows: Tensor, page_table: Tensor, initial_slots: Tensor | None = None, prefills: tuple[Prefill, ...] | None = None, rope_positions: Tensor | None = None, span_ends: Tensor | None = None, images: Private | None = None) -> None: ...
    token_ids: Tensor
    positions: Tensor
    slots: Tensor
    query_starts: Tensor
    context_lens: Tensor
    rows: Tensor
    page_table: Tensor
    initial_slots: Tensor | None
    prefills: tuple[Prefill, ...] | None
    rope_positions: Tensor | None
    span_ends: Tensor | None
    images: Private | None
    def with_images(self, embeddings: Tensor) -> Tensor: ...
    def outside_graph(self, function: Callable[..., Any], *args: Any) -> Any: ...
    def split(self) -> tuple[Batch | None, Batch | None]: ...
class BlockIndexSpec(Spec, Struct):
    def __init__(self, dtype, heads, head_dim, block_size, top_blocks, local_blocks, cache): ...
    dtype: str
    tolerance: float
    heads: int
    head_dim: int
    block_size: int
    top_blocks: int
    local_blocks: int
    cache: CacheSpec
class Cache:
    def __init__(self, tensors: Mapping[str, Tensor], scales: Mapping[str, float]) -> None: ...
    tensors: Mapping[str, Tensor]
    scales: Mapping[str, float]
    def write(self, name: str, slots: Tensor, values: Tensor) -> None: ...
    def read(self, name: str, pages: Tensor, length: int) -> Tensor: ...
class CacheSpec(Struct):
    def __init__(self, tensors, dtype, page_size, window=None, ratio=1, per_request=False): ...
    tensors: tuple[tuple[str, int, int], ...]
    dtype: str
    page_size: int
    window: int | None
    ratio: int
    per_request: bool
class CompressSpec(Spec, Struct):
    def __init__(self, dtype, width, ratio, overlap, cache): ...
    dtype: str
    tolerance: float
    width: int
    ratio: int
    overlap: bool
    cache: CacheSpec
class CompressedSpec(Spec, Struct):
    def __init__(self, dtype, heads, head_dim, rotary_dim, scale, cache, entries=None, top_k=0): ...
    dtype: str
    tolerance: float
    heads: int
    head_dim: int
    rotary_dim: int
    scale: float
    cache: CacheSpec
    entries: CacheSpec | None
    top_k: int
    def entry_batch(self, batch: Batch) -> Batch: ...
class ConvSpec(Spec, Struct):
    def __init__(self, dtype, channels, kernel_size, bias, cache): ...
    dtype: str
    tolerance: float
    channels: int
    kernel_size: int
    bias: bool
    cache: CacheSpec
class DeltaRuleSpec(Spec, Struct):
    def __init__(self, dtype, key_heads, value_heads, key_dim, value_dim, cache): ...
    dtype: str
    tolerance: float
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    cache: CacheSpec
class GatedNormSpec(Spec, Struct):
    def __init__(self, dtype, groups, width, gate_first): ...
    dtype: str
    tolerance: float
    groups: int
    width: int
    gate_first: bool
class IndexSpec(Spec, Struct):
    def __init__(self, dtype, heads, head_dim, top_k, cache): ...
    dtype: str
    tolerance: float
    heads: int
    head_dim: int
    top_k: int
    cache: CacheSpec
class LatentSpec(Spec, Struct):
    def __init__(self, dtype, heads, latent_dim, rope_dim, scale, sparse, cache, interleaved=False, key_dim=0, value_dim=0): ...
    dtype: str
    tolerance: float
    heads: int
    latent_dim: int
    rope_dim: int
    scale: float
    sparse: bool
    cache: CacheSpec
    interleaved: bool
    key_dim: int
    value_dim: int
class PagedSlotsSpec(Spec, Struct):
    def __init__(self, dtype, page_size, ratio): ...
    dtype: str
    tolerance: float
    page_size: int
    ratio: int
class Prefill(NamedTuple):
    def __init__(self, tokens, context_len): ...
    tokens: int
    context_len: int
class ScanSpec(Spec, Struct):
    def __init__(self, dtype, groups, heads, state_dim, head_dim, cache): ...
    dtype: str
    tolerance: float
    groups: int
    heads: int
    state_dim: int
    head_dim: int
    cache: CacheSpec
class StateSlotsSpec(Spec, Struct):
    def __init__(self, dtype, page_size, working): ...
    dtype: str
    tolerance: float
    page_size: int
    working: int
@op(AdvanceSpec)
def advance(batch: Batch, tokens: Tensor, computed: Tensor, last_position: int, spec: AdvanceSpec) -> None: ...
@op(AttentionSpec)
def attention(batch: Batch, cache: Cache, *inputs: Any) -> Tensor: ...
@op(BlockIndexSpec)
def block_indexer(batch: Batch, cache: Cache, *inputs: Any) -> Tensor: ...
@op(ConvSpec)
def causal_conv(batch: Batch, cache: Cache, *inputs: Any) -> Tensor: ...
@op(CompressSpec)
def compress(batch: Batch, cache: Cache, *inputs: Any) -> Tensor: ...
@op(CompressedSpec)
def compressed_attention(batch: Batch, cache: Cache, *inputs: Any) -> Tensor: ...
@op(DeltaRuleSpec)
def gated_delta_rule(batch: Batch, cache: Cache, *inputs: Any) -> Tensor: ...
@op(GatedNormSpec)
def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, spec: GatedNormSpec) -> Tensor: ...
@op(IndexSpec)
def indexer(batch: Batch, cache: Cache, *inputs: Any) -> Tensor: ...
@op(LatentSpec)
def mla(batch: Batch, cache: Cache, *inputs: Any) -> Tensor: ...
@op(PagedSlotsSpec)
def paged_slots(batch: Batch, lengths: Tensor, spec: PagedSlotsSpec) -> None: ...
@op(ScanSpec)
def ssm_scan(batch: Batch, cache: Cache, *inputs: Any) -> Tensor: ...
@op(StateSlotsSpec)
def state_slots(batch: Batch, lengths: Tensor, verifying: bool, spec: StateSlotsSpec) -> None: ...

class AdvanceSpec(Spec, Struct):
    def __init__(self, dtype, page_size): ...
    dtype: str
    tolerance: float
    page_size: int
class AttentionBackend(ABC):
    def __init__(self, spec: Any) -> None: ...
    rotates: Any
    spec: Any
    def page_shapes(self) -> dict[str, tuple[int, ...]]: ...
    def prepare(self, batch: Batch) -> None: ...
    @abstractmethod
    def __call__(self, batch: Batch, cache: Cache, *inputs: Any) -> Tensor: ...
class AttentionSpec(Spec, Struct):
    def __init__(self, dtype, heads, kv_heads, head_dim, scale, cache, rotary_dim=0, interleaved=False): ...
    dtype: str
    tolerance: float
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    cache: CacheSpec
    rotary_dim: int
    interleaved: bool
class Batch:
    def __init__(self, token_ids: Tensor, positions: Tensor, slots: Tensor, query_starts: Tensor, context_lens: Tensor, rows: Tensor, page_table: Tensor) -> None: ...
    token_ids: Tensor
    positions: Tensor
    slots: Tensor
    query_starts: Tensor
    context_lens: Tensor
    rows: Tensor
    page_table: Tensor
class Cache:
    def __init__(self, tensors: Mapping[str, Tensor], scales: Mapping[str, float]) -> None: ...
    tensors: Mapping[str, Tensor]
    scales: Mapping[str, float]
    def write(self, name: str, slots: Tensor, values: Tensor) -> None: ...
    def read(self, name: str, pages: Tensor, length: int) -> Tensor: ...
class CacheSpec(Struct):
    def __init__(self, tensors, dtype, page_size, window=None): ...
    tensors: tuple[tuple[str, int, int], ...]
    dtype: str
    page_size: int
    window: int | None
class IndexSpec(Spec, Struct):
    def __init__(self, dtype, heads, head_dim, top_k, cache): ...
    dtype: str
    tolerance: float
    heads: int
    head_dim: int
    top_k: int
    cache: CacheSpec
class LatentSpec(Spec, Struct):
    def __init__(self, dtype, heads, latent_dim, rope_dim, scale, sparse, cache, interleaved=False): ...
    dtype: str
    tolerance: float
    heads: int
    latent_dim: int
    rope_dim: int
    scale: float
    sparse: bool
    cache: CacheSpec
    interleaved: bool
@op(AdvanceSpec)
def advance(batch: Batch, tokens: Tensor, computed: Tensor, last_position: int, spec: AdvanceSpec) -> None: ...
@op(AttentionSpec)
def attention(batch: Batch, cache: Cache, *inputs: Tensor) -> Tensor: ...
@op(IndexSpec)
def indexer(batch: Batch, cache: Cache, *inputs: Any) -> Tensor: ...
@op(LatentSpec)
def mla(batch: Batch, cache: Cache, *inputs: Any) -> Tensor: ...

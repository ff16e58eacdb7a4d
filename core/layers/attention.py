"""The layers of multi-head and grouped-query attention."""

import torch
from torch import Tensor

from core.attention import AttentionSpec, Batch, attention
from core.errors import StartupError
from core.ipc import heartbeat
from core.layers.caching import CachingLayer
from core.layers.layer import Context
from core.layers.rotary import Rotary
from core.platforms import Platform


class Attention(CachingLayer):
    """Causal attention, which rotates q and k if it has a `rotary`, and caches k and v."""

    two_way = False
    """Whether the tokens of an image, or of a block of drafts, all see each other."""

    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_dim: int,
        *,
        rotary: Rotary | None = None,
        scale: float | None = None,
        window: int | None = None,
        chunked: bool = False,
        sinks: bool | str = False,
        soft_cap: float | None = None,
        shared_kv: bool = False,
        blocks: tuple[int, int] = (0, 0),
        write_only: bool = False,
    ) -> None:
        """A query sees the last `window` tokens or, if `chunked`, those of its own chunk of that
        size. With `sinks`, the parent module's tensor `sinks` [heads] joins each softmax; a string
        gives it another name. Scores are limited to `soft_cap` by a tanh. `shared_kv` lets a
        `SharedKVAttention` read the cache. With `blocks`, a size and a count, a query sees only the
        blocks that a `BlockIndex` selects for it. `write_only` lets a call have None for q.
        """
        super().__init__()
        if heads % kv_heads:
            raise StartupError(f"{heads} attention heads cannot share {kv_heads} KV heads evenly.")
        if (chunked and not window) or (window or 0) < 0:
            raise StartupError(f"An attention window or chunk must be positive, not {window}.")
        self.heads, self.kv_heads, self.head_dim = heads, kv_heads, head_dim
        self.rotary, self.window, self.chunked = rotary, window, chunked
        self.scale = float(head_dim**-0.5 if scale is None else scale)
        self.sinks = "sinks" if sinks is True else sinks or ""
        self.soft_cap, self.shared_kv = float(soft_cap or 0), shared_kv
        self.blocks, self.write_only = blocks, write_only
        self._sink_logits: tuple[Tensor, ...] = ()

    def plan(self, context: Context, name: str) -> None:
        queries, keys = context.split_heads(self.heads, self.kv_heads)
        if self.rotary:
            self.rope = self.rotary.site(context, queries.width, keys.width, self.head_dim)
            if self.write_only:
                self._key_rope = self.rotary.site(context, keys.width, keys.width, self.head_dim)
        self.cache_shares = (keys,)
        tensors = [(each, keys.width, self.head_dim) for each in "kv"]
        cache = self.plan_cache(context, name, *tensors, window=self.window, scaled_as="kv")
        spec = AttentionSpec(
            context.dtype,
            heads=queries.width,
            kv_heads=keys.width,
            head_dim=self.head_dim,
            scale=self.scale,
            cache=cache,
            rotary_dim=self.rotary.width if self.rotary else 0,
            interleaved=bool(self.rotary and self.rotary.interleaved),
            sinks=bool(self.sinks),
            soft_cap=self.soft_cap,
            chunked=self.chunked,
            shared_kv=self.shared_kv,
            block_size=self.blocks[0],
            top_blocks=self.blocks[1],
            two_way=self.two_way,
            write_only=self.write_only,
            rope_positions=bool(self.rotary and self.rotary.axes),
        )
        self.site = context.site(attention, spec)
        self._plan_sinks(context, name)

    def _plan_sinks(self, context: Context, name: str) -> None:
        self._sinks_name = f"{name.rpartition('.')[0]}.{self.sinks}"
        if self.sinks:
            context.checkpoint.expect(self._sinks_name, (self.heads,))

    def load(self, context: Context) -> None:
        super().load(context)
        self._load_sinks(context)

    def _load_sinks(self, context: Context) -> None:
        if self.sinks:
            own = context.split_heads(self.heads, self.kv_heads)[0]
            self._sink_logits = (
                context.read_tensor(self._sinks_name, (self.heads,), torch.float32, own),
            )

    def forward(
        self, q: Tensor | None, k: Tensor, v: Tensor, batch: Batch, selected: Tensor | None = None
    ) -> Tensor:
        """Takes each as [tokens, heads, head_dim], and returns [tokens, heads * head_dim].

        Without q, it only caches k and v, and the result is empty.
        """
        return self._write(k, v, batch) if q is None else self._attend(q, k, v, batch, selected)

    def _write(self, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        extras, rotary = self._sink_logits, self.rotary
        if rotary and self.backend.rotates:
            extras = (*extras, rotary.table)
        elif rotary:  # the op needs queries, so it is given the keys twice
            k = self._key_rope.run(k, k, batch.positions, rotary.table, rotary.interleaved)[1]
        return self.site.run(batch, self.cache, None, k, v, *extras)

    def _attend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        batch: Batch,
        selected: Tensor | None = None,
    ) -> Tensor:
        heartbeat.tick()  # shows progress even in a model that has no `Stack`
        extras = self._sink_logits if selected is None else (*self._sink_logits, selected)
        if rotary := self.rotary:
            positions = batch.rope_positions if rotary.axes else batch.positions
            rope = (positions, rotary.table, rotary.interleaved)
            if self.backend.rotates:
                extras = (*extras, rotary.table)
            elif k is None:  # the op needs keys, so it is given some of the queries
                q = self.rope.run(q, q[:, : self.backend.spec.kv_heads], *rope)[0]
            else:
                q, k = self.rope.run(q, k, *rope)
        return self.site.run(batch, self.cache, q, k, v, *extras).flatten(1)


class SharedKVAttention(Attention):
    """Attention over the keys and values of an earlier layer, with no cache of its own."""

    def __init__(self, source: Attention) -> None:
        """It attends exactly as `source` does, which must be built with `shared_kv=True`."""
        if not source.shared_kv:
            raise StartupError("The source of a SharedKVAttention needs shared_kv=True.")
        shape = (source.heads, source.kv_heads, source.head_dim)
        super().__init__(*shape, rotary=source.rotary, window=source.window, sinks=source.sinks)
        self._source = [source]  # in a list, so that it is not registered as a submodule

    @property
    def source(self) -> Attention:
        return self._source[0]

    def plan(self, context: Context, name: str) -> None:
        self.site = self.source.site  # one backend, so both agree on the cache's layout
        if self.rotary:
            self.rope = self.source.rope
        self._plan_sinks(context, name)

    def load(self, context: Context) -> None:
        self._load_sinks(context)

    @property
    def page_bytes(self) -> int:
        return 0

    def allocate(self, pages: int, platform: Platform) -> None:
        self.cache = self.source.cache

    def forward(self, q: Tensor, batch: Batch) -> Tensor:  # type: ignore[override]
        """Takes q [tokens, heads, head_dim], and returns [tokens, heads * head_dim]."""
        return self._attend(q, None, None, batch)

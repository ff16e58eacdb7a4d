"""The base class of vision towers, which turn an image's pixels into embeddings."""

import math
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from core import ops
from core.errors import StartupError
from core.ipc import heartbeat
from core.layers.attention import Attention
from core.layers.layer import Context, Layer
from core.layers.model import Model, ModelConfig
from core.layers.rotary import Rotary
from core.messages import ImageSpan
from core.platforms import Stream
from core.step.images import VisionSpec
from core.step.rope_offsets import offset_positions

_MIN_CACHED_TOKENS = 16384
_ACTIVATIONS_PER_PIXEL = 24
"""A bound on the values that a tower holds at once, for each byte of the image that it encodes."""


class VisionTower(Layer):
    """The encoder of a multimodal checkpoint's images, with its projection to the decoder's width.

    It is made of ordinary torch modules, such as transformers' own, and runs outside any graph.
    Every tensor-parallel rank of the first pipeline stage has all of it. It encodes one image at a
    time, so an image's embeddings do not depend on the batch, and it keeps the latest of them.
    """

    def __init__(self, config: ModelConfig) -> None:
        """`config` is the whole of config.json, with the decoder's under `text_config`."""
        super().__init__()
        self.config = config
        self.cache: OrderedDict[bytes, Tensor] = OrderedDict()
        """The embeddings of recent images by their digests, least recently used first."""
        # In lists, so that they are not registered as submodules.
        self._network: list[nn.ModuleDict] = []
        self._rotary: list[Rotary] = []

    def build(self) -> dict[str, nn.Module]:
        """Return new modules, by their names in the checkpoint. They need not be initialised."""
        raise NotImplementedError

    def encode(self, modules: nn.ModuleDict, pixels: Tensor, grid: tuple[int, int]) -> Tensor:
        """Return the embeddings [tokens, hidden] of a `Tile`, whose pixels are normalised."""
        raise NotImplementedError

    def spellings(self, name: str) -> Sequence[str]:
        """The names that a checkpoint may have for a tensor of `build`'s, after any `model.`."""
        return [name]

    def attends_both_ways(self, layer: Attention) -> bool:
        """Whether an image's tokens all see each other in that layer of the decoder. It is asked
        only if the image processor is `two_way`."""
        return True

    def rope_axes(self, pairs: int) -> Sequence[int] | None:
        """For multimodal rope, what turns each pair of the decoder's: 0 is the image's position, 1
        a token's row in it, and 2 its column. None if an image's tokens are numbered as text is."""
        return None

    @property
    def rotary(self) -> Rotary | None:
        """The decoder's rotary embedding, if it is multimodal."""
        return self._rotary[0] if self._rotary else None

    def find_tensors(self, context: Context) -> None:
        """Raises StartupError unless the checkpoint has the whole tower, unquantised."""
        with torch.device("meta"):
            wanted = nn.ModuleDict(self.build()).state_dict()
        checkpoint, self._tensors = context.checkpoint, {}
        for name, tensor in wanted.items():
            names = [f"model.{each}" for each in self.spellings(name)]
            stored, shape = next((n for n in names if n in checkpoint), names[0]), (*tensor.shape,)
            self._tensors[name] = stored, shape
            if checkpoint.synthetic:
                continue
            if stored not in checkpoint:
                raise StartupError(f"The checkpoint has no tensor {stored} of its vision tower.")
            dtype, found = checkpoint.describe(stored)
            if not dtype.is_floating_point or dtype.itemsize < 2:
                raise StartupError(f"The vision tower's {stored} is quantised.")
            if found != shape:
                problem = f"has the shape {list(found)}, but the config implies {list(shape)}"
                raise StartupError(f"The vision tower's {stored} {problem}.")

    def attach(self, model: Model, spec: VisionSpec) -> None:
        """Become a part of the model, and tell its layers how they treat images."""
        self.spec = spec
        for layer in model.modules():
            if isinstance(layer, Attention):
                layer.two_way = spec.two_way and self.attends_both_ways(layer)
            elif isinstance(layer, Rotary) and (axes := self.rope_axes(layer.width // 2)):
                layer.axes, self._rotary = tuple(axes), [layer]
        model.vision = self

    def plan(self, context: Context, name: str) -> None:
        self.held = context.groups.stages.rank == 0
        self.max_cached_tokens = max(_MIN_CACHED_TOKENS, 2 * self.spec.max_tokens)
        self.dtype: torch.dtype = getattr(torch, context.dtype)
        for stored, shape in self._tensors.values():
            context.checkpoint.expect(stored, shape)
        if self.rotary:
            self.offset_site = context.site(offset_positions, ops.Spec("int32"))

    def nbytes(self, context: Context) -> int:
        values = sum(math.prod(shape) for _, shape in self._tensors.values())
        return self.held * values * self.dtype.itemsize

    @property
    def workspace_bytes(self) -> int:
        """An estimate of the memory for a full cache, and for encoding the largest image."""
        cached = self.max_cached_tokens * self.config.text_config["hidden_size"]
        working = _ACTIVATIONS_PER_PIXEL * math.prod(self.spec.largest_shape)
        return self.held * (cached + working) * self.dtype.itemsize

    def load(self, context: Context) -> None:
        from transformers.initialization import no_init_weights

        self.cache.clear()
        if not self.held or context.platform.absent:
            return
        with no_init_weights():  # not on the meta device, since it computes some of its buffers
            network = nn.ModuleDict(self.build())
        values = {name: context.read_tensor(*stored) for name, stored in self._tensors.items()}
        network.load_state_dict(values, assign=True)
        for blocks in (each for each in network.modules() if isinstance(each, nn.ModuleList)):
            for block in blocks:
                block.register_forward_hook(lambda *_: heartbeat.tick())
        self._network = [network.requires_grad_(False).eval().to(context.platform.device)]

    def embeddings(self, image: ImageSpan, stream: Stream) -> Tensor:
        """Return an image's embeddings, from the cache if they are there."""
        if image.digest in self.cache:
            self.cache.move_to_end(image.digest)
            return self.cache[image.digest]
        pixels = stream.upload(np.frombuffer(image.pixels, np.uint8).reshape(image.shape).copy())
        by_colour = np.array([self.spec.scale, self.spec.shift], np.float32)
        scale, shift = stream.upload(by_colour).view(2, -1, *[1] * (pixels.dim() - 2))
        encoded = self.encode(self._network[0], (pixels * scale + shift).to(self.dtype), image.grid)
        self.cache[image.digest] = encoded = encoded.to(self.dtype)
        excess = sum(map(len, self.cache.values())) - self.max_cached_tokens
        while excess > 0:
            excess -= len(self.cache.popitem(last=False)[1])
        return encoded


def find_tower(model: nn.Module) -> VisionTower | None:
    return next((each for each in model.children() if isinstance(each, VisionTower)), None)

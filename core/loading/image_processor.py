"""The base class of image processors, which say how a model takes an image. Imports no torch."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image


class Tile(NamedTuple):
    """A part of an image, or all of it, which the vision tower encodes by itself into one unbroken
    run of tokens."""

    pixels: np.ndarray
    """Bytes [any, 3, ...] in the layout that the tower takes: resized, but not yet normalised."""
    grid: tuple[int, int]
    """The rows and columns of its tokens."""


class ImageProcessor:
    """The preprocessing of one model family's images: it resizes each, and writes the tokens that
    stand for it in a prompt.

    It runs in the front end, on several threads at once.
    """

    tunable: ClassVar[tuple[str, ...]] = ()
    """The options that --mm-processor-kwargs may set."""

    image_token: int
    """The id of the token whose embedding is replaced by one of an image's."""
    placeholder: int
    """The id of the one token that marks an image in a prompt, before it is expanded."""
    frame: tuple[Sequence[int], Sequence[int]] = ((), ())
    """The ids that a chat template writes before and after the placeholder."""
    two_way = False
    """Whether a tile's tokens all see each other, in any layer of the decoder."""
    normalization: Any
    """An object with the attributes of transformers' image processors that say how bytes become
    the tower's inputs: `do_rescale`, `rescale_factor`, `do_normalize`, `image_mean` and
    `image_std`."""

    def __init__(self, config: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        """`config` is the whole of config.json, and `options` is preprocessor_config.json."""

    def process(self, image: "Image") -> tuple[list[Tile], list[int | str]]:
        """Return the tiles of an RGB image, and the token ids and text that replace its
        placeholder. Those have `image_token` once for each token of each tile, in order.

        Raises ValueError if the model cannot take the image.
        """
        raise NotImplementedError

    def largest_tile(self, max_tokens: int) -> tuple[tuple[int, ...], tuple[int, int]]:
        """Return the shape and the grid of a tile with the most tokens that an image can get. It
        need not have more than `max_tokens`."""
        raise NotImplementedError

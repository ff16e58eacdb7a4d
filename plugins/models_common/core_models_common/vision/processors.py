"""The image processors. transformers' Pillow processors resize and cut an image, and its pixels
stay bytes until they are on the device.

Sizes that the tower fixes are taken from config.json, so that no other file can contradict them.
"""

import math
from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from core import ImageProcessor, Tile

if TYPE_CHECKING:
    from PIL.Image import Image

Options = Mapping[str, Any]
Processed = tuple[list[Tile], list[int | str]]
Largest = tuple[tuple[int, ...], tuple[int, int]]


class PillowProcessor(ImageProcessor):
    """The base of the processors that wrap one of transformers'."""

    def wrap(self, family: str, name: str, options: Options) -> None:
        module = import_module(f"transformers.models.{family}.image_processing_pil_{family}")
        given = {key: value for key, value in options.items() if value is not None}
        self.pil = getattr(module, name).from_dict(given | {"do_resize": True})
        self.normalization = self.pil

    def resize(self, image: "Image", **options: Any) -> Any:
        return self.pil(image, do_rescale=False, do_normalize=False, **options)


def _square_grid(tokens: int) -> tuple[int, int]:
    rows = math.isqrt(tokens)
    return rows, tokens // rows


class Qwen35Processor(PillowProcessor):
    """An image keeps about its own size, and has a token for each square of merged patches."""

    tunable = ("min_pixels", "max_pixels", "size")

    def __init__(self, config: Options, options: Options) -> None:
        vision = config["vision_config"]
        self.patch, self.merge = vision["patch_size"], vision["spatial_merge_size"]
        # The tower repeats the picture for each frame of a patch.
        fixed = {"patch_size": self.patch, "merge_size": self.merge, "temporal_patch_size": 1}
        self.wrap("qwen2_vl", "Qwen2VLImageProcessorPil", {**options, **fixed})
        self.image_token = self.placeholder = config["image_token_id"]
        self.frame = [config["vision_start_token_id"]], [config["vision_end_token_id"]]
        if not 0 < self.pil.size.shortest_edge <= self.pil.size.longest_edge:
            raise ValueError("min_pixels should be positive, and at most max_pixels")

    def process(self, image: "Image") -> Processed:
        resized = self.resize(image)
        _, rows, columns = (int(each) // self.merge for each in resized["image_grid_thw"][0])
        patches = resized["pixel_values"].astype(np.uint8).reshape(-1, 3, self.patch, self.patch)
        return [Tile(patches, (rows, columns))], [self.image_token] * (rows * columns)

    def largest_tile(self, max_tokens: int) -> Largest:
        tokens = self.pil.size.longest_edge // (self.patch * self.merge) ** 2
        rows, columns = _square_grid(max(1, min(tokens, max_tokens)))
        return (rows * columns * self.merge**2, 3, self.patch, self.patch), (rows, columns)


class SquareTileProcessor(PillowProcessor):
    """The base of the processors whose tower takes squares of one size."""

    side: int
    grid: tuple[int, int]

    def tiles(self, squares: Any) -> list[Tile]:
        return [Tile(np.asarray(each, np.uint8)[None], self.grid) for each in squares]

    def largest_tile(self, max_tokens: int) -> Largest:
        return (1, 3, self.side, self.side), self.grid


class Gemma3Processor(SquareTileProcessor):
    """An image is squeezed into one square. With pan and scan, a long one gets crops as well."""

    _CROPS = {
        "pan_and_scan_min_crop_size": 256,
        "pan_and_scan_max_num_crops": 4,
        "pan_and_scan_min_ratio_to_activate": 1.2,
    }
    tunable = ("do_pan_and_scan", *_CROPS)
    two_way = True

    def __init__(self, config: Options, options: Options) -> None:
        self.side = config["vision_config"]["image_size"]
        self.grid = _square_grid(config["mm_tokens_per_image"])
        crops = {name: options.get(name) or usual for name, usual in self._CROPS.items()}
        size = {"height": self.side, "width": self.side}
        self.wrap("gemma3", "Gemma3ImageProcessorPil", {**options, **crops, "size": size})
        self.image_token, self.placeholder = config["image_token_index"], config["boi_token_index"]
        tokens = [self.image_token] * math.prod(self.grid)
        self._square = ["\n\n", self.placeholder, *tokens, config["eoi_token_index"], "\n\n"]

    def process(self, image: "Image") -> Processed:
        tiles, square = self.tiles(self.resize(image)["pixel_values"]), self._square
        if len(tiles) == 1:
            return tiles, square
        # These are the words that the model was trained with.
        between = " and here are some crops to help you see better"
        crops = [" ", *square] * (len(tiles) - 1)
        return tiles, ["Here is the original image ", *square, between, *crops]


class Gemma4Processor(PillowProcessor):
    """An image keeps its proportions, and is scaled to at most `max_soft_tokens` tokens."""

    tunable = ("max_soft_tokens",)

    def __init__(self, config: Options, options: Options) -> None:
        vision = config["vision_config"]
        self.patch, self.pool = vision["patch_size"], vision["pooling_kernel_size"]
        fixed = {"patch_size": self.patch, "pooling_kernel_size": self.pool}
        self.wrap("gemma4", "Gemma4ImageProcessorPil", {**options, **fixed})
        self.image_token = self.placeholder = config["image_token_id"]
        self._begin, self._end = config["boi_token_id"], config["eoi_token_id"]
        self.two_way = config["text_config"].get("use_bidirectional_attention") == "vision"

    def process(self, image: "Image") -> Processed:
        resized = self.resize(image)
        width, height = (int(each) + 1 for each in resized["image_position_ids"][0].max(axis=0))
        patches = resized["pixel_values"][0, : width * height].astype(np.uint8)  # the rest pads
        pixels = patches.reshape(height, width, self.patch, self.patch, 3).transpose(4, 0, 2, 1, 3)
        grid = height // self.pool, width // self.pool
        tile = Tile(pixels.reshape(self._shape(grid)), grid)
        return [tile], [self._begin, *[self.image_token] * math.prod(grid), self._end]

    def largest_tile(self, max_tokens: int) -> Largest:
        grid = 14, self.pil.max_soft_tokens // 14  # which divides every choice
        return self._shape(grid), grid

    def _shape(self, grid: tuple[int, int]) -> tuple[int, ...]:
        """A tile is the whole picture, which each tower cuts in its own way."""
        return 1, 3, *(tokens * self.pool * self.patch for tokens in grid)


class Idefics3Processor(SquareTileProcessor):
    """For SmolVLM: an image is cut into labelled squares, which a small copy of it follows."""

    tunable = ("size", "do_image_splitting")
    _EDGE = "<fake_token_around_image>"

    def __init__(self, config: Options, options: Options) -> None:
        vision = config["vision_config"]
        self.side = vision["image_size"]
        tokens = self.side // vision["patch_size"] // config["scale_factor"]
        self.grid = tokens, tokens
        fixed = {"max_image_size": {"longest_edge": self.side}, "do_pad": False}
        self.wrap("idefics3", "Idefics3ImageProcessorPil", {**options, **fixed})
        self.image_token = self.placeholder = config["image_token_id"]
        if not self.pil.size.longest_edge or self.pil.size.longest_edge < 1:
            raise ValueError('size should be {"longest_edge": PIXELS}')

    def process(self, image: "Image") -> Processed:
        resized = self.resize(image, return_row_col_info=True)
        rows, columns = resized["rows"][0][0], resized["cols"][0][0]
        tokens, expansion = [self.image_token] * math.prod(self.grid), list[int | str]()
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                expansion += [f"{self._EDGE}<row_{row}_col_{column}>", *tokens]
            expansion.append("\n\n" if row == rows else "\n")
        expansion += [f"{self._EDGE}<global-img>", *tokens, self._EDGE]
        return self.tiles(resized["pixel_values"][0]), expansion

"""The vision towers, which are transformers' own modules."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, AutoModel

from core.layers import Attention, ModelConfig, VisionTower


class TransformersTower(VisionTower):
    """The base of the towers that are built from transformers' config for their model type."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.parsed = CONFIG_MAPPING[config.model_type].from_dict(config.to_dict())

    def module(self, name: str) -> Any:
        """Return a class of the model type's code."""
        family = self.config.model_type
        return getattr(import_module(f"transformers.models.{family}.modeling_{family}"), name)

    def encoder(self) -> nn.Module:
        return AutoModel.from_config(self.parsed.vision_config, attn_implementation="sdpa")


class Qwen35Tower(TransformersTower):
    """The tower of Qwen3.5, whose decoder turns by an image token's row and column."""

    def build(self) -> dict[str, nn.Module]:
        return {"visual": self.encoder()}

    def encode(self, modules: nn.ModuleDict, pixels: Tensor, grid: tuple[int, int]) -> Tensor:
        vision = self.parsed.vision_config
        frames = pixels[:, :, None].expand(-1, -1, vision.temporal_patch_size, -1, -1)
        patches = [[1, *(tokens * vision.spatial_merge_size for tokens in grid)]]
        sizes = torch.tensor(patches, device=pixels.device)
        return modules["visual"](frames.flatten(1), grid_thw=sizes).pooler_output

    def rope_axes(self, pairs: int) -> Sequence[int]:
        """The axes take turns, until those of rows and columns have had their sections."""
        sections = self.parsed.text_config.rope_parameters.get("mrope_section", (11, 11, 10))
        return [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs)]


class Gemma3Tower(TransformersTower):
    """SigLIP, whose patches are averaged in squares."""

    def build(self) -> dict[str, nn.Module]:
        self.parsed.vision_config.vision_use_head = False
        projector = self.module("Gemma3MultiModalProjector")(self.parsed)
        return {"vision_tower": self.encoder(), "multi_modal_projector": projector}

    def spellings(self, name: str) -> Sequence[str]:
        flat = name.replace("vision_tower.vision_model.", "vision_tower.")
        return [flat, flat.replace("vision_tower.", "vision_tower.vision_model.")]

    def encode(self, modules: nn.ModuleDict, pixels: Tensor, grid: tuple[int, int]) -> Tensor:
        patches = modules["vision_tower"](pixel_values=pixels).last_hidden_state
        return modules["multi_modal_projector"](patches)[0]


class Gemma4Tower(TransformersTower):
    """The tower of Gemma 4, which takes each patch with its column and row."""

    def build(self) -> dict[str, nn.Module]:
        configs = (self.parsed.vision_config, self.parsed.text_config)
        embedder = self.module("Gemma4MultimodalEmbedder")(*configs)
        return {"vision_tower": self.encoder(), "embed_vision": embedder}

    def encode(self, modules: nn.ModuleDict, pixels: Tensor, grid: tuple[int, int]) -> Tensor:
        patches, positions = _patches(pixels, self.parsed.vision_config.patch_size)
        encoded = modules["vision_tower"](pixel_values=patches, pixel_position_ids=positions)
        return modules["embed_vision"](encoded.last_hidden_state)

    def attends_both_ways(self, layer: Attention) -> bool:
        return layer.window is not None


class Gemma4UnifiedTower(Gemma4Tower):
    """Gemma 4 12B has no encoder. It projects the pixels of each token's square."""

    def build(self) -> dict[str, nn.Module]:
        configs = (self.parsed.vision_config, self.parsed.text_config)
        return {"embed_vision": self.module("Gemma4UnifiedVisionEmbedder")(*configs)}

    def spellings(self, name: str) -> Sequence[str]:
        if ".multimodal_embedder." in name:
            return [name.replace(".multimodal_embedder.", "."), name]
        return [name.replace("embed_vision.", "vision_embedder."), name]

    def encode(self, modules: nn.ModuleDict, pixels: Tensor, grid: tuple[int, int]) -> Tensor:
        squares = _patches(pixels, self.parsed.vision_config.model_patch_size)
        return modules["embed_vision"](*squares).pooler_output[0]


def _patches(picture: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """Cut a picture [1, colours, height, width] into squares, row after row. Returns their pixels
    [1, squares, side * side * colours], and their columns and rows [1, squares, 2]."""
    squares = picture[0].unfold(1, side, side).unfold(2, side, side).permute(1, 2, 3, 4, 0)
    rows, columns = (torch.arange(size, device=picture.device) for size in squares.shape[:2])
    positions = torch.cartesian_prod(rows, columns).flip(1)
    return squares.reshape(1, len(positions), -1), positions[None]


class Idefics3Tower(TransformersTower):
    """The tower of SmolVLM: SigLIP, whose patches are concatenated in squares."""

    def build(self) -> dict[str, nn.Module]:
        name = "SmolVLM" if self.config.model_type == "smolvlm" else "Idefics3"
        return {
            "vision_model": self.encoder(),
            "connector": self.module(f"{name}Connector")(self.parsed),
        }

    def encode(self, modules: nn.ModuleDict, pixels: Tensor, grid: tuple[int, int]) -> Tensor:
        patches = modules["vision_model"](pixel_values=pixels).last_hidden_state
        return modules["connector"](patches)[0]

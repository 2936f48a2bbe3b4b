"""Converts an image to a vision tower's inputs and to prompt markup, as the params of the tower's spec specify."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from executors.interface import Array
from gpuplan.inputs.image_resizing import RESAMPLING_FILTERS, RESIZE_POLICIES, ResizePolicy, Tile
from gpuplan.runtime.model_source import ModelSource
from specs.binding.binder import read_param
from specs.checkpoints.huggingface import PREPROCESSOR_CONFIG_FILE
from specs.ir.graph import Shape
from specs.parser.syntax_tree import ParamDeclaration
from specs.support.errors import UserError

if TYPE_CHECKING:
    from PIL import Image

MAX_VIEW_PIXELS = 1 << 25
MARKUP_PARAMS = ("image_prefix", "image_suffix", "tile_prefix", "tile_row_suffix", "tiles_suffix")


class ProcessedImage(NamedTuple):
    tower_inputs: Sequence[Mapping[str, Array]]  # of each run of the tower
    markup: Sequence[str | int]  # text that may hold special tokens, and the token count of each run
    grid: tuple[int, int] | None  # the rows and columns of tokens, or None if there are several runs


class ImageProcessor:
    """`marker` is what the chat template writes for an image, and `placeholder_token` is the text of an image token."""

    def __init__(self, tower: ModelSource) -> None:
        self._spec, self._checkpoint = spec, checkpoint = tower
        if checkpoint and checkpoint.format == "hf" and "preprocessor" not in checkpoint.metadata:
            raise UserError(
                f"{checkpoint.path} has no {PREPROCESSOR_CONFIG_FILE} to specify image preprocessing. Download it."
            )
        for name, declaration in spec.declarations.items():
            if isinstance(declaration, ParamDeclaration) and declaration.one_of:
                read_param(spec, checkpoint, name)  # rejects an unsupported setting
        self.policy = self._read_policy()
        self.marker, self.placeholder_token = (
            self._read_string_param("image_marker"),
            self._read_string_param("image_token"),
        )
        self._markup_texts = {name: self._read_string_param(name, "") for name in MARKUP_PARAMS}

    def process_image(self, image: Image.Image) -> ProcessedImage:
        """Resize and split the RGB `image`. This is thread-safe."""
        views = self.policy.create_views(image)
        tower_inputs = [self._split_into_patches(view.image) for view in views]
        markup: list[str | int] = []
        for previous_view, view, inputs in zip([None, *views], views, tower_inputs, strict=False):
            markup += [self._format_prefix(previous_view and previous_view.tile, view.tile), len(inputs["pixels"])]
        markup.append(self._markup_texts["image_suffix"])
        grid = self._count_tokens(views[0].image) if len(views) == 1 else None
        return ProcessedImage(tower_inputs, [part for part in markup if part], grid)

    def get_input_shapes(self, token_count: int) -> dict[str, Shape]:
        """Return the shapes of the tower's inputs for a view of `token_count` tokens."""
        patches_shape = token_count, self.policy.merge_size**2
        return {"pixels": (*patches_shape, self.policy.patch_size**2), "coordinates": (*patches_shape, 2), "grid": (2,)}

    def _format_prefix(self, previous_tile: Tile | None, tile: Tile | None) -> str:
        """Return the text before the tokens of `tile`, or of the whole image if it is None."""
        texts = self._markup_texts
        if tile is None:
            return (texts["tile_row_suffix"] + texts["tiles_suffix"] if previous_tile else "") + texts["image_prefix"]
        row, column = tile
        label = texts["tile_prefix"].replace("{row}", str(row + 1)).replace("{column}", str(column + 1))
        return texts["tile_row_suffix"] + label if row and not column else label

    def _count_tokens(self, image: Image.Image) -> tuple[int, int]:
        """Return the rows and columns of whole tokens. As in a convolution, the remaining pixels are dropped."""
        return image.height // self.policy.token_size, image.width // self.policy.token_size

    def _split_into_patches(self, image: Image.Image) -> dict[str, Array]:
        """Return the tower's inputs. Tokens, a token's patches and a patch's pixels are each in row-major order."""
        patch_size, merge_size, token_size = self.policy.patch_size, self.policy.merge_size, self.policy.token_size
        rows, columns = self._count_tokens(image)
        pixels = np.frombuffer(image.tobytes("raw", "RGBX"), "<i4").reshape(image.height, image.width)
        pixels = pixels[: rows * token_size, : columns * token_size]
        pixels = pixels.reshape(rows, merge_size, patch_size, columns, merge_size, patch_size)
        grid = rows * merge_size, columns * merge_size
        coordinates = np.indices(grid, np.int32).reshape(2, rows, merge_size, columns, merge_size)
        shapes = self.get_input_shapes(rows * columns)
        return {
            "pixels": pixels.transpose(0, 3, 1, 4, 2, 5).reshape(shapes["pixels"]),
            "coordinates": coordinates.transpose(1, 3, 2, 4, 0).reshape(shapes["coordinates"]),
            "grid": np.array(grid, np.int32),
        }

    def _read_policy(self) -> ResizePolicy:
        if (policy_name := self._read_string_param("resize_policy")) not in RESIZE_POLICIES:
            raise UserError(f"resize_policy must be one of {', '.join(RESIZE_POLICIES)}, got {policy_name!r}")
        policy_class, settings = RESIZE_POLICIES[policy_name], dict[str, Any]()
        for field in fields(policy_class):
            value = settings[field.name] = read_param(self._spec, self._checkpoint, field.name)
            if field.name == "resample":
                if not isinstance(value, int) or value not in RESAMPLING_FILTERS:
                    raise UserError(f"resample must be one of pillow's filters, 0 to 5, got {value}")
            elif field.type == "int" and not (type(value) is int and value > 0):
                raise UserError(f"the image setting {field.name} must be a positive integer, got {value!r}")
        policy = policy_class(**settings)
        if (pixel_count := policy.max_image_tokens * policy.token_size**2) > MAX_VIEW_PIXELS:
            raise UserError(
                f"{policy.max_image_tokens:,} image tokens have {pixel_count:,} pixels, which exceeds the limit of "
                f"{MAX_VIEW_PIXELS:,}; reduce max_image_tokens"
            )
        return policy

    def _read_string_param(self, name: str, default: str | None = None) -> str:
        value = read_param(self._spec, self._checkpoint, name)
        if not isinstance(text := default if value is None else value, str):
            raise UserError(f"the vision tower of {self._spec.path} needs a string as its param `{name}`, got {value}")
        return text

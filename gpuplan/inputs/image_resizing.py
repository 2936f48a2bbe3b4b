"""The resizing policies of vision towers. A spec names one in `resize_policy`, and its params are the policy's fields.

Each reproduces the arithmetic of a transformers processor, since one more row of patches changes every embedding.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from specs.support.integers import round_up

if TYPE_CHECKING:
    from PIL import Image

MAX_TILED_EDGE = 4096
RESAMPLING_FILTERS = range(6)  # the values of pillow's Image.Resampling

Tile = tuple[int, int]  # a row and a column


class View(NamedTuple):
    """The image of one run of the tower. `tile` is None if it shows the whole image."""

    image: Image.Image
    tile: Tile | None = None


@dataclass(frozen=True)
class ResizePolicy(ABC):
    patch_size: int
    merge_size: int  # the patches along a token's side
    max_image_tokens: int  # of one view
    resample: int

    @property
    def token_size(self) -> int:
        """The pixels along a token's side."""
        return self.patch_size * self.merge_size

    @property
    def min_image_tokens(self) -> int:
        """A lower bound on the tokens of one view."""
        return self.max_image_tokens

    @abstractmethod
    def create_views(self, image: Image.Image) -> list[View]: ...


@dataclass(frozen=True)
class Square(ResizePolicy):
    """Stretches every image to a square."""

    image_size: int

    def create_views(self, image: Image.Image) -> list[View]:
        return [View(image.resize((self.image_size, self.image_size), self.resample))]


class _AreaPolicy(ResizePolicy):
    def create_views(self, image: Image.Image) -> list[View]:
        rows, columns = self.choose_grid(image.height, image.width)
        return [View(image.resize((columns * self.token_size, rows * self.token_size), self.resample))]

    @abstractmethod
    def choose_grid(self, height: int, width: int) -> tuple[int, int]:
        """Return the rows and columns of tokens."""


@dataclass(frozen=True)
class FixedArea(_AreaPolicy):
    """Scales an image up or down to at most `max_image_tokens`, and keeps its aspect ratio."""

    @property
    def min_image_tokens(self) -> int:
        return self.max_image_tokens // 2  # rounding down loses the most when just under two rows become one

    def choose_grid(self, height: int, width: int) -> tuple[int, int]:
        scale = math.sqrt(self.max_image_tokens * self.token_size**2 / (height * width))
        rows, columns = (math.floor(scale * length / self.token_size) for length in (height, width))
        if rows and columns:
            return rows, columns
        length = min(max(height, width) // min(height, width), self.max_image_tokens)
        return (length, 1) if rows else (1, length)


@dataclass(frozen=True)
class BoundedArea(_AreaPolicy):
    """Rounds an image to whole tokens, and scales it only if its area is outside the bounds."""

    min_pixels: int
    max_pixels: int

    @property
    def min_image_tokens(self) -> int:
        return 1

    def choose_grid(self, height: int, width: int) -> tuple[int, int]:
        size = self.token_size
        max_pixels = min(self.max_pixels, self.max_image_tokens * size**2)
        rows, columns = round(height / size), round(width / size)
        if rows * columns * size**2 < self.min_pixels:
            scale = math.sqrt(self.min_pixels / (height * width))
            rows, columns = (math.ceil(length * scale / size) for length in (height, width))
            if rows * columns <= self.max_image_tokens:
                return rows, columns
        elif rows * columns * size**2 <= max_pixels:
            return rows, columns
        divisor = math.sqrt(height * width / max_pixels)
        rows, columns = (max(1, math.floor(length / divisor / size)) for length in (height, width))
        return min(rows, self.max_image_tokens), min(columns, self.max_image_tokens)


@dataclass(frozen=True)
class Tiles(ResizePolicy):
    """Scales an image's longer side to `longest_edge`, and cuts it into square tiles. The whole image follows them."""

    longest_edge: int
    tile_size: int
    splits_image: bool

    def create_views(self, image: Image.Image) -> list[View]:
        size = self.tile_size
        width, height = _scale_longer_side(*image.size, self.longest_edge, 2)
        if max(width, height) > MAX_TILED_EDGE:
            width, height = _scale_longer_side(width, height, MAX_TILED_EDGE, 1)
        image, tiles = image.resize((width, height), self.resample), []
        if self.splits_image:
            image = image.resize(
                _scale_longer_side(width, height, round_up(max(width, height), size), size), self.resample
            )
            tiles = [
                View(image.crop((left, top, left + size, top + size)), (top // size, left // size))
                for top in range(0, image.height, size)
                for left in range(0, image.width, size)
            ]
        return [*(tiles if len(tiles) > 1 else ()), View(image.resize((size, size), self.resample))]


def _scale_longer_side(width: int, height: int, length: int, multiple: int) -> tuple[int, int]:
    """Return the width and height at which the longer side is `length`, with the other rounded up to a `multiple`."""
    aspect_ratio = width / height
    if width >= height:
        return length, max(1, round_up(int(length / aspect_ratio), multiple))
    return max(1, round_up(int(length * aspect_ratio), multiple)), length


RESIZE_POLICIES: dict[str, type[ResizePolicy]] = {
    "square": Square,
    "fixed_area": FixedArea,
    "bounded_area": BoundedArea,
    "tiles": Tiles,
}

"""The token ranges of a sequence's images, and the rotary positions that depend on them."""

from collections.abc import Sequence
from typing import NamedTuple

# The optional inputs of a language model that reads images. `image_NAME` is an output of its encoder.
IMAGE_MASK_INPUT, IMAGE_INPUT_PREFIX, ROTARY_POSITIONS_INPUT = "is_image", "image_", "rotary_positions"


class ImageSpan(NamedTuple):
    """Consecutive tokens that receive rows of a vision tower's outputs."""

    start: int
    stop: int
    grid: tuple[int, int] | None = None  # rows and columns, if the tokens' rotary positions have several axes
    page_ids: Sequence[int] = ()  # of the rows, in the encoder's pool; empty if no step needs them


def find_image_span(spans: Sequence[ImageSpan], position: int) -> ImageSpan | None:
    return next((span for span in spans if span.start <= position < span.stop), None)


def get_rotary_position(spans: Sequence[ImageSpan], position: int) -> tuple[int, int, int]:
    """Return the time, row and column of the token at `position`, as in M-RoPE. For text they are equal.

    A grid advances the time by its longer side, and not by its token count.
    """
    time = position
    for start, stop, grid, _ in spans:
        if grid and position >= stop:
            time -= stop - start - max(grid)
        elif grid and position >= start:
            time -= position - start
            row, column = divmod(position - start, grid[1])
            return time, time + row, time + column
    return time, time, time

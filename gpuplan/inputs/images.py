"""Encodes an output array as a PNG image."""

import io

import numpy as np

from executors.interface import Array
from gpuplan.support.console import log_message
from specs.support.errors import UserError


def encode_png(name: str, array: Array) -> bytes:
    """Encode `array`, with floats in [0, 1] or integers in [0, 255]. Values outside that range extend the scale."""
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))):
        raise UserError(
            f"image output {name} must have shape [height, width] or [height, width, 3 or 4], "
            f"got {list(array.shape)}; use a .npz file"
        )
    try:
        from PIL import Image
    except ImportError:
        raise UserError("writing an image requires Pillow: pip install pillow") from None
    values = array.astype(np.float64)
    finite_values = values[np.isfinite(values)]
    white_level = 255 if array.dtype.kind == "i" else 1
    min_value, max_value = finite_values.min(initial=0), finite_values.max(initial=white_level)
    levels = (values - min_value) * 255 / (max_value - min_value)
    if max(-min_value, max_value - white_level) > white_level / 510:  # a smaller excess is lost in rounding
        log_message(f"{name} is not within 0 to {white_level}, so the image spans {min_value:g} to {max_value:g}.")
    pixels = np.rint(np.clip(np.nan_to_num(levels), 0, 255)).astype(np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).save(buffer, "PNG")
    return buffer.getvalue()

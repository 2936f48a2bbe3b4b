"""Decodes an image from a file, from bytes or from an array."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from specs.support.errors import UserError

try:
    from PIL import Image, ImageOps, UnidentifiedImageError
except ImportError:
    raise UserError("reading an image needs pillow: pip install pillow") from None

MAX_PIXEL_COUNT = 1 << 26
# Bytes may come from the network. Some of pillow's other decoders are rarely audited, and one runs Ghostscript.
INLINE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")


def read_image(source: Any, name: str | None = None) -> Image.Image:
    """Return `source` as an RGB image, with its EXIF orientation applied and transparency composited on white.

    `name` identifies a source that is not a path in an error message.
    """
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.ndim < 2 or source.shape[2:] not in ((), (3,), (4,)):
            actual_type = f"{source.dtype}{list(source.shape)}"
            raise UserError(
                f"an image array must be uint8[height, width], with 3 or 4 channels or none, got {actual_type}"
            )
        source = Image.fromarray(source)
    if not isinstance(source, Image.Image | str | Path | bytes):
        raise UserError(
            f"an image must be a file's path or bytes, a pillow image or a uint8 array, got {type(source).__name__}"
        )
    name = f"the image {source}" if isinstance(source, str | Path) else name or "the image"
    try:
        if isinstance(source, Image.Image):  # pillow may not have decoded it yet
            return _convert_to_rgb(source, name)
        with _open_image(source) as image:
            return _convert_to_rgb(image, name)
    except Image.DecompressionBombError:
        raise UserError(f"{name} exceeds the limit of {MAX_PIXEL_COUNT:,} pixels; scale it down") from None
    except UserError:
        raise
    except Exception as error:  # a decoder can raise any exception for corrupt data
        cause = "unknown format" if isinstance(error, UnidentifiedImageError) else getattr(error, "strerror", None)
        raise UserError(f"cannot read {name} ({cause or error}); pass a valid JPEG, PNG or WebP file") from None


def _open_image(source: str | Path | bytes) -> Image.Image:
    """Open `source`, reading only its header."""
    if isinstance(source, bytes):
        return Image.open(io.BytesIO(source), formats=INLINE_FORMATS)
    return Image.open(Path(source).expanduser())


def _convert_to_rgb(image: Image.Image, name: str) -> Image.Image:
    if not image.width * image.height:
        raise UserError(f"{name} has no pixels: its size is {image.width} x {image.height}")
    if image.width * image.height > MAX_PIXEL_COUNT:
        raise UserError(
            f"{name} has {image.width:,} x {image.height:,} pixels, "
            f"which exceeds the limit of {MAX_PIXEL_COUNT:,}; scale it down"
        )
    if image.mode in ("I", "F"):
        raise UserError(
            f"unsupported image mode {image.mode!r}: 32-bit pixels have no standard range; save it with 8 or 16 bits"
        )
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # pillow would clip these at 255
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")

"""Host codecs for the block formats that the gguf package cannot decode.

Quantized safetensors store codes and scales in separate tensors. They are read as *group formats*, such as INT4_G128,
whose block is a 4-byte header and then the codes of that many values. The header is an f32 scale. For integer codes,
which are unsigned, its low byte holds the zero point instead: a scale converted from 16 bits has zeros there.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

GROUP_HEADER_BYTES = 4
GROUP_SIZES = (2, 4, 8, 16, 32, 64, 128)
CODE_BITS = {"INT4": 4, "INT8": 8, "FP8": 8}


class BlockDecoder(NamedTuple):
    block_bytes: int
    decode: Callable[[np.ndarray], np.ndarray]  # from one row of bytes per block to one row of float32 per block


def unpack_codes(packed: np.ndarray, bits: int) -> np.ndarray:
    """Return one byte for each 4-bit or 8-bit code along the last axis of `packed`, from the lowest bits."""
    data = np.ascontiguousarray(packed).view(np.uint8)
    if bits == 8:
        return data
    pairs = data.astype("<u2")
    return np.asarray((pairs | pairs << 4) & 0x0F0F).view(np.uint8)


def pack_codes(codes: np.ndarray, bits: int) -> np.ndarray:
    """Pack one-byte `codes` into `bits` bits each along the last axis. This is the inverse of `unpack_codes`."""
    if bits == 8:
        return codes
    pairs = np.ascontiguousarray(codes).view("<u2")
    return np.asarray(pairs | pairs >> 4).astype(np.uint8)


def get_group_format(code_type: str, group_size: int) -> str:
    return f"{code_type}_G{group_size}"


def get_group_bytes(code_type: str, group_size: int) -> int:
    return GROUP_HEADER_BYTES + group_size * CODE_BITS[code_type] // 8


def encode_groups(packed_codes: np.ndarray, scales: np.ndarray, zero_points: np.ndarray | int = 0) -> np.ndarray:
    """Return the blocks of a group format, given the bytes `packed_codes`, and a scale and a zero point per block."""
    headers = np.ascontiguousarray(np.asarray(scales, "<f4").view("<u4") | zero_points).view(np.uint8)
    return np.concatenate([headers.reshape(scales.size, -1), packed_codes.reshape(scales.size, -1)], axis=1)


def _decode_integer_groups(bits: int, blocks: np.ndarray) -> np.ndarray:
    scales = (blocks[:, :GROUP_HEADER_BYTES].view("<u4") & 0xFFFFFF00).view("<f4")
    codes = unpack_codes(blocks[:, GROUP_HEADER_BYTES:], bits).astype(np.float32)
    return np.asarray((codes - blocks[:, :1]) * scales)


def _decode_fp8_groups(blocks: np.ndarray) -> np.ndarray:
    """Decode `blocks` of finite E4M3 codes. A code's fields, moved into those of an f16, give 1/256 of its value."""
    codes = blocks[:, GROUP_HEADER_BYTES:].astype(np.uint16)
    values = ((codes & 0x7F) << 7 | (codes & 0x80) << 8).view(np.float16).astype(np.float32) * 256
    return np.asarray(values * blocks[:, :GROUP_HEADER_BYTES].view("<f4"))


def _decode_q1_0(blocks: np.ndarray) -> np.ndarray:
    """Decode `blocks` of an f16 magnitude and 128 sign bits, which are set for the positive values."""
    magnitudes = blocks[:, :2].view("<f2").astype(np.float32)
    return np.where(np.unpackbits(blocks[:, 2:], axis=1, bitorder="little"), magnitudes, -magnitudes)


BLOCK_DECODERS = {"Q1_0": BlockDecoder(18, _decode_q1_0)} | {
    get_group_format(code_type, group_size): BlockDecoder(
        get_group_bytes(code_type, group_size),
        _decode_fp8_groups if code_type == "FP8" else partial(_decode_integer_groups, bits),
    )
    for code_type, bits in CODE_BITS.items()
    for group_size in GROUP_SIZES
}


def decode_blocks(data: np.ndarray, format_name: str) -> np.ndarray:
    block_bytes, decode = BLOCK_DECODERS[format_name]
    return decode(data.reshape(-1, block_bytes))

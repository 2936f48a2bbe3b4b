"""Writes random quantized safetensors from the formats' definitions, and returns their dequantized values."""

import json

import numpy as np

from specs.support.integers import ceil_div

DTYPE_NAMES = {"float32": "F32", "float16": "F16", "int32": "I32", "uint8": "U8", "int8": "F8_E4M3"}
FP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
AWQ_ROW_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def write_model_directory(directory, config, tensors):
    """Write config.json and model.safetensors. An int8 array holds FP8 codes, which NumPy lacks."""
    header, offset = {}, 0
    for name, values in tensors.items():
        offsets = [offset, offset := offset + values.nbytes]
        header[name] = {"dtype": DTYPE_NAMES[values.dtype.name], "shape": values.shape, "data_offsets": offsets}
    header_bytes = json.dumps(header).encode()
    directory.mkdir(exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    parts = [len(header_bytes).to_bytes(8, "little"), header_bytes, *(values.tobytes() for values in tensors.values())]
    (directory / "model.safetensors").write_bytes(b"".join(parts))
    return directory


def pack_words(codes, bits, order=None):
    """Pack the last axis of `codes` into int32 words, from the lowest bits. `order` permutes each word's codes."""
    groups = codes.reshape(*codes.shape[:-1], -1, 32 // bits)[..., order or slice(None)]
    return (groups.astype(np.int64) << np.arange(0, 32, bits)).sum(-1).astype(np.int32)


def generate_integer_weight(rng, shape, settings):
    """Return the tensors of an AWQ or GPTQ module by their last name component, and its [rows, columns] values."""
    (row_count, column_count), bits = shape, settings["bits"]
    groups = np.arange(column_count) // (column_count if settings["group_size"] == -1 else settings["group_size"])
    group_shape = (groups[-1] + 1, row_count)
    groups = rng.permutation(groups) if settings.get("desc_act") else groups
    codes, zero_points = rng.integers(0, 1 << bits, shape[::-1]), rng.integers(0, 1 << bits, group_shape)
    scales = (rng.uniform(0.2, 0.4, group_shape) / (1 << bits)).astype(np.float16)
    values = ((codes - zero_points[groups]) * scales[groups].astype(np.float32)).T.astype(np.float32)
    if settings["quant_method"] == "awq":
        qweight, qzeros = pack_words(codes, 4, AWQ_ROW_ORDER), pack_words(zero_points, 4, AWQ_ROW_ORDER)
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales}, values
    qzeros = pack_words(zero_points - (settings.get("checkpoint_format") != "gptq_v2"), bits)
    tensors = {"qweight": pack_words(codes.T, bits).T, "qzeros": qzeros, "scales": scales}
    return tensors | {"g_idx": groups.astype(np.int32)}, values


def generate_fp8_weight(rng, shape, scale_shape, tile_shape):
    """Return FP8 codes, their scales, and their values. Each tile of a matrix has one scale."""
    signs, magnitudes = rng.integers(0, 2, shape), rng.integers(0, 127, shape)
    exponents, mantissas = divmod(magnitudes, 8)
    values = (1 - 2 * signs) * np.where(exponents, 8 + mantissas, 2 * mantissas) * 2.0 ** (exponents - 10)
    scales = np.asarray(rng.uniform(0.5e-3, 1e-3, scale_shape), np.float32)
    tile_scales = scales.reshape(*shape[:-2], ceil_div(shape[-2], tile_shape[0]), -1)
    value_scales = tile_scales.repeat(tile_shape[0], -2).repeat(tile_shape[1], -1)[..., : shape[-2], : shape[-1]]
    return (signs << 7 | magnitudes).astype(np.int8), scales, values.astype(np.float32) * value_scales


def generate_mxfp4_weight(rng, shape):
    """Return the `_blocks` and `_scales` tensors, and their values."""
    codes, exponents = rng.integers(0, 16, shape), rng.integers(118, 124, (*shape[:-1], shape[-1] // 32))
    blocks = (codes[..., ::2] | codes[..., 1::2] << 4).reshape(*exponents.shape, 16)
    values = np.ldexp(FP4_VALUES[codes], exponents.repeat(32, -1) - 127)
    return blocks.astype(np.uint8), exponents.astype(np.uint8), values

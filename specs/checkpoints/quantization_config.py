"""Quantized safetensors: each weight's codes, scales and zero points become one tensor, shaped like the original.

Activations are never quantized by the checkpoint's scheme, so their scales are dropped.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from specs.checkpoints import transcoders
from specs.checkpoints.block_codecs import GROUP_SIZES, get_group_bytes, get_group_format
from specs.checkpoints.checkpoint import CORRUPT_FILE_SUGGESTION, CheckpointTensor
from specs.checkpoints.factored import FactoredTensor
from specs.support.errors import UserError
from specs.support.integers import ceil_div

ACTIVATION_SCALE_SUFFIXES = ("input_scale", "activation_scale", ".q_scale", ".k_scale", ".v_scale", ".kv_scale")
FP8_SCALE_FORMATS = ("F32", "F16", "BF16", *transcoders.EXPONENT_FORMATS)
MXFP4_BLOCK_SIZE, MXFP4_BLOCK_BYTES = 32, 17
# By method, the values that a setting may have. None also stands for an absent setting.
_GPTQ_LAYOUTS, _AWQ_LAYOUTS = (None, "gptq", "gptq_v2"), (None, "gemm")
SUPPORTED_SETTINGS: dict[str, dict[str, tuple[object, ...]]] = {
    "fp8": {"fmt": (None, "e4m3"), "expert_dtype": (None, "fp8")},
    "fbgemm_fp8": {},
    "compressed-tensors": {
        "format": ("float-quantized", "naive-quantized"),
        "transform_config": (None, {}),
        "sparsity_config": (None, {}),
    },
    "awq": {"bits": (None, 4), "version": _AWQ_LAYOUTS, "format": _AWQ_LAYOUTS},
    "gptq": {
        "bits": (4, 8),
        "format": _GPTQ_LAYOUTS,
        "checkpoint_format": _GPTQ_LAYOUTS,
        "is_marlin_format": (None, False),
        "rotation": (None,),
    },
    "mxfp4": {},
}
_SUGGESTION = "Use a GGUF file, or the unquantized model with --quantize."

Settings = Mapping[str, Any]
Tensors = dict[str, CheckpointTensor]


def read_quantization_settings(config: Mapping[str, Any], path: Path) -> Settings:
    """Return the `quantization_config` of `config`, which is the file `path`, or {}. Reject an unsupported one."""
    text_config = config.get("text_config")
    settings = config.get("quantization_config") or (
        text_config.get("quantization_config") if isinstance(text_config, dict) else None
    )
    if not settings:
        return {}
    if not isinstance(settings, dict):
        raise UserError(f"{path}: quantization_config must be an object, got {settings!r:.80}")
    settings = {key: value.lower() if isinstance(value, str) else value for key, value in settings.items()}
    # These two libraries do not always name themselves.
    implied_method = "bitsandbytes" if "load_in_8bit" in settings else "mlx" if "quantization" in config else None
    method = settings.get("quant_method", implied_method)
    if not isinstance(method, str) or method not in SUPPORTED_SETTINGS:
        raise UserError(
            f"{path}: the quantization method {method!r:.80} is not supported "
            f"(supported: {', '.join(SUPPORTED_SETTINGS)}). {_SUGGESTION}"
        )
    for key, values in SUPPORTED_SETTINGS[method].items():
        if settings.get(key) not in values:
            raise UserError(
                f"{path}: {method} quantization with {key} {settings.get(key)!r:.80} is not supported. {_SUGGESTION}"
            )
    return settings


def merge_quantized_tensors(settings: Settings, stored_tensors: Mapping[str, CheckpointTensor]) -> Tensors:
    """Return `stored_tensors` with the parts of each quantized weight replaced by one tensor."""
    if not settings:
        for name, tensor in stored_tensors.items():
            if name.endswith(".qweight"):
                raise UserError(
                    f"{tensor.path}: tensor {name[:80]!r} is quantized, but config.json has no quantization_config. "
                    "Add the one that describes the checkpoint."
                )
        return dict(stored_tensors)
    tensors = {name: tensor for name, tensor in stored_tensors.items() if not name.endswith(ACTIVATION_SCALE_SUFFIXES)}
    mergers: dict[str, Callable[[Settings, Tensors], None]] = {
        "awq": _merge_integer_weights,
        "gptq": _merge_integer_weights,
        "mxfp4": _merge_mxfp4_weights,
    }
    mergers.get(settings["quant_method"], _merge_fp8_weights)(settings, tensors)
    return tensors


def _pop_tensor(tensors: Tensors, name: str, settings: Settings, formats: tuple[str, ...]) -> CheckpointTensor:
    """Remove and return the tensor `name`, which must have one of `formats`."""
    if (tensor := tensors.pop(name, None)) is None:
        raise UserError(f"the {settings['quant_method']} checkpoint has no tensor {name}. {CORRUPT_FILE_SUGGESTION}")
    if tensor.format not in formats:
        raise UserError(
            f"{tensor.path}: {settings['quant_method']} quantization requires tensor {name!r} to be "
            f"{' or '.join(formats)}, got {tensor.format}. {_SUGGESTION}"
        )
    return tensor


def _check_shapes(are_consistent: bool, *parts: CheckpointTensor | None) -> None:
    """Reject the `parts` of a weight if one is empty, or if their shapes are not consistent."""
    tensors = list(filter(None, parts))
    if not (are_consistent and all(tensor.nbytes for tensor in tensors)):
        shapes = ", ".join(f"{tensor.name} {list(tensor.shape)}" for tensor in tensors)
        raise UserError(
            f"{tensors[0].path}: the shapes of {shapes} do not match quantization_config. {CORRUPT_FILE_SUGGESTION}"
        )


def _find_tile_length(length: int, tile_count: int, configured_lengths: list[Any]) -> int:
    """Return the length of `tile_count` tiles that cover `length`, or 0. Only a configured length may be inexact."""
    for tile_length in configured_lengths:
        if type(tile_length) is int and tile_length > 0 and ceil_div(length, tile_length) == tile_count:
            return tile_length
    return length // tile_count if length % tile_count == 0 else 0


def _create_group_tensor(
    name: str,
    shape: tuple[int, ...],
    code_type: str,
    transcoder: transcoders.Fp8Transcoder | transcoders.IntegerTranscoder,
) -> CheckpointTensor:
    group_size = transcoder.group_size
    _check_shapes(group_size in GROUP_SIZES, transcoder.codes, transcoder.scales)
    row_bytes = shape[-1] // group_size * get_group_bytes(code_type, group_size)
    format_name = get_group_format(code_type, group_size)
    return transcoder.create_tensor(name, shape, transcoder.codes.path, format_name, row_bytes)


def _merge_mxfp4_weights(settings: Settings, tensors: Tensors) -> None:
    """Merge each MXFP4 weight in `tensors`. It keeps the suffix `_blocks`: the name without it denotes its
    transpose."""
    for name in [name for name in tensors if name.endswith("_blocks")]:
        codes = _pop_tensor(tensors, name, settings, ("U8",))
        scales = _pop_tensor(tensors, name.removesuffix("blocks") + "scales", settings, ("U8",))
        _check_shapes(len(scales.shape) > 1 and codes.shape == (*scales.shape, MXFP4_BLOCK_SIZE // 2), codes, scales)
        *leading_shape, block_count = scales.shape
        tensors[name] = transcoders.Mxfp4Transcoder(codes, scales).create_tensor(
            name, (*leading_shape, block_count * MXFP4_BLOCK_SIZE), codes.path, "MXFP4", block_count * MXFP4_BLOCK_BYTES
        )


def _list_fp8_tile_shapes(settings: Settings) -> list[list[Any]]:
    """Return the shapes that `settings` gives to the tiles of values that share a scale."""
    groups = settings.get("config_groups")
    schemes = (
        [group.get("weights") for group in groups.values() if isinstance(group, dict)]
        if isinstance(groups, dict)
        else []
    )
    shapes = [scheme.get("block_structure") for scheme in schemes if isinstance(scheme, dict)]
    return [shape for shape in (settings.get("weight_block_size"), *shapes) if isinstance(shape, list) and shape]


def _merge_fp8_weights(settings: Settings, tensors: Tensors) -> None:
    """Merge each FP8 weight in `tensors` with its scales: one per matrix, per row or per tile."""
    tile_shapes = _list_fp8_tile_shapes(settings)
    scale_names = {name.removesuffix("_inv").removesuffix("_scale"): name for name in tensors if "_scale" in name}
    for name, tensor in list(tensors.items()):
        # Other packed weights have the same scales' names, and are rejected by their format.
        if not (tensor.format == "F8_E4M3" or (name.endswith(".weight") and name in scale_names)):
            continue
        codes = _pop_tensor(tensors, name, settings, ("F8_E4M3",))
        scales = _pop_tensor(tensors, scale_names.get(name, f"{name}_scale"), settings, FP8_SCALE_FORMATS)
        stack_shape, rank = codes.shape[:-2], len(codes.shape)
        is_per_matrix = math.prod(scales.shape) == math.prod(stack_shape)
        scale_shape = (*stack_shape, 1, 1) if is_per_matrix else scales.shape + (1,) * (rank - len(scales.shape))
        _check_shapes(rank > 1 and len(scale_shape) == rank and scale_shape[:-2] == stack_shape, codes, scales)
        tile_height, tile_width = (
            _find_tile_length(codes.shape[axis], scale_shape[axis], [shape[end] for shape in tile_shapes])
            for axis, end in ((-2, 0), (-1, -1))
        )
        _check_shapes(tile_height * tile_width > 0, codes, scales)
        transcoder = transcoders.Fp8Transcoder(
            codes,
            replace(scales, shape=(math.prod(stack_shape), *scale_shape[-2:])),
            (tile_height, tile_width),
            math.gcd(GROUP_SIZES[-1], codes.shape[-1], tile_width),
        )
        tensors[name] = _create_group_tensor(name, codes.shape, "FP8", transcoder)


def _merge_integer_weights(settings: Settings, tensors: Tensors) -> None:
    """Merge each AWQ or GPTQ weight in `tensors`. Shapes give its bits and group size, which may override
    `settings`."""
    is_awq = settings["quant_method"] == "awq"
    is_version_1 = "gptq_v2" not in (settings.get("format"), settings.get("checkpoint_format"))
    column_orders = {} if is_awq or settings.get("desc_act") is False else _find_column_orders(tensors)
    for module in [name.removesuffix("qweight") for name in tensors if name.endswith(".qweight")]:
        codes, zero_points = (_pop_tensor(tensors, module + part, settings, ("I32",)) for part in ("qweight", "qzeros"))
        scales = _pop_tensor(tensors, f"{module}scales", settings, ("F16", "BF16"))
        group_indices = None if is_awq else tensors.pop(f"{module}g_idx", None)
        parts = (codes, zero_points, scales, group_indices)
        _check_shapes(len(codes.shape) == len(zero_points.shape) == len(scales.shape) == 2, *parts)
        group_count, row_count = scales.shape
        bits = 4 if is_awq or zero_points.shape[1] * 8 == row_count else 8
        column_count = codes.shape[0] * (1 if is_awq else 32 // bits)
        source_group_size = _find_tile_length(column_count, group_count, [settings.get("group_size")])
        _check_shapes(
            source_group_size > 0
            and (zero_points.shape[0], zero_points.shape[1] * 32 // bits) == scales.shape
            and codes.shape[1] * (8 if is_awq else 1) == row_count
            and (not group_indices or group_indices.shape == (column_count,)),
            *parts,
        )
        group_size = math.gcd(GROUP_SIZES[-1], column_count, source_group_size)
        arguments = (codes, scales, zero_points, bits, source_group_size, group_size)
        column_order = column_orders.get(f"{module}g_idx")
        transcoder = (
            transcoders.AwqTranscoder(*arguments)
            if is_awq
            else transcoders.GptqTranscoder(*arguments, is_version_1, group_indices, column_order is not None)
        )
        weight = _create_group_tensor(f"{module}weight", (row_count, column_count), f"INT{bits}", transcoder)
        tensors[weight.name] = (
            FactoredTensor.from_factors(weight, column_order=column_order) if column_order else weight
        )


def _find_column_orders(tensors: Tensors) -> Tensors:
    """Return the order that sorts the columns by group, for each `g_idx`, or {} if all are sorted already.

    Equal orders are one tensor, so that the matmuls of one input share its permutation.
    """
    orders, orders_by_content, is_sorted = {}, dict[bytes, CheckpointTensor](), True
    for name, tensor in tensors.items():
        if name.endswith(".g_idx") and len(tensor.shape) == 1:
            groups = tensor.read_values()
            is_sorted = is_sorted and bool(np.all(groups[:-1] <= groups[1:]))
            order = transcoders.SortingOrder(tensor).create_tensor(name, (1, len(groups)), tensor.path)
            orders[name] = orders_by_content.setdefault(groups.tobytes(), order)
    return {} if is_sorted else orders

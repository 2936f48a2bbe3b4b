"""Reads a LoRA adapter: a PEFT directory, or a GGUF file from llama.cpp's converter."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from specs.checkpoints.checkpoint import CheckpointTensor, RowSource, index_tensors
from specs.checkpoints.gguf_header import read_gguf_header
from specs.checkpoints.huggingface import read_safetensors
from specs.checkpoints.json_files import read_json
from specs.support.errors import UserError

PEFT_CONFIG_FILE = "adapter_config.json"
PEFT_WEIGHTS_FILE = "adapter_model.safetensors"
MERGE_SUGGESTION = "Merge the adapter into its base model instead."
# The settings that are applied here, that the saved tensors imply, or that affect only training. Others must be unset.
KNOWN_PEFT_SETTINGS = frozenset({
    "r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "peft_type", "init_lora_weights",
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias",
    "fan_in_fan_out", "lora_dropout", "eva_config", "qalora_group_size", "megatron_core", "megatron_config",
    "task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode",
})  # fmt: skip
# The other initializations, such as PiSSA, also change the base weights, which the adapter does not hold.
SUPPORTED_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
_PEFT_FACTOR_PATTERN = re.compile(r"(?P<target>.+)\.lora_(?:(?P<role>[AB])\.weight|embedding_(?P<embedding_role>[AB]))")
_GGUF_FACTOR_PATTERN = re.compile(r"(?P<target>.+)\.lora_(?P<role>[ab])")
_GGUF_EMBEDDING_TENSOR = "token_embd.weight"


@dataclass(frozen=True)
class _ConvertedMatrix(RowSource):
    source: CheckpointTensor
    is_transposed: bool
    scale: float
    interleaved_row_count: int

    def compute_rows(self, rows: range) -> np.ndarray:
        values = self.source.read_values()
        values = values.swapaxes(-1, -2) if self.is_transposed else values
        row_length = values.shape[-1]
        if self.interleaved_row_count:
            values = values.reshape(-1, 2, self.interleaved_row_count // 2, row_length).swapaxes(1, 2)
        return np.asarray(values.reshape(-1, row_length)[rows.start : rows.stop] * self.scale, np.float32)


def convert_matrix(
    source: CheckpointTensor, *, transpose: bool = False, scale: float = 1, interleaved_row_count: int = 0
) -> CheckpointTensor:
    """Return `source` transposed and scaled, with the halves of each `interleaved_row_count` rows interleaved."""
    shape = (*source.shape[:-2], *source.shape[:-3:-1]) if transpose else source.shape
    row_source = _ConvertedMatrix(source, transpose, scale, interleaved_row_count)
    return row_source.create_tensor(source.name, shape, source.path)


class LowRankUpdate(NamedTuple):
    """`up @ down`, which is added to a matrix or to a stack of them."""

    up: CheckpointTensor  # [..., rows, rank]
    down: CheckpointTensor  # [..., rank, columns]

    def transpose(self) -> LowRankUpdate:
        return LowRankUpdate(convert_matrix(self.down, transpose=True), convert_matrix(self.up, transpose=True))


class Adapter(NamedTuple):
    """An adapter's tensors, by the name in `format` of the tensor that each one changes."""

    format: Literal["gguf", "hf"]
    path: Path
    updates: Mapping[str, LowRankUpdate]  # of a linear layer's [outputs, inputs], or an embedding's [tokens, width]
    base_tensors: Mapping[str, CheckpointTensor] = {}  # replace a tensor in all of its uses
    module_tensors: Mapping[str, CheckpointTensor] = {}  # replace a tensor, but not the one that is tied to it
    architecture: str | None = None


def open_adapter(source: str | Path) -> Adapter:
    path = Path(source).expanduser().absolute()
    try:
        if path.is_dir():
            return _open_peft_adapter(path / PEFT_WEIGHTS_FILE)
        if not path.is_file():
            raise UserError(f"No such file or directory: {source}. Give a PEFT directory or a GGUF adapter.")
        return _open_peft_adapter(path) if path.suffix == ".safetensors" else _open_gguf_adapter(path)
    except OSError as error:
        raise UserError(
            f"Cannot read {error.filename or source}: {error.strerror}. "
            f"A PEFT adapter is a directory with {PEFT_CONFIG_FILE} and {PEFT_WEIGHTS_FILE}."
        ) from None


def _pair_factors(
    path: Path, factors: Iterable[tuple[str, str, CheckpointTensor]]
) -> dict[str, tuple[CheckpointTensor, CheckpointTensor]]:
    """Return the matrices A and B of each target, given (target, "A" or "B", tensor) triples."""
    factors_by_target: dict[str, dict[str, CheckpointTensor]] = {}
    for target, role, tensor in factors:
        if len(tensor.shape) < 2 or not tensor.nbytes:
            raise UserError(f"{path}: tensor {tensor.name!r} must be a matrix, got shape {list(tensor.shape)}")
        if factors_by_target.setdefault(target, {}).setdefault(role, tensor) is not tensor:
            raise UserError(f"{path}: the matrix {role} for {target!r} appears twice")
    for target, pair in factors_by_target.items():
        for role in {"A", "B"} - pair.keys():
            raise UserError(f"{path} has no matrix {role} for {target!r}. Save or download the adapter again.")
    if not factors_by_target:
        raise UserError(f"{path} has no LoRA matrices. Save or download the adapter again.")
    return {target: (pair["A"], pair["B"]) for target, pair in factors_by_target.items()}


def _check_finite_number(value: object, name: str, path: Path) -> float:
    if not isinstance(value, int | float) or not abs(value) < 1e30:
        raise UserError(f"{path}: {name} must be a finite number, got {value!r:.80}")
    return value


def _open_gguf_adapter(path: Path) -> Adapter:
    metadata, tensor_list = read_gguf_header(path)
    if (metadata.get("general.type"), metadata.get("adapter.type")) != ("adapter", "lora"):
        raise UserError(f"{path} is not a LoRA adapter: general.type must be adapter, and adapter.type lora")
    if metadata.get("adapter.alora.invocation_tokens"):
        raise UserError(f"{path}: the setting adapter.alora.invocation_tokens is not supported")
    alpha = _check_finite_number(metadata.get("adapter.lora.alpha", 0), "adapter.lora.alpha", path)
    factors = []
    for name, tensor in index_tensors(tensor_list).items():
        if not (match := _GGUF_FACTOR_PATTERN.fullmatch(name)):
            raise UserError(f"{path}: tensor {name!r} is not a LoRA matrix, which is not supported. {MERGE_SUGGESTION}")
        factors.append((match["target"], match["role"].upper(), tensor))
    updates = {}
    for target, (a, b) in _pair_factors(path, factors).items():
        scale, is_embedding = alpha / b.shape[-1] if alpha else 1, target == _GGUF_EMBEDDING_TENSOR
        b = convert_matrix(b, transpose=is_embedding, scale=scale)
        updates[target] = LowRankUpdate(a, b) if is_embedding else LowRankUpdate(b, a)
    return Adapter("gguf", path, updates, architecture=str(metadata.get("general.architecture")))


def _open_peft_adapter(path: Path) -> Adapter:
    config_path = path.with_name(PEFT_CONFIG_FILE)
    config = _read_peft_config(config_path)
    factors, embedding_modules, base_tensors, module_tensors = [], set(), {}, {}
    for stored_name, tensor in index_tensors(read_safetensors(path)[1]).items():
        name = stored_name.removeprefix("base_model.model.")
        if match := _PEFT_FACTOR_PATTERN.fullmatch(name):
            factors.append((match["target"], match["role"] or match["embedding_role"], tensor))
            if match["embedding_role"]:
                embedding_modules.add(match["target"])
        elif ".base_layer." in name:
            base_tensors[name.replace(".base_layer.", ".")] = tensor
        else:
            module_tensors[name] = tensor
    updates = {}
    for module, (a, b) in _pair_factors(path, factors).items():
        rank = _get_module_setting(config, config_path, module, "r", "rank_pattern")
        alpha = _get_module_setting(config, config_path, module, "lora_alpha", "alpha_pattern")
        if rank != a.shape[-2]:
            raise UserError(f"{config_path} gives {module} the rank {rank}, but its matrix A has shape {list(a.shape)}")
        update = LowRankUpdate(convert_matrix(b, scale=alpha / (math.sqrt(rank) if config["use_rslora"] else rank)), a)
        updates[f"{module}.weight"] = update.transpose() if module in embedding_modules else update
    return Adapter("hf", path, updates, base_tensors, module_tensors)


def _read_peft_config(path: Path) -> dict[str, Any]:
    config = {"r": 8, "lora_alpha": 8, "use_rslora": False, "init_lora_weights": True} | read_json(path)
    unsupported_keys = [key for key, value in config.items() if value and key not in KNOWN_PEFT_SETTINGS]
    if config["init_lora_weights"] not in SUPPORTED_INITIALIZATIONS:
        unsupported_keys.insert(0, "init_lora_weights")
    if config.get("peft_type") != "LORA":
        unsupported_keys.insert(0, "peft_type")
    for key in unsupported_keys:
        raise UserError(f"{path}: the setting {key} = {config.get(key)!r:.80} is not supported. {MERGE_SUGGESTION}")
    return config


def _get_module_setting(config: Mapping[str, Any], path: Path, module: str, key: str, overrides_key: str) -> float:
    """Return the first override whose regular expression matches the last components of `module`, or the default."""
    overrides = config.get(overrides_key) or {}
    if not isinstance(overrides, dict):
        raise UserError(f"{path}: {overrides_key} must be an object, got {overrides!r:.80}")
    for pattern, value in overrides.items():
        try:
            if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module):
                return _check_finite_number(value, overrides_key, path)
        except re.error as error:
            raise UserError(f"{path}: {overrides_key} has the invalid pattern {pattern!r:.80} ({error.msg})") from None
    return _check_finite_number(config[key], key, path)

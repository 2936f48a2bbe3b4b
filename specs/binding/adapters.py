"""Applies a LoRA adapter to a checkpoint. The spec's weights relate the adapter's names to the checkpoint's."""

import ast
import re
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from specs.binding.binder import read_param
from specs.checkpoints.adapters import MERGE_SUGGESTION, Adapter, LowRankUpdate, convert_matrix
from specs.checkpoints.checkpoint import Checkpoint, CheckpointTensor
from specs.checkpoints.factored import FactoredTensor
from specs.checkpoints.quantized import LazyQuantizedTensor
from specs.parser.syntax_tree import CheckpointMapping, Spec, WeightDeclaration
from specs.support.errors import UserError

_WRONG_BASE_SUGGESTION = "Use the base model that the adapter was trained on."
_CONVERSION_SUGGESTION = "Convert the adapter with llama.cpp's convert_lora_to_gguf.py, or use the Hugging Face model."


def apply_adapter(spec: Spec, checkpoint: Checkpoint, adapter: Adapter) -> Checkpoint:
    """Return `checkpoint` with every tensor of `adapter` applied. No weight is read or converted."""
    _check_compatibility(spec, checkpoint, adapter)
    editor = _CheckpointEditor(spec, checkpoint, adapter)
    for name, tensor in adapter.base_tensors.items():
        editor.replace_tensor(name, tensor)
    editor.untie_weights()
    for name, tensor in adapter.module_tensors.items():
        editor.replace_tensor(name, tensor)
    for name, update in adapter.updates.items():
        editor.add_update(name, update)
    return replace(checkpoint, tensors=editor.tensors)


def _get_mapping(spec: Spec, file_format: str) -> CheckpointMapping:
    return spec.checkpoint_mappings.get(file_format, CheckpointMapping())


def _check_compatibility(spec: Spec, checkpoint: Checkpoint, adapter: Adapter) -> None:
    if adapter.format == "gguf" and checkpoint.format != "gguf":
        raise UserError(f"{adapter.path} is a GGUF adapter, which requires a GGUF model; use its PEFT original")
    if adapter.format == "gguf" and adapter.architecture != checkpoint.architecture:
        raise UserError(
            f"{adapter.path} is for the architecture {adapter.architecture!r:.80}, not {checkpoint.architecture!r}. "
            + _WRONG_BASE_SUGGESTION
        )
    if adapter.format != checkpoint.format and not _get_mapping(spec, "gguf").accepts_peft:
        raise UserError(f"{spec.path.name} does not apply PEFT adapters to GGUF files. {_CONVERSION_SUGGESTION}")


class _AdapterTarget(NamedTuple):
    tensor_name: str  # in the checkpoint
    is_in_layer: bool  # whether its weight has indices
    is_transposed: bool
    interleaved_row_count: int  # see `convert_matrix`


class _CheckpointEditor:
    def __init__(self, spec: Spec, checkpoint: Checkpoint, adapter: Adapter) -> None:
        self.tensors = dict(checkpoint.tensors)
        self._format = checkpoint.format
        self._adapter = adapter
        self._weights = {
            name: weight for name, weight in spec.declarations.items() if isinstance(weight, WeightDeclaration)
        }
        mapping = _get_mapping(spec, checkpoint.format)
        self._prefixes = ("", *mapping.prefixes)
        self._adapter_prefixes = ("", *_get_mapping(spec, adapter.format).prefixes)
        self._interleaved_row_counts = {
            weight_name: _read_interleaved_row_count(spec, checkpoint, weight_name, param_name)
            for weight_name, param_name in mapping.interleaved_weights
            if adapter.format != checkpoint.format
        }
        # By the name of a tensor that the checkpoint omits: the tensor that its weight defaults to.
        self._tied_names = {
            names[0]: source_name
            for weight in self._weights.values()
            if weight.default and isinstance(weight.default.tree, ast.Name)
            if (source := self._weights.get(weight.default.tree.id))
            if (names := self._list_names(weight)) and not self._find_tensor_name(names)
            if (source_name := self._find_tensor_name(self._list_names(source)))
        }

    def untie_weights(self) -> None:
        """Give each tied weight, such as an output head, an entry of its own. It still shares the stored tensor."""
        for name, source_name in self._tied_names.items():
            self.tensors.setdefault(name, self.tensors[source_name])

    def replace_tensor(self, name: str, tensor: CheckpointTensor) -> None:
        target = self._find_target(name, tensor.name)
        # A converter may have transposed or reordered a layer's tensors, or changed their values.
        if self._adapter.format != self._format and (len(tensor.shape) != 2 or target.is_in_layer):
            raise UserError(f"{self._adapter.path}: {tensor.name!r} cannot replace a GGUF tensor. {MERGE_SUGGESTION}")
        if isinstance(stored_tensor := self._get_tensor(target), LazyQuantizedTensor) and stored_tensor.is_transposed:
            tensor = convert_matrix(tensor, transpose=True)
        self._check_shape(target, tensor.name, tensor.shape)
        self.tensors[target.tensor_name] = tensor

    def add_update(self, name: str, update: LowRankUpdate) -> None:
        target = self._find_target(name, update.up.name)
        up, down = update
        if up.shape[:-2] + up.shape[-1:] != down.shape[:-1]:
            raise UserError(
                f"{self._adapter.path}: {up.name!r} of shape {list(up.shape)} cannot be multiplied by "
                f"{down.name!r} of shape {list(down.shape)}. Save or download the adapter again."
            )
        if target.interleaved_row_count:
            up = convert_matrix(up, interleaved_row_count=target.interleaved_row_count)
        if target.is_transposed and self._adapter.format == "hf":  # a GGUF adapter has the shape of its tensor
            up, down = LowRankUpdate(up, down).transpose()
        self._check_shape(target, update.up.name, up.shape[:-1] + down.shape[-1:])
        tensor = self._get_tensor(target)
        if isinstance(tensor, FactoredTensor) and tensor.factors.up:
            raise UserError(f"{self._adapter.path} has two updates for {target.tensor_name}")
        self.tensors[target.tensor_name] = FactoredTensor.from_factors(tensor, up=up, down=down)

    def _get_tensor(self, target: _AdapterTarget) -> CheckpointTensor:
        return self.tensors.get(target.tensor_name) or self.tensors[self._tied_names[target.tensor_name]]

    def _check_shape(self, target: _AdapterTarget, stored_name: str, shape: tuple[int, ...]) -> None:
        if shape != (expected_shape := self._get_tensor(target).shape):
            raise UserError(
                f"{self._adapter.path}: {stored_name!r} gives a weight of shape {list(shape)}, but the model's "
                f"{target.tensor_name} has shape {list(expected_shape)}. {_WRONG_BASE_SUGGESTION}"
            )

    def _list_names(self, weight: WeightDeclaration) -> list[str]:
        return list(weight.tensor_names.get(self._format, ()))

    def _find_tensor_name(self, names: list[str], additional_names: Collection[str] = ()) -> str | None:
        candidates = (prefix + name for name in names for prefix in self._prefixes)
        return next((name for name in candidates if name in self.tensors or name in additional_names), None)

    def _find_target(self, name: str, stored_name: str) -> _AdapterTarget:
        """Return the target of the adapter's tensor `stored_name`, which changes `name` in the adapter's format."""
        stems = [name.removeprefix(prefix) for prefix in self._adapter_prefixes]
        weight_name, indices = self._match_weight(stems)
        weight = self._weights.get(weight_name)
        if self._adapter.format != self._format:
            stems = [_fill_indices(pattern, indices) for pattern in self._list_names(weight)] if weight else []
        if not (tensor_name := self._find_tensor_name(stems, self._tied_names)):
            raise UserError(
                f"{self._adapter.path}: tensor {stored_name[:200]!r} matches no weight of the model. "
                + _WRONG_BASE_SUGGESTION
            )
        is_transposed = weight is not None and self._format in weight.transposed_formats
        return _AdapterTarget(
            tensor_name, bool(indices), is_transposed, self._interleaved_row_counts.get(weight_name, 0)
        )

    def _match_weight(self, names: list[str]) -> tuple[str, tuple[str, ...]]:
        """Return the weight that declares one of `names` in the adapter's format, with its indices, or ("", ())."""
        for weight_name, weight in self._weights.items():
            for pattern in weight.tensor_names.get(self._adapter.format, ()):
                regex = re.compile(r"(\d+)".join(map(re.escape, re.split("[*#]", pattern))))
                for match in filter(None, map(regex.fullmatch, names)):
                    return weight_name, match.groups()
        return "", ()


def _fill_indices(pattern: str, indices: tuple[str, ...]) -> str:
    """Return the tensor name `pattern` with `indices` for its wildcards, or "" if their counts differ."""
    first_part, *other_parts = re.split("[*#]", pattern)
    if len(other_parts) != len(indices):
        return ""
    return first_part + "".join(index + part for index, part in zip(indices, other_parts, strict=True))


def _read_interleaved_row_count(spec: Spec, checkpoint: Checkpoint, weight_name: str, param_name: str) -> int:
    row_count = read_param(spec, checkpoint, param_name)
    if weight_name not in spec.declarations or type(row_count) is not int or row_count < 2 or row_count % 2:
        raise UserError(
            f"{spec.path}: `interleaved` must map a weight to a param with an even number of rows, "
            f"got {weight_name}: {param_name}"
        )
    return row_count

"""Resolves a spec's params and weights against a checkpoint."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sized
from fnmatch import fnmatchcase
from functools import cached_property
from typing import TYPE_CHECKING, Any

from specs.binding.limits import ExpansionLimiter
from specs.ir import builders
from specs.ir.attributes import WeightAttributes
from specs.ir.graph import Node, Shape, create_node
from specs.ir.opcodes import Op
from specs.parser.expressions import MAX_EXACT_F64_INTEGER
from specs.parser.syntax_tree import CheckpointMapping, ParamDeclaration, Spec, WeightDeclaration
from specs.support.errors import SpecError, UserError, suggest_name

if TYPE_CHECKING:
    from specs.checkpoints.checkpoint import Checkpoint, CheckpointTensor

ANY_LENGTH = -1  # in a weight's shape
_STEPS_PER_WEIGHT = 10  # resolving a weight takes as long as evaluating this many subexpressions
_NAMES_TRIED_PER_STEP = 16
_PACKED_FORMATS = ("U32", "I32", "U8")  # in which MLX, GPTQ and bitsandbytes pack quantized weights
_NO_CHECKPOINT = "pass a checkpoint as the model, and this file with --spec"


class CheckpointResolver:
    """Resolves one spec against one checkpoint, and records which tensors the spec reads.

    On a mismatch, the error blames the checkpoint if the spec is bundled, and otherwise the spec.
    """

    def __init__(self, spec: Spec, checkpoint: Checkpoint | None, limiter: ExpansionLimiter) -> None:
        self._spec = spec
        self._checkpoint = checkpoint
        self._limiter = limiter
        self.format = checkpoint.format if checkpoint else None
        self._mapping = spec.checkpoint_mappings.get(self.format or "", CheckpointMapping())
        self._tensors = _hide_replaced_layers(checkpoint.tensors, self._mapping) if checkpoint else {}
        self._used_tensor_names: set[str] = set()
        self._stacked_tensors: dict[tuple[str, Shape], CheckpointTensor] = {}
        self._reject_unsupported_variants()

    def _reject_unsupported_variants(self) -> None:
        for variant in self._mapping.unsupported:
            values = ((self._get_metadata(key), expected) for key, expected in variant.conditions.items())
            if all(str("null" if value is None else value).lower() == expected.lower() for value, expected in values):
                raise UserError(f"{self._spec.path.name} does not support this checkpoint: {variant.reason}")

    def resolve_param(self, name: str, param: ParamDeclaration) -> Any:
        """Return the value of `param` from the metadata, or None if its default applies."""
        keys = param.metadata_keys.get(self.format or "", ())
        is_imported = not self._spec.is_bundled and self._spec.declarations.get(name) is not param
        shadow_suggestion = f"Define a param '{name}' in {self._spec.path} to override it." if is_imported else ""
        for key in keys:
            if (value := self._get_metadata(key)) is not None:
                return (
                    _match_choice(param.one_of, value, key, shadow_suggestion)
                    if param.one_of
                    else _convert_metadata_value(value, key)
                )
        if param.default is not None:
            return None
        if self._checkpoint is None:
            raise UserError(f"param '{name}' requires a checkpoint: {_NO_CHECKPOINT}")
        problem = (
            f"the checkpoint has no metadata key {' or '.join(keys)} for param '{name}'"
            if keys
            else f"param '{name}' has no metadata key for format {self.format}"
        )
        name_suggestion = suggest_name(keys[-1], _iterate_dotted_keys(self._checkpoint.metadata)) if keys else ""
        suggestion = shadow_suggestion or "If the param is optional, add a `default`."
        raise UserError(f"{problem}.{name_suggestion} {suggestion}")

    def _get_metadata(self, key: str) -> Any:
        """Return the metadata value of `key`, or None. A key that ends in `.shape` may refer to a tensor's shape."""
        assert self._checkpoint
        sections = [self._mapping.metadata_section] if self._mapping.metadata_section else []
        keys = [*(f"{section}.{key}" for section in sections), key]
        if self.format == "gguf":
            keys.append(f"{self._checkpoint.architecture}.{key}")
        values = (_look_up_key(self._checkpoint.metadata, candidate) for candidate in keys)
        value = next((value for value in values if value is not None), None)
        if value is None and key.endswith(".shape"):
            names = (prefix + key.removesuffix(".shape") for prefix in (*self._mapping.prefixes, ""))
            return next((list(self._tensor_shapes[name]) for name in names if name in self._tensor_shapes), None)
        return value

    @cached_property
    def _tensor_shapes(self) -> dict[str, Shape]:
        """Shapes by tensor name, and by name pattern: a pattern maps to the shape of its first tensor."""
        shapes = {name: tensor.shape for name, tensor in self._tensors.items()}
        return {_to_name_pattern(name): shapes[name] for name in sorted(shapes, reverse=True)} | shapes

    def resolve_weight(
        self, weight: WeightDeclaration, shape: Shape, indices: tuple[int | str, ...], is_required: bool
    ) -> Node | None:
        """Return the node for `weight` at `indices`, or None if its default applies."""
        candidate_names: list[str] = []
        for name in weight.tensor_names.get(self.format or "", ()):
            for index in indices:
                name = name.replace("*", str(index), 1)
            candidate_names += [prefix + name for prefix in (*self._mapping.prefixes, "")]
        self._limiter.count_steps(_STEPS_PER_WEIGHT + len(candidate_names) // _NAMES_TRIED_PER_STEP)
        tensors = self._tensors
        stored_shape = shape[::-1] if self.format in weight.transposed_formats else shape
        for name in candidate_names:
            if name in tensors or name.replace("#", "0") in tensors:
                if (
                    ANY_LENGTH in stored_shape
                    and name in tensors
                    and len(actual_shape := tensors[name].shape) == len(stored_shape)
                ):
                    stored_shape = tuple(
                        actual if declared == ANY_LENGTH else declared
                        for declared, actual in zip(stored_shape, actual_shape, strict=True)
                    )
                tensor = (
                    self._get_tensor(name, stored_shape)
                    if name in tensors
                    else self._get_stacked_tensor(name, stored_shape)
                )
                node = create_node(Op.WEIGHT, (), stored_shape, "f32", WeightAttributes(tensor))
                return (
                    builders.transpose(node, range(len(shape))[::-1])
                    if self.format in weight.transposed_formats
                    else node
                )
        if weight.default is not None and not is_required:
            return None
        if self._checkpoint is None:
            raise UserError(f"the weight requires a checkpoint: {_NO_CHECKPOINT}")
        if not candidate_names:
            raise UserError(f"the weight has no tensor name for format {self.format}; add `{self.format}` or `default`")
        raise self._create_missing_tensor_error(candidate_names[len(self._mapping.prefixes)].replace("#", "0"))

    def _create_missing_tensor_error(self, name: str) -> UserError:
        for prefix in self._mapping.prefixes:
            # Add the prefix that the checkpoint uses for tensors with the same first component.
            if any(tensor_name.startswith(prefix + name.partition(".")[0]) for tensor_name in self._tensors):
                name = prefix + name
                break
        message = f"the checkpoint has no tensor {name}"
        if self._spec.is_bundled:
            return UserError(f"{message}; correct its metadata, or download it again")
        if prefixed_names := [tensor_name for tensor_name in self._tensors if tensor_name.endswith(f".{name}")]:
            prefix = min(prefixed_names, key=len).removesuffix(name)
            return UserError(
                f"{message}, but has {prefix}{name}; add `prefix: {prefix}` under `checkpoint: {self.format}`"
            )
        if _to_name_pattern(name) in map(_to_name_pattern, self._tensors):
            return UserError(f"{message}, but has that name with other indices; check the index, or add a `default`")
        unused_patterns = {
            self._strip_prefix(_to_name_pattern(tensor_name))
            for tensor_name in self._tensors.keys() - self._used_tensor_names
        }
        suggestion = suggest_name(self._strip_prefix(_to_name_pattern(name)), unused_patterns)
        return UserError(f"{message}.{suggestion} If the weight is optional, add a `default`.")

    def _strip_prefix(self, name: str) -> str:
        return next((name.removeprefix(prefix) for prefix in self._mapping.prefixes if name.startswith(prefix)), name)

    def _get_tensor(self, name: str, shape: Shape) -> CheckpointTensor:
        if (tensor := self._tensors.get(name)) is None:
            raise self._create_missing_tensor_error(name)
        if name not in self._used_tensor_names:
            self._used_tensor_names.add(name)
            self._limiter.count_tensor()
        if not _is_same_layout(tensor.shape, shape):
            suggestion = "correct the shape, or the params that it uses"
            if self.format == "hf" and tensor.format in _PACKED_FORMATS:
                suggestion = (
                    f"it is stored as {tensor.format}, and such quantized safetensors are not supported. "
                    "Use a GGUF file, or the unquantized model with --quantize"
                )
            elif self._spec.is_bundled:
                suggestion = "correct the checkpoint's metadata, or download it again"
            elif tensor.shape == shape[::-1]:
                suggestion = f"reverse the shape, or add or remove `transposed: {self.format}`"
            raise UserError(
                f"the tensor {name} has shape {list(tensor.shape)}, but the spec expects {list(shape)}; {suggestion}"
            )
        return tensor

    def _get_stacked_tensor(self, name: str, shape: Shape) -> CheckpointTensor:
        if not shape or shape[0] < 1:
            raise UserError(f"the # in {name} requires a non-empty first axis, got shape {list(shape)}")
        if (name, shape) in self._stacked_tensors:
            return self._stacked_tensors[name, shape]
        tensors = [self._get_tensor(name.replace("#", str(index)), shape[1:]) for index in range(shape[0])]
        for tensor in tensors:
            if tensor.format != tensors[0].format:
                raise UserError(
                    f"the tensor {tensor.name} is {tensor.format}, but {tensors[0].name} is {tensors[0].format}; "
                    "stacked tensors must have the same format, so convert the checkpoint"
                )
        return self._stacked_tensors.setdefault((name, shape), tensors[0].stack(name, tensors))

    def check_all_tensors_used(self, scope: Mapping[str, Any]) -> None:
        """Raise SpecError if the spec never reads some tensor, which means that it describes a different model.

        `{name}` in an ignore pattern stands for the value of `name` in `scope`, if that is an integer.
        """
        ignore_patterns = [
            re.sub(
                r"\{(\w+)\}",
                lambda match: str(index) if type(index := scope.get(match[1])) is int else match[0],
                pattern,
            )
            for pattern in self._mapping.ignore_patterns
        ]
        unused_names = [
            name
            for name in self._tensors.keys() - self._used_tensor_names
            if not self._matches_any(name, ignore_patterns)
        ]
        if not unused_names:
            return
        first_name, count_suffix = (
            min(unused_names),
            f" and {len(unused_names) - 1} more" if len(unused_names) > 1 else "",
        )
        message = f"the spec does not use the checkpoint's tensor {first_name}{count_suffix}"
        for name, weight in self._spec.declarations.items():
            names = weight.tensor_names.get(self.format or "", ()) if isinstance(weight, WeightDeclaration) else ()
            if any(pattern.replace("#", "*") == _to_name_pattern(self._strip_prefix(first_name)) for pattern in names):
                suggestion = (
                    f"it matches weight '{name}', but no expression reads it. "
                    "Check that each layer uses it, and the number of layers."
                )
                raise SpecError(f"{message}: {suggestion}", weight.location)
        raise SpecError(
            f"{message}. Declare it under `weights`, or list it under `checkpoint: {self.format}: ignore` "
            "if the model does not need it.",
            self._spec.section_locations.get("weights", self._spec.section_locations["spec"]),
        )

    def _matches_any(self, name: str, patterns: list[str]) -> bool:
        name_variants = {name, *map(name.removeprefix, self._mapping.prefixes)}
        return any(fnmatchcase(name_variant, pattern) for name_variant in name_variants for pattern in patterns)


def _hide_replaced_layers(
    tensors: Mapping[str, CheckpointTensor], mapping: CheckpointMapping
) -> Mapping[str, CheckpointTensor]:
    """Return `tensors` without each layer that an entry point has its own of, such as `layers.0.` under `mtp.`.

    Otherwise an optional weight that the entry point's layer lacks would come from the other layer.
    """
    layer_names = {
        match[1]
        for prefix in mapping.entry_prefixes
        for name in tensors
        if name.startswith(prefix) and (match := re.match(r"((?:[^.]+\.)*?\d+\.)", name.removeprefix(prefix)))
    }
    prefixes = [prefix for prefix in (*mapping.prefixes, "") if prefix not in mapping.entry_prefixes]
    hidden = tuple(prefix + layer_name for prefix in prefixes for layer_name in layer_names)
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(hidden)} if hidden else tensors


def _is_same_layout(actual: Shape, expected: Shape) -> bool:
    """Return whether one shape is the other with some axes of length 1 omitted, and no axis moved.

    Except in a vector the last axes must be equal, since [C, K] would otherwise match both [C, 1, K] and [C, K, 1].
    """
    non_unit_lengths = [length for length in actual if length != 1]
    if non_unit_lengths != [length for length in expected if length != 1] or (
        len(non_unit_lengths) > 1 and actual[-1] != expected[-1]
    ):
        return False
    shorter, longer = sorted((actual, expected), key=len)
    remaining_lengths = iter(longer)
    return all(length in remaining_lengths for length in shorter)


def _to_name_pattern(name: str) -> str:
    """Replace each numeric component of the tensor name `name` with *, as a spec writes it."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def _iterate_dotted_keys(metadata: Mapping[str, Any]) -> Iterator[str]:
    for key, value in metadata.items():
        yield key
        if isinstance(value, Mapping):
            yield from (f"{key}.{nested_key}" for nested_key in value)


def _look_up_key(metadata: Mapping[str, Any], key: str) -> Any:
    """Return the value of `key`, or None. A dot is literal in GGUF, and nests in config.json. `.length` is a count."""
    if key in metadata:
        return metadata[key]
    if key.endswith(".length") and isinstance(sequence := _look_up_key(metadata, key.removesuffix(".length")), Sized):
        return len(sequence)
    head, _, rest = key.partition(".")
    nested = metadata.get(head)
    return _look_up_key(nested, rest) if isinstance(nested, Mapping) else None


def _match_choice(choices: tuple[str, ...], value: Any, key: str, suggestion: str) -> str:
    """Return the member of `choices` that equals `value` ignoring case, since expressions compare with it."""
    for choice in choices:
        if choice.lower() == str(value).lower():
            return choice
    raise UserError(
        f"metadata key {key} is '{value}'; expected one of {', '.join(choices)}. "
        + (suggestion or "Correct the metadata, or write a spec that handles it and pass that with --spec.")
    )


def _convert_metadata_value(value: Any, key: str) -> Any:
    elements = value if isinstance(value, list) else [value]
    if not all(
        isinstance(element, str | float) or (isinstance(element, int) and abs(element) < MAX_EXACT_F64_INTEGER)
        for element in elements
    ):
        raise UserError(f"metadata key {key} must be a number, a string or a list of them, got {value!r:.80}")
    return tuple(value) if isinstance(value, list) else value

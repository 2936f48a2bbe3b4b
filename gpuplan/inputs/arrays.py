"""Validates user arrays against a spec's inputs, and converts them to its dtypes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from executors.interface import Array
from specs.ir.graph import NUMPY_DTYPES, DType, Graph, Shape
from specs.parser.syntax_tree import InputDeclaration, Spec
from specs.support.errors import UserError, suggest_name


def convert_inputs(spec: Spec, inputs: Mapping[str, Any]) -> dict[str, Array]:
    validate_input_names(spec, inputs)
    return {name: cast_input(name, inputs[name], declaration) for name, declaration in spec.inputs.items()}


def cast_input(name: str, values: Any, declaration: InputDeclaration) -> Array:
    """Cast `values` to the declared dtype. The parts of a complex input become a last axis."""
    if declaration.is_complex:
        return split_complex_values(f"the input {name}", values)
    return cast_to_dtype(f"the input {name}", values, declaration.dtype)


def split_complex_values(description: str, values: Any) -> Array:
    """Return the real and imaginary parts of `values` as f32, along a new last axis."""
    array = _convert_to_array(description, values, "complex", "cfiub")
    return cast_to_dtype(description, np.stack([array.real, array.imag], -1), "f32")


def join_complex_values(pairs: Array) -> Array:
    """Return the inverse of `split_complex_values`."""
    return np.ascontiguousarray(pairs).view(np.complex64)[..., 0]


def validate_input_names(spec: Spec, inputs: Mapping[str, Any]) -> None:
    for name in inputs.keys() - spec.inputs.keys():
        raise UserError(f"unknown input '{name}'.{suggest_name(name, spec.inputs)}")
    if missing_names := [name for name in spec.inputs if name not in inputs]:
        raise UserError(
            f"missing required input {', '.join(missing_names)}; "
            f"on the command line: --input {missing_names[0]}=FILE.npy"
        )


def _convert_to_array(description: str, values: Any, number_type: str = "real", kinds: str = "fiub") -> Array:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise UserError(f"{description} is not an array: {error}") from None
    if array.dtype.kind not in kinds:
        raise UserError(f"{description} must contain {number_type} numbers, got dtype {array.dtype}")
    if array is not values and _has_masked_values(values):
        raise UserError(
            f"{description} has masked values; remove them with compressed(), or replace them with filled(...)"
        )
    return array


def _has_masked_values(values: Any) -> bool:
    if isinstance(values, list | tuple):
        return any(_has_masked_values(item) for item in values if not isinstance(item, int | float))
    return isinstance(values, np.ndarray) and np.ma.is_masked(values)


def cast_to_dtype(description: str, values: Any, dtype: DType) -> Array:
    """Cast `values` to `dtype`. Raise UserError if that would change an integer or overflow a float."""
    array = _convert_to_array(description, values)
    if array.dtype == NUMPY_DTYPES[dtype]:
        return array
    with np.errstate(all="ignore"):
        result = array.astype(NUMPY_DTYPES[dtype])
        if dtype != "f32":
            changed_mask = result != array
        else:
            changed_mask = (
                np.isinf(result) & np.isfinite(array)
                if array.dtype.kind == "f"
                else result.astype(array.dtype) != array
            )
    if changed_mask.any():
        suggestion = "; subtract an offset, or convert it to float32 to accept rounding" * (
            dtype == "f32" and array.dtype.kind != "f"
        )
        raise UserError(
            f"{description} is {dtype}, which cannot represent the value {array[changed_mask][0]}{suggestion}"
        )
    return result


def cast_to_spec_dtype(values: Any) -> Array:
    """Cast `values` to the spec dtype of the same kind: f32, i32 or bool. Only uint32 becomes u32."""
    array = _convert_to_array("the value", values)
    if array.dtype == np.uint32:
        return array
    dtypes_by_kind: Mapping[str, DType] = {"f": "f32", "b": "bool"}
    return cast_to_dtype("the array", array, dtypes_by_kind.get(array.dtype.kind, "i32"))


def validate_input_shapes(graph: Graph, shapes: Mapping[str, Shape]) -> None:
    for name, shape in shapes.items():
        if shape != (expected_shape := graph.inputs[name].shape):
            raise UserError(f"the input {name} has shape {list(shape)}, but the spec expects {list(expected_shape)}")

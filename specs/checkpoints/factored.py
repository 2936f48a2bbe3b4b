"""Matrices that are a function of stored tensors: a scaled or permuted base, plus a low-rank update.

Such a tensor reads as its F32 values, so it is valid wherever a tensor is. The planner's `expand_factored_weights`
multiplies by the factors instead, which keeps the base in its stored format.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from specs.checkpoints.checkpoint import CheckpointTensor, RowSource


@dataclass(frozen=True)
class Factors(RowSource):
    """The matrix `base * scale + up @ down`, or a stack of them. Every factor has the leading axes of `base`."""

    base: CheckpointTensor  # [..., rows, columns]
    column_order: CheckpointTensor | None = None  # [..., 1, columns]: the matrix's column for each column of `base`
    scale: CheckpointTensor | None = None  # [..., 1, 1]
    up: CheckpointTensor | None = None  # [..., rows, rank]
    down: CheckpointTensor | None = None  # [..., rank, columns]

    def list_tensors(self) -> dict[str, CheckpointTensor]:
        return {role: tensor for role, tensor in vars(self).items() if tensor}

    def compute_rows(self, rows: range) -> np.ndarray:
        parts = []
        for matrix_index, matrix_rows in split_by_matrix(rows, self.base.shape[-2]):
            values = self.base.read_rows(matrix_rows)
            if self.column_order:
                values = values[:, np.argsort(_read_matrix(self.column_order, matrix_index)[0])]
            if self.scale:
                values = values * _read_matrix(self.scale, matrix_index)
            if self.up and self.down:
                values = values + self.up.read_rows(matrix_rows) @ _read_matrix(self.down, matrix_index)
            parts.append(values)
        return np.concatenate(parts)


def split_by_matrix(rows: range, matrix_row_count: int) -> list[tuple[int, range]]:
    """Return the index of each matrix of a stack that `rows` overlap, with the part of `rows` in that matrix."""
    return [
        (start // matrix_row_count, range(max(start, rows.start), min(start + matrix_row_count, rows.stop)))
        for start in range(rows.start - rows.start % matrix_row_count, rows.stop, matrix_row_count)
    ]


def _read_matrix(stack: CheckpointTensor, index: int) -> np.ndarray:
    return stack.read_rows(range(index * stack.shape[-2], (index + 1) * stack.shape[-2]))


@dataclass(frozen=True)
class FactoredTensor(CheckpointTensor):
    factors: Factors = field(kw_only=True)

    @staticmethod
    def from_factors(tensor: CheckpointTensor, **factor_tensors: CheckpointTensor) -> FactoredTensor:
        """Return `tensor` with `factor_tensors`, which are fields of `Factors`, added to those that it has."""
        factors = replace(tensor.factors if isinstance(tensor, FactoredTensor) else Factors(tensor), **factor_tensors)
        base = factors.base
        return FactoredTensor(**vars(factors.create_tensor(base.name, base.shape, base.path)), factors=factors)

    def slice_axis(self, axis: int, indices: range) -> CheckpointTensor:
        is_row_axis = axis == len(self.shape) - 2
        sliced_tensors = {
            role: tensor.slice_axis(axis, indices)
            for role, tensor in self.factors.list_tensors().items()
            if role in ("base", "up") or not is_row_axis
        }
        return FactoredTensor.from_factors(self, **sliced_tensors)

    @staticmethod
    def stack(name: str, tensors: Sequence[CheckpointTensor]) -> CheckpointTensor:
        """Stack the factors if all `tensors` have the same ones, and otherwise the values."""
        factor_sets = [
            tensor.factors.list_tensors() if isinstance(tensor, FactoredTensor) else {} for tensor in tensors
        ]
        layouts = [{role: (tensor.shape, tensor.format) for role, tensor in factors.items()} for factors in factor_sets]
        if any(layout != layouts[0] for layout in layouts):
            return CheckpointTensor.stack(name, tensors)
        stacks = {
            role: CheckpointTensor.stack(name, [factors[role] for factors in factor_sets]) for role in factor_sets[0]
        }
        return FactoredTensor.from_factors(stacks.pop("base"), **stacks)


def attach_scale(tensor: CheckpointTensor, scale: CheckpointTensor) -> CheckpointTensor | None:
    """Return `tensor` times `scale`, or None unless that has one value per matrix."""
    if len(tensor.shape) < 2 or math.prod(scale.shape) != math.prod(tensor.shape[:-2]):
        return None
    return FactoredTensor.from_factors(tensor, scale=replace(scale, shape=(*tensor.shape[:-2], 1, 1)))

"""Expansion limits, which bound the time that binding a short spec can take."""

from collections.abc import Iterable
from typing import Any

from specs.ir.builders import MAX_RANK
from specs.ir.graph import Node
from specs.support.errors import UserError

MAX_EXPANSION_STEPS = 150_000  # subexpressions evaluated plus nodes created; a Llama takes about 850 per layer
# A deep model needs more steps, so each distinct checkpoint tensor that the spec reads raises the limit, up to a cap.
EXTRA_STEPS_PER_TENSOR = 100
MAX_EXPANSION_STEPS_WITH_TENSORS = 300_000
MAX_LIST_ELEMENTS = 4096  # including the elements of nested lists
_TYPICAL_AXIS_COUNT = 4
# The functions that expand to many nodes. Any other call counts as 2 steps.
_STEPS_PER_CALL = {
    "top_k": 100,
    **dict.fromkeys(("fft2", "ifft2", "rfft2", "irfft2", "integers", "quantile"), 100),
    **dict.fromkeys(("fft", "ifft", "rfft", "irfft", "uniform", "normal", "segment_reduce", "take_along_axis"), 50),
    "histogram": 50,
    "einsum": 50,
    "mean": 24,
    "sort": 20,
    "argsort": 20,
    "pad": 16,
    "power": 10,
    "gather": 6,
}


class ExpansionLimiter:
    def __init__(self) -> None:
        self._step_count = 0
        self._step_limit = MAX_EXPANSION_STEPS

    def count_tensor(self) -> None:
        """Raise the step limit for a checkpoint tensor that the spec reads for the first time."""
        self._step_limit = min(self._step_limit + EXTRA_STEPS_PER_TENSOR, MAX_EXPANSION_STEPS_WITH_TENSORS)

    def count_steps(self, step_count: int) -> None:
        self._step_count += step_count
        if self._step_count > self._step_limit:
            raise UserError(
                f"the spec expands to more than {self._step_limit:,} operations; for a long loop, use iterate(...)"
            )

    def count_call(self, function_name: str, arguments: Iterable[Any] = ()) -> None:
        """Count the steps of a call, which grow with the total rank of `arguments`."""
        axis_count = sum(len(argument.shape) for argument in arguments if isinstance(argument, Node))
        self.count_steps(_STEPS_PER_CALL.get(function_name, 2) * max(1, axis_count // _TYPICAL_AXIS_COUNT))

    def count_list(self, elements: tuple[Any, ...]) -> None:
        """Validate a list's size and depth, and count a step per element, since its user may traverse all of it."""
        element_count, lists_at_depth = 0, [elements]
        for _ in range(MAX_RANK):
            element_count += sum(map(len, lists_at_depth))
            if element_count > MAX_LIST_ELEMENTS:
                raise UserError(
                    f"a list may have at most {MAX_LIST_ELEMENTS:,} elements, got {element_count:,}; "
                    "pass an array as an input"
                )
            lists_at_depth = [
                element for sequence in lists_at_depth for element in sequence if isinstance(element, tuple)
            ]
            if not lists_at_depth:
                self.count_steps(element_count)
                return
        raise UserError(f"list nesting depth exceeds the limit of {MAX_RANK}")

"""The result of `gpuplan check`, and its text format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from planner.explain.text import wrap_text
from specs.support.errors import SourceLocation
from specs.support.formatting import format_count

MIN_LABEL_WIDTH = 11


class ElementMismatch(NamedTuple):
    element_index: tuple[int, ...]
    actual: float
    expected: float
    error_bound: float


@dataclass(frozen=True)
class Mismatch:
    name: str
    location: SourceLocation | None
    problem: str  # the predicate of a sentence whose subject is `name`
    details: dict[str, str]
    dispatch_index: int | None = None  # index into `Plan.dispatches`
    worst_element: ElementMismatch | None = None
    hints: tuple[str, ...] = ()


class RelativeError(NamedTuple):
    """The largest difference in an array, relative to its largest value."""

    magnitude: float
    name: str

    def __str__(self) -> str:
        return f"{self.magnitude:.2g} of the largest value, in {self.name}" if self.magnitude else "none"


@dataclass(frozen=True)
class CheckResult:
    title: str
    mismatch: Mismatch | None
    matched_value_count: int  # materialized values that matched before any mismatch
    dispatch_error: RelativeError
    output_error: RelativeError | None = None
    # By value name, the elements that differ widely but within their error bound, as after a near tie.
    inconclusive_counts: Mapping[str, int] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [*wrap_text("", self.title), ""]
        if mismatch := self.mismatch:
            lines += wrap_text("", f"{mismatch.name} {mismatch.problem}.")
            details = mismatch.details
            if location := mismatch.location:
                lines += [f"  {location}", *wrap_text(f"  {location.line} | ", location.text.strip())]
        else:
            lines += wrap_text("", self._format_conclusion())
            details = {
                "In a step": f"largest error {self.dispatch_error}",
                "Outputs": f"largest error {self.output_error}, with the rounding of all steps together",
            }
        label_width = max([MIN_LABEL_WIDTH, *(len(label) + 1 for label in details)])
        lines.append("")
        for label, text in details.items():
            lines += wrap_text(f"  {label:<{label_width}}", text)
        # Hints are not line-wrapped, so that they can be copied into a shell.
        hints = mismatch.hints if mismatch else ("avoid(fusion)",) * bool(self.inconclusive_counts)
        lines += [f"  {'Try':<{label_width}}--hint '{hint}'" for hint in hints]
        return "\n".join(lines)

    def _format_conclusion(self) -> str:
        if not self.inconclusive_counts:
            return f"The plan agrees with the reference, in {format_count(self.matched_value_count, 'stored value')}."
        differences = ", ".join(
            f"{format_count(count, 'element')} of {name}" for name, count in self.inconclusive_counts.items()
        )
        return (
            f"The check is inconclusive. The plan differs from the reference in {differences}, where rounding can "
            "change the result, as after a comparison of nearly equal values."
        )

"""The data that every report format shows: a plan's dispatches as rows, with repeated layers folded."""

from dataclasses import dataclass
from operator import mul

from planner.plan.physical_plan import Kernel, Plan


@dataclass(frozen=True)
class ReportRow:
    """The dispatches that run one kernel for the same definitions of the spec."""

    id: int
    kernel: Kernel
    fused_names: tuple[str, ...]
    partial_names: tuple[str, ...]  # the `fused_names` whose main work is in another row
    weight_labels: tuple[str, ...]  # each weight's name and format
    dispatch_indices: tuple[int, ...]  # indices into the plan's dispatches
    actual_us: float | None  # mean time per dispatch
    run_count: int  # dispatches per run

    @property
    def heading(self) -> str:
        main_names = [name for name in self.fused_names if name not in self.partial_names]
        return ", ".join(main_names) or f"part of {', '.join(self.partial_names)}"

    @property
    def extra_partial_names(self) -> tuple[str, ...]:
        """The partial names that `heading` omits."""
        return () if self.partial_names == self.fused_names else self.partial_names

    @property
    def time_us(self) -> float:
        """The measured time of one dispatch if available, and otherwise its estimate."""
        return self.kernel.estimate.total_us if self.actual_us is None else self.actual_us


@dataclass(frozen=True, repr=False)
class PlanSummary:
    """A plan with its report rows and, if it was analyzed, its measured times."""

    title: str
    plan: Plan
    rows: tuple[ReportRow, ...]
    token_count: int | None  # tokens per step, for a language model
    actual_times_us: tuple[float, ...] | None  # per dispatch
    show_remarks: bool

    @property
    def actual_us(self) -> float | None:
        return None if self.actual_times_us is None else sum(map(mul, self.actual_times_us, self.plan.run_counts))

    @property
    def time_us(self) -> float:
        return self.plan.estimated_us if self.actual_us is None else self.actual_us

    def get_time_fraction(self, row: ReportRow) -> float:
        return row.time_us * row.run_count / (self.time_us or 1)

    @property
    def roofline_bound(self) -> tuple[str, float]:
        """The limiting resource and its time, if launches and latency cost nothing."""
        memory_us = sum(row.kernel.estimate.memory_us * row.run_count for row in self.rows)
        arithmetic_us = sum(row.kernel.estimate.arithmetic_us * row.run_count for row in self.rows)
        # The arithmetic time is an estimate, so it can exceed the measured time.
        return max(("memory", memory_us), ("arithmetic", min(arithmetic_us, self.time_us)), key=lambda bound: bound[1])

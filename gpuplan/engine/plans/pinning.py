"""Makes a prompt run on the same plans every time, although background compilation adds plans at any moment."""

import math
from collections.abc import Mapping

from gpuplan.engine.plans.keys import PlanKey

PlanTimes = Mapping[PlanKey, float]  # estimated microseconds per step


class PinnedPlans:
    """The position from which a prompt may use each plan. Its first run records these, and later runs replay them."""

    def __init__(self, compiled_plans: PlanTimes, ideal_position: float | None) -> None:
        """If `ideal_position` is set, use `compiled_plans` before that token position, and ideal plans from it on."""
        self.is_fixed = ideal_position is not None
        self.ideal_position = math.inf if ideal_position is None else ideal_position
        self._start_positions = dict.fromkeys(compiled_plans, 0)
        self._recorded_length = math.inf if self.is_fixed else 0

    def select_plans(self, compiled_plans: PlanTimes, position: int) -> PlanTimes:
        """Return those of `compiled_plans` that a step that starts at `position` may use."""
        if position >= self._recorded_length and len(compiled_plans) != len(self._start_positions):
            self._start_positions = dict.fromkeys(compiled_plans, position) | self._start_positions
        self._recorded_length = max(self._recorded_length, position + 1)
        return {
            key: time_us
            for key, time_us in compiled_plans.items()
            if self._start_positions.get(key, math.inf) <= position
        }

    def limit_step_count(self, position: int, max_step_count: int) -> int:
        """Return how many decode steps from `position`, up to `max_step_count`, may use the same plans."""
        changes = (start for start in (self.ideal_position, *self._start_positions.values()) if start > position)
        step_count = int(min(max_step_count, min(changes, default=math.inf) - position))
        self._recorded_length = max(self._recorded_length, position + step_count)
        return step_count

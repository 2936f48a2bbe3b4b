"""`explain` for several devices: each stage's device and plan, and the transfers between stages."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from itertools import pairwise
from typing import Any, NamedTuple

from cost_models.profile import Profile
from planner.explain.report import Report
from planner.explain.text import MAX_LINE_WIDTH
from planner.partitioning.pipeline_parallel import Placement, PlacementDecision, estimate_transfer_us
from specs.ir.graph import Graph
from specs.support.errors import UserError
from specs.support.formatting import format_bytes, format_duration


class Transfer(NamedTuple):
    value: str
    bytes: int
    source: str
    target: str
    estimated_us: float


@dataclass(frozen=True, repr=False)
class PipelineReport:
    title: str
    graph: Graph
    profiles: Sequence[Profile]  # of all devices, including unused ones
    decision: PlacementDecision
    stages: Sequence[Report]

    def _format_device(self, device_index: int) -> str:
        profile = self.profiles[device_index]
        is_ambiguous = sum(other_profile.name == profile.name for other_profile in self.profiles) > 1
        return f"{profile.name} #{device_index + 1}" if is_ambiguous else profile.name

    def _format_devices(self, placement: Placement) -> str:
        return ", then ".join(map(self._format_device, placement.device_indices))

    @property
    def transfers(self) -> list[Transfer]:
        device_indices, split_points, _ = self.decision.placement
        transfers = []
        for name, (source, target) in zip(split_points, pairwise(device_indices), strict=True):
            value = self.graph.named_values[name]
            transfer_us = estimate_transfer_us(value, self.profiles[source], self.profiles[target])
            transfers.append(
                Transfer(name, 4 * value.size, self._format_device(source), self._format_device(target), transfer_us)
            )
        return transfers

    @property
    def estimated_us(self) -> float:
        round_trip_us = self.stages[-1].plan.profile.link.round_trip * (len(self.stages) > 1)
        return (
            round_trip_us
            + sum(stage.plan.estimated_us for stage in self.stages)
            + sum(transfer.estimated_us for transfer in self.transfers)
        )

    @property
    def placement_summary(self) -> str:
        placement, alternative = self.decision
        if alternative is None:
            return f"{self._format_devices(placement)} alone: the graph has no split point"
        alternative_cost = (
            format_duration(alternative.estimated_us)
            if alternative.estimated_us < float("inf")
            else "more than the memory limit"
        )
        devices = self._format_devices(placement)
        if placement.split_points:
            return (
                f"{devices}. The best device alone, {self._format_devices(alternative)}, would take {alternative_cost}"
            )
        return f"{devices} is faster alone. The best split would take {alternative_cost}"

    def as_dict(self) -> dict[str, Any]:
        stages = [report.as_dict() for report in self.stages]
        steps = [{**step, "device": stage["device"]} for stage in stages for step in stage["steps"]]
        return {
            "model": self.title,
            "device": self._format_devices(self.decision.placement),
            "placement": self.placement_summary,
            "estimated_us": self.estimated_us,
            **{name: sum(stage[name] for stage in stages) for name in ("dispatches", "memory_bytes", "planning_ms")},
            "transfers": [transfer._asdict() for transfer in self.transfers],
            "steps": [{**step, "id": step_id} for step_id, step in enumerate(steps, 1)],
            "stages": [{name: value for name, value in stage.items() if name != "steps"} for stage in stages],
        }

    def render(self, output_format: str) -> str:
        if output_format == "html":
            return f'<!doctype html><meta charset="utf-8"><title>Plan</title><pre>{escape(self.render("text"))}</pre>'
        if output_format != "text":
            raise UserError(f"a multi-device report's format must be text, json or html, got '{output_format}'")
        lines = [
            self.title,
            "",
            f"  Placement   {self.placement_summary}",
            f"  Time        {format_duration(self.estimated_us)} estimated",
        ]
        for stage, transfer in zip(self.stages, [*self.transfers, None], strict=True):
            lines += ["", str(stage)]
            if transfer:
                value, byte_count, source, target, transfer_us = transfer
                cost = f"{format_bytes(byte_count)} in {format_duration(transfer_us)}"
                lines += [
                    "",
                    f"Transfer: {value}, {cost}, from {source} to {target}",
                ]
        return "\n".join(wrapped for line in "\n".join(lines).splitlines() for wrapped in _wrap_line(line))

    def __repr__(self) -> str:
        return self.render("text")


def _wrap_line(line: str) -> list[str]:
    return textwrap.wrap(line, MAX_LINE_WIDTH, subsequent_indent=" " * 14) if len(line) > MAX_LINE_WIDTH else [line]

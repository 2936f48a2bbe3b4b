"""Saved plans: a plan's kernel choices in a file that can be read, diffed and replayed.

The file uses the spec's value names and contains no shaders, so it stays valid when kernels change. If the choices do
not match the graph or the device, all of them are rejected with the reason, and the search runs instead.
"""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from planner.plan.errors import UnsupportedConfigError
from planner.plan.physical_plan import KernelChoice
from planner.search.candidates import enumerate_candidates
from planner.search.hints import Hint, parse_hint
from planner.search.partitioner import FusionRange, FusionSearch
from planner.search.schedule import MAX_FUSION_RANGE_LENGTH, LinearSchedule
from planner.search.serialization import serialize_op
from specs.ir.graph import strip_indices, strip_reshapes
from specs.ir.opcodes import Op
from specs.parser.yaml_loader import YamlNode, read_yaml_document
from specs.support.errors import UserError

FORMAT_VERSION = 1
SAVED_PLAN_HINT_PREFIX = "the plan "  # identifies a replay in the hint reports


class SavedPlan(NamedTuple):
    path: str
    choices: tuple[KernelChoice, ...]
    hints: tuple[Hint, ...]  # the hints that determine the set of fusion nodes


def _describe_range(schedule: LinearSchedule, start: int, end: int) -> tuple[tuple[str, ...], str]:
    """Return the descriptions of a range's values, and the block index of the first one in a repeated block."""
    values, block_index = [], ""
    for fusion_node in schedule.fusion_nodes[start:end]:
        debug_info = schedule.graph.debug_info.get(fusion_node.node)
        name = debug_info.name if debug_info else "unnamed"
        values.append(f"{strip_indices(name)} = {serialize_op(fusion_node.node.op)} {fusion_node.node.type}")
        block_index = block_index or ".".join(re.findall(r"\[(\d+)\]", name))
    return tuple(values), block_index


def extract_choices(schedule: LinearSchedule, fusion_ranges: Sequence[FusionRange]) -> tuple[KernelChoice, ...]:
    """Return the kernel choices of `fusion_ranges`, merging those that differ only in their block index."""
    repeats_by_choice: dict[KernelChoice, list[str]] = {}
    for start, end, candidate in fusion_ranges:
        values, block_index = _describe_range(schedule, start, end)
        choice = KernelChoice(values, candidate.variant.name, tuple(candidate.settings.items()), ())
        repeats_by_choice.setdefault(choice, []).extend([block_index] if block_index else [])
    return tuple(choice._replace(repeats=tuple(repeats)) for choice, repeats in repeats_by_choice.items())


def replay_choices(search: FusionSearch, choices: Sequence[KernelChoice]) -> list[FusionRange]:
    """Return the partition that `choices` describe. Raise `UnsupportedConfigError` unless they cover the schedule.

    The form of a language model's position tables depends on its context length. So if no saved kernel matches next to
    such a table, the search chooses those kernels.
    """
    try:
        return _match_choices(search, choices, set())
    except UnsupportedConfigError:
        with suppress(UnsupportedConfigError):
            return _match_choices(search, choices, _find_context_dependent_indices(search.schedule))
        raise


def _find_context_dependent_indices(schedule: LinearSchedule) -> set[int]:
    """Return the indices of the fusion nodes that can share a kernel with a read of a position table."""
    nodes = [fusion_node.node for fusion_node in schedule.fusion_nodes]
    if not any(node.op is Op.KV_CACHE for node in nodes):
        return set()
    return {
        index
        for table_index, node in enumerate(nodes)
        if node.op is Op.GATHER and strip_reshapes(node.args[0]).op is Op.CONSTANT
        for index in range(table_index - MAX_FUSION_RANGE_LENGTH, table_index + MAX_FUSION_RANGE_LENGTH)
    }


def _match_choices(
    search: FusionSearch, choices: Sequence[KernelChoice], searchable_indices: set[int]
) -> list[FusionRange]:
    """Return the partition into saved kernels, and the cheapest other ones at `searchable_indices`."""
    schedule = search.schedule
    saved_choices = {
        (choice.values, block_index): choice for choice in choices for block_index in choice.repeats or ("",)
    }
    range_lengths = sorted({len(choice.values) for choice in choices}, reverse=True)
    matched_candidates = {}
    # by end index: the last range of a partition of the schedule up to that index
    last_ranges: dict[int, FusionRange | None] = {0: None}
    searched_costs = {0: 0.0}  # by end index: the cost of that partition's kernels that are not saved

    def extend_partition(fusion_range: FusionRange, cost: float) -> None:
        start, end, _ = fusion_range
        if searched_costs[start] + cost < searched_costs.get(end, math.inf):
            last_ranges[end], searched_costs[end] = fusion_range, searched_costs[start] + cost

    for start in range(len(schedule.fusion_nodes)):
        for range_start in schedule.get_range_starts(start) if start - 1 in searchable_indices and start else ():
            is_searchable = range_start in last_ranges and range_start in searchable_indices
            if is_searchable and (best_candidate := search.get_best_candidate(range_start, start)):
                extend_partition(FusionRange(range_start, start, best_candidate), best_candidate.cost)
        for end in (start + length for length in range_lengths if start in last_ranges):
            if end > len(schedule.fusion_nodes) or start not in schedule.get_range_starts(end):
                continue
            if choice := saved_choices.get(_describe_range(schedule, start, end)):
                key = (search.get_range_key(start, end), choice.kernel, choice.config)
                if key not in matched_candidates:
                    candidates = enumerate_candidates(search.build_query(start, end))[0]
                    expected = (choice.kernel, dict(choice.config))
                    matched_candidates[key] = next(
                        (
                            available_candidate
                            for available_candidate in candidates
                            if (available_candidate.variant.name, available_candidate.settings) == expected
                        ),
                        None,
                    )
                if (candidate := matched_candidates[key]) is None:
                    raise UnsupportedConfigError(
                        f"the saved {choice.kernel} config for {choice.values[0]} is unsupported on this device"
                    )
                extend_partition(FusionRange(start, end, candidate), 0)
    if len(schedule.fusion_nodes) not in last_ranges:
        unmatched_value = _describe_range(schedule, max(last_ranges), max(last_ranges) + 1)[0][0]
        raise UnsupportedConfigError(
            f"no saved kernel starts at {unmatched_value}: the plan was saved for other sizes or another spec"
        )
    fusion_ranges, end = [], len(schedule.fusion_nodes)
    while fusion_range := last_ranges[end]:
        fusion_ranges.append(fusion_range)
        end = fusion_range.start
    return fusion_ranges[::-1]


def format_saved_plan(title: str, choices: Sequence[KernelChoice], hints: Sequence[str]) -> str:
    lines = [f"plan: {FORMAT_VERSION}", f"for: {json.dumps(title)}"]
    structural_hints = [hint.text for hint in map(parse_hint, hints) if hint.kind in ("skip", "cut") and hint.names]
    lines += [f"hints: {json.dumps(structural_hints)}"] * bool(structural_hints) + ["kernels:"]
    for choice in choices:
        lines += [f"  - kernel: {choice.kernel}"]
        lines += [f"    config: {{{', '.join(f'{key}: {value}' for key, value in choice.config)}}}"]
        lines += [f"    repeats: [{', '.join(choice.repeats)}]"] * bool(choice.repeats)
        lines += ["    values:", *(f"      - {value}" for value in choice.values)]
    return "\n".join(lines) + "\n"


def read_saved_plan(path: Path) -> SavedPlan:
    document = read_yaml_document(path)
    entries = document.as_mapping("a saved plan", ("plan", "for", "hints", "kernels"))
    if "plan" not in entries or "kernels" not in entries:
        raise document.create_error(
            "a saved plan requires the keys `plan` and `kernels`; `gpuplan explain --save` writes one"
        )
    if (version := entries["plan"].as_string("a version")) != str(FORMAT_VERSION):
        raise entries["plan"].create_error(
            f"unsupported plan version {version}, expected {FORMAT_VERSION}; upgrade gpuplan"
        )
    choices = tuple(map(_parse_choice, entries["kernels"].as_list() if entries["kernels"].value else ()))
    return SavedPlan(
        str(path), choices, tuple(map(_parse_saved_hint, entries["hints"].as_list() if "hints" in entries else ()))
    )


def _parse_saved_hint(yaml_node: YamlNode) -> Hint:
    text = yaml_node.as_string("a hint")
    try:
        return parse_hint(text)
    except UserError as error:
        raise yaml_node.create_error(str(error)) from None


def _parse_choice(yaml_node: YamlNode) -> KernelChoice:
    entries = yaml_node.as_mapping("a kernel", ("kernel", "config", "repeats", "values"))
    if missing_keys := {"kernel", "config", "values"} - entries.keys():
        raise yaml_node.create_error(f"kernel entry is missing the key `{min(missing_keys)}`")
    config = []
    for key, value in entries["config"].as_mapping("a config").items():
        if not re.fullmatch(r"[0-9]{1,9}", text := value.as_string("an integer")):
            raise value.create_error(f"{key} must be a non-negative integer, got {text}")
        config.append((key, int(text)))
    repeats = entries["repeats"].as_strings("an index") if "repeats" in entries else ()
    return KernelChoice(
        entries["values"].as_strings("a value"), entries["kernel"].as_string("a variant"), tuple(config), repeats
    )

"""Compiles a graph and a device profile into a plan: rewrite, schedule, search, assemble."""

import time
from dataclasses import dataclass, replace

from cost_models.profile import Profile
from planner.assembly import assemble_plan
from planner.kernels.runtime.tlb_prefetch import touch_next_weights
from planner.plan.errors import UnsupportedConfigError
from planner.plan.physical_plan import HintReport, Plan
from planner.plan.target import Target
from planner.rules.registry import rewrite_graph
from planner.rules.rewriter import Precision, Rewriter
from planner.search.hints import Hint
from planner.search.loop_schedule import insert_loop_copies
from planner.search.partitioner import FusionRange, FusionSearch
from planner.search.remarks import attach_remarks, build_hint_reports
from planner.search.saved_plans import SAVED_PLAN_HINT_PREFIX, SavedPlan, extract_choices, replay_choices
from planner.search.schedule import LinearSchedule
from specs.ir.graph import Graph, Node, create_node, strip_reshapes
from specs.ir.op_definitions import MATERIALIZED_OPS
from specs.ir.opcodes import Op
from specs.support.garbage_collection import pause_garbage_collection


@dataclass(frozen=True)
class CompileOptions:
    precision: Precision = "auto"
    hints: tuple[Hint, ...] = ()
    kv_length: int = 0  # expected number of cached tokens per sequence
    saved_plan: SavedPlan | None = None  # kernel choices to replay instead of searching
    collect_remarks: bool = False  # also record each kernel's alternatives and rejected configs

    @property
    def skipped_rules(self) -> set[str]:
        """The names of the rules that `skip` hints disable."""
        return {name for hint in self.hints if hint.kind == "skip" for name in hint.names}


def compile_graph(graph: Graph, profile: Profile, options: CompileOptions = CompileOptions()) -> Plan:
    """Return the plan with the lowest estimated time for `graph` on the device that `profile` describes."""
    start_time = time.perf_counter()
    with pause_garbage_collection():
        search, rule_counts = prepare_search(graph, profile, options)
        fusion_ranges, replay_reports = _select_fusion_ranges(search, options.saved_plan)
        use_tlb_prefetch = touch_next_weights.__name__ not in options.skipped_rules
        plan = assemble_plan(search, fusion_ranges, profile, use_tlb_prefetch=use_tlb_prefetch)
        plan = replace(plan, rule_counts={**rule_counts, **plan.rule_counts})
    plan = replace(plan, planning_ms=(time.perf_counter() - start_time) * 1e3)
    if options.collect_remarks:
        dispatches = attach_remarks(plan.dispatches, search, fusion_ranges)
        plan = replace(plan, dispatches=dispatches, choices=extract_choices(search.schedule, fusion_ranges))
    return replace(plan, hint_reports=(*replay_reports, *build_hint_reports(search, fusion_ranges, options.hints)))


def prepare_search(graph: Graph, profile: Profile, options: CompileOptions) -> tuple[FusionSearch, dict[str, int]]:
    """Rewrite and schedule `graph`. Return the search over that schedule and each rule's application count."""
    graph, rule_counts = rewrite_graph(graph, profile.limits, options.precision, options.skipped_rules)
    rewriter = Rewriter(graph, profile.limits, options.precision)
    insert_loop_copies(rewriter)
    graph = _insert_result_copies(rewriter.graph)
    roots = [strip_reshapes(node) for node in graph.roots if node.size]
    schedule = LinearSchedule(graph, roots, options.hints, profile.limits.binding_bytes)
    is_cpu = profile.device_type == "cpu"
    target = Target(profile.limits, profile.subgroup, profile.costs, options.kv_length, is_cpu, profile.exclusions)
    return FusionSearch(schedule, target, profile.timings), rule_counts


def _select_fusion_ranges(
    search: FusionSearch, saved_plan: SavedPlan | None
) -> tuple[list[FusionRange], list[HintReport]]:
    """Replay `saved_plan` if it applies, and search otherwise. Also return a report on the replay, if any."""
    if saved_plan is None:
        return search.find_best_partition(), []
    hint_text = SAVED_PLAN_HINT_PREFIX + saved_plan.path
    try:
        return replay_choices(search, saved_plan.choices), [HintReport(hint_text, None)]
    except UnsupportedConfigError as error:
        return search.find_best_partition(), [HintReport(hint_text, str(error))]


def _insert_result_copies(graph: Graph) -> Graph:
    """Return `graph` with a copy of each materialized result, because a result needs a dedicated f32 or i32 buffer."""

    def copy_if_materialized(node: Node) -> Node:
        is_materialized = strip_reshapes(node).op in MATERIALIZED_OPS
        return create_node(Op.COPY, (node,), node.shape, node.dtype) if is_materialized else node

    return replace(
        graph,
        outputs={name: copy_if_materialized(node) for name, node in graph.outputs.items()},
        state_updates={state: copy_if_materialized(node) for state, node in graph.state_updates.items() if state.size},
    )

"""Analyzes a range of fusion nodes as one kernel.

A kernel computes its template ops (matmuls, attention and so on) over one iteration space, with a prologue and an
epilogue. Each of those is a list of stages. A stage computes the workgroup's part of one value, with all operations
since the previous stages inlined, and writes it to shared memory, to a buffer, or to both.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from planner.fusion.dependence import count_work_items
from planner.fusion.nodes import AccessPath, FusionNode
from planner.layouts.storage import ELEMENT_BYTES, get_storage_format
from planner.plan.errors import UnsupportedConfigError
from specs.ir.graph import Node
from specs.ir.op_definitions import ATTENTION_OPS, STAGE_OPS, STREAMING_OPS, TEMPLATE_OPS
from specs.ir.opcodes import Op

MAX_INLINED_NODES = 256  # per stage, counting a node once per evaluation


class StageKind(Enum):
    """The loop structure of a kernel stage. Each op with the STAGE trait has its own; all other ops are a map."""

    __hash__ = object.__hash__

    MAP = auto()
    REDUCE = auto()
    QUANTIZE_ACTIVATIONS = auto()
    KV_CACHE = auto()
    RECENT = auto()


class GroupKind(Enum):
    """The family of kernel variants that can compute a fusion group."""

    ROWS = auto()  # no template op
    MATMUL = auto()
    ATTENTION = auto()
    KEY_SELECTION = auto()
    RECURRENCE = auto()
    SAMPLE = auto()
    SCAN = auto()
    SCATTER = auto()
    SEGMENTS = auto()
    SORT = auto()
    FFT = auto()


_STAGE_KINDS = {op: StageKind[op.name] for op in STAGE_OPS}
_GROUP_KINDS = {
    Op.MATMUL: GroupKind.MATMUL,
    **dict.fromkeys(ATTENTION_OPS, GroupKind.ATTENTION),
    Op.SELECT_KEYS: GroupKind.KEY_SELECTION,
    Op.RECURRENCE: GroupKind.RECURRENCE,
    Op.SAMPLE: GroupKind.SAMPLE,
    Op.SCAN: GroupKind.SCAN,
    Op.SCATTER: GroupKind.SCATTER,
    Op.SORT: GroupKind.SORT,
    Op.ARGSORT: GroupKind.SORT,
    Op.SEGMENT_REDUCE: GroupKind.SEGMENTS,
    Op.FFT: GroupKind.FFT,
}


@dataclass(eq=False)
class KernelStage:
    """One step of a kernel's prologue or epilogue, which computes the workgroup's part of `node`."""

    node: Node
    kind: StageKind
    in_shared_memory: bool
    is_materialized: bool
    item_count: int
    item_length: int  # evaluations per work item
    dependencies: dict[Node, int]  # the stages and template ops that it reads, with each path's partition count
    barrier_level: int = 0  # barriers between the start of the prologue or epilogue and this stage
    partition_count: int = 0
    # Per evaluation:
    instruction_count: int = 0
    load_count: int = 0
    shared_read_count: int = 0
    memory_round_trips: int = 0
    iteration_count: int = 0

    @cached_property
    def structural_key(self) -> tuple[object, ...]:
        """The fields that determine the stage's cost."""
        return (*(getattr(self, name) for name in _COST_FIELDS), self.node.dtype, get_storage_format(self.node))


_COST_FIELDS = [field.name for field in fields(KernelStage) if field.name not in ("node", "dependencies")]


class AccumulatorGroup(NamedTuple):
    """Template ops whose results are combined, and which the same workgroups therefore compute."""

    template_ops: tuple[Node, ...]
    column_count: int
    tile_alignment: int  # a tile's column count must be a multiple of this
    stages: tuple[KernelStage, ...]
    # Each stage's node that may overwrite a template op's result in shared memory, with that template op.
    in_place_nodes: tuple[tuple[Node, Node], ...] = ()


@dataclass(frozen=True, eq=False)
class FusionGroup:
    fusion_nodes: tuple[FusionNode, ...]
    template_ops: tuple[Node, ...]
    row_count: int  # every stage and template op splits into this many independent rows
    prologue: tuple[KernelStage, ...]
    accumulator_groups: tuple[AccumulatorGroup, ...]
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    skipped_quantization: Node | None  # an activation quantization node that is treated as the identity
    memory_bytes: float  # traffic of the stages' inputs and outputs; the variant counts the template ops' operands

    @property
    def kind(self) -> GroupKind:
        return _GROUP_KINDS[self.template_ops[0].op] if self.template_ops else GroupKind.ROWS

    @property
    def binding_count(self) -> int:
        return count_bindings(self.fusion_nodes, self.outputs)

    def is_in_shared_memory(self, node: Node) -> bool:
        return any(stage.node is node for stage in self.prologue)


def get_external_inputs(fusion_nodes: Sequence[FusionNode]) -> tuple[Node, ...]:
    """Return the nodes that `fusion_nodes` read from outside, in an order that depends only on their structure."""
    internal_nodes = {fusion_node.node for fusion_node in fusion_nodes}
    return tuple(
        dict.fromkeys(
            [
                read.source
                for fusion_node in fusion_nodes
                for read in fusion_node.reads
                if read.source not in internal_nodes
            ]
        )
    )


def count_bindings(fusion_nodes: Sequence[FusionNode], outputs: Collection[Node]) -> int:
    """Count the inputs and outputs of `fusion_nodes`, and the status buffer if they have run-time checks."""
    return (
        len(get_external_inputs(fusion_nodes))
        + len(outputs)
        + any(fusion_node.has_checks for fusion_node in fusion_nodes)
    )


def build_fusion_group(
    fusion_nodes: Sequence[FusionNode], outputs: Collection[Node], skipped_quantization: Node | None
) -> FusionGroup:
    """Analyze `fusion_nodes` as one kernel. Raise `UnsupportedConfigError` if no kernel can compute them."""
    if any(fusion_node.node.op in STREAMING_OPS for fusion_node in fusion_nodes):
        return _build_streaming_group(fusion_nodes, outputs)
    analysis = _StageAnalysis(fusion_nodes, outputs, skipped_quantization)
    template_ops, stages = analysis.template_ops, analysis.stages
    if template_ops:
        row_count = template_ops[0].shape[0]
        for stage in stages.values():
            if stage.partition_count % row_count:
                raise UnsupportedConfigError("a fused value reads rows outside the tile")
    else:
        row_count = math.gcd(*(stage.partition_count for stage in stages.values()))
    prologue = analysis.find_required_stages(
        [operand for template_op in template_ops for operand in analysis.operand_stages[template_op]]
    )
    return FusionGroup(
        fusion_nodes=tuple(fusion_nodes),
        template_ops=template_ops,
        row_count=row_count,
        prologue=tuple(prologue),
        accumulator_groups=analysis.build_accumulator_groups(row_count, prologue),
        inputs=get_external_inputs(fusion_nodes),
        outputs=tuple(fusion_node.node for fusion_node in fusion_nodes if fusion_node.node in outputs),
        skipped_quantization=skipped_quantization,
        memory_bytes=analysis.compute_memory_bytes(),
    )


def _build_streaming_group(fusion_nodes: Sequence[FusionNode], outputs: Collection[Node]) -> FusionGroup:
    """Build the group of a streaming op, which inlines its operands and its elementwise consumers.

    The prologue is a single stage that computes the operands. An FFT keeps whole rows of its result in shared memory,
    so its consumers may also reindex and reduce each row.
    """
    template_op = next(fusion_node.node for fusion_node in fusion_nodes if fusion_node.node.op in STREAMING_OPS)
    dependent_nodes, keeps_rows = {template_op}, template_op.op is Op.FFT
    for fusion_node in fusion_nodes:
        node = fusion_node.node
        for read in fusion_node.reads:
            if read.source in dependent_nodes:
                if read.path and not keeps_rows:
                    raise UnsupportedConfigError(f"a fused consumer reindexes the result of the {template_op.op}")
                dependent_nodes.add(node)
        is_stage = node.op in STAGE_OPS and not (keeps_rows and node.op is Op.REDUCE and node in dependent_nodes)
        if node is not template_op and (node.op in TEMPLATE_OPS or is_stage or fusion_node.iteration_count):
            raise UnsupportedConfigError(f"only elementwise operations can be fused with a {template_op.op}")
        if node in outputs and node not in dependent_nodes:
            raise UnsupportedConfigError(f"a {template_op.op} kernel can store only values that depend on its result")
    analysis = _StageAnalysis(fusion_nodes, outputs, None)
    item_count = template_op.args[-1].size
    operand_stage = analysis.accumulate_stage_costs(
        KernelStage(template_op, StageKind.MAP, False, False, item_count, 1, {})
    )
    accumulator_group = AccumulatorGroup((template_op,), 1, 1, tuple(analysis.stages.values()))
    output_nodes = tuple(stage.node for stage in accumulator_group.stages if stage.is_materialized)
    row_count = math.prod(template_op.shape[:-2]) if keeps_rows else 1
    if analysis.partition_counts[template_op] % row_count:
        raise UnsupportedConfigError("a fused value reads rows outside the tile")
    return FusionGroup(
        tuple(fusion_nodes),
        (template_op,),
        row_count,
        (operand_stage,),
        (accumulator_group,),
        get_external_inputs(fusion_nodes),
        output_nodes,
        None,
        analysis.compute_memory_bytes(),
    )


def _find_in_place_nodes(template_ops: Sequence[Node], stages: Sequence[KernelStage]) -> tuple[tuple[Node, Node], ...]:
    """Pair the node of each shared f32 map stage with a template op that only it reads, element by element."""
    overwritten_ops = {}
    for template_op in template_ops:
        match [stage for stage in stages if template_op in stage.dependencies]:
            case [stage] if stage.in_shared_memory and stage.kind is StageKind.MAP and stage.node.dtype == "f32":
                if stage.dependencies[template_op] == stage.node.size == template_op.size:
                    overwritten_ops[stage.node] = template_op
    return tuple(overwritten_ops.items())


class _StageAnalysis:
    """Splits a range of fusion nodes into stages, and computes their dependencies and costs."""

    def __init__(
        self, fusion_nodes: Sequence[FusionNode], outputs: Collection[Node], skipped_quantization: Node | None
    ) -> None:
        self.fusion_nodes: Mapping[Node, FusionNode] = {fusion_node.node: fusion_node for fusion_node in fusion_nodes}
        self.outputs = outputs
        self.skipped_quantization = skipped_quantization
        self.template_ops = tuple(node for node in self.fusion_nodes if node.op in TEMPLATE_OPS)
        self.upstream_ops: dict[Node, frozenset[Node]] = {}  # the template ops that each fusion node depends on
        # per template op: the stages that it reads, with their partition counts
        self.operand_stages: dict[Node, dict[Node, int]] = {}
        self.shared_nodes: set[Node] = set()
        self.load_counts: dict[Node, float] = {}
        for fusion_node in fusion_nodes:
            self._mark_shared_reads(fusion_node)
        self.stages: dict[Node, KernelStage] = {}
        for node in self.fusion_nodes:
            if node in self.shared_nodes or node in outputs:
                self.stages[node] = self._build_stage(node)
        self.partition_counts = {template_op: template_op.size for template_op in self.template_ops}
        self._propagate_partition_counts()

    def _get_stage_kind(self, node: Node) -> StageKind:
        return (
            _STAGE_KINDS[node.op] if node.op in STAGE_OPS and node is not self.skipped_quantization else StageKind.MAP
        )

    def _mark_shared_reads(self, fusion_node: FusionNode) -> None:
        """Decide which of the values that `fusion_node` reads go through shared memory."""
        node = fusion_node.node
        internal_reads = [read for read in fusion_node.reads if read.source in self.fusion_nodes]
        if node.op in STREAMING_OPS:
            self.upstream_ops[node] = frozenset([node])
            return
        if node.op in TEMPLATE_OPS:
            self.upstream_ops[node] = frozenset([node])
            self.operand_stages[node] = {}
            for read in internal_reads:
                source = read.source
                if source is self.skipped_quantization:
                    if not any(
                        source_read.source in self.fusion_nodes for source_read in self.fusion_nodes[source].reads
                    ):
                        continue
                elif read.operand_index and source.op is not Op.KV_CACHE and node.op is not Op.RECURRENCE:
                    raise UnsupportedConfigError("only the first operand can be computed in the same kernel")
                self.shared_nodes.add(source)
                self.operand_stages[node][source] = math.gcd(
                    read.partition_count, self.operand_stages[node].get(source, 0)
                )
            return
        self.upstream_ops[node] = frozenset().union(*[self.upstream_ops[read.source] for read in internal_reads])
        for read in internal_reads:
            source = read.source
            changes_index = read.path or self._get_stage_kind(node) is not StageKind.MAP
            # An FFT's result already limits the occupancy, so its consumers recompute values instead of sharing them.
            changes_index = changes_index and not any(template_op.op is Op.FFT for template_op in self.template_ops)
            if self._get_stage_kind(source) is not StageKind.MAP or (
                changes_index and self.upstream_ops[source] and source.op not in TEMPLATE_OPS
            ):
                self.shared_nodes.add(source)

    def _build_stage(self, node: Node) -> KernelStage:
        kind = self._get_stage_kind(node)
        item_count = node.size if kind is StageKind.MAP else count_work_items(node)
        item_length = node.args[0].shape[-1] if kind is StageKind.REDUCE else node.size // item_count
        stage = KernelStage(
            node,
            kind,
            node in self.shared_nodes,
            node in self.outputs,
            item_count,
            item_length,
            {},
            partition_count=item_count,
        )
        if node.op in TEMPLATE_OPS:
            stage.dependencies, stage.barrier_level, stage.shared_read_count = {node: item_count}, 1, 1
            return stage
        return self.accumulate_stage_costs(stage)

    def accumulate_stage_costs(self, stage: KernelStage) -> KernelStage:
        """Add the costs and dependencies of every node that `stage` inlines to it, and return it."""
        node, item_count, item_length = stage.node, stage.item_count, stage.item_length
        visited_reads: set[tuple[Node, AccessPath]] = set()
        pending_reads: list[tuple[Node, AccessPath, int]] = [(node, (), item_count)]
        inlined_count = 0
        while pending_reads:
            current_node, path, partition_count = pending_reads.pop()
            fusion_node = self.fusion_nodes[current_node]
            inlined_count += len(fusion_node.members)
            if inlined_count > MAX_INLINED_NODES:
                raise UnsupportedConfigError(f"a stage would inline more than {MAX_INLINED_NODES} nodes")
            stage.instruction_count += fusion_node.instruction_count
            stage.iteration_count += fusion_node.iteration_count
            for read in fusion_node.reads:
                source, read_path = read.source, path + read.path
                if (source, read_path) in visited_reads:
                    continue
                visited_reads.add((source, read_path))
                read_partitions = (
                    partition_count
                    if current_node is self.skipped_quantization
                    else math.gcd(partition_count, read.partition_count)
                )
                if source not in self.fusion_nodes:
                    stage.load_count += 1
                    stage.memory_round_trips = max(stage.memory_round_trips, read.memory_round_trips)
                    self.load_counts[source] = self.load_counts.get(source, 0) + item_count * item_length
                elif source in self.shared_nodes or source.op in TEMPLATE_OPS:
                    stage.shared_read_count += 1
                    stage.dependencies[source] = math.gcd(read_partitions, stage.dependencies.get(source, 0))
                    stage.barrier_level = max(
                        stage.barrier_level, self._compute_barrier_level(source, stage, read_path)
                    )
                else:
                    pending_reads.append((source, read_path, read_partitions))
        return stage

    def _compute_barrier_level(self, source: Node, reader: KernelStage, path: AccessPath) -> int:
        """Return the lowest barrier level at which `reader` can read `source` through `path`."""
        if source.op in TEMPLATE_OPS:
            return 1
        producer = self.stages[source]
        is_same_thread = not path and reader.kind is producer.kind is StageKind.MAP and bool(self.upstream_ops[source])
        return producer.barrier_level + (not is_same_thread)

    def _propagate_partition_counts(self) -> None:
        """Reduce each value's partition count to a divisor of its consumers' counts, so that reads stay within one."""

        def constrain_partitions(dependencies: Mapping[Node, int], partition_count: int) -> None:
            for source, path_partitions in dependencies.items():
                if source.op in TEMPLATE_OPS:
                    self.partition_counts[source] = math.gcd(
                        self.partition_counts[source], path_partitions, partition_count
                    )
                else:
                    self.stages[source].partition_count = math.gcd(
                        self.stages[source].partition_count, path_partitions, partition_count
                    )

        for node in reversed(list(self.fusion_nodes)):
            if node in self.stages:
                constrain_partitions(self.stages[node].dependencies, self.stages[node].partition_count)
            if node in self.operand_stages:
                constrain_partitions(self.operand_stages[node], 0)

    def find_required_stages(self, roots: Sequence[Node]) -> list[KernelStage]:
        """Return the stages of `roots` and their transitive dependencies, in execution order."""
        required_nodes = set(roots)
        for node in reversed(self.stages):
            if node in required_nodes:
                required_nodes.update(self.stages[node].dependencies)
        return [stage for node, stage in self.stages.items() if node in required_nodes]

    def build_accumulator_groups(self, row_count: int, prologue: list[KernelStage]) -> tuple[AccumulatorGroup, ...]:
        """Group the template ops whose results are combined, each group with its epilogue stages."""
        if not self.template_ops:
            return (AccumulatorGroup((), 1, 1, tuple(self.stages.values())),)
        components = [frozenset([template_op]) for template_op in self.template_ops]
        for upstream_ops in self.upstream_ops.values():
            if len(upstream_ops) > 1:
                overlapping_components = [component for component in components if component & upstream_ops]
                components = [
                    frozenset().union(*overlapping_components) if component is overlapping_components[0] else component
                    for component in components
                    if component not in overlapping_components[1:]
                ]
        accumulator_groups: list[AccumulatorGroup] = []
        for component in components:
            template_ops = tuple(template_op for template_op in self.template_ops if template_op in component)
            if len({template_op.size for template_op in template_ops}) > 1:
                raise UnsupportedConfigError("matmuls in one accumulator group must have equal column counts")
            # Stages that depend on no template op belong to the first accumulator group.
            roots = [
                node
                for node, stage in self.stages.items()
                if stage.is_materialized
                and (self.upstream_ops[node] & component or not (accumulator_groups or self.upstream_ops[node]))
            ]
            stages = tuple(stage for stage in self.find_required_stages(roots) if stage not in prologue)
            partition_count = math.gcd(*(self.partition_counts[template_op] for template_op in template_ops))
            if partition_count % row_count:
                raise UnsupportedConfigError("a fused value reads rows outside the tile")
            size, in_place_nodes = template_ops[0].size, _find_in_place_nodes(template_ops, stages)
            accumulator_groups.append(
                AccumulatorGroup(template_ops, size // row_count, size // partition_count, stages, in_place_nodes)
            )
        return tuple(accumulator_groups)

    def compute_memory_bytes(self) -> float:
        """Return the bytes that the stages load from and store to buffers, counting each element at most once."""
        accessed_elements = {node: min(element_count, node.size) for node, element_count in self.load_counts.items()}
        accessed_elements |= {node: node.size for node, stage in self.stages.items() if stage.is_materialized}
        return sum(
            element_count * ELEMENT_BYTES[get_storage_format(node)] for node, element_count in accessed_elements.items()
        )

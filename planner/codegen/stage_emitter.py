"""Generates the prologue and epilogue stages of a kernel. They may use `tid`, `row0` and `col0`."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from planner.codegen.expression_emitter import ExpressionEmitter, PrefetchedLoad, emit_literal, emit_operation
from planner.codegen.index_arithmetic import IndexExpression
from planner.codegen.shader import ShaderBuilder, get_cache_vector_type
from planner.codegen.templating import render_macro
from planner.fusion.groups import KernelStage, StageKind
from planner.fusion.tiling import (
    StageRegion,
    Tile,
    count_prefetched_words,
    get_stage_region,
    get_unroll_factor,
    plan_reduction_group,
)
from planner.layouts.storage import get_storage_format
from specs.ir import builders
from specs.ir.attributes import RecurrentAttributes, ReductionKind
from specs.ir.elementwise import COMBINERS
from specs.ir.graph import Node
from specs.support.integers import round_up


class StageLoop(NamedTuple):
    """The loop over a workgroup's region of a stage. Its body may use `item`, `lane`, `row` and `col`."""

    tile: Tile
    region: StageRegion
    lanes: int
    first_thread: int
    unroll_factor: int = 1  # items per iteration

    @property
    def item_index(self) -> IndexExpression:
        rows = IndexExpression.from_variable("row", self.tile.total_rows).multiply(self.region.total_items)
        return rows.add(IndexExpression.from_variable("col", self.region.total_items))

    @property
    def has_partial_tile(self) -> bool:
        """Whether the last tile extends past the end. If so, the body may test `in_bounds`."""
        return bool(self.tile.total_rows % self.tile.rows or self.region.total_items % self.region.item_count)

    def emit_loop(self, *bodies: str) -> str:
        """Emit the loop, with one of `bodies` for each item of an unrolled iteration."""
        return render_macro("codegen/stage_emitter", "item_loop", self, bodies)


def get_tile_address(index: IndexExpression, tile_rows: int, total_columns: int, tile_columns: int) -> IndexExpression:
    """Map `index` into a tile of `tile_rows` rows that holds `tile_columns` of each row's `total_columns`."""
    row, column = index.divmod(total_columns)
    return row.divmod(tile_rows)[1].multiply(tile_columns).add(column.divmod(tile_columns)[1])


class StageEmitter:
    def __init__(
        self, shader: ShaderBuilder, tile: Tile, *, store_condition: str | None = None, shared_pool: str | None = None
    ) -> None:
        """Among workgroups that compute the same region of a node, only those that meet `store_condition` store it.

        `shared_pool` names the workgroup array that all accumulator groups reuse, since a workgroup runs only one.
        """
        self._shared_pool = shared_pool
        self._pool_size = 0
        self._shader = shader
        self._tile = tile
        self._store_condition = store_condition
        self._next_thread = 0
        self._shared_allocations: dict[Node, tuple[str, int]] = {}  # the array name and the offset of each node
        # Each loop with its prefetched loads, by unroll index.
        self._prefetches: list[tuple[StageLoop, list[list[PrefetchedLoad]]]] = []

    def emit_prefetch(self) -> str:
        """Emit the loads that `emit_stages` hoisted. They belong right after the definitions of `row0` and `col0`."""
        return "\n".join(
            render_macro("codegen/stage_emitter", "prefetch_loop", loop, loads)
            for loop, loads in self._prefetches
            if any(loads)
        )

    def _can_prefetch(self, loop: StageLoop, stages: Sequence[KernelStage]) -> bool:
        item_count = loop.region.item_count * self._tile.rows
        return all(count_prefetched_words(stage, self._tile, item_count) for stage in stages if stage.load_count)

    def _create_emitter(
        self, loop: StageLoop, stages: Sequence[KernelStage], unroll_index: int = 0
    ) -> ExpressionEmitter:
        """Return an emitter for one body of `loop`, which prefetches its loads if all `stages` allow that."""
        if not self._can_prefetch(loop, stages):
            return ExpressionEmitter(self._shader)
        if not self._prefetches or self._prefetches[-1][0] != loop:
            self._prefetches.append((loop, [[] for _ in range(loop.unroll_factor)]))
        return ExpressionEmitter(self._shader, self._prefetches[-1][1][unroll_index], unroll_index)

    def emit_stages(self, stages: Sequence[KernelStage]) -> str:
        """Emit `stages` by ascending barrier level. A barrier precedes the first stage that reads a template op."""
        statements = []
        previous_level = 0
        emit_by_kind = {
            StageKind.REDUCE: self._emit_reduce,
            StageKind.QUANTIZE_ACTIVATIONS: self._emit_quantization,
            StageKind.KV_CACHE: self._emit_cache_append,
            StageKind.RECENT: self._emit_recent,
        }
        for barrier_level, level_stages in groupby(
            sorted(stages, key=lambda stage: stage.barrier_level), lambda stage: stage.barrier_level
        ):
            statements += ["workgroupBarrier();"] * (barrier_level > previous_level)
            previous_level, self._next_thread = barrier_level, 0
            map_stages: dict[StageRegion, list[KernelStage]] = {}
            for stage in level_stages:
                if stage.kind is StageKind.MAP:
                    map_stages.setdefault(get_stage_region(stage, self._tile), []).append(stage)
                else:
                    statements.append(emit_by_kind[stage.kind](stage))
            statements += [self._emit_map(region, region_stages) for region, region_stages in map_stages.items()]
        return "\n".join(statements)

    def allocate_shared(self, float_count: int) -> int:
        """Allocate `float_count` floats in the shared pool, and return their offset."""
        assert self._shared_pool
        self._pool_size += float_count
        self._shader.declare_workgroup_array(self._shared_pool, "f32", self._pool_size)
        return self._pool_size - float_count

    def alias_shared(self, node: Node, offset: int) -> None:
        """Store `node` at `offset` in the shared pool, in memory that is already allocated."""
        assert self._shared_pool
        self._shared_allocations[node] = self._shared_pool, offset

    def _create_loop(self, region: StageRegion, lanes: int = 1) -> StageLoop:
        """Return the loop over `region`. Short stages of a barrier level run concurrently on different subgroups."""
        tile = self._tile
        stride = max(32, lanes, tile.subgroup_size)
        thread_count = round_up(region.item_count * tile.rows * lanes, stride)
        first_thread = round_up(self._next_thread, stride)
        first_thread = first_thread if first_thread + thread_count <= tile.threads else 0
        self._next_thread = first_thread + thread_count
        return StageLoop(tile, region, lanes, first_thread)

    def _guard_store(self, loop: StageLoop, statement: str) -> str:
        """Wrap the store `statement` in the conditions under which this thread performs it."""
        conditions = [self._store_condition] if self._store_condition else []
        if loop.region.covered_columns > self._tile.columns:
            conditions.append(f"col0 % {loop.region.covered_columns}u == 0u")
        if loop.has_partial_tile and loop.unroll_factor > 1:
            conditions.append("in_bounds")
        return f"if ({' && '.join(conditions)}) {{\n{statement}\n}}" if conditions else statement

    def _allocate_node(self, node: Node, element_count: int) -> tuple[str, int]:
        """Return the workgroup array and the offset of `node`, allocating `element_count` elements on first use."""
        if node not in self._shared_allocations:
            if self._shared_pool and node.dtype == "f32":
                self._shared_allocations[node] = self._shared_pool, self.allocate_shared(element_count)
            else:
                element_type = "i32" if node.dtype == "bool" else node.dtype
                name = self._shader.declare_workgroup_array(
                    self._shader.create_identifier(node), element_type, element_count
                )
                self._shared_allocations[node] = name, 0
        return self._shared_allocations[node]

    def _emit_result_stores(self, stage: KernelStage, loop: StageLoop, value: str) -> str:
        """Emit the stores of `value` to shared memory and to the output buffer, as `stage` requires."""
        node, region, statements = stage.node, loop.region, []
        # Buffers cannot hold a bool, and in shared memory its layout is left to the driver, so both hold an i32.
        stored_value, load_format = (f"i32({value})", "bool({})") if node.dtype == "bool" else (value, "{}")
        if stage.in_shared_memory:
            rows = self._tile.rows
            name, offset = self._allocate_node(node, region.item_count * rows)
            self._shader.shared_memory_readers[node] = lambda index: load_format.format(
                f"{name}[{get_tile_address(index, rows, region.total_items, region.item_count).add(offset)}]"
            )
            address = IndexExpression.from_variable("item", region.item_count * rows).add(offset)
            statements.append(f"{name}[{address}] = {stored_value};")
        if stage.is_materialized:
            statements.append(
                self._guard_store(loop, f"{self._shader.bind_buffer(node)}[{loop.item_index}] = {stored_value};")
            )
        return "\n".join(statements)

    def _emit_map(self, region: StageRegion, stages: list[KernelStage]) -> str:
        """Emit one loop that computes all the map `stages` of `region`."""
        unroll_factor = max(
            get_unroll_factor(stage, self._tile, region.item_count * self._tile.rows) for stage in stages
        )
        loop = self._create_loop(region)._replace(unroll_factor=unroll_factor)
        initial_readers = self._shader.shared_memory_readers

        def emit_body(unroll_index: int) -> str:
            # `_emit_result_stores` adds readers, which are valid only after the stores of the same item.
            self._shader.shared_memory_readers = dict(initial_readers)
            emitter = self._create_emitter(loop, stages, unroll_index)
            for stage in stages:
                emitter.lines.append(
                    self._emit_result_stores(stage, loop, emitter.emit_value(stage.node, loop.item_index))
                )
            return emitter.get_source()

        if self._can_prefetch(loop, stages):  # each body reads its own prefetched variables
            return loop.emit_loop(*map(emit_body, range(unroll_factor)))
        return loop.emit_loop(*[emit_body(0)] * unroll_factor)

    def _emit_operand_values(
        self, stage: KernelStage, loop: StageLoop, first_offset: IndexExpression, element_count: int
    ) -> tuple[ExpressionEmitter, list[str]]:
        """Return an emitter and `element_count` consecutive operand elements of the item, from `first_offset`."""
        emitter, start = (
            self._create_emitter(loop, [stage]),
            loop.item_index.multiply(stage.item_length).add(first_offset),
        )
        return emitter, [emitter.emit_value(stage.node.args[0], start.add(offset)) for offset in range(element_count)]

    def _emit_reduce(self, stage: KernelStage) -> str:
        """Return the statements that reduce each work item of `stage` and store the result."""
        shader, operand, kind = self._shader, stage.node.args[0], stage.node.reduction_kind
        region = get_stage_region(stage, self._tile)
        item_count = region.item_count * self._tile.rows
        reduction_group = plan_reduction_group(stage, self._tile, item_count)
        loop = self._create_loop(region, reduction_group.lanes)
        accumulator_type, identity, result = (
            str(operand.dtype),
            emit_literal(shader, builders.get_reduction_identity(kind, operand.dtype), operand.dtype),
            "total",
        )
        if kind is ReductionKind.ARGMAX:
            accumulator_type, identity, result = "vec2<u32>", "vec2(0u, 0xffffffffu)", "i32(total.y)"

        def emit_combine(left: str, right: str) -> str:
            if kind is ReductionKind.ARGMAX:
                return f"{shader.declare_helper('combine_argmax')}({left}, {right})"
            return emit_operation(shader, COMBINERS[kind], operand.dtype, (left, right))

        def emit_accumulation(first_offset: IndexExpression) -> str:
            emitter, values = self._emit_operand_values(stage, loop, first_offset, reduction_group.vector_width)
            for offset, value in enumerate(values):
                if kind is ReductionKind.ARGMAX:
                    index = first_offset.add(offset)
                    value = f"vec2({shader.declare_helper(f'sort_key_{operand.dtype}')}({value}), {index})"
                emitter.lines.append(f"total = {emit_combine('total', value)};")
            return emitter.get_source()

        vector_count = stage.item_length // reduction_group.vector_width
        if reduction_group.is_unrolled:
            steps = []
            for first_vector in range(0, vector_count, reduction_group.lanes):
                active_lanes = min(reduction_group.lanes, vector_count - first_vector)
                body = emit_accumulation(
                    IndexExpression.from_variable("lane", active_lanes)
                    .add(first_vector)
                    .multiply(reduction_group.vector_width)
                )
                steps.append(
                    body if active_lanes == reduction_group.lanes else f"if (lane < {active_lanes}u) {{\n{body}\n}}"
                )
            accumulation = "\n".join(steps)
        else:
            body = emit_accumulation(
                IndexExpression.from_variable("run", vector_count).multiply(reduction_group.vector_width)
            )
            bodies = [body] * get_unroll_factor(stage, self._tile, item_count)
            accumulation = render_macro(
                "codegen/stage_emitter", "strided_loop", "run", "lane", vector_count, reduction_group.lanes, bodies
            )
        stores = self._emit_result_stores(stage, loop, result)
        partials = None
        if reduction_group.lanes > reduction_group.shuffle_width:
            partials = shader.declare_workgroup_array(
                shader.create_identifier("partials"),
                accumulator_type,
                item_count * reduction_group.lanes // reduction_group.shuffle_width,
            )
        return render_macro(
            "codegen/stage_emitter",
            "reduce",
            loop,
            loop._replace(lanes=1),
            reduction_group,
            identity,
            accumulation,
            emit_combine,
            partials,
            stores,
        )

    def _emit_quantization(self, stage: KernelStage) -> str:
        """Return the loop that quantizes the activations of `stage`. If threads are idle, four lanes share a block."""
        shader, node, tile, region = self._shader, stage.node, self._tile, get_stage_region(stage, self._tile)
        block_count = region.item_count * tile.rows
        lanes = 4 if tile.subgroup_size >= 4 and 4 * block_count <= tile.threads else 1
        loop, length = self._create_loop(region, lanes), stage.item_length // lanes
        emitter, values = self._emit_operand_values(
            stage, loop, IndexExpression.from_variable("lane", lanes).multiply(length), length
        )
        shader.declare_helper("dot16")
        shader.declare_once("quantize_vec4", lambda: render_macro("codegen/activation_quantization", "quantize_vec4"))
        emitter.lines.append(render_macro("codegen/activation_quantization", "quantize_block", values))
        if stage.in_shared_memory:
            name = shader.get_identifier(node, "tile")
            shader.declare_workgroup_array(f"{name}_codes", "vec4<u32>", block_count)
            shader.declare_workgroup_array(f"{name}_scales", "vec2<f32>", block_count)
            emitter.lines.append(
                render_macro("codegen/activation_quantization", "store_block", f"{name}_", "item", block_count // 2)
            )
        if stage.is_materialized:
            store = render_macro(
                "codegen/activation_quantization",
                "store_block",
                f"{shader.bind_buffer(node)}.",
                loop.item_index.format_parenthesized(),
                stage.item_count // 2,
            )
            emitter.lines.append(self._guard_store(loop, store))
        return loop.emit_loop(emitter.get_source())

    def _emit_recent(self, stage: KernelStage) -> str:
        """Emit each element's most recent values, from this step and the recurrent state, and update the state."""
        shader, node, tap_count = self._shader, stage.node, stage.item_length
        (operand, state_node, state_indices), token_count = node.args, node.shape[0]
        loop = self._create_loop(get_stage_region(stage, self._tile))
        emitter, region, rows = ExpressionEmitter(shader), loop.region, self._tile.rows
        items_per_token = stage.item_count // token_count
        token, item_offset = loop.item_index.divmod(items_per_token)

        def emit_lagged_value(lag: int) -> str | None:
            """Return the element `lag` tokens earlier, or None if the current step cannot contain that token."""
            if node.get_attributes(RecurrentAttributes).has_one_token_per_sequence or lag >= token_count:
                return None
            row = emitter.emit_let("row", f"max({token}, {lag}u) - {lag}u")
            return emitter.emit_value(
                operand, IndexExpression.from_local(row, token_count - lag).multiply(items_per_token).add(item_offset)
            )

        token_state_indices = [emitter.emit_value(state_indices, token.multiply(3).add(index)) for index in range(3)]
        step_values = [
            *map(emit_lagged_value, range(tap_count - 1, 0, -1)),
            emitter.emit_value(operand, loop.item_index),
        ]
        state_arguments = (
            token_state_indices,
            shader.bind_recurrent_state(state_node, "f32"),
            items_per_token,
            item_offset,
        )
        emitter.lines.append(render_macro("codegen/recurrent_state", "load_taps", step_values, *state_arguments))
        emitter.lines.append(
            self._guard_store(loop, render_macro("codegen/recurrent_state", "store_state", tap_count, *state_arguments))
        )
        if stage.in_shared_memory:
            name = shader.declare_workgroup_array(
                shader.create_identifier(node), "f32", region.item_count * rows * tap_count
            )
            total_columns, tile_columns = region.total_items * tap_count, region.item_count * tap_count
            shader.shared_memory_readers[node] = lambda index: (
                f"{name}[{get_tile_address(index, rows, total_columns, tile_columns)}]"
            )
            first_tap_index = IndexExpression.from_variable("item", region.item_count * rows).multiply(tap_count)
            emitter.lines.append(
                render_macro("codegen/recurrent_state", "store_taps", name, first_tap_index, tap_count)
            )
        if stage.is_materialized:
            store = render_macro(
                "codegen/recurrent_state",
                "store_taps",
                shader.bind_buffer(node),
                loop.item_index.multiply(tap_count),
                tap_count,
            )
            emitter.lines.append(self._guard_store(loop, store))
        return loop.emit_loop(emitter.get_source())

    def _emit_cache_append(self, stage: KernelStage) -> str:
        """Return the loop that packs the values of `stage`, eight at a time, and appends them to the KV cache."""
        shader, node = self._shader, stage.node
        loop = self._create_loop(get_stage_region(stage, self._tile))
        emitter, values = self._emit_operand_values(stage, loop, IndexExpression(), stage.item_length)
        packed = f"mat2x4<f32>({', '.join(values)})"
        storage_format = get_storage_format(node)
        packed = emitter.emit_let(
            "packed",
            packed if storage_format == "F32" else f"{shader.declare_helper(f'pack_{storage_format}')}({packed})",
        )
        if stage.in_shared_memory:
            name = shader.declare_workgroup_array(
                shader.get_identifier(node, "tile"), get_cache_vector_type(node), loop.region.item_count
            )
            emitter.lines.append(f"{name}[item] = {packed};")
        items_per_token = stage.item_count // node.shape[0]
        token, item_offset = loop.item_index.divmod(items_per_token)
        slot = emitter.emit_value(node.args[1], token)
        store = f"{shader.bind_buffer(node)}[u32({slot}) * {items_per_token}u + {item_offset}] = {packed};"
        return loop.emit_loop(f"{emitter.get_source()}\n{self._guard_store(loop, store)}")

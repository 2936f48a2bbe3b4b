"""Builds the logical graph of a spec from a checkpoint and concrete sizes."""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from specs.binding import language_model_validation as validation
from specs.binding.blocks import Closure, Scope, create_scope_entries
from specs.binding.evaluator import Evaluator
from specs.binding.symbolic_sizes import bind_with_prime
from specs.binding.weight_resolution import ANY_LENGTH, CheckpointResolver
from specs.builtins.arguments import as_tuple
from specs.builtins.complex_numbers import as_real_or_complex_array, is_complex
from specs.builtins.encoder_cache import EncoderCache
from specs.builtins.operators import IndexedWeight
from specs.ir import builders
from specs.ir.attributes import NameAttributes
from specs.ir.batch_metadata import BatchShape
from specs.ir.check_insertion import insert_checks
from specs.ir.complex_arrays import ComplexArray
from specs.ir.graph import DebugInfo, Graph, Node, Shape, create_node
from specs.ir.image_spans import IMAGE_MASK_INPUT, ROTARY_POSITIONS_INPUT
from specs.ir.opcodes import Op
from specs.parser.dependencies import find_transitive_dependencies
from specs.parser.expressions import Expression
from specs.parser.syntax_tree import (
    ENCODER_ENTRY_POINT,
    LIBRARY_DIRECTORY,
    BlockDeclaration,
    InputDeclaration,
    ParamDeclaration,
    Spec,
    StateDeclaration,
    WeightDeclaration,
)
from specs.support.errors import SourceLocation, SpecError, UserError
from specs.support.garbage_collection import pause_garbage_collection

if TYPE_CHECKING:
    from specs.checkpoints.checkpoint import Checkpoint


def bind_spec(spec: Spec, checkpoint: Checkpoint | None, sizes: Mapping[str, int]) -> Graph:
    """Return the graph of `spec` for `checkpoint` and the run-time `sizes`, with its run-time checks."""
    return insert_checks(Binder(spec, checkpoint, sizes).build_graph())


def bind_symbolic(
    spec: Spec,
    checkpoint: Checkpoint | None,
    sizes: Mapping[str, int],
    symbol: str,
    batch: BatchShape | None = None,
    *,
    allows_prefixes: bool = False,
) -> tuple[Graph, int]:
    """Return a graph without run-time checks for every value of the size `symbol`, and the prime that represents it.

    Raise SpecError at a line whose meaning depends on that size. In a `batch`, it is the token count.
    """

    def build_graph(size: int, evaluator: Evaluator) -> Graph:
        return Binder(spec, checkpoint, {**sizes, symbol: size}, evaluator).build_graph()

    def get_batch(size: int) -> BatchShape | None:
        return batch and replace(batch, token_count=size)

    return bind_with_prime(build_graph, get_batch, allows_prefixes=allows_prefixes)


def bind_batch(spec: Spec, checkpoint: Checkpoint | None, batch: BatchShape) -> Graph:
    """Return a language model's graph for one step of shape `batch`. Its inputs are `tokens` and `batch`."""
    return create_batch_binder(spec, checkpoint)(batch)


def create_batch_binder(spec: Spec, checkpoint: Checkpoint | None) -> Callable[[BatchShape], Graph]:
    """Return `bind_batch` as a function of the batch shape. Its calls share the validation of `spec`."""

    @cache
    def validate_token_axis(batch: BatchShape) -> None:
        graph, prime = bind_symbolic(spec, checkpoint, {"context": batch.context_length}, spec.size_names[0], batch)
        validation.check_language_model_outputs(spec, graph, batch := replace(batch, token_count=prime))
        validation.check_token_independence(graph, batch)

    def build_step_graph(batch: BatchShape, encoder_outputs: Mapping[str, Node] | None = None) -> Graph:
        sizes = {"context": batch.context_length, spec.size_names[0]: batch.token_count}
        graph = Binder(spec, checkpoint, sizes, evaluator := Evaluator(batch), encoder_outputs).build_graph()
        if spec.encoded_names:
            validation.check_encoder_reads(spec, graph, [cache.rows for cache in evaluator.encoder_caches])
        return graph

    @cache
    def validate_encoder_rows(batch: BatchShape) -> None:
        graph = build_step_graph(batch)
        leaves = {name: graph.named_values[name] for name in spec.encoded_names}
        longer_leaves = {
            name: leaf.with_args((), (2 * leaf.shape[0], *leaf.shape[1:])) for name, leaf in leaves.items()
        }
        validation.check_encoder_row_independence(spec, graph, build_step_graph(batch, longer_leaves))

    @lru_cache(maxsize=4)
    def bind_step(batch: BatchShape) -> Graph:
        validation.check_language_model_inputs(spec)
        graph = build_step_graph(batch)
        validation.check_language_model_outputs(spec, graph, batch)
        if not spec.is_bundled:  # tests validate the bundled models, which saves two bindings at startup
            validate_token_axis(unit_batch := replace(batch, token_count=1, sequence_count=1))
            if spec.encoded_names:
                validate_encoder_rows(unit_batch)
        inputs = {name: node for name, node in graph.inputs.items() if node.op is Op.INPUT}
        outputs = {name: graph.outputs[name] for name in spec.step_outputs}
        graph = Graph({**inputs, "batch": batch.create_input_node()}, outputs, {}, graph.debug_info, graph.named_values)
        return insert_checks(graph, validation.get_input_intervals(graph, batch))

    return bind_step


def read_param(spec: Spec, checkpoint: Checkpoint | None, name: str) -> Any:
    """Evaluate the param `name` without building the graph. Return None if `spec` does not declare it."""
    return Binder(spec, checkpoint, {}).declare_names(spec, [name]).get(name)


def infer_sizes(spec: Spec, shapes: Mapping[str, Shape]) -> dict[str, int]:
    """Infer the run-time sizes from the `shapes` of the caller's input arrays."""
    sizes: dict[str, tuple[int, str]] = {}
    for name, declaration in spec.inputs.items():
        axes = [ast.unparse(axis.tree) for axis in declaration.shape]
        if len(axes) != len(shapes[name]):
            declared = slice(-1 if declaration.is_complex else None)  # without the axis of the two parts
            shape, expected_shape = list(shapes[name][declared]), ", ".join(axes[declared])
            raise UserError(f"the input {name} has shape {shape}, but the spec expects [{expected_shape}]")
        for axis, length in zip(axes, shapes[name], strict=True):
            if axis in spec.size_names and sizes.setdefault(axis, (length, name))[0] != length:
                raise UserError(f"{axis} is {sizes[axis][0]} in the input {sizes[axis][1]}, but {length} in {name}")
    return {size_name: length for size_name, (length, _) in sizes.items()}


@contextmanager
def _locate_errors(location: SourceLocation) -> Iterator[None]:
    """Convert a UserError that has no location to a SpecError at `location`."""
    try:
        yield
    except SpecError:
        raise
    except UserError as error:
        raise SpecError(str(error), location) from None


class Binder:
    def __init__(
        self,
        spec: Spec,
        checkpoint: Checkpoint | None,
        sizes: Mapping[str, int],
        evaluator: Evaluator | None = None,
        encoder_outputs: Mapping[str, Node] | None = None,
    ):
        """Without `encoder_outputs`, a language model reads placeholders for them, as in a step's graph."""
        self._spec = spec
        self._encoder_outputs = encoder_outputs
        self._evaluator = evaluator or Evaluator(None)
        self._batch = self._evaluator.batch
        self._resolver = CheckpointResolver(spec, checkpoint, self._evaluator.expansion_limiter)
        self._predefined_names = {**self._evaluator.get_builtins(), "format": self._resolver.format, **sizes}
        self._scopes: dict[Spec, Scope] = {}
        self._declared: set[tuple[Spec, str]] = set()
        self._leaves: dict[str, Node] = {}  # the node of each input and state
        self._weight_shapes: dict[str, Shape] = {}

    def declare_names(self, spec: Spec, names: Collection[str]) -> Scope:
        """Evaluate `names` and their dependencies, and return the scope of `spec`."""
        if spec not in self._scopes:
            self._scopes[spec] = Scope(self._predefined_names | self._collect_imported_names(spec))
        scope, required_names = self._scopes[spec], find_transitive_dependencies(names, spec.dependencies)
        for name, declaration in spec.declarations.items():
            if name in required_names and (spec, name) not in self._declared:
                self._declared.add((spec, name))
                with _locate_errors(declaration.location):
                    scope.update(create_scope_entries({name: self._evaluate_declaration(spec, name, scope)}))
        return scope

    def _collect_imported_names(self, spec: Spec) -> dict[str, Any]:
        """Return the scope entries of the imports of `spec`. A shadowed param is not read from the checkpoint."""
        entries: dict[str, Any] = {}
        for imported_spec in spec.imports:
            self._evaluator.expansion_limiter.count_steps(len(imported_spec.declarations) // 4)
            shadowed_names = {
                name for name in spec.declarations if isinstance(imported_spec.declarations.get(name), ParamDeclaration)
            }
            scope = self.declare_names(imported_spec, names := imported_spec.declarations.keys() - shadowed_names)
            entries |= create_scope_entries({name: scope[name] for name in names})
        return entries

    @pause_garbage_collection()
    def build_graph(self) -> Graph:
        spec = self._spec
        if not spec.outputs:
            location = spec.section_locations.get("outputs", spec.section_locations["spec"])
            raise SpecError("the spec has no `outputs` section; add one, such as `outputs: [result]`", location)
        scope = self.declare_names(spec, spec.declarations)
        outputs, state_updates = {}, {}
        for name, location in spec.outputs.items():
            with _locate_errors(spec.declarations[name].location):
                outputs[name] = self._evaluator.create_output_node(name, scope[name], location)
        for name, state in spec.declarations.items():
            if isinstance(state, StateDeclaration):
                with _locate_errors(state.next.location):
                    next_value = self._evaluator.evaluate_definition(f"{name}.next", state.next, scope)
                    if (next_type := as_real_or_complex_array(next_value).type) != scope[name].type:
                        raise UserError(f"the state {name} is {scope[name].type}, but next is {next_type}")
                    next_node = self._evaluator.create_output_node(f"{name}.next", next_value, state.next.location)
                    state_updates[self._leaves[name]] = next_node
        self._resolver.check_all_tensors_used(scope)
        return Graph(
            {name: self._leaves.get(name) or scope[name] for name in spec.inputs if scope[name] is not None},
            outputs,
            state_updates,
            self._evaluator.debug_info,
            self._evaluator.named_values,
            complex_outputs=frozenset(name for name in outputs if is_complex(scope[name])),
        )

    def _evaluate_declaration(self, spec: Spec, name: str, scope: Scope) -> Any:
        evaluator, declaration = self._evaluator, spec.declarations[name]
        match declaration:
            case Expression():
                return evaluator.evaluate_definition(name, declaration, scope)
            case BlockDeclaration():
                return Closure(declaration, scope, spec.path.parent == LIBRARY_DIRECTORY)
            case ParamDeclaration():
                value = self._resolver.resolve_param(name, declaration)
                if value is None and declaration.default:
                    return evaluator.evaluate(declaration.default, scope)
                return value
            case WeightDeclaration():
                return self._resolve_weight(name, declaration, scope, ())
            case InputDeclaration() if self._batch and name in ("positions", ROTARY_POSITIONS_INPUT):
                return self._batch.create_field_node(name)
            case InputDeclaration() if self._batch and not self._batch.has_images and name in spec.optional_input_names:
                return None
            case InputDeclaration() if self._batch and name == IMAGE_MASK_INPUT:
                return builders.elementwise(Op.GREATER_EQUAL, self._batch.create_field_node("image_slots"), 0)
            case InputDeclaration() if self._batch and name in spec.image_input_names:
                rows, index = self._get_encoder_output(name, declaration, scope), spec.image_input_names.index(name)
                evaluator.encoder_caches.append(cache := EncoderCache(rows, index, self._batch, is_gathered=True))
                node = cache.gather_rows(self._batch.create_field_node("image_slots"))
                return evaluator.create_output_node(name, node, declaration.location)
            case InputDeclaration() if name in spec.encoded_names:
                return self._get_encoder_output(name, declaration, scope)
            case InputDeclaration():
                return self._create_leaf(Op.INPUT, name, declaration, scope)
            case StateDeclaration():
                return self._create_leaf(Op.STATE, name, declaration.type, scope)

    def _get_encoder_output(self, name: str, declaration: InputDeclaration, scope: Scope) -> Node:
        """Return the encoder's output `name`, or its placeholder. The first axis of `declaration` is the row axis."""
        if not declaration.shape:
            raise UserError(f"{name} must have an axis of rows, as in f32[S, width]")
        row_count = max(1, self._batch.encoder_length if self._batch else 0)
        row_shape = builders.validate_shape([self._evaluator.evaluate(axis, scope) for axis in declaration.shape[1:]])
        node = create_node(Op.INPUT, (), (row_count, *row_shape), declaration.dtype, NameAttributes(name))
        self._evaluator.debug_info[node] = DebugInfo(name, declaration.location)
        if self._encoder_outputs is not None:
            if (output := self._encoder_outputs.get(name)) is None:
                raise UserError(f"the entry point '{ENCODER_ENTRY_POINT}' has no output {name}")
            if not output.shape or (output.dtype, output.shape[1:]) != (node.dtype, row_shape):
                raise UserError(f"the encoder's output {name} is {output.type}, which does not match this type")
            node = output
        self._evaluator.named_values[name] = node
        return node

    def _create_leaf(self, op: Op, name: str, declaration: InputDeclaration, scope: Scope) -> Node | ComplexArray:
        shape = builders.validate_shape([self._evaluator.evaluate(axis, scope) for axis in declaration.shape])
        node = builders.validate_buffer_size(create_node(op, (), shape, declaration.dtype, NameAttributes(name)))
        self._evaluator.debug_info[node] = DebugInfo(name, declaration.location)
        self._leaves[name] = node
        return ComplexArray.from_interleaved(node) if declaration.is_complex else node

    def _resolve_weight(
        self, name: str, weight: WeightDeclaration, scope: Scope, indices: tuple[int | str, ...]
    ) -> Any:
        """Return the node or default value of `weight`, or an IndexedWeight if `indices` leaves a `*` unbound."""
        if len(indices) < next(iter(weight.tensor_names.values()))[0].count("*"):
            return IndexedWeight(name, lambda index: self._resolve_weight(name, weight, scope, (*indices, index)))
        with _locate_errors(weight.location):
            if name not in self._weight_shapes:
                shape = as_tuple(self._evaluator.evaluate(weight.shape, scope))
                builders.validate_shape([1 if length == ANY_LENGTH else length for length in shape])
                self._weight_shapes[name] = shape
            is_required = bool(weight.required and self._evaluator.evaluate(weight.required, scope))
            node = self._resolver.resolve_weight(weight, self._weight_shapes[name], indices, is_required)
        if node is None:
            assert weight.default
            return self._evaluator.evaluate(weight.default, scope)
        for created_node in (node, *node.args):
            self._evaluator.debug_info[created_node] = DebugInfo(
                name + "".join(f"[{index}]" for index in indices), weight.location
            )
        return node

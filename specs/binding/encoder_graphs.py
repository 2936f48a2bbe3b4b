"""Builds the graph that runs once per input of a language model's encoder.

It consists of the entry point `encoder`, and of the model's lines from that entry point's outputs to its encoder
caches, such as the projections of cross-attention's keys and values. Its outputs write those caches.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from specs.binding.binder import Binder
from specs.binding.evaluator import Evaluator
from specs.binding.symbolic_sizes import bind_with_prime
from specs.builtins.encoder_cache import SLOTS_INPUT
from specs.ir.batch_metadata import BatchShape
from specs.ir.check_insertion import insert_checks
from specs.ir.graph import DebugInfo, Graph, sort_topologically
from specs.parser.syntax_tree import ENCODER_ENTRY_POINT, Spec
from specs.support.errors import SpecError

if TYPE_CHECKING:
    from specs.checkpoints.checkpoint import Checkpoint


def bind_encoder(
    spec: Spec, checkpoint: Checkpoint | None, encoder_spec: Spec, sizes: Mapping[str, int], batch: BatchShape
) -> Graph:
    """Return the graph for the `sizes` of `encoder_spec`, the entry point of `spec`. `batch` is any of its steps."""
    return insert_checks(_build_graph(spec, checkpoint, encoder_spec, sizes, Evaluator(batch)))


def bind_encoder_symbolically(
    spec: Spec, checkpoint: Checkpoint | None, encoder_spec: Spec, sizes: Mapping[str, int], batch: BatchShape
) -> tuple[Graph, int]:
    """As `bind_symbolic`, for the first size of `encoder_spec`."""

    def build_graph(size: int, evaluator: Evaluator) -> Graph:
        return _build_graph(spec, checkpoint, encoder_spec, {**sizes, encoder_spec.size_names[0]: size}, evaluator)

    return bind_with_prime(build_graph, lambda _: batch)


def _build_graph(
    spec: Spec, checkpoint: Checkpoint | None, encoder_spec: Spec, sizes: Mapping[str, int], evaluator: Evaluator
) -> Graph:
    batch, evaluator.batch = evaluator.batch, None  # the entry point is not a step
    assert batch
    encoder_graph = Binder(encoder_spec, checkpoint, sizes, evaluator).build_graph()
    named_values = dict(evaluator.named_values)  # the model's lines may reuse these names
    evaluator.batch = replace(batch, has_images=bool(spec.image_input_names))
    step_sizes = {"context": batch.context_length, spec.size_names[0]: batch.token_count}
    binder = Binder(spec, checkpoint, step_sizes, evaluator, encoder_graph.outputs)
    binder.declare_names(spec, spec.declarations if spec.encoded_names else spec.image_input_names)
    writes, debug_info = {}, evaluator.debug_info
    location = spec.section_locations.get("entry_points", spec.section_locations["spec"])
    for index, cache in enumerate(evaluator.encoder_caches):
        writes[f"cache {index}"] = write = cache.create_write_node()
        new_nodes = sort_topologically([write], debug_info.__contains__)
        debug_info.update(
            dict.fromkeys(new_nodes, debug_info.get(cache.rows, DebugInfo(ENCODER_ENTRY_POINT, location)))
        )
    slot_inputs = {write.args[1] for write in writes.values()}
    if len(slot_inputs) != 1 or not (slots := slot_inputs.pop()).size:
        row_counts = sorted({write.shape[0] for write in writes.values()})
        raise SpecError(f"the encoder's caches must have one row count, above 0, got {row_counts}", location)
    return Graph({**encoder_graph.inputs, SLOTS_INPUT: slots}, writes, {}, debug_info, named_values)

"""What the engine must know about a language model's graph before it can choose the shape of a step."""

from dataclasses import replace
from typing import NamedTuple

from gpuplan.engine.plans.keys import BatchBinder
from planner.partitioning.prefill_chunks import ExpertStack, find_largest_expert_stack
from specs.binding.language_model_validation import get_vocabulary_size
from specs.ir.batch_metadata import BatchShape, MissingStateSlotsError
from specs.ir.graph import AttentionAttributes
from specs.ir.opcodes import Op
from specs.ir.runtime_checks import get_check


class ModelTraits(NamedTuple):
    minimal_batch: BatchShape  # the smallest for which the spec binds
    vocab_size: int
    logits_width: int
    has_checks: bool  # whether a step can fail at run time
    window_sizes: frozenset[int]  # of the attention layers that read nothing outside their window
    largest_expert_stack: ExpertStack | None

    @property
    def is_recurrent(self) -> bool:
        return self.minimal_batch.state_slot_count > 0


def find_model_traits(bind_batch: BatchBinder, batch: BatchShape) -> ModelTraits:
    """Bind `batch`, a decode step. For most models it is the engine's own, which `bind_batch` caches."""
    try:
        graph = bind_batch(batch)
    except MissingStateSlotsError:
        graph = bind_batch(batch := replace(batch, state_slot_count=2))
    layers = [node.get_attributes(AttentionAttributes) for node in graph.list_nodes() if node.op is Op.PAGED_ATTENTION]
    window_sizes = frozenset(layer.window for layer in layers if layer.window and not layer.has_selection)
    return ModelTraits(
        batch,
        get_vocabulary_size(graph),
        graph.outputs["logits"].shape[1],
        any(map(get_check, graph.list_nodes())),
        window_sizes,
        find_largest_expert_stack(graph),
    )

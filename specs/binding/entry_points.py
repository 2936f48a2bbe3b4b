"""Finds the entry points that a checkpoint has, and connects a language model to its draft head."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from specs.binding.binder import read_param
from specs.builtins.operators import as_static_bool
from specs.ir.sampling import FEATURES, NEXT_FEATURES
from specs.parser.linker import CONDITION_NAME, select_entry_point
from specs.parser.syntax_tree import Spec
from specs.support.errors import SpecError, UserError

if TYPE_CHECKING:
    from specs.checkpoints.checkpoint import Checkpoint

DRAFT_ENTRY_POINT = "draft"


def find_entry_point(spec: Spec, checkpoint: Checkpoint | None, name: str) -> Spec | None:
    """Return the spec of the entry point `name`, or None if `spec` lacks it or its `when` is false."""
    if name not in spec.entry_points:
        return None
    entry_spec = select_entry_point(spec, name)
    if CONDITION_NAME not in entry_spec.declarations:
        return entry_spec
    try:
        return entry_spec if as_static_bool(read_param(entry_spec, checkpoint, CONDITION_NAME)) else None
    except SpecError:
        raise
    except UserError as error:
        raise SpecError(str(error), entry_spec.declarations[CONDITION_NAME].location) from None


def connect_draft_head(spec: Spec, head_spec: Spec) -> tuple[Spec, Spec]:
    """Return `spec` and `head_spec`, with steps that also output the features that the head's next step reads."""
    if not (
        FEATURES in spec.declarations
        and {"tokens", FEATURES} == head_spec.inputs.keys() - head_spec.optional_input_names
        and {"logits", NEXT_FEATURES} == head_spec.outputs.keys()
    ):
        raise SpecError(
            f"the entry point '{DRAFT_ENTRY_POINT}' must read the inputs `tokens` and `{FEATURES}`, and have the "
            f"outputs `logits` and `{NEXT_FEATURES}`; the model's graph must define `{FEATURES}`",
            spec.section_locations.get("entry_points", spec.section_locations["spec"]),
        )
    outputs = {**spec.outputs, FEATURES: spec.declarations[FEATURES].location}
    return (
        replace(spec, outputs=outputs, step_outputs=("logits", FEATURES)),
        replace(head_spec, step_outputs=("logits", NEXT_FEATURES)),
    )

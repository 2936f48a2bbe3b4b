"""Completes a `Spec` from its declarations, and derives the spec of each of its entry points."""

import ast
from collections.abc import Mapping
from dataclasses import replace

from specs.ir.image_spans import IMAGE_MASK_INPUT
from specs.parser.dependencies import find_dependencies, find_transitive_dependencies, sort_declarations
from specs.parser.syntax_tree import (
    CHECKPOINT_FORMATS,
    ENCODER_ENTRY_POINT,
    CheckpointMapping,
    Declaration,
    InputDeclaration,
    ParamDeclaration,
    Spec,
    StateDeclaration,
)
from specs.support.errors import SpecError, suggest_name

CONDITION_NAME = "entry point condition"  # declares an entry point's `when`; no name in a spec has a space


def link_declarations(spec: Spec, declarations: Mapping[str, Declaration]) -> Spec:
    """Return `spec` with `declarations` in topological order, and with the inputs and sizes that they declare."""
    for name, location in spec.outputs.items():
        if name not in declarations:
            raise SpecError(f"the output '{name}' is not defined.{suggest_name(name, declarations)}", location)
    declared_names = set(declarations).union(*(imported.declarations for imported in spec.imports))
    inputs = {
        name: declaration for name, declaration in declarations.items() if isinstance(declaration, InputDeclaration)
    }
    encoded_names = _find_encoded_names(spec, inputs)
    inputs = {name: declaration for name, declaration in inputs.items() if name not in encoded_names}
    axes = [axis.tree for declaration in inputs.values() for axis in declaration.shape]
    size_names = [axis.id for axis in axes if isinstance(axis, ast.Name) and axis.id not in declared_names]
    dependencies = find_dependencies(declarations)
    return replace(
        spec,
        declarations={name: declarations[name] for name in sort_declarations(declarations, dependencies)},
        dependencies=dependencies,
        inputs=inputs,
        size_names=tuple(dict.fromkeys(size_names)),
        encoded_names=encoded_names,
    )


def _find_encoded_names(spec: Spec, inputs: Mapping[str, InputDeclaration]) -> tuple[str, ...]:
    """Return the inputs of a language model that are outputs of its encoder, other than the rows of images."""
    encoder = spec.entry_points.get(ENCODER_ENTRY_POINT)
    if not (encoder and "tokens" in inputs and "logits" in spec.outputs) or IMAGE_MASK_INPUT in inputs:
        return ()
    return tuple(name for name in inputs if name in encoder.outputs)


def select_entry_point(spec: Spec, name: str) -> Spec:
    """Return the spec of the entry point `name`: its own declarations, and those of `spec` that they need.

    It may leave any tensor unread, since `spec` accounts for them all.
    """
    entry_point = spec.entry_points[name]
    declarations = {**spec.declarations, **entry_point.declarations}
    param_names = [key for key, declaration in declarations.items() if isinstance(declaration, ParamDeclaration)]
    param_names += [key for imported in spec.imports for key in imported.declarations]  # which `spec` may shadow
    required_names = find_transitive_dependencies(
        [*entry_point.outputs, *entry_point.declarations, *param_names], find_dependencies(declarations)
    )
    declarations = {key: declaration for key, declaration in declarations.items() if key in required_names}
    for key, declaration in declarations.items():
        if isinstance(declaration, StateDeclaration):
            raise SpecError(f"the entry point '{name}' cannot read the state '{key}'", declaration.location)
    prefixes = entry_point.prefixes
    mappings = {key: spec.checkpoint_mappings.get(key, CheckpointMapping()) for key in CHECKPOINT_FORMATS}
    entry_spec = replace(
        spec,
        checkpoint_mappings={
            key: replace(mapping, prefixes=prefixes + mapping.prefixes, entry_prefixes=prefixes, ignore_patterns=("*",))
            for key, mapping in mappings.items()
        },
        outputs=entry_point.outputs,
        hints=(),
        entry_points={},
    )
    return link_declarations(entry_spec, declarations)

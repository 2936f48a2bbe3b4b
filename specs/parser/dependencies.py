"""Dependency analysis and topological sorting of a spec's declarations."""

import ast
from collections.abc import Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from heapq import heappop, heappush

from specs.parser.expressions import Expression
from specs.parser.syntax_tree import (
    BlockDeclaration,
    Declaration,
    InputDeclaration,
    ParamDeclaration,
    StateDeclaration,
    WeightDeclaration,
)
from specs.support.errors import SpecError


def find_dependencies(declarations: Mapping[str, Declaration]) -> dict[str, frozenset[str]]:
    """Return the names that each declaration references."""
    # Calling one of these names refers to the function of that name, as in `mean: mean(x)`.
    value_names = {
        name
        for name, declaration in declarations.items()
        if isinstance(declaration, Expression) and not _may_evaluate_to_block(declaration.tree)
    }
    block_names = {name for name, declaration in declarations.items() if isinstance(declaration, BlockDeclaration)}

    def collect_names(*expressions: Expression | None) -> frozenset[str]:
        return frozenset().union(
            *(
                expression.referenced_names - (expression.call_only_names & value_names)
                for expression in expressions
                if expression
            )
        )

    def get_dependencies(declaration: Declaration) -> frozenset[str]:
        match declaration:
            case Expression():
                return collect_names(declaration)
            case ParamDeclaration():
                return collect_names(declaration.default)
            case WeightDeclaration():
                return collect_names(declaration.shape, declaration.default, declaration.required)
            case InputDeclaration():
                return collect_names(*declaration.shape)
            case StateDeclaration():
                return collect_names(*declaration.type.shape)
            case BlockDeclaration():
                lines = [*declaration.body.values(), declaration.result]
                called_blocks = block_names.intersection(name for line in lines for name in line.call_only_names)
                local_names = declaration.parameters.keys() | (declaration.body.keys() - called_blocks)
                return (collect_names(*lines) - local_names) | collect_names(*declaration.parameters.values())

    return {name: get_dependencies(declaration) for name, declaration in declarations.items()}


def _may_evaluate_to_block(tree: ast.expr) -> bool:
    """Return whether `tree` is a name, or a conditional that selects one, such as `silu if gated else relu`."""
    return isinstance(tree, ast.Name) or (isinstance(tree, ast.IfExp) and _may_evaluate_to_block(tree.body))


def find_transitive_dependencies(names: Iterable[str], dependencies: Mapping[str, frozenset[str]]) -> set[str]:
    """Return `names` and all their direct and indirect dependencies."""
    visited, pending = set(), list(names)
    while pending:
        if (name := pending.pop()) not in visited:
            visited.add(name)
            pending += dependencies.get(name, ())
    return visited


def sort_declarations(declarations: Mapping[str, Declaration], dependencies: Mapping[str, frozenset[str]]) -> list[str]:
    """Return the names in topological order, with ties in source order.

    Uses graphlib, since importing networkx takes longer than reporting a spec error should.
    """
    names = list(dependencies)
    index_by_name = {name: index for index, name in enumerate(names)}
    sorter = TopologicalSorter(
        {
            index: sorted(index_by_name[dependency] for dependency in dependencies[name] if dependency in index_by_name)
            for name, index in index_by_name.items()
        }
    )
    try:
        sorter.prepare()
    except CycleError as error:
        cycle = error.args[1][:0:-1]
        start_index = cycle.index(min(cycle))
        cycle_names = [names[index] for index in cycle[start_index:] + cycle[:start_index]]
        cycle_text = " -> ".join([*cycle_names[:12], cycle_names[0]])
        raise SpecError(
            f"circular definition of '{cycle_names[0]}': {cycle_text}", declarations[cycle_names[0]].location
        ) from None
    order: list[str] = []
    ready: list[int] = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heappush(ready, index)
        sorter.done(index := heappop(ready))
        order.append(names[index])
    return order

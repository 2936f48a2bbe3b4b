"""Overrides a spec's params with the caller's values."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from specs.parser.expressions import Expression, parse_python_ast, validate_expression
from specs.parser.linker import link_declarations
from specs.parser.syntax_tree import Declaration, EntryPoint, ParamDeclaration, Spec
from specs.support.errors import SourceLocation, UserError, suggest_name


@dataclass(frozen=True)
class ParamExpression(Expression):
    """A param that reads no metadata. It is evaluated as any other expression."""


def override_params(spec: Spec, values: Mapping[str, Any]) -> Spec:
    """Return `spec` as if the line that defines each param of `values` gave that value.

    The line is in `spec`, or else in an import, or else in an entry point.
    """
    candidates: list[Spec | EntryPoint] = [*spec.entry_points.values(), *spec.imports, spec]
    owners = {name: candidate for candidate in candidates for name in candidate.declarations}
    param_names = {name for name, owner in owners.items() if _is_param(owner.declarations[name])}
    overrides: dict[int, dict[str, Declaration]] = {}  # by the owner's id
    for name, value in values.items():
        if name not in param_names:
            raise UserError(f"the spec has no param {name!r}.{suggest_name(str(name), param_names)}")
        owner = owners[name]
        overrides.setdefault(id(owner), {})[name] = _create_constant(name, value, owner.declarations[name])

    @cache
    def rebuild_spec(original: Spec) -> Spec:
        imports = tuple(map(rebuild_spec, original.imports))
        if imports == original.imports and id(original) not in overrides:
            return original
        declarations = {**original.declarations, **overrides.get(id(original), {})}
        return link_declarations(replace(original, imports=imports), declarations)

    entry_points = {
        name: replace(entry_point, declarations={**entry_point.declarations, **overrides[id(entry_point)]})
        for name, entry_point in spec.entry_points.items()
        if id(entry_point) in overrides
    }
    return replace(rebuild_spec(spec), entry_points={**spec.entry_points, **entry_points})


def _is_param(declaration: Declaration) -> bool:
    return isinstance(declaration, ParamExpression | ParamDeclaration)


def _create_constant(name: str, value: Any, declaration: Declaration) -> ParamExpression:
    if isinstance(declaration, ParamDeclaration) and declaration.one_of and str(value) not in declaration.one_of:
        raise UserError(f"the param '{name}' must be one of {', '.join(declaration.one_of)}, got {value!r}")
    try:
        # A JSON value without objects is also an expression. NumPy's scalars and arrays have `tolist`.
        source = json.dumps(value, ensure_ascii=False, allow_nan=False, default=lambda array: array.tolist())
    except (AttributeError, TypeError, ValueError):
        raise UserError(f"the param '{name}' must be a finite number, a string or a list, got {value!r}") from None
    location = SourceLocation("--param", 1, f"{name}={source}")
    return ParamExpression(**vars(validate_expression(parse_python_ast(source, location), location)))

"""Blocks as first-class values: closures, scopes and argument binding."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from specs.builtins.arguments import require_integer
from specs.ir import builders
from specs.ir.graph import Node
from specs.parser.syntax_tree import BlockDeclaration
from specs.support.errors import UserError

Scope = ChainMap[str, Any]  # a call's local names, then its file's


@dataclass(frozen=True, eq=False)
class Closure:
    """A block, with the scope of the file that declares it."""

    block: BlockDeclaration
    scope: Scope
    is_bundled: bool
    bound_arguments: Mapping[str, Any] = field(default_factory=dict)  # by `partial`

    def __repr__(self) -> str:
        return f"the block {self.block.name}"


def partial(block: Any, /, **arguments: Any) -> Closure:
    """The block with some of its parameters set, by name."""
    if not isinstance(block, Closure):
        raise UserError(f"partial(block, ...): block must be a block name, got {builders.describe_value(block)}")
    return replace(block, bound_arguments={**block.bound_arguments, **arguments})


def create_scope_entries(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` plus a `name()` entry per callable, which a definition like `mean: mean(x)` does not shadow."""
    return {**values, **{f"{name}()": value for name, value in values.items() if is_callable(value)}}


def is_callable(value: Any) -> bool:
    return isinstance(value, Closure) or callable(value)


def bind_arguments(block: BlockDeclaration, values: list[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the positional `values` and the `keywords` by parameter name of `block`. Defaults are not applied."""
    parameters = block.parameters

    def create_error(message: str) -> UserError:
        return UserError(f"{block.name}({', '.join(parameters)}) {message}")

    if len(values) > len(parameters):
        raise create_error(f"takes {len(parameters)} arguments, not {len(values)}")
    arguments = dict(zip(parameters, values, strict=False))
    for name in keywords:
        if name in arguments or name not in parameters:
            raise create_error(f"got '{name}' {'twice' if name in arguments else 'but has no such parameter'}")
    arguments |= keywords
    for name, default in parameters.items():
        if default is None and name not in arguments:
            raise create_error(f"is missing '{name}'")
    return arguments


def has_index_parameter(function_name: str, block: Any, times: Any) -> bool:
    """Validate the arguments of `repeat` or `iterate`, and return whether `block` takes the iteration index."""
    if not isinstance(block, Closure):
        raise UserError(
            f"{function_name}(block, times, start): block must be a block name, got {builders.describe_value(block)}"
        )
    is_run_time_count = function_name == "iterate" and isinstance(times, Node)
    if not is_run_time_count and require_integer(times, f"{function_name}: times") < 0:
        raise UserError(f"{function_name}: times must be 0 or more, got {times}")
    # A second parameter with a default is an option, such as softmax's axis, and not the index.
    defaults = [default for name, default in block.block.parameters.items() if name not in block.bound_arguments]
    return defaults[1:2] == [None]

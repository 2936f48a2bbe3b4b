"""Hints constrain the search. An unsatisfiable hint is reported with the reason, and never fails planning.

    use(layer.down, matvec, threads=256)   the kernel of that value has this variant, or these tiles, or both
    avoid(layer.down, tiled)               the negation of `use`
    cut(layer.q)                           the value is materialized, and its consumers are in other kernels
    fuse(layer.q, layer.attended)          the values are in one kernel
    avoid(fusion)                          every fusion node is materialized
    skip(hoist_row_scales)                 the rewrite rule is disabled

`use` and `avoid` with no value apply wherever they can. `layer.down` means every layer's, and `layer[3].down` one.
"""

import ast
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from planner.fusion.groups import GroupKind
from planner.kernels.registry import VARIANTS
from planner.kernels.runtime.tlb_prefetch import touch_next_weights
from planner.rules.registry import RULES
from specs.ir.graph import DebugInfo, Node, strip_indices
from specs.ir.opcodes import Op
from specs.parser.expressions import parse_python_ast, validate_expression
from specs.support.errors import SourceLocation, SpecError, UserError, suggest_name

_VALUE_COUNT_RANGES = {"use": (0, 1), "avoid": (0, 1), "cut": (1, 1), "fuse": (2, 64), "skip": (1, 64)}
_EXAMPLES = "use(layer.down, matvec, threads=256), avoid(tiled), cut(layer.q), fuse(a, b) or skip(a_rule)"
_VARIANT_KINDS = {variant.name: variant.kind for variant in VARIANTS}


@dataclass(frozen=True)
class Hint:
    text: str
    kind: str
    names: tuple[str, ...]
    variant: str | None = None
    settings: tuple[tuple[str, int], ...] = ()

    def matches_config(self, variant: str, config: Mapping[str, int]) -> bool:
        return self.variant in (None, variant) and all(config.get(key) == value for key, value in self.settings)

    def applies_to_kernel(self, kind: GroupKind, config: Mapping[str, int]) -> bool:
        """Return whether this hint, which names no value, applies to a kernel of `kind` with `config`."""
        if self.variant:
            return _VARIANT_KINDS[self.variant] == kind
        return all(key in config for key, _ in self.settings)


def parse_hint(text: str) -> Hint:
    def create_error(cause: str) -> UserError:
        return UserError(f"invalid hint `{text[:80]}`: {cause}")

    location = SourceLocation("hint", 1, text)
    try:
        call = validate_expression(parse_python_ast(text, location), location).tree
    except SpecError:
        call = ast.Constant(None)
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
        raise create_error(f"expected a call such as {_EXAMPLES}")
    hint_kind = call.func.id
    if hint_kind not in _VALUE_COUNT_RANGES:
        raise create_error(f"unknown hint kind '{hint_kind}'.{suggest_name(hint_kind, _VALUE_COUNT_RANGES)}")
    names = [ast.unparse(arg).strip("'") for arg in call.args]
    settings: list[tuple[str, Any]] = [
        (str(keyword.arg), getattr(keyword.value, "value", None)) for keyword in call.keywords
    ]
    if (hint_kind, names, settings) == ("avoid", ["fusion"], []):
        return Hint(text.strip(), "cut", ())
    variant = None
    if hint_kind in ("use", "avoid"):
        if names and (names[-1] in _VARIANT_KINDS or len(names) > 1 or not settings):
            variant = names.pop()
        if variant not in _VARIANT_KINDS and (variant or not settings):
            raise create_error(f"expected a known variant or a tile size.{suggest_name(variant or '', _VARIANT_KINDS)}")
    if any(type(value) is not int for _, value in settings) or (settings and hint_kind not in ("use", "avoid")):
        raise create_error("only use(...) and avoid(...) take tile sizes, as integers")
    min_count, max_count = _VALUE_COUNT_RANGES[hint_kind]
    if not min_count <= len(names) <= max_count:
        raise create_error(
            f"too {'few' if len(names) < min_count else 'many'} value names for {hint_kind}(...), got {len(names)}; "
            f"expected a call such as {_EXAMPLES}"
        )
    rule_names = [rule.__name__ for rule in (*RULES, touch_next_weights)]
    for name in names if hint_kind == "skip" else ():
        if name not in rule_names:
            raise create_error(f"unknown rule '{name}'.{suggest_name(name, rule_names)}")
    return Hint(text.strip(), hint_kind, tuple(names), variant, tuple(settings))


def find_nodes_by_name(
    name: str, nodes: Sequence[Node], debug_info: Mapping[Node, DebugInfo], preferred_ops: Collection[Op]
) -> list[Node]:
    """Return one node per definition called `name`: its last node in `preferred_ops`, or else its last node."""
    nodes_by_definition: dict[str, Node] = {}
    for node in nodes:
        node_info = debug_info.get(node)
        if node_info and node.args and name in (node_info.name, strip_indices(node_info.name)):
            selected_node = nodes_by_definition.get(node_info.name)
            if (
                selected_node is None
                or node.op in preferred_ops
                or (selected_node.op not in preferred_ops and node.op not in (Op.QUANTIZE_ACTIVATIONS, Op.RESHAPE))
            ):
                nodes_by_definition[node_info.name] = node
    return list(nodes_by_definition.values())

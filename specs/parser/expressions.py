"""Parses expressions, which use Python syntax, into Python ASTs. Python never evaluates them."""

import ast
import re
import warnings
from dataclasses import dataclass

from specs.parser.unicode_normalization import normalize_unicode
from specs.parser.yaml_loader import MAX_YAML_DEPTH, YamlNode
from specs.support.errors import SourceLocation, SpecError

MAX_EXPRESSION_LENGTH = 10_000
MAX_EXPRESSION_DEPTH = 100
MAX_NAME_LENGTH = 1000
MAX_EXACT_F64_INTEGER = 2**53  # arithmetic on numbers is in float64, which is exact below this

_UNMATCHED_BRACKETS_MESSAGE = "its brackets do not match"
_ALLOWED_NODE_TYPES = (
    *(ast.Name, ast.Constant, ast.Tuple, ast.List, ast.Attribute, ast.Subscript, ast.Slice, ast.Call),
    *(ast.keyword, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Load),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
)
_COMPREHENSION_MESSAGE = "comprehensions; operate on whole arrays, or use repeat(...)"
_UNSUPPORTED_SYNTAX_MESSAGES = {
    **dict.fromkeys((ast.ListComp, ast.GeneratorExp, ast.SetComp, ast.DictComp), _COMPREHENSION_MESSAGE),
    **dict.fromkeys((ast.Starred, ast.keyword), "argument unpacking (* or **); list each argument"),
    **dict.fromkeys((ast.Dict, ast.Set), "dict or set literals; write a list as [a, b]"),
    ast.Lambda: "lambda; declare a block",
    ast.NamedExpr: ":=; define the value on a separate line",
}


@dataclass(frozen=True)
class Expression:
    tree: ast.expr
    referenced_names: frozenset[str]
    call_only_names: frozenset[str]  # the referenced names that appear only as `name(...)`
    location: SourceLocation


def parse_expression(yaml_node: YamlNode) -> Expression:
    return validate_expression(parse_python_ast(_get_source_text(yaml_node, 0), yaml_node.location), yaml_node.location)


def _get_source_text(yaml_node: YamlNode, depth: int) -> str:
    """Return the source text of `yaml_node`. Joining a YAML list also restores calls that YAML split at commas."""
    if isinstance(yaml_node.value, list) and depth < MAX_YAML_DEPTH:
        return f"[{', '.join(_get_source_text(element, depth + 1) for element in yaml_node.value)}]"
    if isinstance(yaml_node.value, dict):
        raise yaml_node.create_error(
            "expected an expression, such as `x * 2 + 1`, got a mapping; check the indentation"
        )
    return yaml_node.as_string("an expression, such as `x * 2 + 1`")


def parse_python_ast(source: str, location: SourceLocation) -> ast.expr:
    if len(source) > MAX_EXPRESSION_LENGTH:
        raise SpecError(
            f"an expression may have at most {MAX_EXPRESSION_LENGTH:,} characters, got {len(source):,}; "
            "split it into several definitions",
            location,
        )
    if "#" in source:
        # YAML joins the lines of a `>` value, so a comment would extend over the following lines.
        raise SpecError("an expression cannot contain a # comment; put it on a line above", location)
    try:
        with warnings.catch_warnings(action="ignore"):
            # The parentheses allow an expression to span several lines.
            tree = ast.parse(f"({normalize_unicode(source)}\n)", mode="eval").body
    except SyntaxError as error:
        cause = (
            _UNMATCHED_BRACKETS_MESSAGE
            if re.search(r"parenthesis|unmatched|never closed", error.msg)
            else error.msg.partition(". Maybe")[0]
        )
        raise SpecError(f"cannot parse the expression `{source[:80]}`: {cause}", location) from None
    except ValueError:
        raise SpecError("cannot parse the expression: it contains a null byte or a surrogate", location) from None
    except (RecursionError, MemoryError):
        raise SpecError("cannot parse the expression: it is nested too deeply", location) from None
    if (tree.lineno, tree.col_offset) == (1, 0) and not isinstance(tree, ast.Tuple | ast.GeneratorExp):
        # Input such as `a) + (b` parses only because of the added parentheses.
        raise SpecError(f"cannot parse the expression `{source[:80]}`: {_UNMATCHED_BRACKETS_MESSAGE}", location)
    return tree


def validate_expression(tree: ast.expr, location: SourceLocation) -> Expression:
    """Reject syntax that the spec language does not support, and collect the names that `tree` references."""
    read_names: set[str] = set()
    called_names: set[str] = set()
    callees: set[ast.AST] = set()
    pending: list[tuple[ast.AST, int]] = [(tree, 0)]
    while pending:
        node, depth = pending.pop()
        if depth > MAX_EXPRESSION_DEPTH:
            raise SpecError(
                f"expression depth exceeds the limit of {MAX_EXPRESSION_DEPTH}; split it into several definitions",
                location,
            )
        if not isinstance(node, _ALLOWED_NODE_TYPES) or (isinstance(node, ast.keyword) and node.arg is None):
            raise SpecError(
                f"specs do not support {_UNSUPPORTED_SYNTAX_MESSAGES.get(type(node), type(node).__name__)}", location
            )
        if isinstance(node, ast.Constant) and (
            isinstance(node.value, bytes) or (isinstance(node.value, int) and node.value >= MAX_EXACT_F64_INTEGER)
        ):
            raise SpecError(
                "invalid literal; expected a float, an imaginary number, or an integer below 2**53", location
            )
        if isinstance(node, ast.Call):
            callees.add(node.func)
            if len({keyword.arg for keyword in node.keywords}) < len(node.keywords):
                raise SpecError("a keyword argument appears twice in one call", location)
        if isinstance(node, ast.Name):
            (called_names if node in callees else read_names).add(node.id)
        pending += [(child, depth + 1) for child in ast.iter_child_nodes(node)]
    return Expression(tree, frozenset(read_names | called_names), frozenset(called_names - read_names), location)

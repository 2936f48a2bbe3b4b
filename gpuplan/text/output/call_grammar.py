"""Derives the Lark grammar of tool calls from a `CallSyntax` and the tools' schemas."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gpuplan.text.grammar import ANY_TEXT, build_json_rule, quote_literal, relax_schema
from gpuplan.text.output.syntax import ID_FIELD, KEY_FIELD, WHITESPACE, ArgumentSyntax, CallSyntax
from gpuplan.text.output.tools import Schema, Tool, get_list, get_properties
from specs.support.errors import UserError

MAX_WHITESPACE_LENGTH = 4  # without a bound, a model can generate whitespace instead of the next required token
MAX_KEY_COUNT = 64  # the bits in the parameter of a rule
CONSTANTS_BY_TYPE = {"boolean": (True, False), "null": (None,)}
# Keywords that only `%json` enforces.
JSON_ONLY_KEYWORDS = {
    "string": ("pattern", "format", "minLength", "maxLength"),
    "array": ("uniqueItems", "prefixItems", "contains"),
    "object": ("patternProperties", "propertyNames", "minProperties", "maxProperties", "dependentRequired"),
}
UNSUPPORTED_KEYWORDS = ("not", "if")
NESTED_SEPARATOR = '"," " "?'
BARE_KEY = r"""/[^\s<>(){}\[\]:=,'"][^\n<>(){}\[\]:=,'"]*/"""
DOUBLE_QUOTED_STRING = r'/"([^"\\\n]|\\.)*"/'
SINGLE_QUOTED_STRING = r"/'([^'\\\n]|\\.)*'/"


def to_lexemes(text: str) -> str:
    """Return `text` as one lexeme per character, since the lexer does not backtrack out of a longer alternative."""
    return " ".join(map(quote_literal, text)) or '""'


def join_alternatives(expressions: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(expressions))})"


OPTIONAL_WHITESPACE = f"{join_alternatives(map(quote_literal, WHITESPACE))}{{0,{MAX_WHITESPACE_LENGTH}}}"


def build_call_grammar(syntax: CallSyntax, tools: Sequence[Tool], *, required: bool, parallel: bool) -> str:
    """Return rules for `answer`: calls to `tools`. A tool's schema applies if it is strict or a call is `required`."""
    rules, parallel = _RuleSet(), parallel and syntax.parallel
    whitespace = rules.add_rule(OPTIONAL_WHITESPACE)
    headers = [join_alternatives(map(to_lexemes, syntax.format_headers(tool.name))) for tool in tools]
    is_any_enforced = required or any(tool.strict for tool in tools)
    if syntax.arguments and syntax.arguments.has_ambiguous_quote and parallel and not is_any_enforced:
        # Only the parser's lookahead can tell whether such a quote closes a string.
        ends = join_alternatives(quote_literal(end + syntax.list_end) for end in syntax.end)
        calls = f"{join_alternatives(headers)} {rules.add_rule(f'{ANY_TEXT} {ends}', lazy=True)}"
    else:
        ends = join_alternatives(
            " /[A-Za-z0-9]{1,64}/ ".join(map(to_lexemes, end.split(ID_FIELD))) for end in syntax.end
        )
        alternatives = [
            f"{header} {_build_arguments(rules, syntax, tool, required or tool.strict)}"
            for header, tool in zip(headers, tools, strict=True)
        ]
        call = rules.add_rule(f"{join_alternatives(alternatives)} {ends}")
        later_calls = f"({to_lexemes(syntax.separator.strip())} {whitespace} {call})*" * parallel
        calls = f"{call} {later_calls} {to_lexemes(syntax.list_end)}"
    first_characters = re.escape("".join((syntax.list_start + start)[0] for start in syntax.start))
    text_after = rf"/[^\s{first_characters}](?s:.*)/?" * syntax.text_after
    return "\n".join([f"answer: {to_lexemes(syntax.list_start)} {calls} {whitespace} {text_after}", *rules.lines])


class _RuleSet:
    """Lark rules with generated names. Equal bodies share a rule."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[object, str] = {}

    def add_rule(self, body: str, *, lazy: bool = False) -> str:
        return self.define_rule(body, lambda name: f"{name}{'[lazy]' * lazy}: {body}")

    def define_rule(self, key: object, build_definition: Callable[[str], str]) -> str:
        """Return the name of the rule for `key`. `build_definition` takes that name, and may recurse into `key`."""
        if key not in self._names:
            name = self._names[key] = f"rule_{len(self._names)}"
            self.lines.append(build_definition(name))
        return self._names[key]


def _build_arguments(rules: _RuleSet, syntax: CallSyntax, tool: Tool, enforce_schema: bool) -> str:
    parameters = {**tool.parameters, "type": "object"} if enforce_schema else {"type": "object"}
    if enforce_schema and not tool.strict:
        parameters = relax_schema(parameters) or {"type": "object"}
    if syntax.arguments is None:
        return rules.add_rule(build_json_rule(parameters, lenient=not tool.strict))
    tool = Tool(tool.name if enforce_schema else "", parameters, tool.strict)
    try:
        return _KeyedArgumentBuilder(rules, syntax.arguments, tool).build_arguments()
    except RecursionError:
        raise UserError(f"the parameters of the tool '{tool.name}' are nested too deeply") from None


class _KeyedArgumentBuilder:
    """Builds the grammar of one tool's arguments, for a syntax that writes them one by one."""

    def __init__(self, rules: _RuleSet, syntax: ArgumentSyntax, tool: Tool) -> None:
        self._rules, self._syntax, self._tool = rules, syntax, tool

    def build_arguments(self) -> str:
        syntax, tool = self._syntax, self._tool
        prefix, _, suffix = syntax.key.partition(KEY_FIELD)
        any_key = rf"/[^\n\x{{{ord(suffix[0]):x}}}]+/" if prefix else BARE_KEY

        def build_argument(key: str | None, schema: Any) -> str:
            value = self._build_literal(schema, is_nested=False) if syntax.quote else self._build_bare_value(schema)
            return f"{to_lexemes(prefix)} {any_key if key is None else to_lexemes(key)} {to_lexemes(suffix)} {value}"

        separator = f'{to_lexemes(syntax.separator.strip())} " "?' if syntax.separator else '""'
        branches = tool.list_branches(tool.parameters)
        return join_alternatives(self._build_members(branch, build_argument, separator) for branch in branches)

    def _build_members(self, branch: Schema, build_member: Callable[[str | None, Any], str], separator: str) -> str:
        """Return the members of the object `branch`, in any order. `build_member` takes None for an undeclared key."""
        self._validate_keywords(branch)
        required_keys = dict.fromkeys(key for key in get_list(branch, "required") if isinstance(key, str))
        properties = {**required_keys, **get_properties(branch)}  # the required keys come first
        if len(properties) > MAX_KEY_COUNT and self._tool.strict:
            raise UserError(f"a strict tool may have at most {MAX_KEY_COUNT} properties, got {len(properties)}")
        if not properties and branch.get("additionalProperties") is False:
            return '""'
        if not 0 < len(properties) <= MAX_KEY_COUNT:
            member = self._rules.add_rule(
                build_member(None, None if properties else branch.get("additionalProperties"))
            )
            return f"({member} ({separator} {member})*)?"
        members = [self._rules.add_rule(build_member(key, schema)) for key, schema in properties.items()]
        separator = self._rules.add_rule(separator)

        def define_later_members(name: str) -> str:
            """Bit i of the rule's parameter is set once member i is written."""
            options = [
                f"{separator} {member} {name}::set_bit({bit}) %if bit_clear({bit})"
                for bit, member in enumerate(members)
            ]
            end = f'"" %if is_ones([0:{len(required_keys)}])' if required_keys else '""'
            return f"{name}::_: {' | '.join([end, *options])}"

        later_members = self._rules.define_rule((len(required_keys), separator, *members), define_later_members)
        first_members = (f"{member} {later_members}::{1 << bit:#x}" for bit, member in enumerate(members))
        return self._rules.add_rule(join_alternatives(first_members) + "?" * (not required_keys))

    def _build_bare_value(self, schema: Any) -> str:
        """Return a value with its `value_start` and `value_end`. A string has no quotes, so it may be any text."""
        start, end, options = self._syntax.value_start, self._syntax.value_end, []
        for branch in self._tool.list_branches(schema):
            if branch["type"] != "string":
                options.append(self._build_json_value(branch))
            elif "enum" in branch:
                options += map(to_lexemes, branch["enum"])
            else:
                self._validate_keywords(branch)
                text = f"({quote_literal(start)} {ANY_TEXT})?" if start else ANY_TEXT
                return self._rules.add_rule(f"{text} {quote_literal(end)}", lazy=True)
        return f"{to_lexemes(start)} {self._join_options(options)} {to_lexemes(end)}"

    def _build_json_value(self, branch: Schema) -> str:
        """Return a value as JSON, or a constant as Python also writes it."""
        if constants := branch.get("enum") or CONSTANTS_BY_TYPE.get(branch["type"]):
            literals = (text for value in constants for text in (json.dumps(value, ensure_ascii=False), str(value)))
            return join_alternatives(map(to_lexemes, literals))
        parameters = self._tool.parameters
        definitions = {key: parameters[key] for key in ("$defs", "definitions") if key in parameters}
        return self._rules.add_rule(build_json_rule({**definitions, **branch}, lenient=not self._tool.strict))

    def _build_literal(self, schema: Any, *, is_nested: bool = True) -> str:
        """Return a value whose strings have the syntax's quotes."""

        def define_literal(name: str) -> str:
            options = [self._build_literal_branch(branch, is_nested) for branch in self._tool.list_branches(schema)]
            return f"{name}: {self._join_options(options)}"

        return self._rules.define_rule((self._tool.name, json.dumps(schema), is_nested), define_literal)

    def _build_literal_branch(self, branch: Schema, is_nested: bool) -> str:
        if branch["type"] == "string" and "enum" in branch:
            return join_alternatives(map(self._build_string_literal, branch["enum"]))
        if "enum" in branch or branch["type"] not in JSON_ONLY_KEYWORDS:
            return self._build_json_value(branch)
        self._validate_keywords(branch)
        if branch["type"] == "string":
            return self._build_any_string(is_nested)
        if branch["type"] == "object":
            return f'"{{" {self._build_members(branch, self._build_nested_member, NESTED_SEPARATOR)} "}}"'
        min_count, max_count = branch.get("minItems", 0), branch.get("maxItems")
        if type(min_count) is not int or type(max_count) not in (int, type(None)):
            raise UserError("minItems and maxItems must be integers")
        if max_count == 0:
            return to_lexemes("[]")
        item = self._build_literal(branch.get("items"))
        repetition = f"{{{max(min_count - 1, 0)},{'' if max_count is None else max_count - 1}}}"
        later_items = f"({NESTED_SEPARATOR} {item}){repetition}" * (max_count != 1)
        return f'"[" ({item} {later_items}){"?" * (not min_count)} "]"'

    def _build_nested_member(self, key: str | None, schema: Any) -> str:
        keys = (
            (BARE_KEY, self._build_any_string(True))
            if key is None
            else (to_lexemes(key), self._build_string_literal(key))
        )
        return f'{join_alternatives(keys)} ":" " "? {self._build_literal(schema)}'

    def _build_string_literal(self, text: str) -> str:
        quote = self._syntax.quote
        return join_alternatives(map(to_lexemes, (quote + text + quote, json.dumps(text, ensure_ascii=False))))

    def _build_any_string(self, is_nested: bool) -> str:
        quote = self._syntax.quote
        if not self._syntax.has_ambiguous_quote:
            return self._rules.add_rule(f"{quote_literal(quote)} {ANY_TEXT} {quote_literal(quote)}", lazy=True)
        # At the top level, a quote closes the string if a comma or a closing bracket follows it.
        raw_string = "/Q([^Q]|Q+[^Q,)])*Q+/".replace("Q", rf"\x{{{ord(quote):x}}}")
        return join_alternatives([SINGLE_QUOTED_STRING if is_nested else raw_string, DOUBLE_QUOTED_STRING])

    def _join_options(self, options: Sequence[str]) -> str:
        if not options and self._tool.strict:
            raise UserError(f"no value satisfies a parameter of the tool '{self._tool.name}'")
        return join_alternatives(options or [build_json_rule({})])

    def _validate_keywords(self, branch: Schema) -> None:
        for keyword in (*JSON_ONLY_KEYWORDS[branch["type"]], *UNSUPPORTED_KEYWORDS):
            if self._tool.strict and keyword in branch:
                raise UserError(f"`{keyword}` cannot be enforced in this model's call syntax; remove it, or `strict`")

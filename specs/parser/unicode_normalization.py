"""Replaces the typographic characters that editors and web pages insert into code with their ASCII forms."""

import re

_SPACE_TRANSLATION = str.maketrans(
    dict.fromkeys("\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}", " ")
    | dict.fromkeys("\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}", "")
)
_QUOTE_TRANSLATION = str.maketrans("\u2018\u2019\u201a\u201c\u201d\u201e", "'''\"\"\"")
_SYMBOL_TRANSLATION = _QUOTE_TRANSLATION | str.maketrans("\N{MINUS SIGN}\N{EN DASH}\N{MULTIPLICATION SIGN}", "--*")


def normalize_whitespace(lines: list[str]) -> list[str]:
    """Replace Unicode spaces and tabs in `lines` with ASCII spaces.

    If other lines are indented with spaces, indentation tabs are preserved for YAML to reject: their width is
    ambiguous.
    """
    split_lines = [(line[: len(line) - len(content)], content) for line in lines for content in [line.lstrip()]]
    split_lines = [
        (indent.translate(_SPACE_TRANSLATION), content.translate(_SPACE_TRANSLATION).replace("\t", " "))
        for indent, content in split_lines
    ]
    has_space_indentation = any(indent.startswith(" ") and _is_code(content) for indent, content in split_lines)
    return [
        (indent if has_space_indentation and _is_code(content) else indent.replace("\t", " ")) + content
        for indent, content in split_lines
    ]


def _is_code(line: str) -> bool:
    return line[:1] not in ("", "#")


def has_curly_quotes(text: str) -> bool:
    return text.translate(_QUOTE_TRANSLATION) != text


def strip_curly_quotes(text: str) -> str:
    """Remove curly quotes that enclose all of `text`, as YAML does for straight quotes."""
    return text[1:-1] if re.fullmatch(r"""'[^']*'|"[^"]*\"""", text.translate(_QUOTE_TRANSLATION)) else text


def normalize_unicode(expression: str) -> str:
    return expression.translate(_SYMBOL_TRANSLATION)

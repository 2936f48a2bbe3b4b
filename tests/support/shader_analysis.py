"""Parses the types of a generated shader's globals, for portability rules that a regex cannot check."""

import re
from collections import Counter
from typing import NamedTuple

from specs.support.integers import round_up


class WgslType(NamedTuple):
    kind: str  # f16, f32, i32, u32, atomic, vector, matrix, array or struct
    size: int
    alignment: int
    member_types: dict  # a struct's types by field name; otherwise the element type, under the key "[]"
    element_count: int = 0


def _split_arguments(text):
    """Split `text` at the commas outside angle brackets."""
    parts, depth = [""], 0
    for character in text:
        depth += (character == "<") - (character == ">")
        parts[-1:] = [parts[-1], ""] if character == "," and not depth else [parts[-1] + character]
    return [part.strip() for part in parts if part.strip()]


def _evaluate_array_length(expression, source):
    for name, value in re.findall(r"const (\w+) = (\d+)u;", source):
        expression = re.sub(rf"\b{name}\b", value, expression)
    return eval(expression.replace("u", "").replace("/", "//"), {})


def parse_wgsl_type(type_text, source):
    """Parse the type `type_text`, with the size and alignment that the WGSL standard defines."""
    type_name, _, arguments_text = type_text.partition("<")
    arguments = _split_arguments(arguments_text[:-1])
    if type_name in ("f32", "i32", "u32", "atomic"):
        return WgslType(type_name, 4, 4, {})
    if type_name == "f16":
        return WgslType(type_name, 2, 2, {})
    if match := re.fullmatch(r"vec(\d)", type_name):
        element_count, element_type = int(match[1]), parse_wgsl_type(arguments[0], source)
        alignment = element_type.size * (2 if element_count == 2 else 4)
        return WgslType("vector", element_type.size * element_count, alignment, {"[]": element_type}, element_count)
    if match := re.fullmatch(r"mat(\d)x(\d)", type_name):
        return parse_wgsl_type(f"array<vec{match[2]}<f32>, {match[1]}>", source)._replace(kind="matrix")
    if type_name == "array":
        element_type, element_count = (
            parse_wgsl_type(arguments[0], source),
            _evaluate_array_length(arguments[1], source) if arguments[1:] else 0,
        )
        return WgslType(
            "array",
            element_count * round_up(element_type.size, element_type.alignment),
            element_type.alignment,
            {"[]": element_type},
            element_count,
        )
    fields, end_offset = {}, 0
    for field in _split_arguments(re.search(rf"struct {type_name} {{([^}}]*)}}", source)[1]):
        size, field_name, field_type = re.fullmatch(r"(?:@size\((\d+)\) )?(\w+): (.*)", field).groups()
        member_type = fields[field_name] = parse_wgsl_type(field_type, source)
        end_offset = round_up(end_offset, member_type.alignment) + int(size or member_type.size)
    alignment = max(member_type.alignment for member_type in fields.values())
    return WgslType("struct", round_up(end_offset, alignment), alignment, fields)


def parse_variables(source, address_space=r"\w+"):
    declarations = re.findall(rf"var<{address_space}(?:, \w+)?> (\w+): ([^;=]+?)(?: =[^;]*)?;", source)
    return {name: parse_wgsl_type(text, source) for name, text in declarations}


def parse_workgroup_size(source):
    return int(re.search(r"@workgroup_size\((\d+)\)", source)[1])


def find_indexed_writes(source):
    """Yield the type kind of each value that is written at a run-time index, or "local" for a function's variable."""
    variable_types, flattened_source = parse_variables(source), re.sub(r"\[\d+u?\]", "«0»", source)
    while "[" in flattened_source:
        flattened_source = re.sub(r"\[[^][]*\]", "«»", flattened_source)
    for name, path in re.findall(r"\b(\w+)((?:«0?»|\.\w+)+) [-+*|&^]?= ", flattened_source):
        current_type = variable_types.get(name)
        for accessor in re.findall(r"«0?»|\w+", path):
            if accessor == "«»":
                yield current_type.kind if current_type else "local"
            current_type = current_type and current_type.member_types.get("[]" if accessor[0] == "«" else accessor)


def find_repeated_dot_operands(source):
    """Yield each `let` or parameter that is an operand of `dot4I8Packed` more than once in a function."""
    for function in re.split(r"\bfn ", source):
        calls = re.findall(r"dot4[IU]8Packed\(([^,]+), ([^,)]+)\)", function)
        for operand, count in Counter(operand for call in calls for operand in call).items():
            if count > 1 and operand.isidentifier() and not re.search(rf"\bvar {operand}\b", function):
                yield operand


def poison_workgroup_memory(source):
    """Return `source` with a preamble that fills all workgroup memory with NaN or large integers."""

    def emit_fill(reference, wgsl_type, depth):
        if wgsl_type.kind == "struct":
            return "".join(
                emit_fill(f"{reference}.{name}", member_type, depth)
                for name, member_type in wgsl_type.member_types.items()
            )
        if wgsl_type.kind in ("array", "matrix"):
            index, (first, step) = f"poison_index{depth}", ("0u", 1) if depth else ("tid", parse_workgroup_size(source))
            body = emit_fill(f"{reference}[{index}]", wgsl_type.member_types["[]"], depth + 1)
            return (
                f"for (var {index} = {first}; {index} < {wgsl_type.element_count}u; {index} += {step}u) {{ {body} }}\n"
            )
        if not depth:  # FXC rejects a store to one address by all threads
            return f"if (tid == 0u) {{ {emit_fill(reference, wgsl_type, 1)} }}\n"
        if wgsl_type.kind == "vector":
            return "".join(
                emit_fill(f"{reference}.{name}", wgsl_type.member_types["[]"], depth)
                for name in "xyzw"[: wgsl_type.element_count]
            )
        if wgsl_type.kind == "atomic":
            return f"atomicStore(&{reference}, poison);"
        if wgsl_type.kind == "f16":
            return f"{reference} = f16(bitcast<f32>(poison));"
        return f"{reference} = bitcast<{wgsl_type.kind}>(poison);"

    fill_statements = "".join(
        emit_fill(name, wgsl_type, 0) for name, wgsl_type in parse_variables(source, "workgroup").items()
    )
    if not fill_statements:
        return source
    insertion_match = re.search(r"let tid = .*\n", source) or re.search(r"fn main.*\n", source)
    preamble = f"let poison = 0x7fffff00u | tid;\n{fill_statements}workgroupBarrier();\n"
    return source[: insertion_match.end()] + preamble + source[insertion_match.end() :]

"""Parses a YAML file with its imports and includes into a `Spec`."""

import ast
import keyword
import os
import re
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from specs.ir.graph import COMPLEX_DTYPE_NAMES, NUMPY_DTYPES
from specs.parser.dependencies import find_dependencies, sort_declarations
from specs.parser.expressions import (
    MAX_NAME_LENGTH,
    Expression,
    parse_expression,
    parse_python_ast,
    validate_expression,
)
from specs.parser.linker import CONDITION_NAME, link_declarations, select_entry_point
from specs.parser.params import ParamExpression
from specs.parser.syntax_tree import (
    CHECKPOINT_FORMATS,
    LIBRARY_DIRECTORY,
    MODEL_SPECS_DIRECTORY,
    PARTS_DIRECTORY,
    SPEC_FORMAT_VERSION,
    BlockDeclaration,
    CheckpointMapping,
    Declaration,
    EntryPoint,
    InputDeclaration,
    ParamDeclaration,
    Spec,
    StateDeclaration,
    UnsupportedVariant,
    WeightDeclaration,
)
from specs.parser.yaml_loader import ParseLimits, YamlNode, read_yaml_document
from specs.support.errors import SourceLocation, SpecError, suggest_name
from specs.support.garbage_collection import pause_garbage_collection

MAX_IMPORTED_FILES = 64
MAX_ENTRY_POINTS = 8
MAX_STRING_LIST_LENGTH = 64  # entries in a list of metadata keys, tensor names, prefixes or patterns
MAX_STRING_LENGTH = 256
PARAM_KEYS = (*CHECKPOINT_FORMATS, "default", "one_of")
WEIGHT_KEYS = ("shape", *CHECKPOINT_FORMATS, "default", "required", "transposed")
STATE_KEYS = ("type", "next")
CHECKPOINT_MAPPING_KEYS = ("architecture", "has", "section", "prefix", "ignore", "unsupported", "peft", "interleaved")
ENTRY_POINT_KEYS = ("when", "prefix", "include", "params", "inputs", "weights", "blocks", "graph", "outputs")
VARIANT_KEYS = ("when", "reason")
_RESERVED_NAMES = ("true", "false", "null")
_BUNDLED_DIRECTORIES = {"import": (LIBRARY_DIRECTORY,), "include": (PARTS_DIRECTORY, MODEL_SPECS_DIRECTORY)}


@dataclass
class _ParseContext:
    """Parser state shared by a spec and its imports."""

    files: dict[Path, Spec | None] = field(default_factory=dict)  # None while a file is being parsed
    parse_limits: ParseLimits = field(default_factory=ParseLimits)


def read_spec(path: Path) -> Spec:
    context = _ParseContext()
    with pause_garbage_collection():
        spec = _read_spec_file(path, context)
    bundled_directories = {
        directory.resolve() for directory in (LIBRARY_DIRECTORY, PARTS_DIRECTORY, MODEL_SPECS_DIRECTORY)
    }
    _, *file_paths = context.files
    return replace(spec, referenced_paths=tuple(file for file in file_paths if file.parent not in bundled_directories))


def _read_spec_file(path: Path, context: _ParseContext) -> Spec:
    document = read_yaml_document(path, context.parse_limits)
    context.files[path.resolve()] = None
    sections = document.as_mapping("a spec", SPEC_KEYS)
    if "spec" not in sections:
        raise document.create_error(f"missing key `spec`; a spec starts with the line `spec: {SPEC_FORMAT_VERSION}`")
    if (version := sections["spec"].as_string("a version")) not in (
        f"{SPEC_FORMAT_VERSION}",
        f"{SPEC_FORMAT_VERSION}.0",
    ):
        raise sections["spec"].create_error(
            f"unsupported spec version {version}, expected {SPEC_FORMAT_VERSION}; upgrade gpuplan"
        )

    declarations, includes = _parse_with_includes(sections, path, context)
    imports = [imported for spec in includes for imported in spec.imports]
    imports += [_parse_import(node, path, context) for node in _get_list(sections, "import")]
    entry_points = {name: entry_point for spec in includes for name, entry_point in spec.entry_points.items()}
    if "entry_points" in sections:
        own_entry_points, entry_imports = _parse_entry_points(sections["entry_points"], path, context)
        entry_points, imports = entry_points | own_entry_points, entry_imports + imports
    spec = Spec(
        path=path,
        imports=tuple(dict.fromkeys(imports[::-1]))[::-1],  # the last occurrence of a file has precedence
        checkpoint_mappings=parse_checkpoint_mappings(sections["checkpoint"]) if "checkpoint" in sections else {},
        outputs=_parse_outputs(sections),
        hints=tuple(node.as_string("a hint") for node in _get_list(sections, "hints")),
        section_locations={name: node.location for name, node in sections.items()},
        entry_points=entry_points,
    )
    spec = context.files[path.resolve()] = link_declarations(spec, declarations)
    for name in spec.entry_points:
        select_entry_point(spec, name)  # reports its errors
    return spec


def _get_list(sections: Mapping[str, YamlNode], key: str) -> list[YamlNode]:
    return sections[key].as_list() if key in sections and sections[key].value else []


def _parse_with_includes(
    sections: Mapping[str, YamlNode], path: Path, context: _ParseContext
) -> tuple[dict[str, Declaration], list[Spec]]:
    """Return the declarations of `sections` merged over those of their includes, and the included specs."""
    declarations = _parse_declarations(sections)
    for section in _BUNDLED_DIRECTORIES:
        if len(_get_list(sections, section)) > MAX_IMPORTED_FILES:
            raise sections[section].create_error(f"a spec may {section} at most {MAX_IMPORTED_FILES} files")
    includes = [_read_referenced_spec("include", node, path, context) for node in _get_list(sections, "include")]
    return {name: value for spec in includes for name, value in spec.declarations.items()} | declarations, includes


def _parse_declarations(sections: Mapping[str, YamlNode]) -> dict[str, Declaration]:
    declarations: dict[str, Declaration] = {}
    for section, parse_declaration in _SECTION_PARSERS.items():
        for key, node in (sections[section].as_mapping(f"'{section}'") if section in sections else {}).items():
            declaration = parse_declaration(key, node)
            name = declaration.name if isinstance(declaration, BlockDeclaration) else _parse_name(key, node)
            if name in declarations:
                raise node.create_error(f"'{name}' is already defined on line {declarations[name].location.line}")
            declarations[name] = declaration
    return declarations


def _parse_outputs(sections: Mapping[str, YamlNode]) -> dict[str, SourceLocation]:
    return {_parse_name(node.as_string("a name"), node): node.location for node in _get_list(sections, "outputs")}


def _parse_entry_points(
    section: YamlNode, path: Path, context: _ParseContext
) -> tuple[dict[str, EntryPoint], list[Spec]]:
    """Return the entry points, and the imports of the specs that they include."""
    nodes, entry_points, imports = section.as_mapping("'entry_points'"), {}, list[Spec]()
    if len(nodes) > MAX_ENTRY_POINTS:
        raise section.create_error(f"a spec may have at most {MAX_ENTRY_POINTS} entry points, got {len(nodes)}")
    for key, node in nodes.items():
        sections = node.as_mapping("an entry point", ENTRY_POINT_KEYS)
        (declarations, includes), outputs = _parse_with_includes(sections, path, context), _parse_outputs(sections)
        imports += [imported for spec in includes for imported in spec.imports]
        if not outputs:
            raise node.create_error(f"the entry point '{key}' has no `outputs`; add them, as in `outputs: [result]`")
        if "when" in sections:
            declarations[CONDITION_NAME] = parse_expression(sections["when"])
        prefixes = _parse_strings(sections, "prefix", "a prefix")
        entry_points[_parse_name(key, node)] = EntryPoint(declarations, outputs, prefixes)
    return entry_points, imports


def _read_referenced_spec(section: str, node: YamlNode, parent_path: Path, context: _ParseContext) -> Spec:
    """Return the spec that `node`, an entry of the `import` or `include` section of `parent_path`, names."""
    name = node.as_string("a library name or a file path")
    bundled_paths = {
        file.stem: file for directory in _BUNDLED_DIRECTORIES[section] for file in directory.glob("*.yaml")
    }
    path = bundled_paths.get(name, parent_path.parent / name)
    if not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on a name that is too long
        suggestion = (
            f" Write multiple {section}s as a list, as in [a, b]." if "," in name else suggest_name(name, bundled_paths)
        )
        raise node.create_error(f"cannot {section} '{name}': no such bundled library, and no file {path}.{suggestion}")
    if path.resolve() not in context.files:
        if len(context.files) > MAX_IMPORTED_FILES:
            raise node.create_error(f"a spec may import and include at most {MAX_IMPORTED_FILES} files")
        _read_spec_file(path, context)
    spec = context.files[path.resolve()]
    if spec is None:
        raise node.create_error(f"circular {section} of '{name}'")
    return spec


def _parse_import(node: YamlNode, importer_path: Path, context: _ParseContext) -> Spec:
    spec = _read_referenced_spec("import", node, importer_path, context)
    if not all(
        isinstance(declaration, BlockDeclaration | Expression | ParamDeclaration)
        for declaration in spec.declarations.values()
    ):
        raise node.create_error(
            f"cannot import '{node.value}': it declares inputs, weights or state; only blocks and params are "
            "importable. List it under `include`."
        )
    return spec


def _parse_name(key: str, node: YamlNode) -> str:
    """Return `key` normalized as an identifier, or raise an error at `node` if it is not a valid name."""
    name = unicodedata.normalize("NFKC", key)  # as Python's parser does within expressions
    if len(name) > MAX_NAME_LENGTH:
        raise node.create_error(f"a name may have at most {MAX_NAME_LENGTH} characters, got {len(name)}")
    if "," in name:
        raise node.create_error(
            f"'{key}' contains multiple names; define one per line, as in `q: parts[0]`, or write a list as [a, b]"
        )
    if not name.isidentifier() or keyword.iskeyword(name) or name in _RESERVED_NAMES:
        raise node.create_error(f"'{key}' is not a valid identifier; use letters, digits and _, and no reserved word")
    return name


def _parse_strings(entries: Mapping[str, YamlNode], key: str, description: str) -> tuple[str, ...]:
    """Return the list of strings under `key`, or () if absent. `description` names an entry in error messages."""
    strings = entries[key].as_strings(description) if key in entries else ()
    if len(strings) > MAX_STRING_LIST_LENGTH or any(len(string) > MAX_STRING_LENGTH for string in strings):
        raise entries[key].create_error(
            f"`{key}` may have at most {MAX_STRING_LIST_LENGTH} strings, each of at most {MAX_STRING_LENGTH} characters"
        )
    return strings


def _parse_names_by_format(entries: Mapping[str, YamlNode]) -> dict[str, tuple[str, ...]]:
    """Return the metadata keys or tensor names in `entries`, by checkpoint format."""
    return {
        file_format: _parse_strings(entries, file_format, "a name")
        for file_format in CHECKPOINT_FORMATS
        if file_format in entries
    }


def _parse_param(_key: str, node: YamlNode) -> Declaration:
    if not isinstance(node.value, dict):
        return ParamExpression(**vars(parse_expression(node)))
    entries = node.as_mapping("a param", PARAM_KEYS)
    one_of = _parse_strings(entries, "one_of", "a string")
    default = None
    if "default" in entries and one_of:
        if entries["default"].as_string("a string") not in one_of:
            raise entries["default"].create_error(f"the default must be one of {', '.join(one_of)}")
        default = validate_expression(ast.Constant(entries["default"].as_string("a string")), node.location)
    elif "default" in entries:
        default = parse_expression(entries["default"])
    elif not _parse_names_by_format(entries):
        raise node.create_error("a param needs a value, a `default`, or a metadata key under `gguf` or `hf`")
    return ParamDeclaration(_parse_names_by_format(entries), default, one_of, node.location)


def _parse_weight(_key: str, node: YamlNode) -> WeightDeclaration:
    entries = node.as_mapping("a weight", WEIGHT_KEYS)
    tensor_names = _parse_names_by_format(entries)
    if "shape" not in entries or not tensor_names or not all(tensor_names.values()):
        raise node.create_error("a weight needs a `shape`, and a tensor name under `gguf` or `hf`")
    if len({name.count("*") for format_names in tensor_names.values() for name in format_names}) > 1:
        raise node.create_error("all tensor names of a weight must contain the same number of * wildcards")
    transposed_formats = _parse_strings(entries, "transposed", "gguf or hf")
    if not set(transposed_formats) <= set(CHECKPOINT_FORMATS):
        raise node.create_error(
            f"`transposed` must list file formats (gguf, hf or both), got {', '.join(transposed_formats)}"
        )
    if any(name.count("#") > 1 for format_names in tensor_names.values() for name in format_names):
        raise node.create_error("a tensor name may contain at most one #, which indexes the weight's first axis")
    default, required = (parse_expression(entries[key]) if key in entries else None for key in ("default", "required"))
    if required and not default:
        raise node.create_error(
            "`required` is valid only with `default`; a weight without a default is always required"
        )
    return WeightDeclaration(
        parse_expression(entries["shape"]), tensor_names, default, required, transposed_formats, node.location
    )


def _parse_input(_key: str, node: YamlNode) -> InputDeclaration:
    text = node.as_string("a type, such as f32[N, 64]")
    if re.search(r"[\[,]\s*(\?|None|-1)\s*[\],]", text):
        raise node.create_error(f"a dynamic dimension must be named, as in f32[N, 64], got {text[:80]}")
    tree = parse_python_ast(text.replace("[]", ""), node.location)
    axes: list[ast.expr] = []
    if isinstance(tree, ast.Subscript):
        axes = list(tree.slice.elts) if isinstance(tree.slice, ast.Tuple) else [tree.slice]
        tree = tree.value
    type_name = tree.id if isinstance(tree, ast.Name) else None
    if is_complex := type_name in COMPLEX_DTYPE_NAMES:
        type_name, axes = "f32", [*axes, ast.Constant(2)]
    for dtype, numpy_dtype in NUMPY_DTYPES.items():
        if type_name in (dtype, numpy_dtype):
            shape = tuple(validate_expression(axis, node.location) for axis in axes)
            return InputDeclaration(dtype, shape, node.location, is_complex)
    raise node.create_error("expected a type such as f32[N, 64]; the element types are f32, i32, u32, c64 and bool")


def _parse_state(key: str, node: YamlNode) -> StateDeclaration:
    entries = node.as_mapping("a state", STATE_KEYS)
    if len(entries) < 2:
        raise node.create_error("a state requires the keys `type` and `next`")
    return StateDeclaration(_parse_input(key, entries["type"]), parse_expression(entries["next"]), node.location)


def _parse_block(key: str, node: YamlNode) -> BlockDeclaration:
    if key.startswith("def "):
        raise node.create_error("declare a block with no `def`, as in `scaled(x, by=2):`")
    signature = parse_python_ast(key, node.location)
    if not (
        isinstance(signature, ast.Call)
        and all(isinstance(argument, ast.Name) for argument in [signature.func, *signature.args])
        and all(argument.arg for argument in signature.keywords)
    ):
        raise node.create_error(f"invalid block signature '{key[:80]}'; expected a form such as `scaled(x, by=2):`")
    parameters: dict[str, Expression | None] = {
        _parse_name(ast.unparse(argument), node): None for argument in signature.args
    }
    parameters |= {
        _parse_name(str(argument.arg), node): validate_expression(argument.value, node.location)
        for argument in signature.keywords
    }
    if len(parameters) < len(signature.args) + len(signature.keywords):
        raise node.create_error(f"duplicate parameter name in '{key[:80]}'")
    entries = dict(node.value) if isinstance(node.value, dict) else {"return": node}
    if "return" not in entries:
        raise node.create_error("a multi-line block needs a `return:` line, at the same indentation as its definitions")
    result = parse_expression(entries.pop("return"))
    body = {_parse_name(name, line): parse_expression(line) for name, line in entries.items()}
    for name in sorted(body.keys() & parameters.keys()):
        raise SpecError(f"'{name}' is a parameter of this block; choose another name", body[name].location)
    sorted_body = {name: body[name] for name in sort_declarations(body, find_dependencies(body))}
    return BlockDeclaration(
        _parse_name(ast.unparse(signature.func), node), parameters, sorted_body, result, node.location
    )


def parse_checkpoint_mappings(node: YamlNode) -> dict[str, CheckpointMapping]:
    mappings = {}
    for file_format, format_node in node.as_mapping("'checkpoint'", CHECKPOINT_FORMATS).items():
        entries = format_node.as_mapping(f"'{file_format}'", CHECKPOINT_MAPPING_KEYS)
        interleaved_nodes = entries["interleaved"].as_mapping("'interleaved'") if "interleaved" in entries else {}
        mappings[file_format] = CheckpointMapping(
            _parse_strings(entries, "architecture", "a name"),
            _parse_strings(entries, "has", "a tensor name or a metadata key"),
            entries["section"].as_string("a key") if "section" in entries else "",
            _parse_strings(entries, "prefix", "a prefix"),
            _parse_strings(entries, "ignore", "a pattern"),
            _parse_unsupported_variants(entries["unsupported"]) if "unsupported" in entries else (),
            "peft" in entries and _parse_flag(entries["peft"]),
            tuple(
                (weight_name, param_node.as_string("a param's name"))
                for weight_name, param_node in interleaved_nodes.items()
            ),
        )
    return mappings


def _parse_flag(node: YamlNode) -> bool:
    if (text := node.as_string("true or false")) not in ("true", "false"):
        raise node.create_error(f"expected true or false, got '{text}'")
    return text == "true"


def _parse_unsupported_variants(node: YamlNode) -> tuple[UnsupportedVariant, ...]:
    variants: list[UnsupportedVariant] = []
    for variant in node.as_list():
        entries = variant.as_mapping("an unsupported variant", VARIANT_KEYS)
        conditions = entries["when"].as_mapping("'when'") if "when" in entries else {}
        if not conditions or "reason" not in entries:
            raise variant.create_error(
                "an unsupported variant needs `when`, with metadata keys and values, and a `reason`"
            )
        if (
            max(len(variants) + 1, len(conditions)) > MAX_STRING_LIST_LENGTH
            or max(map(len, conditions)) > MAX_STRING_LENGTH
        ):
            raise variant.create_error(
                f"`unsupported` may have at most {MAX_STRING_LIST_LENGTH} variants, "
                f"each with at most {MAX_STRING_LIST_LENGTH} keys of at most {MAX_STRING_LENGTH} characters"
            )
        values = {key: value.as_string("a string or a number") for key, value in conditions.items()}
        variants.append(UnsupportedVariant(values, entries["reason"].as_string("a sentence")))
    return tuple(variants)


_SECTION_PARSERS: dict[str, Callable[[str, YamlNode], Declaration]] = {
    "params": _parse_param,
    "inputs": _parse_input,
    "weights": _parse_weight,
    "state": _parse_state,
    "blocks": _parse_block,
    "graph": lambda _, node: parse_expression(node),
}
SPEC_KEYS = ("spec", "import", "include", "checkpoint", *_SECTION_PARSERS, "outputs", "entry_points", "hints")

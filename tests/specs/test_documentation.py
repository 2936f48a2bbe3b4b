"""The tables of docs/language.md match the code (`pytest --regenerate` updates them), and its examples run."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest

import gpuplan
from specs.binding import evaluator
from specs.binding.limits import MAX_EXPANSION_STEPS, MAX_LIST_ELEMENTS
from specs.builtins import contraction, fourier, registry, scan_sort
from specs.ir import builders, loops
from specs.parser import expressions, spec_parser, yaml_loader
from specs.parser.syntax_tree import LIBRARY_DIRECTORY, BlockDeclaration
from tests.support.spec_helpers import write_checkpoint

LANGUAGE_PAGE = Path(__file__).parents[2] / "docs" / "language.md"
EXAMPLES = re.findall(r"```yaml\n(.*?)```", LANGUAGE_PAGE.read_text(encoding="utf-8"), re.DOTALL)


def format_table(header, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def format_function_table():
    functions = {
        name: function for name, function in evaluator.Evaluator(None).get_builtins().items() if name.endswith("()")
    }
    rows = [(f"`{registry.format_signature(function)}`", function.__doc__) for function in functions.values()]
    methods = ", ".join(f"`{name}`" for name in registry.ARRAY_METHODS)
    return f"{format_table(['Function', 'Gives'], rows)}\nThese are also methods, as in `x.sum(0)`: {methods}.\n"


def format_library_table():
    def create_row(library, block):
        parameters = [
            name + (f"={ast.unparse(default.tree)}" if default else "") for name, default in block.parameters.items()
        ]
        source = f"../specs/library/{library.name}"
        lines = [f"`{name}: {ast.unparse(expression.tree)}`" for name, expression in block.body.items()]
        definition = "<br>".join([*lines, f"`{ast.unparse(block.result.tree)}`"])
        call = f"`{block.name}({', '.join(parameters)})`"
        return f"[{library.stem}]({source})", call, definition.replace("|", r"\|")

    libraries = sorted(LIBRARY_DIRECTORY.glob("*.yaml"))
    declarations = [
        (library, declaration)
        for library in libraries
        for declaration in spec_parser.read_spec(library).declarations.values()
    ]
    rows = [
        create_row(library, declaration)
        for library, declaration in declarations
        if isinstance(declaration, BlockDeclaration)
    ]
    return format_table(["Library", "Block", "Gives"], rows)


def format_limit_table():
    limits = {
        "Bytes of a spec and its imports": yaml_loader.MAX_SPEC_BYTES,
        f"Their YAML items, aliases expanded; each {yaml_loader.CHARACTERS_PER_YAML_NODE} characters add one": (
            yaml_loader.MAX_YAML_NODES
        ),
        "Depth of the YAML": yaml_loader.MAX_YAML_DEPTH,
        "Imported files": spec_parser.MAX_IMPORTED_FILES,
        "Characters of a name": expressions.MAX_NAME_LENGTH,
        "Members of a list of keys, tensors' names, prefixes or patterns": spec_parser.MAX_STRING_LIST_LENGTH,
        "Characters of each of those": spec_parser.MAX_STRING_LENGTH,
        "Characters of an expression": expressions.MAX_EXPRESSION_LENGTH,
        "Depth of an expression, and so terms of a sum": expressions.MAX_EXPRESSION_DEPTH,
        "Depth of block calls": evaluator.MAX_CALL_DEPTH,
        "Operations, with blocks and `repeat` expanded": MAX_EXPANSION_STEPS,
        "Members of a list, nested ones included": MAX_LIST_ELEMENTS,
        "Axes of an array, and depth of a list": builders.MAX_RANK,
        "Length of an axis; elements of an input, output, state, draw, `top_k` or `histogram`": (
            builders.MAX_AXIS_LENGTH
        ),
        "Elements of any other array": builders.MAX_ELEMENTS,
        "Steps of `iterate`": loops.MAX_LOOP_TRIP_COUNT,
        "Length of a sorted axis": scan_sort.MAX_SORT_LENGTH,
        "Length of a Fourier transform": fourier.MAX_TRANSFORM_LENGTH,
        "Arrays in an `einsum`": contraction.MAX_EINSUM_OPERANDS,
        "A whole number": expressions.MAX_EXACT_F64_INTEGER - 1,
    }
    return format_table(["What", "At most"], [(description, f"{limit:,}") for description, limit in limits.items()])


def test_tables_match_code(request):
    expected = LANGUAGE_PAGE.read_text(encoding="utf-8")
    for name, text in {
        "functions": format_function_table(),
        "library": format_library_table(),
        "limits": format_limit_table(),
    }.items():
        prefix, marker, suffix = expected.partition(f"<!-- {name} -->\n")
        expected = prefix + marker + text + suffix[suffix.index("<!-- end -->") :]
    if request.config.getoption("--regenerate"):
        LANGUAGE_PAGE.write_text(expected, encoding="utf-8")
    assert LANGUAGE_PAGE.read_text(encoding="utf-8") == expected, "run pytest with --regenerate"


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_example_runs(tmp_path, example):
    rng = np.random.default_rng(0)
    path = tmp_path / "example.yaml"
    path.write_text(example, encoding="utf-8")
    spec = spec_parser.read_spec(path)
    if spec.is_language_model:
        write_checkpoint(tmp_path, {"vocab_size": 5, "hidden_size": 16}, {"embed.weight": rng.normal(size=(5, 16))})
        outputs = gpuplan.load(tmp_path, path, "numpy")(tokens=[1, 4, 2])
    else:
        shapes = {
            name: [getattr(axis.tree, "value", 3) for axis in declaration.shape]
            for name, declaration in spec.inputs.items()
        }
        outputs = gpuplan.load(path, device="numpy")(**{name: rng.normal(size=shape) for name, shape in shapes.items()})
    assert outputs.keys() == spec.outputs.keys()
    assert all(np.isfinite(output).all() and output.any() for output in outputs.values())

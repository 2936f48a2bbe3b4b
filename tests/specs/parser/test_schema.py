"""The JSON Schema for editors accepts and rejects the same specs as the parser."""

import json
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

import specs
from specs.parser import spec_parser
from specs.parser.syntax_tree import CHECKPOINT_FORMATS
from specs.support.errors import UserError
from tests.specs.test_documentation import EXAMPLES
from tests.support.spec_helpers import write_spec

SPECS_DIRECTORY = Path(specs.__file__).parent
SCHEMA = json.loads((SPECS_DIRECTORY / "spec.schema.json").read_text(encoding="utf-8"))
VALIDATOR = Draft202012Validator(SCHEMA)


def test_schema_keys_match_parser():
    Draft202012Validator.check_schema(SCHEMA)
    assert tuple(SCHEMA["properties"]) == spec_parser.SPEC_KEYS
    assert tuple(SCHEMA["properties"]["checkpoint"]["properties"]) == CHECKPOINT_FORMATS
    assert tuple(SCHEMA["$defs"]["layout"]["properties"]) == spec_parser.CHECKPOINT_MAPPING_KEYS
    for name in ("param", "weight", "state", "entry_point"):
        assert tuple(SCHEMA["$defs"][name]["properties"]) == getattr(spec_parser, f"{name.upper()}_KEYS")


def test_schema_accepts_bundled_specs_and_examples():
    bundled_specs = [path.read_text(encoding="utf-8") for path in SPECS_DIRECTORY.rglob("*.yaml")]
    assert len(bundled_specs) > 10
    for text in [*bundled_specs, *EXAMPLES]:
        VALIDATOR.validate(yaml.safe_load(text))


@pytest.mark.parametrize(
    "text",
    [
        "output: [y]",
        "checkpoint: {onnx: {}}",
        "checkpoint: {hf: {prefixes: a}}",
        "params: {a: {one_of: [b]}}",
        "inputs: {x: f64}",
        "weights: {w: {hf: w}}",
        "weights: {w: {shape: 1}}",
        "weights: {w: {shape: 1, hf: w, transposed: true}}",
        "weights: {w: {shape: 1, hf: w, required: true}}",
        "state: {s: {type: f32}}",
        "blocks: {f: 1}",
        "blocks: {f(x): {y: x}}",
        "graph: {y: {a: 1}}",
        "entry_points: {a: {graph: {y: 1}}}",
        "entry_points: {a: {state: {}, graph: {y: 1}, outputs: y}}",
    ],
)
def test_schema_and_parser_reject_invalid_specs(tmp_path, text):
    path = write_spec(tmp_path, text)
    assert not VALIDATOR.is_valid(yaml.safe_load(path.read_text()))
    with pytest.raises(UserError):
        spec_parser.read_spec(path)

"""Parsing is independent of line endings and Unicode punctuation, and ignores YAML 1.1's implicit types."""

import pytest
import yaml

import gpuplan
from specs.parser import yaml_loader
from specs.parser.yaml_loader import ParseLimits, read_yaml_document
from specs.support.errors import SpecError, UserError
from tests.support.spec_helpers import run_spec

SPEC_TEXT = "spec: 1\ngraph:\n  y: 1 +  \n    2  # café\noutputs: [y]\n"


@pytest.mark.parametrize(
    ("graph", "expected"),
    [
        ("y: 1e-5 * 1e5", 1),
        ("y: 1e3", 1000),
        ("on: 2\n  no: 3\n  y: on * no", 6),
        ("y: arange(9)[1:4]", [1, 2, 3]),
        ("y: 2001-12-14", 1975),
        ("y: [maximum(1, 2), 3]", [2, 3]),
        ("y:\n    - 1\n    - 2 + 3", [1, 5]),
        ("y: '[1, 2] + [3]'", [1, 2, 3]),
        ("y: >\n    1\n    + 2", 3),
        ("y: |\n    1\n      + 2", 3),
        ("a: &same 1 + 2\n  y: *same", 3),
        ("y: [True, TRUE, FALSE, Null is NULL]", [True, True, False, True]),
    ],
)
def test_yaml_values_are_parsed_as_expressions(tmp_path, graph, expected):
    assert run_spec(tmp_path, f"graph:\n  {graph}\noutputs: y")["y"].tolist() == expected


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + SPEC_TEXT,
        SPEC_TEXT.replace("\n", "\r\n"),
        SPEC_TEXT.replace("\n", "\r"),
        SPEC_TEXT.replace(" ", "\N{NO-BREAK SPACE}"),
        SPEC_TEXT.replace(" ", "\t"),
        SPEC_TEXT.replace(": ", ":\t").replace("\n", "\t\n\t\n") + "\t# note",
        SPEC_TEXT.replace("1 +", "\u200b2 \u00d7 3 \u2212 5 \u2013 0 +"),
        SPEC_TEXT.replace("[y]", "[\u201cy\u201d]").replace("1 +", "einsum(\u2018i->\u2019, [1]) +"),
        SPEC_TEXT.rstrip(),
        f"%YAML 1.2\n---\n{SPEC_TEXT}...\n",
        SPEC_TEXT + "params:\nhints:\n---\n",
        '{"spec": 1, "graph": {"y": "1 + 2"}, "outputs": ["y"]}',
    ],
)
def test_accepts_whitespace_and_unicode_variants(tmp_path, text):
    (path := tmp_path / "my café spec.yaml").write_bytes(text.encode())
    assert gpuplan.load(path, device="numpy")()["y"] == 3


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_rejects_non_utf8_encodings_with_suggestion(tmp_path, encoding):
    (tmp_path / "spec.yaml").write_bytes(SPEC_TEXT.encode(encoding))
    with pytest.raises(UserError, match=r"spec\.yaml:[14]: .*save it as UTF-8"):
        gpuplan.load(tmp_path / "spec.yaml")


def test_error_names_missing_file(tmp_path):
    with pytest.raises(UserError, match=r"cannot read .*absent\.yaml"):
        gpuplan.load(tmp_path / "absent.yaml")


def test_cached_document_counts_against_the_limits_and_follows_edits(tmp_path):
    (path := tmp_path / "spec.yaml").write_text("[a, b]")
    limits = ParseLimits(remaining_nodes=8)
    assert read_yaml_document(path, limits) is read_yaml_document(path, limits)
    with pytest.raises(SpecError, match="more than 20,000 items"):
        read_yaml_document(path, limits)
    path.write_text("[a, c]")
    assert read_yaml_document(path).as_strings("a name") == ("a", "c")


def test_bundled_files_parse_identically_with_the_parser_for_user_files(monkeypatch):
    paths = list(yaml_loader.BUNDLED_FILES_DIRECTORY.rglob("*.yaml"))
    monkeypatch.setattr(yaml_loader, "MAX_CACHED_DOCUMENT_BYTES", 0)
    documents = list(map(read_yaml_document, paths))
    monkeypatch.setattr(yaml_loader, "BUNDLED_FILE_LOADER", yaml.BaseLoader)
    assert documents
    assert documents == list(map(read_yaml_document, paths))

import pytest

from gpuplan.text.output.parser import OutputParser
from gpuplan.text.output.sections import Section
from gpuplan.text.output.syntax import FAMILIES_DIRECTORY, load_bundled_syntaxes, read_output_syntax
from gpuplan.text.output.tools import Tool
from specs.support.errors import UserError
from tests.support.chat.chat_templates import Turn, collect_turn
from tests.support.documentation import REPOSITORY_ROOT, extract_code_blocks


def test_documented_syntax_parses_its_calls(tmp_path):
    (path := tmp_path / "syntax.yaml").write_text(extract_code_blocks(REPOSITORY_ROOT / "docs/agents.md", "yaml")[0])
    parser = OutputParser(read_output_syntax(path), Section.START, [Tool("f", {})])
    fragments = parser.iterate_fragments('<reflect>a</reflect>b<invoke name="f"><arg name="x">1</arg></invoke>')
    assert collect_turn(fragments) == Turn("a", "b", [("f", {"x": 1})])


def test_bom_and_crlf_give_the_same_syntax(tmp_path):
    text = (FAMILIES_DIRECTORY / "qwen3-coder.yaml").read_text("utf-8")
    (path := tmp_path / "syntax.yaml").write_text(text, "utf-8-sig", newline="\r\n")
    assert read_output_syntax(path) == load_bundled_syntaxes()["qwen3-coder"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("call: {}", ":1: unknown key 'call'.*Did you mean 'calls'"),
        ("calls:\n  end: a", ":1: missing key `start`"),
        ("calls:\n  start: a", "must contain {name} once"),
        ("calls:\n  start: []", "must not be empty"),
        ("calls:\n  start: a{name}\n  trigger: b", "must be a prefix"),
        ("calls:\n  start: a{name}\n  parallel: no", ":3: `parallel` must be true or false"),
        ("calls:\n  start: a{name}\n  end: b\n  arguments:\n    key: '{key}='", "either `quote`, or `value_end`"),
        ("reasoning:\n  start: [THINK]", "quote one that starts with a bracket"),
        ("reasoning:\n  end: ' '", "must not be blank"),
    ],
)
def test_invalid_file_is_reported_with_its_line(tmp_path, text, message):
    (path := tmp_path / "syntax.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        read_output_syntax(path)

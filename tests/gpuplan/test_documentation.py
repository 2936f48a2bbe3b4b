"""The output and the links in the docs are current. tests/oracle/test_documentation.py runs their commands."""

import re
import shlex

import pytest
import yaml

from tests.support.documentation import DOC_PAGES, REPOSITORY_ROOT, extract_code_blocks

TRANSCRIPTS = [
    (page, text) for page in DOC_PAGES for text in extract_code_blocks(page, "text") if text.startswith("$ gpuplan")
]


@pytest.mark.parametrize(("page", "transcript"), TRANSCRIPTS, ids=[page.name for page, _ in TRANSCRIPTS])
def test_documented_output_matches_the_command(run_cli, monkeypatch, tmp_path, page, transcript):
    """A line of three dots matches any lines. A spec that is not bundled is the page's first YAML block."""
    command_line, _, documented_output = transcript.partition("\n")
    subcommand, source, *arguments = shlex.split(command_line)[2:]
    if not (path := REPOSITORY_ROOT / source).exists():
        (path := tmp_path / source).write_text(extract_code_blocks(page, "yaml")[0], encoding="utf-8")
    status, output, _ = run_cli(subcommand, path, *arguments)
    documented_output, output = (re.sub(r"Planning .*", "", text) for text in (documented_output, output))
    assert status == 0
    assert re.search(".*".join(map(re.escape, documented_output.split("...\n"))), output, re.DOTALL), output


def test_readme_spec_matches_the_bundled_example():
    documented_spec, bundled_spec = (
        extract_code_blocks(DOC_PAGES[0], "yaml")[0],
        (REPOSITORY_ROOT / "specs/examples/scores.yaml").read_text(encoding="utf-8"),
    )
    assert yaml.safe_load(documented_spec) == yaml.safe_load(bundled_spec)


@pytest.mark.parametrize("page", DOC_PAGES, ids=[page.name for page in DOC_PAGES])
def test_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for linked_path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / linked_path if linked_path else page
        assert target.exists(), linked_path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

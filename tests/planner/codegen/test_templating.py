import jinja2
import pytest

from planner.codegen import templating


@pytest.fixture
def render_source(tmp_path, monkeypatch):
    """Return a function that renders a template in a new environment, as a new process does."""
    monkeypatch.setenv("GPUPLAN_CACHE", str(tmp_path))

    def render_in_new_environment(source):
        loader = jinja2.DictLoader({"name": source})
        return (
            jinja2.Environment(loader=loader, bytecode_cache=templating.TemplateCache()).get_template("name").render()
        )

    return render_in_new_environment


def test_cached_template_is_reused_until_it_or_the_planner_changes(render_source, monkeypatch):
    assert [render_source("{{ 1 + 1 }}"), render_source("{{ 1 + 2 }}")] == ["2", "3"]
    monkeypatch.delattr(jinja2.Environment, "compile")
    assert render_source("{{ 1 + 2 }}") == "3"
    monkeypatch.setattr(templating, "compute_code_digest", lambda: "another version")
    with pytest.raises(AttributeError, match="compile"):
        render_source("{{ 1 + 2 }}")


def test_corrupt_or_unwritable_template_cache_is_ignored(render_source, tmp_path, monkeypatch):
    render_source("text")
    (path,) = (tmp_path / "templates").iterdir()
    valid_data = path.read_bytes()
    for corrupt_data in (b"", valid_data[:-9], valid_data[:99] + bytes(9) + valid_data[108:]):
        path.write_bytes(corrupt_data)
        assert render_source("text") == "text"
        assert path.read_bytes() != corrupt_data
    monkeypatch.setenv("GPUPLAN_CACHE", str(path))
    assert render_source("text") == "text"

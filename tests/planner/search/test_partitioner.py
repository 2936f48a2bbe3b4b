"""Searches share their results within a process, which must not change any plan."""

from cost_models.exclusions import Exclusion
from gpuplan.runtime.devices import load_profile
from planner.compiler import CompileOptions, compile_graph
from planner.search import partitioner
from tests.support.engine_models import load_model
from tests.support.graphs import build_graph, make_compile_options

H100 = load_profile("h100")
DEFAULT_OPTIONS = CompileOptions()
SPEC = "inputs:\n  x: f32[1, 256]\ngraph:\n  y: silu(x @ w.T)\noutputs: [y]"


def list_shader_sources(graph, profile=H100, options=DEFAULT_OPTIONS):
    return [dispatch.kernel.source for dispatch in compile_graph(graph, profile, options).dispatches]


def test_another_graph_of_the_same_structure_is_not_searched_and_keeps_its_names(tmp_path, monkeypatch):
    graph, renamed_graph = (
        build_graph(tmp_path, SPEC.replace("y", name), {"w": ((64, 256), "Q8_0")}) for name in ("alpha", "beta")
    )
    expected = [source.replace("alpha", "beta") for source in list_shader_sources(graph)]
    monkeypatch.delattr(partitioner, "find_best_candidate")
    assert list_shader_sources(renamed_graph) == expected


def test_plans_do_not_depend_on_earlier_searches(tmp_path, monkeypatch):
    matmul_graph = build_graph(tmp_path, SPEC, {"w": ((64, 256), "Q8_0")})
    attention_graph = load_model(tmp_path, context=8192).create_workload().graph
    cases = [
        (matmul_graph, H100),
        (matmul_graph, load_profile("llvmpipe")),
        (matmul_graph, H100.add_exclusion(Exclusion("faulty", min_features=(("subgroups", 1),)))),
        (matmul_graph, H100, make_compile_options("use(matvec, threads=256, rows=4)")),
        (attention_graph, H100, make_compile_options(kv_length=64)),
        (attention_graph, H100, make_compile_options(kv_length=8000)),
    ]
    expected = []
    for case in cases:
        monkeypatch.setattr(partitioner, "_selection_cache", {})
        expected.append(list_shader_sources(*case))
    assert len(set(map(tuple, expected))) == len(cases)
    assert [list_shader_sources(*case) for case in cases] == expected

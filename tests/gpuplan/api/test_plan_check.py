from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import gpuplan
from benchmarks import synthetic
from executors.runtime import upload
from executors.verification import reference_evaluation
from executors.verification.error_bounds import create_exact_value, evaluate_with_error_bound
from gpuplan.api import check_workloads, plan_check
from planner import compiler
from planner.explain.kernel_contents import attribute_definitions
from planner.rules import registry
from planner.search.hints import parse_hint
from specs.ir import builders
from specs.ir.opcodes import Op
from specs.support.errors import UserError
from tests.support.recurrent_model import RECURRENT_MODEL_SPEC as RECURRENT_SPEC

SCORES_SPEC = Path(gpuplan.__file__).parents[1] / "specs/examples/scores.yaml"


@pytest.fixture(scope="module")
def get_model_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny")
    for mix in synthetic.QUANTIZATION_MIXES:
        synthetic.write_synthetic_model(directory / f"{mix}.gguf", synthetic.MODEL_SHAPES["tiny"], mix)
    return lambda mix: directory / f"{mix}.gguf"


@pytest.fixture
def load_spec(tmp_path, device):
    """Return a function that loads a spec with the input x, whose definitions start at line 5."""

    def load_definitions(*lines, outputs="y", **options):
        path = tmp_path / "spec.yaml"
        header = "spec: 1\ninputs:\n  x: f32[N, 64]"
        path.write_text("\n  ".join([f"{header}\ngraph:", *lines]) + f"\noutputs: [{outputs}]\n")
        return gpuplan.load(path, device=device, **options)

    return load_definitions


@pytest.fixture
def inject_fault(monkeypatch):
    """Return a function that edits the WGSL of the dispatches that compute one definition, or of all dispatches."""
    compile_graph = compiler.compile_graph

    def patch_kernel_source(definition_name, old_source, new_source):
        def compile_graph_with_fault(*args):
            plan = compile_graph(*args)
            dispatches = list(plan.dispatches)
            groups = [group for group, names in attribute_definitions(plan) if definition_name in (None, *names)]
            for index in (index for group in groups for index in group.dispatch_indices):
                kernel = replace(
                    dispatches[index].kernel, source=dispatches[index].kernel.source.replace(old_source, new_source)
                )
                dispatches[index] = dispatches[index]._replace(kernel=kernel)
            assert any(new_source in dispatch.kernel.source for dispatch in dispatches)
            return replace(plan, dispatches=tuple(dispatches))

        monkeypatch.setattr(compiler, "compile_graph", compile_graph_with_fault)

    return patch_kernel_source


def run_check(model, **options):
    return plan_check.check_plan(model, check_workloads.create_check_workload(model, **options))


@pytest.mark.slow(except_ids="q4_k_m-auto")
@pytest.mark.parametrize(
    ("mix", "precision", "tokens"),
    [("q4_k_m", "auto", 1), ("q4_k_m", "exact", 1), ("q8_0", "auto", 11), ("q4_0", "auto", 1), ("f16", "exact", 5)],
)
def test_check_passes_for_correct_models(get_model_path, device, mix, precision, tokens):
    result = run_check(gpuplan.load(get_model_path(mix), device=device, precision=precision, context=64), tokens=tokens)
    assert result.mismatch is None, result
    assert result.matched_value_count >= 10
    assert result.output_error.magnitude < (1e-5 if precision == "exact" else 0.05)
    assert f"agrees with the reference, in {result.matched_value_count} stored values" in str(result)


@pytest.mark.slow
def test_check_passes_for_correct_mixture_of_experts(get_model_file, device):
    result = run_check(gpuplan.load(get_model_file("tiny-moe", "q4_k_m"), device=device, context=64), tokens=1)
    assert (result.mismatch, result.inconclusive_counts) == (None, {}), result


def test_check_passes_for_correct_array_spec(device):
    result = run_check(gpuplan.load(SCORES_SPEC, device=device))
    assert result.mismatch is None, result
    assert result.dispatch_error.magnitude < 1e-5


def test_check_tolerates_ties_and_unselected_nan_values(load_spec):
    model = load_spec(
        "one: exp(log(abs(x) + 1)) / (abs(x) + 1)",
        "y: floor(one) + where(one > 1, 5, 7) + where(x > 0, log(x), 0)",
        "best: argmax(one, axis=-1)",
        outputs="y, best",
    )
    result = run_check(model, dims={"N": 32})
    assert result.mismatch is None, result


@pytest.mark.parametrize(
    "expression",
    [
        "sum(scores[:, None, :] > scores[:, :, None], axis=-1)",
        "astype(scores == max(scores, axis=-1, keepdims=true), i32)",
        "argsort(scores)",
    ],
)
def test_bounds_are_zero_after_comparisons_without_a_near_tie(load_spec, expression):
    """An element ties with itself, as in the `ranks` of a mixture of experts, but its error changes no result."""
    graph = load_spec("scores: exp(x)", f"y: {expression}").create_workload(dims={"N": 1}).graph
    values = {graph.inputs["x"]: create_exact_value(np.linspace(-3, 3, 64, dtype=np.float32)[None])}
    for node in filter(lambda node: node not in values, graph.list_nodes()):
        values[node] = (
            evaluate_with_error_bound(node, [values[arg] for arg in node.args], False)
            if node.args
            else (create_exact_value(reference_evaluation.apply_op(node, [])))
        )
    assert not values[graph.outputs["y"]].error_bound.any()


def test_finds_a_wrong_rank_among_fused_scores(load_spec, inject_fault):
    model = load_spec(
        "scores: exp(x)", "y: sum(scores[:, None, :] > scores[:, :, None], axis=-1)", hints=["fuse(scores, y)"]
    )
    inject_fault("y", " > ", " >= ")
    assert run_check(model, dims={"N": 2}).mismatch.name == "y"


def test_a_difference_after_a_near_tie_is_inconclusive(load_spec, inject_fault):
    model = load_spec("y: where(exp(x) > 1, 5.0, 7.0)")
    inject_fault("y", " > ", " >= ")
    result = run_check(model, inputs={"x": np.eye(1, 64, dtype=np.float32)})
    assert (result.mismatch, result.inconclusive_counts) == (None, {"y": 63})
    assert "inconclusive" in str(result) and "agrees" not in str(result)


def test_reports_the_line_and_element_of_a_small_error(load_spec, inject_fault):
    model = load_spec("a: x + 1", "b: a * 1.25", "y: b - 3", hints=["cut(a)", "cut(b)"])
    inject_fault("b", "1.25", "1.25001")
    x = np.zeros((4, 64), np.float32)
    x[2, 7] = 99
    result = run_check(model, inputs={"x": x})
    mismatch = result.mismatch
    assert (mismatch.name, mismatch.location.line, mismatch.dispatch_index) == ("b", 6, 1)
    assert mismatch.worst_element[:3] == ((2, 7), pytest.approx(125.001), 125)
    assert "6 | b: a * 1.25" in str(result)
    assert parse_hint(mismatch.hints[0]).names == ("b",)


@pytest.mark.slow
def test_finds_a_small_error_among_quantized_dispatches(get_model_path, device, inject_fault):
    model = gpuplan.load(get_model_path("q4_k_m"), device=device, context=64, hints=["cut(layer.gate)", "use(int8=1)"])
    inject_fault("layer[1].gate", "exp(", "1.002 * exp(")
    mismatch = run_check(model, tokens=1).mismatch
    assert mismatch.name == "layer[1].gate"
    assert mismatch.location.text.strip().startswith("gate: silu(")


@pytest.mark.parametrize(
    ("old_source", "new_source", "storage_format"),
    [("/ 127.0", "/ 126.9", "int8"), ("+ vec4(0x1000u)", "+ vec4(0x0u)", "f16")],
)
def test_finds_incorrect_rounding(get_model_path, device, inject_fault, old_source, new_source, storage_format):
    model = gpuplan.load(get_model_path("q8_0"), device=device, context=64, hints=["use(int8=1)", "avoid(fusion)"])
    inject_fault(None, old_source, new_source)
    mismatch = run_check(model, tokens=11).mismatch
    assert mismatch.name.startswith("layer[0].")
    assert f"stored as {storage_format}" in mismatch.details["Value"]


def test_reports_a_corrupted_upload_at_its_first_reader(get_model_path, device, monkeypatch):
    model = gpuplan.load(get_model_path("q4_k_m"), device=device, precision="exact", context=64)
    get_host_bytes = upload.get_host_bytes

    def get_corrupted_bytes(node, storage_format):
        data = get_host_bytes(node, storage_format)
        return np.roll(data, data.size // 2) if node.op is Op.WEIGHT and "blk.1.ffn_down" in node.tensor.name else data

    monkeypatch.setattr(upload, "get_host_bytes", get_corrupted_bytes)
    assert "layer[1].down" in run_check(model, tokens=1).mismatch.details["Step"]


def test_reports_an_incorrect_rewrite_rule(load_spec, monkeypatch):
    def fold_constants(rewriter):
        rewriter.replace_nodes(
            lambda node: node.op is Op.TANH, lambda node, _: builders.elementwise(Op.MULTIPLY, node, 1.00001)
        )

    monkeypatch.setattr(registry, "RULES", (fold_constants,))
    mismatch = run_check(load_spec("y: tanh(x) + 1"), dims={"N": 2}).mismatch
    assert (mismatch.name, mismatch.hints) == ("y", ("skip(fold_constants)",))


@pytest.mark.parametrize("expression", ["log(a)", "exp(a * -1000)"])
def test_reports_the_first_non_finite_value(load_spec, expression):
    x = np.ones((3, 64), np.float32)
    x[1, 5] = -4
    mismatch = run_check(load_spec("a: x + 1", f"b: {expression}", "y: sum(b * 2, axis=-1)"), inputs={"x": x}).mismatch
    assert (mismatch.name, mismatch.location.line) == ("b", 6)
    assert "at [1, 5]" in mismatch.details["First occurrence"]


@pytest.mark.slow
def test_blockwise_dequantization_matches_model_logits(get_model_path, monkeypatch):
    monkeypatch.setattr(reference_evaluation, "ROW_BLOCK_ELEMENTS", 100 * 256)
    model = gpuplan.load(get_model_path("q4_k_m"), device="numpy", context=64)
    token_ids = np.array([5, 900, 5, 17, 3])
    dumped_values = check_workloads.dump_values(
        model, check_workloads.create_check_workload(model, inputs={"tokens": token_ids}), ["logits"]
    )
    np.testing.assert_allclose(dumped_values["logits"], model.logits(token_ids), atol=1e-5)


def test_dump_matches_between_device_and_numpy(get_model_path, device):
    models = [
        gpuplan.load(get_model_path("f16"), device=target, precision="exact", context=64)
        for target in (device, "numpy")
    ]
    actual, expected = (
        check_workloads.dump_values(model, check_workloads.create_check_workload(model, tokens=5), ["layer[0].q"])
        for model in models
    )
    assert actual["layer[0].q"].shape == (5, 4, 64)
    np.testing.assert_allclose(actual["layer[0].q"], expected["layer[0].q"], atol=1e-5)


def test_rejects_invalid_check_arguments(get_model_path):
    model = gpuplan.load(get_model_path("f16"), device="numpy", context=64)
    with pytest.raises(UserError, match=r"Did you mean 'layer\[1\].gate'"):
        check_workloads.dump_values(model, check_workloads.create_check_workload(model), ["layer[1].gat"])
    with pytest.raises(UserError, match="1024 is out of range"):
        check_workloads.create_check_workload(model, inputs={"tokens": np.array([1024])})
    with pytest.raises(UserError, match="needs a GPU adapter"):
        run_check(model)
    with pytest.raises(UserError, match="no prompt"):
        check_workloads.create_check_workload(gpuplan.load(SCORES_SPEC), prompt="hello")


@pytest.fixture
def recurrent_model(tmp_path, device):
    (tmp_path / "spec.yaml").write_text(RECURRENT_SPEC)
    return gpuplan.load(tmp_path / "spec.yaml", device=device)


@pytest.mark.parametrize("tokens", [1, 90])
def test_check_passes_for_correct_recurrent_state(recurrent_model, tokens):
    result = run_check(recurrent_model, tokens=tokens)
    assert result.mismatch is None, result


@pytest.mark.parametrize(
    ("expected_name", "old_source", "new_source"),
    [
        ("recalled", "= rates[tile_row] *", "= 1.001 * rates[tile_row] *"),
        ("recalled", "] = state", "] = 1.001 * state"),
        ("mixed", "[write_offset + 0u] = ", "[write_offset + 0u] = 1.001 * "),
    ],
)
def test_finds_a_small_error_in_a_recurrence_or_its_state(
    recurrent_model, inject_fault, expected_name, old_source, new_source
):
    inject_fault(None, old_source, new_source)
    assert run_check(recurrent_model, tokens=11).mismatch.name == expected_name


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 16])
@pytest.mark.parametrize("mix", synthetic.QUANTIZATION_MIXES)
def test_gpu_plans_at_a_real_model_width_agree_with_reference(request, adapter, tmp_path, mix, tokens):
    """A driver can miscompile a fusion that the optimizer selects only at such a width."""
    if adapter.adapter_type == "CPU":
        pytest.skip("a software device selects other fusions, and takes minutes")
    shape = replace(synthetic.MODEL_SHAPES["qwen3-0.6b"], layer_count=2, vocab_size=4096)
    synthetic.write_synthetic_model(tmp_path / "model.gguf", shape, mix)
    model = gpuplan.load(tmp_path / "model.gguf", device=request.getfixturevalue("device"))
    assert run_check(model, tokens=tokens).mismatch is None

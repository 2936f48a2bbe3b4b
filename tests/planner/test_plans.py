"""Complete plans for the bundled profiles. A change to the planner is reviewed as a diff of tests/expected."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

import gpuplan
from gpuplan.runtime.devices import load_profile
from planner.compiler import CompileOptions, compile_graph, prepare_search
from planner.memory.offloading import offload_weights
from specs.binding.model_registry import MODEL_SPECS_DIRECTORY
from specs.ir.op_definitions import ATTENTION_OPS
from specs.ir.opcodes import Op

EXAMPLE = Path(gpuplan.__file__).parent.parent / "specs/examples/scores.yaml"
H100 = load_profile("h100")


def mask_planning_time(report):
    return re.sub(r"(Planning +)[\d,]+ ms", r"\1...", str(report)) + "\n"


@pytest.mark.slow(except_ids="sizes0|llvmpipe")
@pytest.mark.parametrize(
    ("shape", "mix", "profile", "sizes"),
    [
        ("llama-3.1-8b", "q4_k_m", "h100", {}),
        ("llama-3.1-8b", "q4_k_m", "h100", {"depth": 8192}),
        ("llama-3.2-1b", "q4_k_m", "h100", {"tokens": 512}),
        ("qwen3-0.6b", "q8_0", "h100", {"why": True}),
        ("smollm2-135m", "q8_0", "llvmpipe", {}),
    ],
)
def test_model_plan_matches_expected(assert_matches_expected_file, get_model_file, shape, mix, profile, sizes):
    report = gpuplan.load(get_model_file(shape, mix, sparse=True)).explain(profile=profile, **sizes)
    assert_matches_expected_file("-".join([shape, mix, profile, *sizes]) + ".txt", mask_planning_time(report))


def test_example_plan_matches_expected(assert_matches_expected_file):
    assert_matches_expected_file(
        "scores-h100.txt", mask_planning_time(gpuplan.load(EXAMPLE).explain(profile="h100", dims={"N": 4096}, why=True))
    )


@pytest.mark.slow
def test_plans_differ_by_device_and_by_size(get_model_file):
    model = gpuplan.load(get_model_file("llama-3.2-1b", "q8_0", sparse=True))
    plans = [model.explain(tokens, profile=name).plan for name, tokens in (("h100", 1), ("llvmpipe", 1), ("h100", 512))]
    assert len({frozenset(dispatch.kernel.source for dispatch in plan.dispatches) for plan in plans}) == 3
    shares_weights = [
        any(
            dispatch.kernel.variant == "tiled" or dispatch.kernel.config.get("tokens", 1) > 1
            for dispatch in plan.dispatches
        )
        for plan in plans
    ]
    assert shares_weights == [False, False, True]


def create_edited_llama_workload(tmp_path, get_model_file, *substitutions):
    text = (MODEL_SPECS_DIRECTORY / "llama.yaml").read_text()
    for pattern, replacement in substitutions:
        assert re.search(pattern, text)
        text = re.sub(pattern, replacement, text)
    (tmp_path / "edited.yaml").write_text(text)
    return gpuplan.load(
        get_model_file("llama-3.2-1b", "q4_k_m", sparse=True), spec=tmp_path / "edited.yaml"
    ).create_workload()


SPEC_CHANGES = {
    "as bundled": [],
    "gelu": [("gate: silu", "gate: gelu")],
    "squared relu": [(r"gate: silu(.*)", r"gate: relu\1 ** 2")],
    "unit-offset norm weight": [(r"(attn_norm|ffn_norm)\[i\]", r"1 + \1[i]")],
    "L1 norm": [(r"rms_norm\((\w+), (\w+\[i\]), eps\)", r"\1 * \2 / mean(abs(\1), axis=-1, keepdims=true)")],
    "layer norm": [(r"rms_norm\((\w+), (\w+\[i\]), eps\)", r"layer_norm(\1, \2)")],
    "non-interleaved rope": [("adjacent=format == 'gguf'", "adjacent=false")],
}
LAYER_COUNT = 16


@pytest.mark.slow
@pytest.mark.parametrize("change", SPEC_CHANGES)
def test_edited_decode_layer_fuses_into_five_dispatches(tmp_path, get_model_file, change):
    workload = create_edited_llama_workload(tmp_path, get_model_file, *SPEC_CHANGES[change])
    slow_launch_profile = replace(H100, costs=H100.costs._replace(launch=50))
    assert (
        len(compile_graph(workload.graph, slow_launch_profile, CompileOptions(kv_length=workload.kv_length)).dispatches)
        == 5 * LAYER_COUNT + 2
    )
    # its reductions cannot fuse into the preceding matmul, so a separate kernel may be faster
    if change != "layer norm":
        assert (
            len(compile_graph(workload.graph, H100, CompileOptions(kv_length=workload.kv_length)).dispatches)
            <= 6 * LAYER_COUNT + 3
        )


@pytest.mark.slow(except_ids="as bundled")
@pytest.mark.parametrize("change", [change for change in SPEC_CHANGES if change != "layer norm"])
def test_matmuls_fuse_quantization_and_attention_fuses_cache_writes(tmp_path, get_model_file, change):
    workload = create_edited_llama_workload(tmp_path, get_model_file, *SPEC_CHANGES[change])
    search, _ = prepare_search(workload.graph, H100, CompileOptions(kv_length=workload.kv_length))
    ops = [fusion_node.node.op for fusion_node in search.schedule.fusion_nodes]
    attention_index = [index for index, op in enumerate(ops) if op in ATTENTION_OPS][3]
    quantization_ends = [index + 1 for index, op in enumerate(ops) if op is Op.QUANTIZE_ACTIVATIONS]
    start = max(index for index in quantization_ends if index < attention_index)
    attention_start = max(index for index in range(attention_index) if ops[index] is Op.MATMUL) + 4
    boundaries = [start, attention_start, *[index for index in quantization_ends if index > attention_index][:4]]
    candidates = [search.get_best_candidate(*bounds) for bounds in zip(boundaries, boundaries[1:], strict=False)]  # noqa: RUF007
    assert [len(candidate.group.template_ops) for candidate in candidates] == [3, 1, 1, 2, 1]
    assert [candidate.settings.get("int8") for candidate in candidates] == [1, None, 1, 1, 1]
    assert [[node.op for node in candidate.group.outputs].count(Op.KV_CACHE) for candidate in candidates] == [
        0,
        2,
        0,
        0,
        0,
    ]
    assert [any(node.op is Op.REDUCE for node in candidate.group.outputs) for candidate in candidates] == [
        0,
        0,
        1,
        0,
        1,
    ]
    assert not any(candidate.group.prologue for candidate in candidates if candidate.variant.name == "matvec")


def test_prefill_computes_the_last_layers_feed_forward_for_the_last_token_only(get_model_file):
    nodes = gpuplan.load(get_model_file("tiny", "q8_0")).explain(64, profile="h100").plan.graph.list_nodes()
    assert [node.shape[0] for node in nodes if node.op is Op.MATMUL].count(1) == 5


def test_explain_reads_only_the_header(get_model_file, monkeypatch):
    monkeypatch.delattr("specs.checkpoints.checkpoint.CheckpointTensor.read_raw_bytes")
    assert gpuplan.load(get_model_file("tiny", "q4_k_m")).explain(profile="h100").as_dict()["dispatches"] > 0


def test_integrated_gpu_reads_offloaded_weights_in_place(get_model_file):
    workload = gpuplan.load(get_model_file("tiny", "q8_0")).create_workload()
    plan = compile_graph(workload.graph, replace(H100, device_type="integrated"))
    offloaded_plan = offload_weights(plan, {buffer.key for buffer in plan.buffers if buffer.kind == "weights"})
    assert offloaded_plan.get_memory_usage()["host"] == plan.get_memory_usage()["weights"]
    assert (len(offloaded_plan.buffers), offloaded_plan.estimated_us) == (len(plan.buffers), plan.estimated_us)


@pytest.mark.slow(except_ids="^64$")
@pytest.mark.parametrize("subgroup_size", [8, 16, 64])
def test_gpu_plans_fill_whole_subgroups_and_use_gpu_costs(get_model_file, subgroup_size):
    workload = gpuplan.load(get_model_file("tiny", "q8_0")).create_workload(32)
    profile = replace(H100, subgroup=subgroup_size)
    kernels = [dispatch.kernel for dispatch in compile_graph(workload.graph, profile).dispatches]
    sizes = [kernel.stats.workgroup_size for kernel in kernels if "subgroup_index" in kernel.source]
    assert sizes and all(size % subgroup_size == 0 for size in sizes)
    assert not prepare_search(workload.graph, profile, CompileOptions())[0].target.is_cpu


@pytest.mark.parametrize("is_offloaded", [False, True])
def test_fusion_groups_cover_all_dispatches_and_write_their_outputs(get_model_file, is_offloaded):
    plan = gpuplan.load(get_model_file("tiny", "q8_0")).explain(profile="h100").plan
    if is_offloaded:
        plan = offload_weights(plan, {buffer.key for buffer in plan.buffers if buffer.kind == "weights"})
        assert any(dispatch.kernel.variant == "fetch" for dispatch in plan.dispatches)
    covered_indices = [index for group in plan.fusion_groups for index in group.dispatch_indices]
    assert covered_indices == list(range(len(plan.dispatches)))
    for group in plan.fusion_groups:
        dispatches = [plan.dispatches[index] for index in group.dispatch_indices]
        written_buffers = {
            buffer_index
            for dispatch in dispatches
            for buffer_index, is_writable in zip(dispatch.buffer_indices, dispatch.kernel.writable, strict=True)
            if is_writable
        }
        assert group.outputs
        assert set(group.outputs.values()) <= written_buffers
        assert group.outputs.keys() <= set(group.nodes)


@pytest.mark.slow
def test_scratch_buffers_are_reused(get_model_file):
    plan = gpuplan.load(get_model_file("llama-3.2-1b", "q4_k_m", sparse=True)).explain(512, profile="h100").plan
    assert sum(buffer.kind == "scratch" for buffer in plan.buffers) < 24
    for dispatch in plan.dispatches:
        assert len(set(dispatch.buffer_indices)) == len(dispatch.buffer_indices)

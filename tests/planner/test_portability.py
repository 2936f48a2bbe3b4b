"""Shader constructs that other drivers reject or miscompile. llvmpipe accepts them, so these tests check the source."""

import re
from dataclasses import replace

import pytest

import gpuplan
from cost_models.profile import DeviceLimits
from executors.verification.device_cases import list_basic_cases
from executors.verification.device_verification import plan_device_cases
from gpuplan.runtime.devices import load_profile
from planner.autotune.microbenchmarks import MICROBENCHMARKS
from planner.compiler import CompileOptions, compile_graph
from planner.kernels.registry import VARIANTS
from planner.layouts.quantization_formats import QUANT_FORMATS
from planner.memory import offloading
from specs.support.integers import round_up
from tests.support.graphs import build_graph
from tests.support.recurrent_model import RECURRENT_MODEL_SPEC as RECURRENT
from tests.support.shader_analysis import (
    find_indexed_writes,
    find_repeated_dot_operands,
    parse_variables,
    parse_workgroup_size,
)
from tests.support.variant_programs import VARIANT_CASES, build_forced_plans

H100 = load_profile("h100")
MINIMAL = replace(H100, limits=DeviceLimits(), subgroup=1)
SUBGROUP_VARIANTS = ("radix_sort", "tiled_attention")
GATHER = "inputs:\n  ids: i32[2]\ngraph:\n  y: w[ids]\noutputs: [y]"


@pytest.fixture(scope="module", params=[H100, pytest.param(MINIMAL, marks=pytest.mark.slow)], ids=["h100", "minimal"])
def plans(request, get_model_file, tmp_path_factory):
    directory, profile = tmp_path_factory.mktemp("specs"), request.param
    (directory / "recurrent.yaml").write_text(RECURRENT.replace("logits: sin(", "logits: ("))
    llama_model = gpuplan.load(get_model_file("llama-3.2-1b", "q4_k_m", sparse=True))
    recurrent_model = gpuplan.load(directory / "recurrent.yaml")
    workloads = [
        llama_model.create_workload(),
        llama_model.create_workload(96),
        llama_model.create_workload(depth=8192),
        *map(recurrent_model.create_workload, (1, 96)),
        gpuplan.load(get_model_file("tiny-moe", "q4_k_m", sparse=True)).create_workload(),
    ]
    compiled_plans = [
        compile_graph(workload.graph, profile, CompileOptions(kv_length=workload.kv_length)) for workload in workloads
    ]
    compiled_plans.append(offloading.fit_to_memory_limit(compiled_plans[0], compiled_plans[0].device_bytes // 2))
    compiled_plans += [
        compile_graph(build_graph(directory, GATHER, {"w": ((4, 256), format_name)}), profile)
        for format_name in QUANT_FORMATS
    ]
    jobs = plan_device_cases(list_basic_cases(), profile, is_thorough=False)
    compiled_plans += [plan for forced_plans in jobs.values() for _, plan in forced_plans]
    return compiled_plans + [plan for name in VARIANT_CASES for plan in build_forced_plans(directory, profile, name)[2]]


def get_shader_sources(plans):
    """Return the distinct shader sources of `plans`, without comments."""
    repack_sources = {buffer.repack.source for plan in plans for buffer in plan.buffers if buffer.repack}
    sources = repack_sources | {dispatch.kernel.source for plan in plans for dispatch in plan.dispatches}
    return [re.sub(r"//.*", "", source) for source in sources]


def test_plans_cover_every_variant_and_quant_format(plans):
    assert {dispatch.kernel.variant for plan in plans for dispatch in plan.dispatches} >= {
        "fetch",
        *(
            variant.name
            for variant in VARIANTS
            if variant.name not in SUBGROUP_VARIANTS or plans[0].profile.subgroup > 1
        ),
    }
    assert {buffer.format for plan in plans for buffer in plan.buffers if buffer.repack} == set(QUANT_FORMATS)


BANNED_PATTERNS = {
    "a variable without an initializer keeps its last value in a loop": (r"\bvar \w+(: [^=;]+)?;", "var sum: f32;"),
    "f16 is the only extension": (r"\benable (?!f16;)", "enable subgroups;"),
    "rotary embeddings use precomputed tables": (r"\b(sin|cos)\(", "sin(angle)"),
    "a negative base gives NaN": (r"\bpow\((?!abs\()", "pow(x, 2.0)"),
    "tanh gives NaN past 44": (r"\btanh\((?!clamp\()", "tanh(x)"),
    "a constant infinity does not compile": (r"\b(inf|nan)f\b|bitcast<f32>\(0x[7f]f[89a-f]\w+\)", "(-inff)"),
    "D3D12 rejects a barrier after a return": (
        r"\breturn\b[^;]*;[^\n]*(\n [^\n]*)*workgroup(Barrier|UniformLoad)",
        "  if (x) { return; }\n  workgroupBarrier();",
    ),
    "the layout of a bool in shared memory is left to the driver": (r"array<bool", "var<workgroup> x: array<bool, 4>;"),
    "D3D12 rejects large constant tables": (r"(?<!: )\barray(<[^;(]*>)?\(", "const T = array<u32, 2>(1u, 2u);"),
    "fast math may delete the code that uses a constant infinity": (
        r"fn from_bits[^\n]*\(bits\)",
        "fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }",
    ),
    "fast math folds a comparison of a float with itself": (r"[ (](\w+) [!=]= \1[ );]", "if (x != x) {}"),
    "naga's MSL evaluates a loop body's values again in a continuing block": (r"\bcontinuing\b", "continuing {}"),
    "naga's HLSL gives sign an integer result": (r"\bsign\(", "sign(x)"),
    "naga's HLSL omits the parentheses around pack4xU8": (
        r"[-+*&^<>] pack4xU8\(|\bpack4xU8\([^;]*[^);];",
        "let x = y & pack4xU8(z);",
    ),
    "NVIDIA's compiler unpacks the wrong byte of a shifted argument": (
        r"(unpack4x[IU]8|_dequantize_vec4)\([^()]*>>",
        "Q8_0_dequantize_vec4(block, codes >> 16u, half).x",
    ),
    "NVIDIA's compiler unpacks the wrong byte of a shifted variable": (
        r"let (\w+) = [\w.]+ >> [^}]*unpack4x[IU]8\(\1\)",
        "let scales = raw.scales >> 16u;\nlet scale = unpack4xI8(scales).x;",
    ),
    "naga's HLSL lays out matrices of two rows wrongly": (r"\bmat\dx2\b", "mat4x2<f32>()"),
    "subgroup lane order may differ from local invocation order": (
        r"(?s)^(?=.*local_invocation)(?=.*subgroupShuffle)",
        "@builtin(local_invocation_index)\nsubgroupShuffleXor",
    ),
}


@pytest.mark.parametrize("description", BANNED_PATTERNS)
def test_shaders_avoid_banned_pattern(plans, description):
    pattern, example = BANNED_PATTERNS[description]
    assert re.search(pattern, example)
    for source in get_shader_sources(plans):
        assert not re.search(pattern, source), source


def test_only_tiled_attention_uses_f16(plans):
    """Not every device has f16, and any other sum could overflow it."""
    for plan in plans:
        for kernel in {dispatch.kernel for dispatch in plan.dispatches}:
            if re.search(r"\bf16\b", re.sub(r"//.*", "", kernel.source)):
                assert (kernel.variant, kernel.config["f16"], plan.profile.limits.has_f16) == (
                    "tiled_attention",
                    1,
                    True,
                )


def test_no_expression_is_an_operand_of_two_packed_dot_products(plans):
    """naga's MSL declares a temporary for each operand, named after the expression, so a second is a redefinition."""
    assert list(find_repeated_dot_operands("fn f() { x = dot4I8Packed(a.x, b) + dot4I8Packed(a.x, b); }")) == ["b"]
    microbenchmarks = [microbenchmark.create_case(1, 1) for microbenchmark in MICROBENCHMARKS.values()]
    for source in [*get_shader_sources(plans), *(case.dispatches[0].kernel.source for case in microbenchmarks)]:
        assert not list(find_repeated_dot_operands(source)), source


def test_long_loops_hide_their_trip_count_unless_the_limits_allow_it(plans):
    """FXC simulates every iteration of a loop whose trip count it can derive."""
    for source in get_shader_sources([plan for plan in plans if not plan.profile.limits.allows_constant_loops]):
        assert "const loop_start" not in source
        assert not re.search(r"for \(var (\w+) = \du; \1 < \d{2,}u; \1\+\+", source), source


def test_ballots_are_limited_to_subgroups_of_32_lanes(plans, tmp_path):
    """naga's MSL drops lanes 32 to 63 of a ballot."""
    kernels = {dispatch.kernel for plan in plans for dispatch in plan.dispatches}
    assert {kernel.variant for kernel in kernels if "subgroupBallot" in kernel.source} <= {"radix_sort.scatter"}
    graph = build_graph(tmp_path, "inputs:\n  x: f32[10000000]\ngraph:\n  y: sort(x)\noutputs: [y]")
    variants = [compile_graph(graph, replace(H100, subgroup=size)).dispatches[0].kernel.variant for size in (32, 64)]
    assert variants == ["radix_sort", "sort"]


def test_threads_that_repeat_a_sort_tile_do_not_store(tmp_path):
    """FXC rejects an unconditional store of a value that may differ between threads to a constant address."""
    graph = build_graph(tmp_path, "inputs:\n  x: f32[5]\ngraph:\n  y: sort(x)\noutputs: [y]")
    (dispatch,) = compile_graph(graph, MINIMAL).dispatches
    unconditional_code, _, stores = dispatch.kernel.source.partition("if (tile_index == unclamped_tile_index) {")
    assert "{ store_item(" in stores and "{ store_item(" not in unconditional_code


def test_only_arrays_are_written_at_a_run_time_index(plans):
    """D3D12 rejects a write to a vector component at a run-time index."""
    invalid_source = "var<workgroup> tile: array<vec4<f32>, 4>;\ntile[at[0]][tid] = 1.0; own[tid] += 1.0; own[2] = 1.0;"
    assert list(find_indexed_writes(invalid_source)) == ["array", "vector", "local"]
    for source in get_shader_sources(plans):
        assert set(find_indexed_writes(source)) <= {"array"}, source


def test_array_dimensions_fit_d3d12(plans):
    """FXC rejects a dimension above 65,536. A struct that ends in a runtime-sized array is not translated to HLSL."""

    def get_max_dimension(wgsl_type):
        member_types = list(wgsl_type.member_types.values())
        if wgsl_type.kind == "struct" and member_types[-1].kind == "array" and not member_types[-1].element_count:
            member_types = [member_type.member_types.get("[]", member_type) for member_type in member_types]
        return max([wgsl_type.element_count, *map(get_max_dimension, member_types)])

    def fits_d3d12(source):
        return all(get_max_dimension(wgsl_type) <= 65_536 for wgsl_type in parse_variables(source).values())

    assert not fits_d3d12("struct P { codes: array<u32, 65537>, d: array<u32, 1> }\nvar<storage, read> w: P;")
    for source in get_shader_sources(plans):
        assert fits_d3d12(source), source


def test_plans_respect_device_limits(plans):
    """Check the shaders' declarations, since llvmpipe does not enforce every limit."""
    for plan in plans:
        limits = plan.profile.limits
        assert max(buffer.bytes for buffer in plan.buffers) <= limits.binding_bytes < 2**31
        for kernel in {dispatch.kernel for dispatch in plan.dispatches}:
            assert kernel.source.count("@binding") == len(kernel.writable) <= limits.bindings
            assert max(kernel.grid) <= 65_535
            assert kernel.stats.iteration_count < 65_535
            assert parse_workgroup_size(kernel.source) <= limits.threads
            shared_variables = parse_variables(kernel.source, "workgroup").values()
            assert len(shared_variables) <= 31  # Metal passes each as an argument
            assert sum(round_up(variable.size, 16) for variable in shared_variables) <= limits.shared_bytes
            assert "subgroup" not in kernel.source or plan.profile.subgroup > 1


def test_no_dispatch_binds_a_buffer_both_to_read_and_to_write(plans):
    for plan in plans:
        for dispatch_index, buffer_indices in plan.schedule.bound_dispatches:
            written_buffers = [
                buffer_index
                for buffer_index, is_writable in zip(
                    buffer_indices, plan.dispatches[dispatch_index].kernel.writable, strict=True
                )
                if is_writable
            ]
            assert all(buffer_indices.count(buffer_index) == 1 for buffer_index in written_buffers)


def test_spec_names_become_valid_ascii_identifiers(tmp_path):
    text = "inputs:\n  loop: f32[4]\n  größe: f32[4]\ngraph:\n  _: loop + größe\n  fn: _ * 2\noutputs: [_, fn]"
    (dispatch,) = compile_graph(build_graph(tmp_path, text), H100).dispatches
    assert dispatch.kernel.source.isascii()
    assert all(
        re.fullmatch(r"[a-z][a-z0-9_]*_\d+_(in|out)", name)
        for name in re.findall(r"> (\w+): array", dispatch.kernel.source)
    )

"""A device's verification, and the fallbacks after driver faults that are injected below the executor."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import gpuplan
from cost_models.store import parse_profile, serialize_profile
from executors.verification import device_verification
from executors.verification.device_cases import list_basic_cases
from executors.verification.subgroups import measure_subgroup_size
from executors.webgpu.device import Gpu
from gpuplan.diagnostics.selftest import run_selftest
from gpuplan.runtime.devices import MAX_COMPILE_FAILURES, Device, load_profile
from planner.compiler import CompileOptions, compile_graph
from planner.kernels.registry import VARIANTS
from specs.support.errors import DeviceError, UserError
from tests.support import device_faults
from tests.support.device_faults import patch_shaders, reject_shaders
from tests.support.graphs import build_graph


@pytest.fixture
def new_device(device, tmp_path, monkeypatch):
    """Return an uncalibrated device with a private `Gpu` and cache. Its calibration reuses the costs of `device`."""
    monkeypatch.setenv("GPUPLAN_CACHE", str(tmp_path))
    monkeypatch.setattr("gpuplan.runtime.devices.get_shared_gpu", Gpu)
    monkeypatch.setattr(
        "gpuplan.runtime.devices.measure_costs", lambda profile, *_: replace(profile, costs=device.profile.costs)
    )
    return Device(device.gpu.adapter)


def select_verification_cases(monkeypatch, *names):
    cases = [case for case in list_basic_cases() if case.name in names]
    monkeypatch.setattr(device_verification, "list_basic_cases", lambda: cases)


@pytest.mark.slow
def test_basic_cases_cover_the_largest_workgroup_of_every_variant(get_model_file):
    profile, largest_sizes = load_profile("h100"), {}
    for jobs in device_verification.plan_device_cases(list_basic_cases(), profile, is_thorough=False).values():
        for candidate, _ in jobs:
            name = candidate.variant.name
            largest_sizes[name] = max(largest_sizes.get(name, 0), candidate.features["threads"])
    assert set(largest_sizes) == {variant.name for variant in VARIANTS}
    model = gpuplan.load(get_model_file("llama-3.1-8b", "q4_k_m", sparse=True))
    for workload in (model.create_workload(depth=8192), model.create_workload(512)):
        for dispatch in compile_graph(workload.graph, profile, CompileOptions(kv_length=workload.kv_length)).dispatches:
            assert dispatch.kernel.stats.workgroup_size <= largest_sizes[dispatch.kernel.variant.partition(".")[0]]


@pytest.mark.slow
def test_model_is_correct_on_a_faulty_device_and_reports_exclusions(new_device, get_model_file, monkeypatch, capsys):
    gpu = new_device.gpu
    select_verification_cases(monkeypatch, "reduction", "many_rows F16")
    expected_subjects = {"panel"}
    expected_subjects |= {"subgroups"} if gpu.has_subgroups else set()
    expected_subjects |= {"threads>=512"} if gpu.limits.threads > 256 else set()
    expected_subjects |= {"timestamps"} if gpu.has_timestamps else set()
    for fault in (device_faults.skip_large_workgroups, device_faults.corrupt_shuffles, reject_shaders("x_panel")):
        patch_shaders(monkeypatch, gpu, fault)
    device_faults.patch_timestamps(monkeypatch, np.zeros_like)
    path, token_ids = get_model_file("tiny", "f16"), list(range(3, 19))
    model = gpuplan.load(path, device=new_device, precision="exact", context=64, hints=["use(panel)"])
    expected_logits = gpuplan.load(path, device="numpy", precision="exact", context=64).logits(token_ids)
    np.testing.assert_allclose(model.logits(token_ids), expected_logits, atol=1e-4)
    assert {exclusion.subject for exclusion in new_device.profile.exclusions} == expected_subjects
    messages, report = capsys.readouterr().err, " ".join(str(model.explain(16, why=True)).split())
    assert all(f": {subject} (" in messages and f"{subject} (" in report for subject in expected_subjects)
    assert Device(gpu.adapter).profile == new_device.profile


@pytest.mark.slow
def test_wrong_int8_dot_products_exclude_only_int8(new_device, monkeypatch):
    select_verification_cases(monkeypatch, "one_row Q4_K")
    patch_shaders(monkeypatch, new_device.gpu, lambda source: source.replace("dot4I8Packed(a.w", "dot4I8Packed(a.z"))
    assert [exclusion.subject for exclusion in new_device.profile.exclusions] == ["int8"]
    assert parse_profile(serialize_profile(new_device.profile)) == new_device.profile


@pytest.mark.parametrize(
    ("fault", "expected_reason"),
    [
        (reject_shaders("subgroup"), "a test shader failed to compile: error X3059: injected"),
        (lambda source: source.replace("Xor(tid, step)", "Xor(tid, 0u)"), "a test shader shuffled wrong values"),
    ],
)
def test_subgroups_are_excluded_if_their_test_fails(device, monkeypatch, fault, expected_reason):
    if not device.gpu.has_subgroups:
        pytest.skip("the device has no subgroups")
    patch_shaders(monkeypatch, device.gpu, fault)
    profile = measure_subgroup_size(device.gpu, device.profile)
    assert (profile.subgroup, profile.exclusions[-1].reason) == (1, expected_reason)


def test_device_without_a_working_kernel_is_rejected(new_device, monkeypatch):
    select_verification_cases(monkeypatch, "reduction")
    patch_shaders(monkeypatch, new_device.gpu, reject_shaders(""))
    with pytest.raises(DeviceError, match=r"no kernel works on .* failed to compile"):
        new_device.calibrate()


@pytest.mark.slow
def test_later_compile_failure_is_excluded_from_its_fusion_range_only(new_device, tmp_path, monkeypatch):
    select_verification_cases(monkeypatch)
    (tmp_path / "spec.yaml").write_text("spec: 1\ninputs:\n  x: f32[N, 64]\ngraph:\n  y: x @ x.T\noutputs: [y]\n")
    model = gpuplan.load(tmp_path / "spec.yaml", device=new_device, hints=["use(tiled)"])
    patch_shaders(monkeypatch, new_device.gpu, reject_shaders(r"\bw_tile"))
    x = np.random.default_rng(0).standard_normal((16, 64), np.float32)
    np.testing.assert_allclose(model(x=x)["y"], x @ x.T, atol=1e-4)
    exclusions = Device(new_device.gpu.adapter).profile.exclusions
    assert exclusions and all(exclusion.variant == "tiled" and exclusion.fingerprint for exclusion in exclusions)
    assert max(new_device._compile_failure_counts.values()) <= MAX_COMPILE_FAILURES
    assert "tiled: excluded on this device: it failed" in str(model.explain(dims={"N": 16}, why=True))
    assert model.explain(dims={"N": 999}).rows[0].kernel.variant == "tiled"


@pytest.mark.slow
def test_quantized_format_is_verified_at_its_first_use(new_device, tmp_path, monkeypatch):
    select_verification_cases(monkeypatch)

    def compile_gather(format_name):
        spec_body = "inputs:\n  i: i32[1]\ngraph:\n  y: w[i]\noutputs: [y]"
        return new_device.compile_plan(
            partial(compile_graph, build_graph(tmp_path, spec_body, {"w": ((4, 256), format_name)}))
        )

    compile_gather("Q8_0")
    patch_shaders(monkeypatch, new_device.gpu, lambda source: source.replace("byte_index % 4u * 8u", "0u"))
    with pytest.raises(UserError, match="excluded on this device: matvec differed from NumPy"):
        compile_gather("Q4_0")
    stored_profile = Device(new_device.gpu.adapter).profile
    assert stored_profile.verified_formats == {"Q8_0", "Q4_0"}
    assert [exclusion.subject for exclusion in stored_profile.exclusions] == ["Q4_0"]


@pytest.mark.slow
def test_selftest_reports_a_failed_kernel(new_device, monkeypatch):
    select_verification_cases(monkeypatch, "elementwise")
    monkeypatch.setattr(device_verification, "list_extended_cases", list)
    report = run_selftest(new_device)
    assert {check.variant for check in report.checks} >= {"rows", "vectors"}
    assert str(report).splitlines()[-1].startswith(f"PASSED: {len(report.checks)} of {len(report.checks)} kernels")
    patch_shaders(monkeypatch, new_device.gpu, reject_shaders(r"_out: array<vec4"))
    report = run_selftest(new_device)
    assert not report.has_passed
    assert "Failed      elementwise: vectors threads=256 quads=1 failed to compile" in str(report)

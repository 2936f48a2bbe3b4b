import json
import multiprocessing
import random
from dataclasses import replace

import numpy as np
import pytest

from cost_models import store
from cost_models.estimator import estimate_cost
from cost_models.kernel_stats import InstructionCounts, KernelStats
from cost_models.profile import CostParameters, DeviceLimits, Profile
from cost_models.regression import TimingSample, compute_log_errors, fit_costs

PROFILE = Profile("a GPU", "a driver", DeviceLimits(), 32, CostParameters())


def create_stats(workgroup_count=64, memory_bytes=0, **instruction_counts):
    return KernelStats(workgroup_count, 256, memory_bytes, InstructionCounts(**instruction_counts), 32, 0, 1)


def test_estimate_reports_bottleneck():
    kernel_stats = (create_stats(), create_stats(memory_bytes=1e9), create_stats(float_ops=1e9))
    assert [estimate_cost(stats, CostParameters()).bottleneck for stats in kernel_stats] == [
        "launch",
        "memory",
        "arithmetic",
    ]


def test_workgroup_beyond_unit_count_adds_second_wave():
    one_wave_us, two_wave_us = (
        estimate_cost(
            create_stats(workgroup_count, float_ops=1e9), CostParameters(units=16, stalling=1e-9, own_service=1e-9)
        ).total_us
        for workgroup_count in (16, 17)
    )
    assert two_wave_us == pytest.approx(2 * one_wave_us, rel=0.01)


def test_last_wave_penalty_shrinks_with_wave_count():
    one_wave_us, many_waves_us = (
        estimate_cost(create_stats(workgroup_count, memory_bytes=1e11), CostParameters()).total_us
        for workgroup_count in (128, 128 * 32)
    )
    assert 1.03 < one_wave_us / many_waves_us < 1.1


def test_fit_recovers_parameters_despite_outlier():
    rng, true_costs = random.Random(0), CostParameters(launch=2, floats=3e-6, dots=9e-5, trips=1.5)

    def sample_random_count():
        return 10 ** rng.uniform(2, 7)

    kernel_stats = [
        create_stats(
            rng.randrange(1, 500),
            sample_random_count(),
            float_ops=sample_random_count(),
            dot_ops=sample_random_count(),
            memory_round_trips=sample_random_count() / 1e5,
        )
        for _ in range(60)
    ]
    samples = [TimingSample([stats], estimate_cost(stats, true_costs).total_us) for stats in kernel_stats]
    fitted_costs = fit_costs(
        [TimingSample(samples[0].kernel_stats, samples[0].measured_us * 5), *samples[1:]],
        CostParameters(),
        ["units"],
        regularization=0.001,
    )
    assert np.quantile(np.abs(compute_log_errors(samples, fitted_costs)), 0.9) < 0.01


@pytest.fixture
def profile_store(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUPLAN_CACHE", str(tmp_path))
    (new_store := store.ProfileStore("a GPU", "driver 1")).save_profile(PROFILE)
    return new_store


def test_new_driver_has_no_cached_profile(profile_store):
    assert (profile_store.load_profile(), store.ProfileStore("a GPU", "driver 2").load_profile()) == (PROFILE, None)


def test_ignores_truncated_and_corrupt_cache_files(profile_store):
    profile_store.add_timings({"valid": [1.0]})
    (profile_store.directory / "timings-0-0.json").write_text('{"half": [1')
    (profile_store.directory / ".profile.json.unfinished").write_text("{")
    assert profile_store.load_profile() == replace(PROFILE, timings={"valid": [1.0]})
    (profile_store.directory / "profile.json").write_bytes(b"\xff\x00")
    assert profile_store.load_profile() is None


def write_timings_repeatedly(profile_store, key_prefix):
    for index in range(30):
        profile_store.add_timings({f"{key_prefix}{index}": [1.0]})
        profile_store.save_profile(PROFILE)
        assert profile_store.load_profile()


def test_concurrent_processes_preserve_all_timings(profile_store):
    processes = [
        multiprocessing.get_context("fork").Process(target=write_timings_repeatedly, args=(profile_store, name))
        for name in "ab"
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert ([process.exitcode for process in processes], len(profile_store.load_profile().timings)) == ([0, 0], 60)


def test_parses_profile_with_byte_order_mark():
    assert store.parse_profile(b"\xef\xbb\xbf" + store.serialize_profile(PROFILE).encode()) == PROFILE


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"profile": 9}, "upgrade"),
        ({"subgroup": 3}, "power of two"),
        ({"costs": {}}, "missing field 'units'"),
        ({"limits": 4}, "malformed profile JSON"),
    ],
)
def test_rejects_invalid_profile(overrides, expected_message):
    with pytest.raises(store.InvalidProfileError, match=expected_message):
        store.parse_profile(json.dumps(json.loads(store.serialize_profile(PROFILE)) | overrides))

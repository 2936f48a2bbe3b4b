"""Calibration on simulated devices whose timings come from the cost model."""

import itertools
import math

import numpy as np
import pytest

from cost_models.estimator import estimate_cost
from cost_models.profile import DIMENSIONLESS_FIELDS
from gpuplan.runtime.devices import load_profile
from planner.autotune import calibration


def fit_simulated_costs(monkeypatch, bundled_profile, true_costs):
    """Return the costs that calibration fits to timings simulated from `true_costs`."""

    def simulate_timings(cases, _duration_seconds):
        return [
            sum(estimate_cost(dispatch.kernel.stats, true_costs).total_us for dispatch in case.dispatches)
            for case in cases
        ]

    monkeypatch.setattr(calibration, "MAX_CALIBRATION_CASES", 20)
    monkeypatch.setattr(calibration, "_count_compute_units", lambda *_: true_costs.units)
    return calibration.measure_costs(bundled_profile, simulate_timings, math.inf).costs


@pytest.mark.parametrize("factor", [0.3, 1.6])
def test_calibration_preserves_cost_ratios_of_scaled_bundled_profile(monkeypatch, factor):
    bundled_profile = load_profile("llvmpipe")
    true_costs = bundled_profile.costs.scale_times(factor)
    fitted_costs = fit_simulated_costs(monkeypatch, bundled_profile, true_costs)
    field_names = [*DIMENSIONLESS_FIELDS, "floats", "loads", "barriers"]
    assert np.allclose(
        [getattr(fitted_costs, name) for name in field_names],
        [getattr(true_costs, name) for name in field_names],
        rtol=0.02,
    )


def test_real_kernels_are_timed_even_if_microbenchmarks_exceed_the_deadline(monkeypatch):
    timed_variants = []

    def record_variants(cases, _duration_seconds):
        timed_variants.extend(case.dispatches[0].kernel.variant for case in cases)
        monkeypatch.setattr(calibration, "perf_counter", itertools.count(2).__next__)
        return [
            sum(estimate_cost(dispatch.kernel.stats, profile.costs).total_us for dispatch in case.dispatches)
            for case in cases
        ]

    profile = load_profile("llvmpipe")
    monkeypatch.setattr(calibration, "perf_counter", lambda: 0)
    monkeypatch.setattr(calibration, "_count_compute_units", lambda *_: 2)
    calibration.measure_costs(profile, record_variants, deadline=1)
    assert sum(variant != "microbenchmark" for variant in timed_variants) >= calibration.MIN_CALIBRATION_CASES


def test_higher_bandwidth_does_not_change_fitted_arithmetic_costs(monkeypatch):
    bundled_profile = load_profile("h100")
    true_costs = bundled_profile.costs._replace(byte=bundled_profile.costs.byte / 1.4)
    fitted_costs = fit_simulated_costs(monkeypatch, bundled_profile, true_costs)
    assert fitted_costs.byte / bundled_profile.costs.byte < 0.85
    assert np.allclose([fitted_costs.dots, fitted_costs.floats], [true_costs.dots, true_costs.floats], rtol=0.03)

"""Fits the cost model's parameters to measured timings."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from cost_models.estimator import estimate_cost
from cost_models.kernel_stats import KernelStats
from cost_models.profile import CostParameters

FINITE_DIFFERENCE_STEP = 1e-3  # in log space, for the Jacobian
OUTLIER_THRESHOLD = 0.1  # larger relative errors count linearly, so that one outlier cannot distort the fit

SHARED_ERROR_WEIGHT = 0.35  # weight of a group's mean error, which does not affect the ranking within the group


class TimingSample(NamedTuple):
    kernel_stats: Sequence[KernelStats]
    measured_us: float
    group_key: object = None  # equal for kernels that are alternatives for the same computation


def compute_log_errors(samples: Sequence[TimingSample], costs: CostParameters) -> np.ndarray[Any, np.dtype[np.float64]]:
    """Return log(estimated time / measured time) for each sample."""
    return np.log(
        [
            sum(estimate_cost(stats, costs).total_us for stats in dispatch_stats) / measured_us
            for dispatch_stats, measured_us, _ in samples
        ]
    )


def fit_costs(
    samples: Sequence[TimingSample],
    initial_costs: CostParameters,
    fixed_fields: Collection[str],
    regularization: float,
    max_iterations: int = 20,
) -> CostParameters:
    """Fit the parameters not in `fixed_fields` to `samples`, starting from `initial_costs`.

    Uses damped Gauss-Newton in log space, which keeps every parameter positive and weights all timings equally.
    `regularization` keeps a parameter near its initial value if the samples barely constrain it.
    """
    free_fields = [name for name in CostParameters._fields if name not in fixed_fields]
    initial_point = np.log([getattr(initial_costs, name) for name in free_fields])
    group_index_by_key: dict[object, int] = {}
    group_indices = np.array(
        [
            group_index_by_key.setdefault(sample.group_key or index, len(group_index_by_key))
            for index, sample in enumerate(samples)
        ]
    )
    group_sizes = np.bincount(group_indices)

    def create_costs(point: Any) -> CostParameters:
        return initial_costs._replace(**dict(zip(free_fields, np.exp(point).tolist(), strict=True)))

    def compute_residuals(point: Any) -> Any:
        errors = compute_log_errors(samples, create_costs(point))
        errors -= (1 - SHARED_ERROR_WEIGHT) * (np.bincount(group_indices, errors) / group_sizes * (group_sizes > 1))[
            group_indices
        ]
        return np.concatenate(
            [errors / (1 + (errors / OUTLIER_THRESHOLD) ** 2) ** 0.25, regularization * (point - initial_point)]
        )

    point, damping = initial_point, 0.1
    residuals = compute_residuals(point)
    for _ in range(max_iterations):
        jacobian = np.stack(
            [
                (compute_residuals(point + FINITE_DIFFERENCE_STEP * direction) - residuals) / FINITE_DIFFERENCE_STEP
                for direction in np.eye(len(free_fields))
            ],
            axis=1,
        )
        while damping < 1e4:
            step = np.linalg.solve(jacobian.T @ jacobian + damping * np.eye(len(free_fields)), -jacobian.T @ residuals)
            new_residuals = compute_residuals(point + np.clip(step, -2, 2))
            if new_residuals @ new_residuals < residuals @ residuals:
                break
            damping *= 4
        else:
            break
        improvement = 1 - (new_residuals @ new_residuals) / (residuals @ residuals)
        point, residuals, damping = point + np.clip(step, -2, 2), new_residuals, damping / 4
        if improvement < 0.02 / max_iterations**1.5:
            break
    return create_costs(point)

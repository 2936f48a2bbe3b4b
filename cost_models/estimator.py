"""Estimates the execution time of a dispatch from its `KernelStats`.

A compute unit executes a workgroup on three parallel pipelines: arithmetic, load/store and cache fetch. Its occupancy
is limited by registers and shared memory. A dispatch is bound by the units' throughput, by the latency of each wave of
workgroups, or by memory bandwidth. These overlap imperfectly, so they are combined by smooth maxima (p-norms) with
fitted exponents: on a CPU the terms nearly add up.
"""

import math
from typing import Literal, NamedTuple

from cost_models.kernel_stats import KernelStats
from cost_models.profile import CostParameters
from specs.support.integers import round_up

# Typical resource limits of a GPU compute unit. wgpu reports none of them, and they matter little in a CPU's fit.
REGISTERS_AT_FULL_OCCUPANCY = 32  # per thread; using more reduces occupancy
SHARED_BYTES_PER_UNIT = 48 << 10  # for all resident workgroups; measured through Vulkan on an H200, whose SM has more
MAX_REGISTERS_PER_THREAD = 255
REGISTER_ALLOCATION_THREADS = 128  # registers are allocated in groups of this many threads
MIN_ALLOCATED_THREADS = 64  # a smaller workgroup occupies the resources of this many threads
# Relative slowdown of the last wave's memory traffic, since fewer workgroups remain to issue requests.
LAST_WAVE_PENALTY = 0.06
# Within a plan, a kernel starts with a cold instruction cache. The launch time covers the first instructions, and the
# rest are fetched in batches, each with a memory round trip.
INSTRUCTIONS_FETCHED_AT_LAUNCH = 600
INSTRUCTIONS_PER_FETCH = 30
MAX_SMOOTH_MAX_EXPONENT = 8.0  # above this, a smooth maximum is effectively a hard maximum

Bottleneck = Literal["memory", "arithmetic", "launch"]


class CostEstimate(NamedTuple):
    total_us: float
    memory_us: float  # at the device's full bandwidth
    arithmetic_us: float
    launch_us: float  # includes the latency that no other work hides

    @property
    def bottleneck(self) -> Bottleneck:
        times_us: dict[Bottleneck, float] = {
            "memory": self.memory_us,
            "arithmetic": self.arithmetic_us,
            "launch": self.launch_us,
        }
        return max(times_us, key=times_us.__getitem__)


def compute_register_budget(workgroup_size: int, costs: CostParameters) -> float:
    """Return the number of registers available to each thread of a workgroup of `workgroup_size` threads."""
    return min(MAX_REGISTERS_PER_THREAD, costs.resident_threads * REGISTERS_AT_FULL_OCCUPANCY / workgroup_size)


def _compute_resident_workgroups(stats: KernelStats, costs: CostParameters) -> float:
    """Return the number of workgroups that one compute unit can keep resident (its occupancy)."""
    register_count = max(REGISTERS_AT_FULL_OCCUPANCY, round_up(min(stats.register_count, MAX_REGISTERS_PER_THREAD), 8))
    max_thread_count = (
        costs.resident_threads
        * REGISTERS_AT_FULL_OCCUPANCY
        // (register_count * REGISTER_ALLOCATION_THREADS)
        * REGISTER_ALLOCATION_THREADS
    )
    workgroup_limits = (
        max_thread_count // max(32, stats.workgroup_size),
        costs.resident_threads // MIN_ALLOCATED_THREADS,
        SHARED_BYTES_PER_UNIT // max(1, stats.shared_bytes),
    )
    return max(1.0, min(workgroup_limits))


def estimate_cost(stats: KernelStats, costs: CostParameters) -> CostEstimate:
    """Return the estimated time of one dispatch with `stats` on a device with `costs`."""
    counts, workgroup_size = stats.instruction_counts, stats.workgroup_size
    spill_factor = 1 + costs.spill * max(0.0, 1 - compute_register_budget(workgroup_size, costs) / stats.register_count)
    arithmetic_us = costs.workgroup + spill_factor * (
        workgroup_size * (costs.thread + counts.barriers * costs.thread_barrier)
        + counts.float_ops * costs.floats
        + counts.integer_ops * costs.integers
        + counts.dot_ops * costs.dots
    )
    load_store_us = spill_factor * (
        counts.global_accesses * costs.loads
        + counts.global_words * costs.loaded_words
        + counts.shared_accesses * costs.shared
        + counts.shared_words * costs.shared_words
        + counts.shuffles * costs.shuffles
    )
    workgroups_per_unit = math.ceil(stats.workgroup_count / costs.units)
    resident_count = min(workgroups_per_unit, _compute_resident_workgroups(stats, costs))
    wave_count, active_thread_count = (
        math.ceil(workgroups_per_unit / resident_count),
        resident_count * max(32, workgroup_size),
    )
    # The pipelines overlap only to the extent that other threads are ready to run.
    exponent = min(
        1 + costs.unit_overlap * (active_thread_count / costs.resident_threads) ** 2, MAX_SMOOTH_MAX_EXPONENT
    )
    workgroup_us = (
        arithmetic_us**exponent + load_store_us**exponent + (counts.fetched_bytes * costs.fetched_bytes) ** exponent
    ) ** (1 / exponent)
    workgroup_us *= 1 + costs.stalling * REGISTER_ALLOCATION_THREADS / active_thread_count

    exponent = min(1 + costs.unit_overlap, MAX_SMOOTH_MAX_EXPONENT)
    serial_us = counts.serial_instructions * costs.serial
    latency_us = (
        counts.memory_round_trips * costs.trips
        + counts.barriers * (costs.barriers + workgroup_size * costs.gathering)
        + serial_us
    )
    compute_us = (
        (workgroups_per_unit * workgroup_us) ** exponent
        + (wave_count * (latency_us + costs.own_service * workgroup_us)) ** exponent
    ) ** (1 / exponent)

    last_wave_fraction = min(1.0, resident_count * costs.units / stats.workgroup_count)
    memory_us = (stats.memory_bytes * costs.byte + stats.contiguous_range_count * costs.stretch) * (
        1 + LAST_WAVE_PENALTY * last_wave_fraction
    )
    exponent = min(1 + costs.memory_overlap, MAX_SMOOTH_MAX_EXPONENT)
    # After its last load, a thread still executes one iteration's instructions, which overlap with no memory access.
    fixed_us = costs.launch + costs.tail * serial_us / max(1.0, counts.memory_round_trips)
    cold_instruction_count = max(0.0, stats.unrolled_instruction_count - INSTRUCTIONS_FETCHED_AT_LAUNCH)
    fixed_us += cold_instruction_count / INSTRUCTIONS_PER_FETCH * costs.trips
    total_us = fixed_us + (memory_us**exponent + compute_us**exponent) ** (1 / exponent)
    return CostEstimate(
        total_us,
        stats.memory_bytes / costs.bandwidth,
        workgroups_per_unit * workgroup_us,
        fixed_us + wave_count * latency_us,
    )

"""The kernel that copies an offloaded weight from host memory to a staging buffer."""

from cost_models.estimator import CostEstimate
from cost_models.kernel_stats import InstructionCounts, KernelStats
from cost_models.profile import Profile
from planner.codegen.templating import compute_dispatch_grid, indent_wgsl, render_template
from planner.plan.physical_plan import Kernel
from specs.support.integers import ceil_div

FETCH_THREADS = 256
FETCH_VECTORS_PER_THREAD = 4  # each vector is 16 bytes


def create_fetch_kernel(byte_count: int, profile: Profile) -> Kernel:
    workgroup_count = ceil_div(byte_count, 16 * FETCH_THREADS * FETCH_VECTORS_PER_THREAD)
    transfer_us, launch_us = byte_count / profile.link.bandwidth, profile.costs.launch
    return Kernel(
        "fetch",
        {},
        indent_wgsl(
            render_template(
                "kernels/runtime/weight_fetch", threads=FETCH_THREADS, vectors_per_thread=FETCH_VECTORS_PER_THREAD
            )
        ),
        compute_dispatch_grid(workgroup_count),
        (False, True),
        KernelStats(workgroup_count, FETCH_THREADS, byte_count, InstructionCounts(), 32, 0, 0),
        CostEstimate(launch_us + transfer_us, transfer_us, 0, launch_us),
    )

"""The CPU affinity of llvmpipe's worker threads."""

import os
import subprocess
import sys

import pytest

from executors.webgpu import cpu_affinity


@pytest.fixture
def worker_groups(device):
    if sys.platform != "linux" or "llvmpipe" not in device.gpu.adapter.name or len(os.sched_getaffinity(0)) < 2:
        pytest.skip("requires llvmpipe on Linux with at least 2 cores")
    return cpu_affinity.find_worker_threads()


def test_workers_have_disjoint_cores(worker_groups):
    assert worker_groups
    for worker_ids in worker_groups:
        assert sorted(core for worker_id in worker_ids for core in os.sched_getaffinity(worker_id)) == sorted(
            os.sched_getaffinity(0)
        )


def test_excess_workers_stay_within_process_affinity(worker_groups):
    core = max(os.sched_getaffinity(0))
    script = f"""
import os
os.sched_setaffinity(0, [{core}])
from executors.webgpu import adapters, cpu_affinity, device
device.Gpu(adapters.find_adapter("llvmpipe"))
print([os.sched_getaffinity(worker_id) for worker_id in cpu_affinity.find_worker_threads()[-1]])
"""
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"LP_NUM_THREADS": "3"})
    assert output.decode().strip() == str([{core}] * 3)

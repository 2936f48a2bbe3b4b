"""Processes requests on Ray, with one actor per GPU by default. Ray schedules, restarts and retries the actors."""

import os
import secrets
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any
from unittest import mock

from executors.webgpu.adapters import list_adapters
from executors.webgpu.vulkan_uuids import read_adapter_uuids
from gpuplan.offline.job import BatchConfig
from gpuplan.offline.requests import RequestLine, ResultRow
from gpuplan.offline.results import RESUME_SUGGESTION
from gpuplan.offline.worker import BatchWorker
from specs.support.errors import DeviceError, UserError
from specs.support.integers import ceil_div

MAX_RETRIES = 3
BATCHES_PER_TASK = 4  # a task holds this many full batches, so that most of its steps are full
MAX_PENDING_TASKS_PER_WORKER = 4  # counted from the oldest task whose rows are not yet written


class RayWorker:
    def __init__(self, config: BatchConfig) -> None:
        self._config = config
        self._worker: BatchWorker | None = None

    def process_requests(self, lines: list[RequestLine]) -> list[ResultRow]:
        if self._worker is None:  # created lazily, so that a load error reaches the caller unwrapped
            import ray

            device = self._config.load_arguments.get("device")
            if device is None:
                device = find_assigned_adapter(ray.get_gpu_ids())
            self._worker = self._config.create_worker(device=device)
        return list(self._worker.process_requests(lines))


def find_assigned_adapter(gpu_ids: Sequence[int | str]) -> int | None:
    """Return the adapter index for a worker's GPU, or None if Ray assigned it none.

    Ray passes ids from CUDA_VISIBLE_DEVICES, which wgpu ignores: an index, or a possibly abbreviated UUID.
    """
    if not gpu_ids:
        return None
    gpu_id, adapters = str(gpu_ids[0]), list_adapters()
    if gpu_id.isdecimal():  # discrete GPUs come first in both orders; OpenGL lists one of them again
        matches = [
            index
            for index, adapter in enumerate(adapters)
            if index == int(gpu_id) and adapter.adapter_type != "CPU" and adapter.backend != "OpenGL"
        ]
    else:
        prefix = gpu_id.lower().removeprefix("gpu-").removeprefix("mig-").replace("-", "")
        matches = [index for index, uuid in read_adapter_uuids(adapters).items() if prefix and uuid.startswith(prefix)]
    if len(matches) != 1:
        raise UserError(
            f"Ray assigned the GPU '{gpu_id}' to a worker, and {len(matches)} adapters on its node match it. "
            "Check that `gpuplan devices` lists the GPU there (a MIG instance may have no Vulkan device), "
            "or pass --device to use the same adapter in every worker."
        )
    return matches[0]


def run_on_ray(
    address: str, worker_count: int | None, config: BatchConfig, lines: Iterable[RequestLine]
) -> Generator[ResultRow, None, None]:
    with _connect_to_ray(address, worker_count) as ray:
        from ray.util import ActorPool

        gpu_count = int(ray.cluster_resources().get("GPU", 0))
        actor_count = worker_count or gpu_count or 1
        gpus_per_actor = 1 / ceil_div(actor_count, gpu_count) if gpu_count else 0
        actor_class = ray.remote(
            num_cpus=0, num_gpus=gpus_per_actor, max_restarts=MAX_RETRIES, max_task_retries=MAX_RETRIES
        )(RayWorker)
        pool = ActorPool([actor_class.options(scheduling_strategy="SPREAD").remote(config) for _ in range(actor_count)])
        remaining_lines, pending_task_count = iter(lines), 0
        try:
            while True:
                while pending_task_count < MAX_PENDING_TASKS_PER_WORKER * actor_count and (
                    task_lines := list(islice(remaining_lines, BATCHES_PER_TASK * config.max_sequence_count))
                ):
                    pool.submit(lambda worker, task: worker.process_requests.remote(task), task_lines)
                    pending_task_count += 1
                if not pending_task_count:
                    return
                pending_task_count -= 1
                yield from pool.get_next()
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.RayError as error:
            cause = str(error).partition("\n")[0]
            raise DeviceError(f"Ray failed: {cause} {RESUME_SUGGESTION}") from None


@contextmanager
def _connect_to_ray(address: str, worker_count: int | None) -> Iterator[Any]:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == "local":  # Ray reads these as it is imported
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on every OS, this restricts Ray to loopback
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}  # other users share loopback
    try:
        import ray
    except ImportError:
        raise UserError("--ray requires Ray: pip install 'gpuplan[ray]'") from None
    logging_options = {"log_to_driver": False, "logging_level": "ERROR"}
    try:
        if address == "local":
            # Even with the dashboard and usage reports off, Ray's API server queries the cloud providers'
            # metadata endpoints. So does its TPU detection.
            with mock.patch("ray._private.node.Node.start_api_server"):
                ray.init(
                    "local",
                    include_dashboard=False,
                    num_cpus=worker_count or 1,
                    resources={"TPU": 0},
                    **logging_options,
                )
        else:
            ray.init(address, **logging_options)
    except (ConnectionError, ValueError) as error:
        raise UserError(f"cannot connect to the Ray cluster at {address}: {str(error).partition(chr(10))[0]}") from None
    try:
        yield ray
    finally:
        ray.shutdown()

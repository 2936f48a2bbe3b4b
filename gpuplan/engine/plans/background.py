"""Plans in worker processes and compiles on threads, while other plans serve requests.

A thread that planned would hold the GIL, which the decode loop must reacquire after every call into wgpu.
"""

import atexit
import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from executors.webgpu.device import Gpu
from gpuplan.engine.plans.keys import AnyPlanKey
from gpuplan.engine.plans.worker import PlanningJob
from gpuplan.engine.sampling.sampler import SamplerConfig

WORKER_SCRIPT = "import sys; sys.path[:] = sys.argv[1:]; from gpuplan.engine.plans.worker import main; main()"
# The number of concurrent jobs, and of shaders that each compiles at a time. Most cores remain for the engine.
MAX_CONCURRENCY = min(4, max(1, (os.cpu_count() or 1) // 4))


class CompiledPlan(NamedTuple):
    pickled_plans: bytes  # one per pipeline stage
    pipelines: list[object]  # referenced so that the device keeps them until the executable exists


class BackgroundCompiler:
    """Runs each job in a new process. No thread or process exists while no job does.

    The newest job starts first, since a running request waits for it. Samplers precede the plans that need them.
    """

    def __init__(self, gpus: Sequence[Gpu]) -> None:
        """`gpus` has the device of each pipeline stage."""
        self.results: deque[tuple[AnyPlanKey, CompiledPlan | None]] = deque()  # None for a job that failed
        self._gpus = gpus
        self._sampler_jobs: deque[PlanningJob] = deque()
        self._model_jobs: deque[PlanningJob] = deque()
        self._lock = threading.Lock()
        self._owner_pid = os.getpid()
        self._workers: dict[threading.Thread, subprocess.Popen[bytes] | None] = {}  # each thread's latest process
        self._is_closed = False

    def submit_job(self, job: PlanningJob) -> None:
        with self._lock:
            (self._sampler_jobs if isinstance(job.key, SamplerConfig) else self._model_jobs).append(job)
            if len(self._workers) < MAX_CONCURRENCY:
                thread = threading.Thread(target=self._run_jobs, name="background compiler", daemon=True)
                self._workers[thread] = None
                thread.start()
                atexit.register(self.close)

    def wait_until_idle(self) -> None:
        for thread in list(self._workers):
            thread.join()

    def close(self) -> None:
        """Drop the jobs and kill the workers. Wait for the current shaders, since the driver must outlive them."""
        if os.getpid() != self._owner_pid:  # a forked child inherits exit handlers, but does not own the workers
            return
        with self._lock:
            self._is_closed = True
            for process in filter(None, self._workers.values()):
                process.kill()
        self.wait_until_idle()

    def _run_jobs(self) -> None:
        while job := self._pop_job():
            result = None
            with suppress(Exception):  # the engine then compiles the plan itself, and reports any error
                result = self._compile_plan(job)
            self.results.append((job.key, result))

    def _pop_job(self) -> PlanningJob | None:
        with self._lock:
            if (jobs := self._sampler_jobs or self._model_jobs) and not self._is_closed:
                return jobs.pop()
            del self._workers[threading.current_thread()]
            if not self._workers:
                atexit.unregister(self.close)
            return None

    def _compile_plan(self, job: PlanningJob) -> CompiledPlan | None:
        pickled_job = pickle.dumps(job)
        with self._lock:
            if self._is_closed:
                return None
            process = self._workers[threading.current_thread()] = subprocess.Popen(
                [sys.executable, "-c", WORKER_SCRIPT, *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C in `chat` stops only the answer
            )
        shaders_by_stage, pickled_plans = pickle.loads(process.communicate(pickled_job)[0])
        pipelines: list[object] = []
        for gpu, shaders in zip(self._gpus[-len(shaders_by_stage) :], shaders_by_stage, strict=True):
            if gpu.adapter.backend != "OpenGL":  # whose one context cannot be shared with the engine's thread
                for start in range(0, len(shaders), MAX_CONCURRENCY):
                    if self._is_closed:
                        return None
                    pipelines += gpu.compile_shaders(shaders[start : start + MAX_CONCURRENCY])
        return CompiledPlan(pickled_plans, pipelines)

"""The planning worker: a process that reads one pickled job from standard input, and writes its plan."""

import pickle
import sys
from collections.abc import Sequence
from typing import NamedTuple

from cost_models.profile import Profile
from gpuplan.engine.plans.keys import AnyPlanKey, build_graph
from gpuplan.runtime.plan_cache import load_or_compile_plan
from planner.compiler import CompileOptions
from planner.partitioning.pipeline_parallel import split_graph
from specs.binding.binder import create_batch_binder


class PlanningJob(NamedTuple):
    key: AnyPlanKey
    pickled_source: bytes  # the spec and the checkpoint, which holds no weight data
    profiles: Sequence[Profile]  # by pipeline stage
    split_points: Sequence[str]
    options: CompileOptions


def main() -> None:
    """Write each stage's shaders, and the plans pickled separately, since unpickling a plan needs `RUNTIME_LOCK`."""
    job: PlanningJob = pickle.load(sys.stdin.buffer)
    stages = split_graph(build_graph(job.key, create_batch_binder(*pickle.loads(job.pickled_source))), job.split_points)
    plans = [
        load_or_compile_plan(stage, profile, job.options)
        for stage, profile in zip(stages, job.profiles[-len(stages) :], strict=True)
    ]
    shaders = [list(dict.fromkeys(dispatch.kernel.pipeline_key for dispatch in plan.dispatches)) for plan in plans]
    pickle.dump((shaders, pickle.dumps(plans)), sys.stdout.buffer)

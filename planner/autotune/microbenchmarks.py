"""Small shaders that each saturate one resource of a device, with their instruction counts."""

from typing import NamedTuple

import numpy as np

from cost_models.estimator import CostEstimate
from cost_models.kernel_stats import InstructionCounts, KernelStats
from planner.autotune.benchmark_case import BenchmarkCase
from planner.codegen.templating import indent_wgsl, render_macro
from planner.plan.physical_plan import Buffer, Dispatch, Kernel

STATEMENTS_PER_ITERATION = 8  # copies of a microbenchmark's statement in each loop iteration


class Microbenchmark(NamedTuple):
    statement: str  # WGSL; {k} is the index of the copy, and {j} that of the next. It is part of the case name.
    statement_counts: InstructionCounts  # per thread and statement
    threads: int = 256
    data_bytes: int = 4096
    measures_latency: bool = False  # if true, it runs as one workgroup

    def create_case(self, workgroup_count: int, iteration_count: int, memory_bytes: float = 0) -> BenchmarkCase:
        """Return a case that runs the loop `iteration_count` times in each of `workgroup_count` workgroups.

        `memory_bytes` is the device memory traffic to record in the kernel's stats.
        """
        statement_count = iteration_count * STATEMENTS_PER_ITERATION
        counts = self.statement_counts
        critical_path_counts = InstructionCounts(
            memory_round_trips=counts.memory_round_trips,
            barriers=counts.barriers,
            serial_instructions=counts.serial_instructions,
        )
        throughput_counts = counts._replace(memory_round_trips=0, barriers=0, serial_instructions=0)
        instruction_counts = (
            InstructionCounts(integer_ops=40 * self.threads, memory_round_trips=1, serial_instructions=40)
            .add_scaled(throughput_counts, statement_count * self.threads)
            .add_scaled(critical_path_counts, statement_count)
        )
        stats = KernelStats(
            workgroup_count,
            self.threads,
            memory_bytes,
            instruction_counts,
            32,
            4096 * ("tile" in self.statement),
            iteration_count,
        )
        source = indent_wgsl(render_macro("autotune/microbenchmarks", "microbenchmark", self.statement, self.threads))
        kernel = Kernel(
            "microbenchmark", {}, source, (workgroup_count, 1), (False, False, True), stats, CostEstimate(0, 0, 0, 0)
        )
        buffers = [Buffer("inputs", 16), Buffer("weights", self.data_bytes), Buffer("scratch", 16)]
        settings = np.array([iteration_count, self.data_bytes // 16 - 1, 0x3F000000, 0xDEADBEEF], np.uint32)
        return BenchmarkCase(
            f"{self.statement},{self.threads},{workgroup_count},{iteration_count},{self.data_bytes}".replace(" ", ""),
            [Dispatch(kernel, (0, 1, 2), (None,) * 3)],
            buffers,
            {0: settings},
        )


_CACHED_INDEX = "(tid + round * 32u + {k}u * 8u) & "
_STREAMING_INDEX = "((id.x * settings[0] + round) * 8u + {k}u) * 256u + tid"


def _emit_vec4_load(vector: str) -> str:
    """Return a statement that uses all components of `vector`, so that the compiler cannot narrow the load."""
    return "{{ let v = " + vector + "; u{k} += v.x ^ v.y ^ v.z ^ v.w; }}"


FMA_MICROBENCHMARK = Microbenchmark(
    "f{k} = f{k} * factor + 1.0;" * 4, InstructionCounts(float_ops=4, serial_instructions=4)
)
BANDWIDTH_MICROBENCHMARK = Microbenchmark(
    _emit_vec4_load(f"data[({_STREAMING_INDEX}) & mask]"),
    InstructionCounts(
        integer_ops=4,
        global_accesses=1,
        global_words=4,
        fetched_bytes=16,
        memory_round_trips=1 / STATEMENTS_PER_ITERATION,
        serial_instructions=5,
    ),
)
MICROBENCHMARKS = {
    "floats": FMA_MICROBENCHMARK,
    "integers": Microbenchmark(
        "u{k} = (u{k} >> 3u) ^ u{j};" * 2, InstructionCounts(integer_ops=4, serial_instructions=4)
    ),
    "dots": Microbenchmark(
        "u{k} = u32(dot4I8Packed(u{k}, u{j}) + dot4I8Packed(u{k}, mask)) + round;",
        InstructionCounts(integer_ops=1, dot_ops=2, serial_instructions=3),
    ),
    "loads": Microbenchmark(
        f"u{{k}} += data[(({_CACHED_INDEX} mask) / 4u)][tid % 4u];",
        InstructionCounts(integer_ops=4, global_accesses=1, global_words=1, serial_instructions=5),
    ),
    "loaded_words": Microbenchmark(
        _emit_vec4_load(f"data[{_CACHED_INDEX} mask]"),
        InstructionCounts(integer_ops=5, global_accesses=1, global_words=4, serial_instructions=6),
    ),
    "fetched_bytes": BANDWIDTH_MICROBENCHMARK._replace(data_bytes=1 << 20),
    "shared": Microbenchmark(
        f"u{{k}} += tile[(({_CACHED_INDEX} mask) / 4u)][tid % 4u];",
        InstructionCounts(integer_ops=4, shared_accesses=1, shared_words=1, serial_instructions=5),
    ),
    "shared_words": Microbenchmark(
        _emit_vec4_load(f"tile[{_CACHED_INDEX} mask]"),
        InstructionCounts(integer_ops=5, shared_accesses=1, shared_words=4, serial_instructions=6),
    ),
    "shuffles": Microbenchmark(
        "f{k} += subgroupShuffleXor(f{k}, 1u);", InstructionCounts(float_ops=1, shuffles=1, serial_instructions=2)
    ),
    "thread_barrier": Microbenchmark("workgroupBarrier();", InstructionCounts(barriers=1)),
    "trips": Microbenchmark(
        "u0 = data[(u0 * 2654435761u + round * 40503u + {k}u * 977u >> 8u) & mask].x + round;",
        InstructionCounts(
            integer_ops=4, global_accesses=1, global_words=1, memory_round_trips=1, serial_instructions=5
        ),
        threads=1,
        data_bytes=4 << 20,
        measures_latency=True,
    ),
    "barriers": Microbenchmark(
        "tile[tid].x = u0; workgroupBarrier(); u0 += tile[tid ^ 32u].y;",
        InstructionCounts(integer_ops=1, shared_accesses=2, shared_words=2, barriers=1, serial_instructions=3),
        threads=64,
        measures_latency=True,
    ),
    "serial": Microbenchmark(
        "f{k} = f{k} * factor + f{j}; u{k} = u{k} * mask + u{j};",
        InstructionCounts(float_ops=1, integer_ops=1, serial_instructions=2),
        threads=32,
        measures_latency=True,
    ),
}

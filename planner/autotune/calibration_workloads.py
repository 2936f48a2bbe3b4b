"""Calibration workloads: a sample of each kernel variant's configs, at sizes scaled to the device."""

import random
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any

from cost_models.profile import Profile
from planner.autotune.benchmark_case import BenchmarkCase
from planner.autotune.tuner import create_benchmark_case, rank_candidates
from planner.compiler import CompileOptions, prepare_search
from planner.search.partitioner import FusionRange, FusionSearch
from specs.binding.binder import bind_batch, bind_spec
from specs.checkpoints.checkpoint import Checkpoint, CheckpointTensor
from specs.ir.batch_metadata import PAGE_SIZE, BatchShape, ScheduledChunk
from specs.parser.spec_parser import read_spec
from specs.support.integers import ceil_div

MAX_COST_RATIO = 2.5  # relative to the best estimate; slower kernels are never selected, so need no accurate cost


def create_synthetic_checkpoint(tensors: Mapping[str, tuple[tuple[int, ...], str]], **metadata: Any) -> Checkpoint:
    """Return a checkpoint with shapes and formats but no data, which suffices for planning and timing."""
    checkpoint_tensors = {
        name: CheckpointTensor(name, shape, weight_format, Path(), 0, 0)
        for name, (shape, weight_format) in tensors.items()
    }
    return Checkpoint("gguf", Path(), "synthetic", metadata, checkpoint_tensors)


def build_calibration_workloads(profile: Profile) -> Iterator[tuple[FusionSearch, dict[str, Any]]]:
    """Yield the search of each workload, with the inputs whose values determine its amount of work."""
    spec = read_spec(Path(__file__).with_name("calibration_model.yaml"))
    scale = int(min(10, max(2, profile.costs.units // 12)))
    width, hidden_size = 256 * scale, 768 * scale - 256
    for token_count, sequence_count, kv_length, weight_format, precise_format in (
        (1, 1, 64, "Q4_K", "Q6_K"),
        (8 * scale * scale // 2, 1, 0, "Q4_K", "Q8_0"),
        (1, 1, 400 * scale, "F16", "Q8_0"),
        (scale + 2, scale + 2, 64, "Q4_0", "F16"),
        (16 * scale, 1, 0, "F16", "F32"),
    ):
        shapes = {
            "query_projection": (width, width),
            "key_projection": (width // 2, width),
            "gate": (hidden_size, width),
            "up": (hidden_size, width),
        }
        tensors = {name: (shape, weight_format) for name, shape in shapes.items()}
        tensors |= {"embeddings": ((10 * width, width), precise_format), "down": ((width, hidden_size), precise_format)}
        checkpoint = create_synthetic_checkpoint({**tensors, "gain": ((width,), "F32")}, width=width)
        page_count = ceil_div(kv_length + token_count, PAGE_SIZE)
        batch = BatchShape(token_count, sequence_count, page_count * PAGE_SIZE, page_count * sequence_count)
        chunks = [
            ScheduledChunk(
                kv_length, token_count // sequence_count, range(index * page_count, (index + 1) * page_count)
            )
            for index in range(sequence_count)
        ]
        yield (
            prepare_search(bind_batch(spec, checkpoint, batch), profile, CompileOptions(kv_length=kv_length))[0],
            {"batch": batch.pack_metadata(chunks)},
        )
    sizes = {"rows": 40 * scale * scale, "width": 1200}
    yield (
        prepare_search(
            bind_spec(read_spec(Path(__file__).with_name("calibration_rows.yaml")), None, sizes),
            profile,
            CompileOptions(),
        )[0],
        {},
    )


def find_competitive_candidates(search: FusionSearch, fusion_range: FusionRange) -> list[FusionRange]:
    """Return `fusion_range` with each candidate whose cost is below `MAX_COST_RATIO` times the lowest."""
    candidates = rank_candidates(search, fusion_range)
    return [
        alternative
        for alternative in candidates
        if alternative.candidate.cost < MAX_COST_RATIO * candidates[0].candidate.cost
    ]


def generate_calibration_cases(profile: Profile) -> Iterator[BenchmarkCase]:
    """Yield candidates round-robin over all fusion ranges, so that any prefix is a representative sample."""
    rng = random.Random(0)
    case_lists = []
    for search, inputs in build_calibration_workloads(profile):
        for fusion_range in search.find_best_partition():
            candidates = find_competitive_candidates(search, fusion_range)
            # Half of the samples come from the 10% of candidates with the lowest estimates.
            shuffled_ranks = sorted(
                range(len(candidates)), key=lambda rank: rng.random() * (1 if rank * 10 < len(candidates) else 9)
            )
            case_lists.append([(search, candidates[rank], inputs) for rank in shuffled_ranks])
    rng.shuffle(case_lists)
    for round_cases in zip_longest(*case_lists):
        for search, fusion_range, inputs in filter(None, round_cases):
            yield create_benchmark_case(search, fusion_range, profile, inputs)

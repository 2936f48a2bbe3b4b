"""Forces a sample of each variant's tile configs through hints."""

import os

import numpy as np

from planner.compiler import prepare_search
from planner.search.candidates import enumerate_candidates
from tests.support.graphs import assert_close, make_compile_options, run_plan, run_reference

# Shader compilation dominates on a software device. Raise this to test more tile configs.
EXTRA_TILE_COUNT = int(os.environ.get("GPUPLAN_TEST_TILES", "0"))


def generate_variant_hints(device, graph, value_name, *hints, seed=0, **options):
    """Return one `use` hint, with random tiles, for each category of kernel that can compute `value_name`.

    A category is a variant together with its use of int8, f16, subgroups and splits.
    """
    search, _ = prepare_search(
        graph, device.profile, make_compile_options(*hints, f"avoid({value_name}, threads=0)", **options)
    )
    start, end, _ = next(
        fusion_range
        for fusion_range in search.find_best_partition()
        if any(hint.kind == "avoid" for hint in search.schedule.get_kernel_hints(*fusion_range[:2]))
    )
    hints_by_category = {}
    for candidate in enumerate_candidates(search.build_query(start, end))[0]:
        tile_settings = candidate.settings
        category = (
            candidate.variant.name,
            tile_settings.get("int8"),
            tile_settings.get("f16"),
            tile_settings.get("subgroup", 1) > 1,
            tile_settings.get("splits", 1) > 1,
        )
        arguments = ", ".join(f"{key}={value}" for key, value in tile_settings.items())
        hints_by_category.setdefault(category, []).append(f"use({value_name}, {candidate.variant.name}, {arguments})")
    rng = np.random.default_rng(seed)
    return [
        str(hint)
        for category_hints in hints_by_category.values()
        for hint in rng.permutation(category_hints)[: 1 + EXTRA_TILE_COUNT]
    ]


def check_every_kernel_category(device, graph, inputs, value_name, *hints, seed=0, tolerance=2e-5, **options):
    """Compare each category of kernel for `value_name` with the reference. Return the hints that forced them."""
    expected = run_reference(graph, inputs)
    forced_hints = generate_variant_hints(device, graph, value_name, *hints, seed=seed, **options)
    for hint in forced_hints:
        assert_close(run_plan(device, graph, inputs, *hints, hint, **options), expected, tolerance, hint)
    return forced_hints

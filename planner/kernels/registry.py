"""The kernel variants. To add one, create a module in a subpackage and list it in `VARIANTS`."""

from planner.kernels.attention import flash_attention, key_selection, linear_recurrence, tiled_attention
from planner.kernels.general import fft, radix_sort, rows, sample, scan, scatter, segments, sort, transpose, vectors
from planner.kernels.matmul import grouped, matvec, panel, tiled
from planner.kernels.variant import KernelVariant

VARIANTS: tuple[KernelVariant, ...] = tuple(
    module.VARIANT
    for module in (
        rows,
        vectors,
        transpose,
        matvec,
        panel,
        tiled,
        grouped,
        flash_attention,
        tiled_attention,
        key_selection,
        linear_recurrence,
        sample,
        scan,
        scatter,
        segments,
        sort,
        radix_sort,
        fft,
    )
)

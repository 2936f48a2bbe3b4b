"""Identifies all that determines a model's cached state, other than the tokens."""

import hashlib

from gpuplan.runtime.plan_cache import compute_graph_digest
from planner.compiler import CompileOptions
from specs.checkpoints.checkpoint import Checkpoint, FileExtent
from specs.ir.graph import Graph


def compute_model_digest(graph: Graph, checkpoint: Checkpoint | None, options: CompileOptions) -> bytes:
    """Return a digest of `graph`, `options`, gpuplan's version and the weight sources, including adapters.

    A file is identified by its size and timestamps, since hashing its contents would take longer than a prefill.
    """
    tensors = checkpoint.tensors.values() if checkpoint else ()
    sources = [source for tensor in tensors for source in tensor.iterate_sources()]
    paths = sorted({source.path for source in sources if isinstance(source, FileExtent)})
    file_records = [
        (path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        for path in paths
        for status in [path.stat()]
    ]
    return hashlib.sha256(repr((compute_graph_digest(graph, options), sources, file_records)).encode()).digest()

"""Runs a language model's spec on the NumPy interpreter, without the engine."""

import numpy as np

from executors.reference.interpreter import ReferenceExecutable, ReferenceInterpreter
from specs.binding.binder import create_batch_binder
from specs.ir.batch_metadata import PAGE_SIZE, BatchShape, ScheduledChunk
from specs.parser.spec_parser import read_spec


def compute_logits_in_steps(spec_path, token_ids, step_sizes):
    """Return the logits of `token_ids` for each of `step_sizes`, each of which must divide `len(token_ids)`."""
    bind_step, logits_per_step_size = create_batch_binder(read_spec(spec_path), None), []
    for step_size in step_sizes:
        batch_shape = BatchShape(step_size, 1, PAGE_SIZE, page_count=1)
        executable, logits = ReferenceExecutable(ReferenceInterpreter(), bind_step(batch_shape)), []
        for start in range(0, len(token_ids), step_size):
            metadata = batch_shape.pack_metadata([ScheduledChunk(start, step_size, [0])])
            inputs = {"tokens": np.array(token_ids[start : start + step_size]), "batch": metadata}
            logits.append(executable.submit(inputs).result()["logits"])
        logits_per_step_size.append(np.concatenate(logits))
    return logits_per_step_size

"""Scores documents against a query with a cross-encoder."""

from collections.abc import Iterable, Sequence

from executors.interface import Array
from gpuplan.tasks.text_batches import EncodedText, ReportProgress, RunModel, TextBatchRunner, validate_text
from specs.checkpoints.checkpoint import Checkpoint
from specs.parser.syntax_tree import Spec


class Reranker:
    def __init__(self, spec: Spec, checkpoint: Checkpoint, run_model: RunModel):
        self._runner = TextBatchRunner(spec, checkpoint, run_model, "scores")

    def tokenize_pairs(self, query: str, documents: Iterable[str], truncate: bool) -> list[EncodedText]:
        """Encode `query` with each of `documents`."""
        texts = [validate_text(document, f"document {number}") for number, document in enumerate(documents, 1)]
        return self._runner.tokenize_texts(texts, truncate, validate_text(query, "the query"))

    def score_pairs(self, pairs: Sequence[EncodedText], report_progress: ReportProgress = lambda _: None) -> Array:
        """Return float32 [len(pairs)]. `report_progress` receives each batch's pair count."""
        return self._runner.compute_outputs(pairs, report_progress)

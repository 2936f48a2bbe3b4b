"""Text embedding, with the prompt and the lower-casing of a sentence-transformers directory."""

from collections.abc import Iterable, Sequence

from executors.interface import Array
from gpuplan.support.console import log_message
from gpuplan.tasks.text_batches import EncodedText, ReportProgress, RunModel, TextBatchRunner, validate_text
from specs.checkpoints.checkpoint import Checkpoint
from specs.checkpoints.huggingface import MODULES_FILE
from specs.parser.syntax_tree import Spec


class Embedder:
    def __init__(self, spec: Spec, checkpoint: Checkpoint, run_model: RunModel):
        self._runner = TextBatchRunner(spec, checkpoint, run_model, "embeddings")
        self._settings = checkpoint.metadata.get("sentence_transformers", {})
        if checkpoint.format == "hf" and not self._settings:
            log_message(f"{checkpoint.path} has no {MODULES_FILE} to specify pooling, so the spec's default applies.")

    def embed_texts(self, texts: Iterable[str], truncate: bool) -> Array:
        return self.embed_token_ids(self.tokenize_texts(list(texts), truncate))

    def embed_token_ids(
        self, token_ids: Sequence[Sequence[int]], report_progress: ReportProgress = lambda _: None
    ) -> Array:
        """Return one embedding per sequence of `token_ids`. `report_progress` receives each batch's text count."""
        return self._runner.compute_outputs([EncodedText(text_ids) for text_ids in token_ids], report_progress)

    def tokenize_texts(self, texts: Sequence[str], truncate: bool) -> list[Sequence[int]]:
        full_texts = [self._preprocess_text(text, text_number) for text_number, text in enumerate(texts, 1)]
        return [text.token_ids for text in self._runner.tokenize_texts(full_texts, truncate)]

    def _preprocess_text(self, text: object, text_number: int) -> str:
        prompted_text = f"{self._settings.get('prompt') or ''}{validate_text(text, f'text {text_number}')}".strip()
        return prompted_text.lower() if self._settings.get("do_lower_case") else prompted_text

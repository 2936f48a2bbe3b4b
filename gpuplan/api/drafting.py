"""Creates the runners of a language model and of its draft head, and validates a draft model."""

from typing import TYPE_CHECKING

from gpuplan.engine.model_runner import ModelRunner
from gpuplan.runtime.executable_cache import ExecutableCache
from gpuplan.runtime.model_source import ModelSource
from gpuplan.runtime.pipeline_parallel import PipelineParallelCache
from specs.binding.entry_points import DRAFT_ENTRY_POINT, connect_draft_head, find_entry_point
from specs.checkpoints.checkpoint import Checkpoint
from specs.checkpoints.draft_head import find_head_file, merge_head_file
from specs.support.errors import UserError

if TYPE_CHECKING:
    from gpuplan.text.tokenizer import Tokenizer

MAX_DIFFERING_TOKEN_FRACTION = 0.01  # models of one family may rename their reserved tokens
COMPARED_TOKEN_COUNT = 2000

Draft = ModelRunner | Checkpoint  # a draft model, or a file with a draft head


def create_runners(
    source: ModelSource,
    cache: ExecutableCache,
    context_length: int | None,
    cache_format: str,
    speculate: bool,
    draft: Draft | None,
) -> tuple[ModelRunner, ModelRunner | None]:
    """Return the model's runner, and that of `draft` or else of the checkpoint's own draft head."""
    spec, checkpoint = source
    # Neither a memory budget nor a split over devices accounts for a second graph's weights and caches.
    has_memory_plan = cache.memory_limit is not None or isinstance(cache, PipelineParallelCache)
    if draft and has_memory_plan:
        raise UserError("--draft cannot be combined with --memory-limit or with several devices")
    draft_runner = draft if isinstance(draft, ModelRunner) else None
    if draft_runner and (spec.encoded_names or draft_runner.has_cross_attention):
        raise UserError("--draft does not support encoder-decoders, as the model or as its draft model")
    if speculate and not draft_runner and not has_memory_plan:
        head_file = draft if isinstance(draft, Checkpoint) else None
        if head := _find_draft_head(source, head_file):
            spec, head_spec = connect_draft_head(spec, head.spec)
            draft_runner = ModelRunner(head_spec, head.checkpoint, cache.create_sibling(), context_length, cache_format)
        elif head_file:
            raise UserError(f"{spec.path.name} has no entry point '{DRAFT_ENTRY_POINT}' for {head_file.path.name}")
    return ModelRunner(spec, checkpoint, cache, context_length, cache_format, speculate), draft_runner


def _find_draft_head(source: ModelSource, head_file: Checkpoint | None) -> ModelSource | None:
    """Return the head of `head_file`, or else that of the checkpoint, or else that of a file beside it."""
    spec, checkpoint = source
    if DRAFT_ENTRY_POINT not in spec.entry_points:
        return None
    if not head_file and (head_spec := find_entry_point(spec, checkpoint, DRAFT_ENTRY_POINT)):
        return ModelSource(head_spec, checkpoint)
    if not (checkpoint and (head_file := head_file or find_head_file(checkpoint))):
        return None
    checkpoint = merge_head_file(checkpoint, head_file)
    head_spec = find_entry_point(spec, checkpoint, DRAFT_ENTRY_POINT)
    return ModelSource(head_spec, checkpoint) if head_spec else None


def validate_draft_vocabulary(tokenizer: "Tokenizer", draft_tokenizer: "Tokenizer") -> None:
    """Raise UserError unless both tokenizers map a sample of evenly spaced token ids to the same bytes."""
    vocab_size = min(tokenizer.vocab_size, draft_tokenizer.vocab_size)
    token_ids = range(0, vocab_size, 1 + vocab_size // COMPARED_TOKEN_COUNT)
    differing_ids = [
        token_id
        for token_id in token_ids
        if tokenizer.get_token_bytes(token_id) != draft_tokenizer.get_token_bytes(token_id)
    ]
    if len(differing_ids) > MAX_DIFFERING_TOKEN_FRACTION * len(token_ids):
        text, draft_text = (source.decode(differing_ids[-1:]) for source in (tokenizer, draft_tokenizer))
        raise UserError(
            f"the draft model has another vocabulary: token {differing_ids[-1]} is {draft_text!r}, but {text!r} in the "
            "model. Use a smaller model of the same family."
        )

"""Runs an encoder on texts or text pairs. Similar lengths share a few bucketed shapes, so that few plans are needed."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from executors.interface import Array
from executors.locking import RUNTIME_LOCK, synchronized_cached_property
from gpuplan.support.console import log_message
from gpuplan.text.backend import find_sufficient_prefix, is_valid_unicode, iterate_encodings
from gpuplan.text.loader import load_encoder_backend
from specs.binding.binder import bind_spec, read_param
from specs.binding.encoder_validation import is_batch_invariant
from specs.checkpoints.checkpoint import Checkpoint
from specs.parser.syntax_tree import Spec
from specs.support.errors import UserError

MIN_PADDED_LENGTH = 16  # the smallest padded length; larger buckets are powers of two
BATCH_SIZE_BUCKETS = (1, 4, 16, 64)
MAX_BATCH_TOKENS = 8192  # enough to saturate a large GPU

RunModel = Callable[[Mapping[str, Array]], Mapping[str, Array]]
ReportProgress = Callable[[int], object]


class EncodedText(NamedTuple):
    token_ids: Sequence[int]
    token_types: Sequence[int] = ()  # 1 in the second text of a pair


class TextBatchRunner:
    """Tokenizes texts, and computes the spec's output `output_name`, which has one row per text."""

    def __init__(self, spec: Spec, checkpoint: Checkpoint, run_model: RunModel, output_name: str):
        self._spec, self._checkpoint, self._run_model, self._output_name = spec, checkpoint, run_model, output_name
        self._max_length = read_param(spec, checkpoint, "max_length")
        if type(self._max_length) is not int or self._max_length < 1:
            raise UserError(f"{spec.path} needs the param `max_length`: the maximum token count of a text")
        self._tokenizer = load_encoder_backend(checkpoint)

    def tokenize_texts(self, texts: Sequence[str], truncate: bool, query: str | None = None) -> list[EncodedText]:
        """Encode each of `texts`, or each pair of `query` and a text. Truncation shortens the longer of a pair."""
        with RUNTIME_LOCK:  # truncation is a setting of the shared tokenizer
            self._tokenizer.no_truncation()
            get_prefix = cache(lambda text: find_sufficient_prefix(self._tokenizer, text, self._max_length))
            inputs = [get_prefix(text) if query is None else (get_prefix(query), get_prefix(text)) for text in texts]
            if truncate:
                self._tokenizer.enable_truncation(self._max_length)
            encoded_texts = [
                EncodedText(encoding.ids, () if query is None else encoding.type_ids)
                for encoding in iterate_encodings(self._tokenizer, inputs, add_special_tokens=True)
            ]
        lengths = [len(text.token_ids) for text in encoded_texts]
        if overlong_indices := [index for index, length in enumerate(lengths) if length > self._max_length]:
            first_index = overlong_indices[0]
            subject = f"text {first_index + 1:,}" if len(texts) > 1 else "the text"
            if query is not None:
                subject = f"document {first_index + 1:,} with the query"
            is_count_exact = inputs[first_index] in (texts[first_index], (query, texts[first_index]))
            count_text = f"{lengths[first_index]:,}" if is_count_exact else f"more than {2 * self._max_length:,}"
            overlong_note = f" (and {len(overlong_indices) - 1:,} more are too long)" * (len(overlong_indices) > 1)
            raise UserError(
                f"{subject} has {count_text} tokens, which exceeds max_length {self._max_length:,}{overlong_note}. "
                'Split it, or enable truncation: --truncate, truncate=True, or "truncate": true in a request.'
            )
        return encoded_texts

    def compute_outputs(self, texts: Sequence[EncodedText], report_progress: ReportProgress) -> Array:
        """Return the output rows of `texts`, in order. `report_progress` receives each batch's text count."""
        if not texts:
            with RUNTIME_LOCK:
                graph = bind_spec(self._spec, self._checkpoint, dict.fromkeys(self._spec.size_names, 1))
            return np.empty((0, *graph.outputs[self._output_name].shape[1:]), np.float32)
        order, batch_outputs = [], []
        for text_indices, shape in self._create_batches([len(text.token_ids) for text in texts]):
            inputs = _pad_batch([texts[index] for index in text_indices], shape)
            outputs = self._run_model({name: inputs[name] for name in self._spec.inputs})
            order += text_indices
            batch_outputs.append(outputs[self._output_name][: len(text_indices)])
            if not np.isfinite(batch_outputs[-1]).all():
                raise UserError(
                    f"the {self._output_name} are not finite; `gpuplan check` finds the first non-finite value"
                )
            report_progress(len(text_indices))
        return np.concatenate(batch_outputs)[np.argsort(order)]

    def _create_batches(self, lengths: Sequence[int]) -> Iterable[tuple[list[int], tuple[int, int]]]:
        if 0 in lengths:
            raise UserError(f"text {lengths.index(0) + 1:,} has no tokens, and the model adds no special token to it")
        if self._is_batch_invariant:
            return batch_by_length(lengths, self._max_length)
        return [([index], (1, lengths[index])) for index in sorted(range(len(lengths)), key=lengths.__getitem__)]

    @synchronized_cached_property
    def _is_batch_invariant(self) -> bool:
        """Whether batching and padding preserve each output row. Bundled specs skip the analysis: tests cover them."""
        if self._spec.is_bundled or is_batch_invariant(self._spec, self._checkpoint, self._output_name):
            return True
        log_message(f"{self._spec.path} may not be batch-invariant, so the batch size is 1, which is slower.")
        return False


def validate_text(text: object, description: str) -> str:
    """Return `text` if it is a valid Unicode string. `description` names it in the error message."""
    if not isinstance(text, str):
        raise UserError(f"{description} must be str, got {type(text).__name__}")
    if not is_valid_unicode(text):
        raise UserError(f"{description} contains a lone surrogate; decode it again as UTF-8")
    return text


def _pad_batch(texts: Sequence[EncodedText], shape: tuple[int, int]) -> dict[str, Array]:
    tokens, token_types, lengths = np.zeros(shape, np.int32), np.zeros(shape, np.int32), np.ones(shape[0], np.int32)
    for row, text in enumerate(texts):
        lengths[row] = len(text.token_ids)
        tokens[row, : len(text.token_ids)] = text.token_ids
        token_types[row, : len(text.token_types)] = text.token_types
    return {"tokens": tokens, "token_types": token_types, "lengths": lengths}


def batch_by_length(lengths: Sequence[int], max_length: int) -> Iterator[tuple[list[int], tuple[int, int]]]:
    """Yield the text indices and the padded shape of each batch. Shorter texts fill a batch's unused rows."""

    def get_padded_length(length: int) -> int:
        return min(max_length, max(MIN_PADDED_LENGTH, 1 << (length - 1).bit_length()))

    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        padded_length = get_padded_length(lengths[order[start]])
        row_counts = [
            row_count
            for row_count in BATCH_SIZE_BUCKETS
            if row_count == 1 or row_count * padded_length <= MAX_BATCH_TOKENS
        ]
        same_bucket_count = sum(
            get_padded_length(lengths[index]) == padded_length for index in order[start : start + row_counts[-1]]
        )
        row_count = next(row_count for row_count in row_counts if row_count >= same_bucket_count)
        yield order[start : start + row_count], (row_count, padded_length)
        start += row_count

"""The part of a request's sampling that depends on its tokens so far: penalties and the grammar."""

import copy
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from gpuplan.engine.request import Request
from gpuplan.engine.sampling.sampler import BLOCK_SIZE, SamplingRow
from specs.support.errors import UserError


class SamplingState:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._grammar = request.grammar
        self._has_penalties = request.has_penalties
        self._token_counts: Counter[int] = Counter()  # of the generated tokens
        self.seen_token_bits = 0  # bit `id` is set for each token of the prompt and the output
        if request.sampling_params.repeat_penalty != 1:
            self.seen_token_bits = _pack_token_bits(request.prompt_token_ids)

    @property
    def is_constrained(self) -> bool:
        """Whether the grammar may disallow the next token."""
        return self._grammar is not None and self._grammar.is_active

    @property
    def depends_on_last_token(self) -> bool:
        return self._has_penalties or self.is_constrained

    @property
    def needs_separate_sampler(self) -> bool:
        """Whether the sampler that is fused into the model's plan lacks a feature that the next token needs."""
        request = self._request
        has_biases = request.presence_penalty or request.frequency_penalty or request.logit_bias
        return bool(has_biases) or self.is_constrained or request.logprobs is not None

    def accept_token(self, token_id: int) -> None:
        if self._has_penalties:
            self._token_counts[token_id] += 1
            self.seen_token_bits |= 1 << token_id
        if self._grammar:
            self._grammar.accept_token(token_id)

    def create_rows(self, position: int, draft: Sequence[int] = ()) -> list[SamplingRow]:
        """Return the rows that sample the tokens after `position` and after each token of `draft`.

        They end at the first token of `draft` that the grammar disallows or fails on.
        """
        rows = [self._create_row(position)]
        state = copy.copy(self)
        if draft and self._grammar:
            state._grammar = self._grammar.copy()
        with suppress(UserError):  # it is raised again if that token is sampled
            for token_id in draft:
                if not _is_allowed(rows[-1], token_id):
                    break
                state._token_counts = state._token_counts.copy()
                state.accept_token(token_id)
                rows.append(state._create_row(position + len(rows)))
        return rows

    def _create_row(self, position: int) -> SamplingRow:
        bitmask = self._grammar.compute_token_bitmask() if self._grammar and self.is_constrained else None
        return SamplingRow(self._request, position, self._token_counts, bitmask, self.seen_token_bits)


def _pack_token_bits(token_ids: Sequence[int]) -> int:
    is_present = np.bincount(np.asarray(token_ids, np.intp)) > 0
    return int.from_bytes(np.packbits(is_present, bitorder="little").tobytes(), "little")


def _is_allowed(row: SamplingRow, token_id: int) -> bool:
    word_index, bit_index = divmod(token_id, BLOCK_SIZE)
    bitmask = row.token_bitmask
    return bitmask is None or (word_index < len(bitmask) and bool(int(bitmask[word_index]) >> bit_index & 1))

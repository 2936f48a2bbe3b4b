"""Drafts the tokens that followed an earlier occurrence of the end of a sequence. It needs no weights.

Each generated token is compared with what the match predicted, so acceptance is measured without verifying any draft.
"""

import sys
from collections.abc import Mapping

from gpuplan.engine.cache.sequence import SequenceState
from gpuplan.engine.config import MAX_DRAFT_LENGTH
from gpuplan.engine.speculative.proposer import MIN_ACCEPTANCE, AcceptanceRate, Drafts

# Acceptance grows with the length of the match, so it is measured per power of two: 1, 2-3, 4-7, 8-15, 16 and more.
ACCEPTANCE_PRIORS = (0.2, 0.35, 0.6, 0.8, 0.9)
MAX_MATCH_LENGTH = 1 << len(ACCEPTANCE_PRIORS) - 1


class SuffixMatcher:
    """Tracks the longest suffix of a growing list of tokens that also occurs earlier in it."""

    def __init__(self, token_ids: list[int], length: int) -> None:
        """Start with the first `length` tokens of `token_ids`, to which the caller appends."""
        self._token_ids = token_ids
        self._text = "".join(map(_to_character, token_ids[:length]))  # searched by `str.rfind`, which needs no index
        self._rates = list(map(AcceptanceRate, ACCEPTANCE_PRIORS))
        self._match_length = 0
        self._match_end = 0  # the index of the token that follows the earlier occurrence
        self._find_match()

    def extend_match(self, length: int) -> None:
        """Match the first `length` tokens, and record which of the new ones were predicted."""
        for token_id in self._token_ids[len(self._text) : length]:
            self._text += _to_character(token_id)
            is_predicted = self._match_length > 0 and token_id == self._token_ids[self._match_end]
            if self._match_length:
                self._get_rate(self._match_length).record_outcome(is_predicted)
            if is_predicted:
                self._match_length, self._match_end = self._match_length + 1, self._match_end + 1
            else:
                self._find_match()

    def estimate_acceptance(self) -> list[float]:
        probabilities: list[float] = []
        probability = 1.0
        for index in range(MAX_DRAFT_LENGTH if self._match_length else 0):
            probability *= self._get_rate(self._match_length + index).value
            if probability < MIN_ACCEPTANCE:
                break
            probabilities.append(probability)
        return probabilities

    def create_draft(self, draft_length: int) -> list[int]:
        """Return the continuation of the match. One that reaches the end of the text is periodic."""
        period = len(self._text) - self._match_end
        return [self._token_ids[self._match_end + index % period] for index in range(draft_length)]

    def _get_rate(self, match_length: int) -> AcceptanceRate:
        return self._rates[min(match_length, MAX_MATCH_LENGTH).bit_length() - 1]

    def _find_match(self) -> None:
        """Find the last occurrence of the longest suffix. Each search resumes where the shorter suffix was found."""
        text = self._text
        self._match_length, self._match_end = 0, len(text) - 1
        for length in range(1, MAX_MATCH_LENGTH + 1):
            if (start := text.rfind(text[-length:], 0, self._match_end)) < 0:
                break
            self._match_length, self._match_end = length, start + length


class SuffixProposer:
    def __init__(self) -> None:
        self._matchers: dict[SequenceState, SuffixMatcher] = {}

    def estimate_acceptance(self, sequence: SequenceState, length: int) -> list[float]:
        if sequence not in self._matchers:
            self._matchers[sequence] = SuffixMatcher(sequence.token_ids, sequence.prompt_length)
        self._matchers[sequence].extend_match(length)
        return self._matchers[sequence].estimate_acceptance()

    def estimate_us(self, sequence_count: int, draft_length: int) -> float:
        return 0

    def propose_drafts(self, draft_lengths: Mapping[SequenceState, int]) -> Drafts:
        return {sequence: self._matchers[sequence].create_draft(length) for sequence, length in draft_lengths.items()}

    def remove_sequence(self, sequence: SequenceState) -> None:
        self._matchers.pop(sequence, None)

    def clear_sequences(self) -> None:
        self._matchers.clear()


def _to_character(token_id: int) -> str:
    """Return one character per token. Two ids that share one can only cause a wrong draft."""
    return chr(token_id % (sys.maxunicode + 1))

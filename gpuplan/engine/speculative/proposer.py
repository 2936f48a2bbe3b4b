"""The interface of a source of drafts, and the running estimate of its acceptance."""

from collections.abc import Mapping
from typing import Protocol

from gpuplan.engine.cache.sequence import SequenceState

MIN_ACCEPTANCE = 0.05  # below this probability, a drafted token costs more than it saves on any device
PRIOR_WEIGHT = 3  # the prior counts as this many observations
OBSERVATION_DECAY = 0.98  # per later observation, so that an estimate follows the last 50 or so
HOST_ROUND_TRIP_US = 300  # the device idles for about this long between a readback and the step that depends on it

Drafts = dict[SequenceState, list[int]]


class Proposer(Protocol):
    """A proposer reads only the tokens of the sequence that it drafts for."""

    def estimate_acceptance(self, sequence: SequenceState, length: int) -> list[float]:
        """Return, for each token of the longest draft after `length` tokens, the probability that it is accepted.

        A token is accepted only if all before it are. `length` never decreases between calls.
        """

    def estimate_us(self, sequence_count: int, draft_length: int) -> float:
        """Return the time that `propose_drafts` takes."""

    def propose_drafts(self, draft_lengths: Mapping[SequenceState, int]) -> Drafts:
        """Return drafts of at most `draft_lengths` tokens. A sequence may get none."""

    def remove_sequence(self, sequence: SequenceState) -> None: ...

    def clear_sequences(self) -> None:
        """Discard the state of all sequences, after the engine cleared its caches."""


class AcceptanceRate:
    """The probability that a drafted token is correct, given that those before it are."""

    def __init__(self, prior: float) -> None:
        self.value = self._prior = prior
        self._accepted_weight = self._total_weight = 0.0

    def record_outcome(self, is_accepted: bool) -> None:
        self._accepted_weight += is_accepted
        self._total_weight += 1
        self.decay_observations(OBSERVATION_DECAY)

    def decay_observations(self, factor: float) -> None:
        """Multiply the weight of the observations by `factor`, which moves the value towards the prior."""
        self._accepted_weight *= factor
        self._total_weight *= factor
        self.value = (self._accepted_weight + PRIOR_WEIGHT * self._prior) / (self._total_weight + PRIOR_WEIGHT)

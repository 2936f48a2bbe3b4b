import random

import pytest

from gpuplan.engine.speculative.suffix_matching import MAX_MATCH_LENGTH, SuffixMatcher


def get_match_length(token_ids, end):
    """Return the length of the common suffix of `token_ids` and `token_ids[:end]`."""
    length = 0
    while length < min(end, MAX_MATCH_LENGTH) and token_ids[end - 1 - length] == token_ids[-1 - length]:
        length += 1
    return length


@pytest.mark.parametrize("vocabulary", [[0, 1], [5, 0xD800, 70_000, 300], range(30)])
def test_drafts_continue_a_longest_match(vocabulary):
    rng = random.Random(0)
    token_ids = [rng.choice(vocabulary)]
    matcher = SuffixMatcher(token_ids, 1)
    for _ in range(60):
        start = rng.randrange(len(token_ids))
        token_ids += token_ids[start : start + rng.randrange(5)] or [rng.choice(vocabulary)]
        matcher.extend_match(len(token_ids))
        lengths = {end: get_match_length(token_ids, end) for end in range(1, len(token_ids))}
        expected_drafts = [
            (token_ids[end:] * 3)[:3] for end, length in lengths.items() if length == max(lengths.values()) > 0
        ]
        assert matcher.create_draft(3) in expected_drafts if expected_drafts else not matcher.estimate_acceptance()


def test_acceptance_is_measured_without_drafting():
    rng, text = random.Random(0), list(range(200))
    estimates = []
    for output in (text, rng.sample(text, len(text))):
        matcher = SuffixMatcher(text + output, len(text))
        matcher.extend_match(len(text) + 100)
        estimates.append(matcher.estimate_acceptance())
    assert estimates[0][-1] > 0.8
    assert estimates[1] == []

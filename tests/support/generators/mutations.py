"""Seeded mutations of valid input. GPUPLAN_TEST_MUTATIONS sets the number of cases per test."""

import copy
import json
import os
import random
import re
from collections import Counter

from specs.support.errors import UserError
from tests.support.time_limits import assert_within_time_limit

BOUNDARY_INTEGERS = [
    0,
    1,
    2,
    3,
    7,
    9,
    31,
    255,
    4096,
    2**16,
    2**20,
    2**31 - 1,
    2**31,
    2**32 - 1,
    2**32,
    2**53,
    2**63,
    2**64 - 1,
]
JSON_VALUES = [
    *BOUNDARY_INTEGERS,
    *[-1, -(2**40), 10**400, 0.5, -0.5, 8.0, 1e308, 1e-320, float("inf"), float("nan"), None, True, False],
    *["", "8", "a", "é", "\0", "\ud800", "../x", "a" * 5000, [], [[]], [1, 2], [-1], [None], ["a"], {}, {"a": {}}],
]
SYNTAX_FRAGMENTS = [
    *"[](){},:*&!#'\"|>-@%.=\\\t\n ",
    ": ",
    "\n  ",
    "\n- ",
    "é",
    "\0",
    "\u2028",
    "\ud800",
    "",
    "(" * 300,
]


def run_fuzz_cases(run_case, default_case_count):
    """Call `run_case` with a seeded generator per case. It must return or raise UserError within the time limit."""
    outcome_counts = Counter()
    for seed in range(int(os.environ.get("GPUPLAN_TEST_MUTATIONS", default_case_count))):
        try:
            with assert_within_time_limit():
                try:
                    run_case(random.Random(seed))
                    outcome_counts["accepted"] += 1
                except UserError:
                    outcome_counts["rejected"] += 1
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise
    assert min(outcome_counts["accepted"], outcome_counts["rejected"]) > outcome_counts.total() // 50
    return outcome_counts


def mutate_bytes(data, rng, max_offset=None):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        offset, byte_count = rng.randrange(min(max_offset or len(data), len(data)) or 1), rng.choice([1, 4, 8])
        match rng.randrange(10):
            case 0:
                del data[offset:]
            case 1:
                data[offset : offset + rng.choice([0, byte_count])] = rng.randbytes(rng.choice([0, byte_count]))
            case 2 | 3 | 4:
                data[offset : offset + byte_count] = (rng.choice(BOUNDARY_INTEGERS) % 256**byte_count).to_bytes(
                    byte_count, "little"
                )
            case _:
                data[offset : offset + 1] = [byte ^ 1 << rng.randrange(8) for byte in data[offset : offset + 1]]
    return bytes(data)


def mutate_value(value, rng):
    """Return a copy of `value` with one element, at any depth, replaced or deleted."""
    container = root = copy.deepcopy(value)
    while True:
        key = rng.choice(list(container) if isinstance(container, dict) else range(len(container)))
        if not (isinstance(container[key], dict | list) and container[key] and rng.random() < 0.8):
            break
        container = container[key]
    if rng.random() < 0.15:
        del container[key]
    else:
        container[key] = rng.choice(JSON_VALUES)
    return root


def mutate_json(data, rng):
    if rng.random() < 0.15:
        return mutate_bytes(data, rng)
    return json.dumps(mutate_value(json.loads(data), rng)).encode()


def mutate_text(text, rng, extra_words=()):
    tokens = re.findall(r"\w+|\s+|.", text)
    for _ in range(rng.choice([1, 1, 2, 3])):
        index = rng.randrange(len(tokens))
        replacements = (
            [*extra_words, *map(str, BOUNDARY_INTEGERS), "-1", "0.5"]
            if tokens[index][:1].isalnum()
            else SYNTAX_FRAGMENTS
        )
        tokens[index] = rng.choice([rng.choice(replacements), rng.choice(replacements), rng.choice(tokens)])
    return "".join(tokens)

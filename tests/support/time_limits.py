"""The CPU time limit for rejecting invalid input."""

import time
from contextlib import contextmanager

CPU_TIME_LIMIT_SECONDS = 2


@contextmanager
def assert_within_time_limit():
    start_time = time.process_time()
    yield
    assert time.process_time() - start_time < CPU_TIME_LIMIT_SECONDS

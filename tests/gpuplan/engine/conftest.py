import math

import pytest

from gpuplan.engine import model_runner
from tests.support.engine_models import MIXERS


@pytest.fixture(autouse=True)
def submit_steps_ahead(monkeypatch):
    """Keep steps in flight on every device, as the engine does on a fast GPU."""
    monkeypatch.setattr(model_runner, "SLOW_STEP_US", math.inf)


@pytest.fixture(params=MIXERS)
def mixer(request):
    return request.param

import pytest

from gpuplan.engine.speculative import draft_model, speculator, verification_plans


@pytest.fixture(autouse=True)
def speculate_on_small_models(monkeypatch):
    """Remove the fixed costs, which exceed the step time of a test's model."""
    monkeypatch.setattr(verification_plans, "MIN_MISSED_STEPS", 0)
    monkeypatch.setattr(verification_plans, "MIN_MISSED_US", 0)
    monkeypatch.setattr(speculator, "HOST_ROUND_TRIP_US", 0)
    monkeypatch.setattr(draft_model.DraftModelProposer, "estimate_us", lambda *_: 0)

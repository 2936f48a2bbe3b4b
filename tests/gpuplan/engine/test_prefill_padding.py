"""A prefill plan skips the row tiles past a step's last token, so its padding rows hold arbitrary values."""

import numpy as np
import pytest

import gpuplan
from gpuplan.engine.request import Request
from tests.support.engine_models import GREEDY
from tests.support.generation import ReferenceModel, configure_engine, get_token_ids, run_requests
from tests.support.recurrent_model import RECURRENT_MODEL_SPEC
from tests.support.spec_helpers import write_spec


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "mix"), [("tiny", "f16"), ("tiny-moe", "q4_k_m"), pytest.param(None, None, id="recurrent")]
)
def test_padding_rows_do_not_affect_tokens(tmp_path, get_model_file, device, shape, mix):
    source = get_model_file(shape, mix) if shape else write_spec(tmp_path, RECURRENT_MODEL_SPEC.removeprefix("spec: 1"))
    model = gpuplan.load(source, device=device, precision="exact", context=128)
    engine = configure_engine(model, 2, enable_prefix_caching=False)
    token_ids = np.random.default_rng(0).integers(0, 50, 64).tolist()
    requests = [Request(token_ids[:19], 2, GREEDY), Request(token_ids[19:34], 2, GREEDY)]
    expected = list(map(ReferenceModel(gpuplan.load(source, device="numpy", context=128)).generate_tokens, requests))
    assert list(map(get_token_ids, run_requests(engine, *requests))) == expected

    runner = model.runner
    entries = [entry for entry in runner.executable_cache._entries.values() if entry.graph.dynamic_rows]
    assert any(dispatch.kernel.dynamic_grid for entry in entries for dispatch in entry.plan.dispatches)
    for buffer in runner.executable_cache.session.scratch_pool._buffers:
        device.gpu.queue.write_buffer(buffer, np.full(buffer.size, 0xFF, np.uint8))  # NaN, and -1 as an index
    assert list(map(get_token_ids, run_requests(engine, *requests))) == expected

"""Small language models without weights or a tokenizer, for tests of the engine."""

import numpy as np

import gpuplan
from gpuplan.runtime.executable_cache import ExecutableCache
from specs.ir.sampling import SamplingParams
from tests.support.generation import ReferenceModel

VOCAB_SIZE = 70
GREEDY = SamplingParams(0)
# The logits are sensitive, so that one wrong cache row or one extra token in the state changes the sampled tokens.
MIXERS = {
    "attention": "attention(rotated, cache(rotated[..., ::-1]), cache(heads), scale=0.1)",
    "hybrid": "attention(rotated, cache(rotated), cache(heads), scale=0.1)"
    " + recurrence(heads[..., ::-1], rms_norm(heads) / sqrt(8), recent(heads, 2)[..., 0], 0.99, 0.3)",
}
WINDOW_MIXER = "attention(rotated, cache(heads), cache(rotated), scale=0.1, window=70)"
ALL_MIXERS = {
    **MIXERS,
    "window": WINDOW_MIXER,
    **{f"{name}_and_window": f"{mixer} + {WINDOW_MIXER}" for name, mixer in MIXERS.items()},
}
SPEC = f"""spec: 1
import: [nn]
inputs:
  tokens: i32[T]
  positions: i32[T]
graph:
  table: cos(arange({VOCAB_SIZE} * 16).reshape(-1, 16) ** 1.5)
  heads: split_heads(table[tokens], 8)
  rotated: rope(heads, positions, rope_frequencies(8, 100))
  logits: 4 * sin(join_heads(MIXER) @ table.T * 5)
outputs: [logits]
"""


def load_model(directory, mixer="attention", device="numpy", context=256, **options):
    (path := directory / f"{mixer}.yaml").write_text(SPEC.replace("MIXER", ALL_MIXERS[mixer]))
    return gpuplan.load(path, device=device, precision="exact", context=context, **options)


def load_reference(directory, mixer="attention", context=256):
    return ReferenceModel(load_model(directory, mixer, context=context))


def create_prompt(length, seed=0):
    return np.random.default_rng(seed).integers(0, VOCAB_SIZE, length).tolist()


def inject_planning_error(monkeypatch, error, should_fail):
    """Raise `error` for each plan where `should_fail(key, kv_length)`. Return the list of the keys that failed."""
    get_or_compile, failed_keys = ExecutableCache.get_or_compile, []

    def compile_plan_or_fail(self, key, build_graph, kv_length=0, *args, **kwargs):
        if should_fail(key, kv_length):
            failed_keys.append(key)
            raise error
        return get_or_compile(self, key, build_graph, kv_length, *args, **kwargs)

    monkeypatch.setattr(ExecutableCache, "get_or_compile", compile_plan_or_fail)
    return failed_keys

"""A small encoder-decoder without weights, and the same model as an array program, which is its oracle."""

import numpy as np

import gpuplan
from gpuplan.engine.request import Request
from tests.support.engine_models import GREEDY, VOCAB_SIZE
from tests.support.spec_helpers import write_spec

START_TOKEN_ID = 3
COMMON_LINES = f"""
import: [nn, attention]
params:
  max_encoder_length: 200
  decoder_start_token: {START_TOKEN_ID}
  table: cos(arange({VOCAB_SIZE} * 12).reshape(-1, 12) ** 1.5)
blocks:
  embed(ids): split_heads(table[ids], 6)
  encode(x): x + attention(x, x[..., ::-1], x, score=relative_bias(table[:2, :5])) + 0.1 * mean(x, axis=0)
  decode(x, encoded):
    mixed: x + attention(x, cache(x), cache(x[..., ::-1]), causal=true)
    crossed: attention(mixed, encoder_cache(2 * sin(encoded)), encoder_cache(encoded), score=alibi([0.02, 0.01]))
    return: 4 * sin(join_heads(mixed + crossed) @ table.T)
"""
SPEC = f"""{COMMON_LINES}
inputs:
  tokens: i32[T]
  encoded: f32[S, 2, 6]
graph:
  logits: decode(embed(tokens), encoded)
outputs: [logits]
entry_points:
  encoder:
    inputs:
      source_tokens: i32[S]
    graph:
      encoded: encode(embed(source_tokens))
    outputs: [encoded]
"""
STATELESS_SPEC = f"""{COMMON_LINES}
  cache(x): x
  encoder_cache(x): x
inputs:
  target: i32[T]
  source: i32[S]
graph:
  scores: decode(embed(target), encode(embed(source)))
outputs: [scores]
"""


def load_encoder_decoder(directory, device="numpy", precision="exact", text=SPEC, **options):
    return gpuplan.load(write_spec(directory, text), device=device, precision=precision, context=256, **options)


def create_request(model, source_ids, prompt_ids, max_tokens=4):
    encoder_input = model.runner.encoder.create_input({"source_tokens": source_ids})
    return Request(prompt_ids, max_tokens, GREEDY, encoder_inputs=(encoder_input,))


def compute_expected_logits(directory, source_ids, target_ids):
    model = gpuplan.load(write_spec(directory, STATELESS_SPEC, "stateless.yaml"), device="numpy")
    return model(source=source_ids, target=target_ids)["scores"]


def assert_greedy_output(directory, source_ids, output_ids, prompt_ids=(START_TOKEN_ID,)):
    logits = compute_expected_logits(directory, source_ids, [*prompt_ids, *output_ids[:-1]])
    assert output_ids == np.argmax(logits[len(prompt_ids) - 1 :], axis=1).tolist()

"""The spec of a small language model with recurrent state."""

# The state decays slowly and the logits are sensitive to it, so one extra token in it changes the sampled tokens.
RECURRENT_MODEL_SPEC = """spec: 1
import: [nn]
inputs:
  tokens: i32[T]
graph:
  table: cos(arange(50 * 24).reshape(50, 24) ** 1.5)
  mixed: split_heads(sum(recent(table[tokens], 3) * [0.5, -0.7, 1], axis=-1), 8)
  k: rms_norm(mixed) / sqrt(8)
  recalled: recurrence(mixed[..., ::-1], k, mixed, 0.99, 0.3)
  logits: sin(join_heads(recalled) @ table.T * 3)
outputs: [logits]
"""

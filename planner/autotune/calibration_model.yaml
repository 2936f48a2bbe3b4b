# The calibration workload that fits the cost model to a language model's kernels. Its weights have no data.
spec: 1
import: [nn]

params:
  width: {gguf: width}
  hidden_size: width * 3 - 256

weights:
  embeddings: {shape: [width * 10, width], gguf: embeddings}
  gain: {shape: [width], gguf: gain}
  query_projection: {shape: [width, width], gguf: query_projection}
  key_projection: {shape: [width // 2, width], gguf: key_projection}
  gate: {shape: [hidden_size, width], gguf: gate}
  up: {shape: [hidden_size, width], gguf: up}
  down: {shape: [width, hidden_size], gguf: down}

inputs:
  tokens: i32[T]

graph:
  x: rms_norm(embeddings[tokens], gain)
  k: split_heads(x @ key_projection.T, 128)
  y: join_heads(attention(split_heads(x @ query_projection.T, 128), cache(k), cache(k * 2)))
  z: x + (silu(y @ gate.T) * (y @ up.T)) @ down.T
  logits: rms_norm(z, gain) @ embeddings.T

outputs: [logits]

# A case of device_cases.py: attention over a KV cache.
spec: 1
import: [nn]

weights:
  table: {shape: [50, 8, 64], gguf: table}

inputs:
  tokens: i32[T]

graph:
  x: table[tokens]
  logits: join_heads(attention(x[:, :4], cache(x[:, 4:6]), cache(x[:, 6:])))

outputs: [logits]

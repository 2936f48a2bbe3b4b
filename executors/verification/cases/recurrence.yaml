# A case of device_cases.py: a delta rule's recurrent state.
spec: 1
import: [nn]

weights:
  table: {shape: [50, 3, 128], gguf: table}

inputs:
  tokens: i32[T]

graph:
  x: table[tokens]
  logits: join_heads(recurrence(x[:, :1], x[:, 1:2] / 12, x[:, 2:], 0.9, 0.3))

outputs: [logits]

# A case of device_cases.py: the selection of key blocks. Small integers make every score exact.
spec: 1

weights:
  table: {shape: [50, 3, 16], gguf: table}

inputs:
  tokens: i32[T]

graph:
  x: floor(3 * table[tokens])
  logits: astype(select_keys(x[:, 1:], cache(x[:, :1]), 2, 20), f32)

outputs: [logits]

# Each output is a case of device_cases.py, which chooses the weights' format.
spec: 1

weights:
  w: {shape: [70, 1024], gguf: w}
  experts: {shape: [4, 22, 256], gguf: experts}

inputs:
  row: f32[1, 1024]
  rows: f32[40, 1024]
  routed_rows: f32[40, 1, 1, 256]
  expert_ids: i32[40, 2]

graph:
  one_row: row @ w.T
  many_rows: rows @ w.T
  routed: sum(experts[expert_ids] * routed_rows, axis=-1)

outputs: [one_row, many_rows, routed]

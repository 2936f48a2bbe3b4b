# Normalize each row, multiply by a matrix, and pick the best column.
spec: 1
params:
  eps: 1e-5
inputs:
  x: f32[N, 64]          # a new name in a shape is a size bound at run time
  w: f32[64, 10]
graph:                   # name: expression, in any order
  centred: x - mean(x, axis=-1, keepdims=true)
  scores: centred / sqrt(mean(centred ** 2, axis=-1, keepdims=true) + eps) @ w
  best: argmax(scores, axis=-1)
outputs: [scores, best]

# The calibration workload for kernels without a matmul.
spec: 1
inputs:
  x: f32[rows, width]
graph:
  y: exp(x - max(x, axis=1, keepdims=true))
  z: sum(reshape(y, [-1, 5 * width])[::-1], axis=1)
outputs: [y, z]

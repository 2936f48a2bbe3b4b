# Solves A x = b for a symmetric positive definite matrix A in CSR form. The loop stops once it has converged.
spec: 1
import: [sparse]
params:
  tolerance: 1e-4              # of the residual's norm, relative to that of b
inputs:
  b: f32[N]
  data: f32[NONZEROS]
  indices: i32[NONZEROS]
  indptr: i32[N + 1]
blocks:
  step(state):                 # [solution, residual, direction, squared residual norm, step count]
    product: csr_matvec(data, indices, indptr, state[2])
    alpha: state[3] / (state[2] @ product)
    residual: state[1] - alpha * product
    squared_norm: residual @ residual
    direction: residual + squared_norm / state[3] * state[2]
    return: "[state[0] + alpha * state[2], residual, direction, squared_norm, state[4] + 1]"
  has_converged(state): state[3] <= tolerance ** 2 * (b @ b)
graph:
  result: iterate(step, 10 * N, [0, b, b, b @ b, 0], until=has_converged)
  x: result[0]
  steps: result[4]
outputs: [x, steps]

# Heat diffusion in a plate with a zero boundary. The stencil is a sum of shifted slices.
spec: 1
params:
  steps: 1000
  rate: 0.2
inputs:
  start: f32[H, W]
blocks:
  diffuse(u):
    p: pad(u, 1)
    around: p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:]
    return: u + rate * (around - 4 * u)
graph:
  temperature: iterate(diffuse, steps, start)
outputs: [temperature]

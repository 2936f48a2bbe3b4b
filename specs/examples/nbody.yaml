# The gravitational acceleration of each body due to all others. The N x N pairs are never materialized.
spec: 1
params:
  softening: 0.01
inputs:
  position: f32[N, 3]
  mass: f32[N]
graph:
  apart: position[None, :] - position[:, None]      # [N, N, 3], by broadcasting
  squared: sum(apart ** 2, axis=-1) + softening
  pull: mass / (squared * sqrt(squared))
  acceleration: sum(apart * pull[:, :, None], axis=1)
outputs: [acceleration]

# Lloyd's algorithm: assign each point to its nearest centre, and move each centre to the mean of its points.
spec: 1
params:
  steps: 10
inputs:
  points: f32[N, D]
  start: f32[K, D]
blocks:
  nearest(centres): argmin(sum((points[:, None] - centres) ** 2, axis=-1), axis=1)
  improve(centres):
    labels: nearest(centres)
    counts: bincount(labels, minlength=K)[:, None]
    sums: add_at(zeros([K, D]), labels, points)
    return: where(counts > 0, sums / maximum(counts, 1), centres)
graph:
  centres: iterate(improve, steps, start)
  labels: nearest(centres)
outputs: [centres, labels]

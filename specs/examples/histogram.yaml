# The brightness histogram of an image. The brightness computation is fused into the histogram kernel.
spec: 1
inputs:
  pixels: f32[N, 3]            # red, green and blue, from 0 to 1
graph:
  brightness: 0.25 * pixels[:, 0] + 0.625 * pixels[:, 1] + 0.125 * pixels[:, 2]
  level: clip(astype(brightness * 256, i32), 0, 255)
  counts: bincount(level, minlength=256)
outputs: [counts]

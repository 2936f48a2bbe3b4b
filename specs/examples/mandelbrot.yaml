# gpuplan run mandelbrot.yaml --output mandelbrot.png
# Pixels are independent, so each thread runs the whole loop for one pixel.
spec: 1
params:
  width: 1200
  height: 900
  steps: 256
blocks:
  step(state):                 # the loop state is a list of arrays
    re: state[0]
    im: state[1]
    inside: re * re + im * im <= 4
    return:
      "[where(inside, re * re - im * im + x, re), where(inside, 2 * re * im + y, im), state[2] + inside]"
graph:
  x: (arange(width) + 0.5) / width * 3.2 - 2.2
  y: (arange(height)[:, None] + 0.5) / height * 2.4 - 1.2
  count: iterate(step, steps, [0, 0, 0])[2]
  shade: where(count < steps, sqrt(count / steps), 0)
  image: stack([shade ** 2, shade, sqrt(shade)], axis=-1)
outputs: [image]

# Layers and activations, defined from the primitives. User-defined variants are fused in the same way.
spec: 1

blocks:
  linear(x, weight, bias=null): x @ weight.T if bias is null else x @ weight.T + bias

  rms_norm(x, weight=1, eps=1e-6): x / sqrt(mean(x ** 2, axis=-1, keepdims=true) + eps) * weight

  layer_norm(x, weight=1, bias=0, eps=1e-5):
    centred: x - mean(x, axis=-1, keepdims=true)
    return: rms_norm(centred, weight, eps) + bias

  softmax(x, axis=-1):
    weights: exp(x - max(x, axis=axis, keepdims=true))
    return: weights / sum(weights, axis=axis, keepdims=true)

  log_softmax(x, axis=-1):
    shifted: x - max(x, axis=axis, keepdims=true)
    return: shifted - log(sum(exp(shifted), axis=axis, keepdims=true))

  relu(x): maximum(x, 0)
  # Devices need not support infinity, so the exponential is bounded.
  sigmoid(x): 1 / (1 + exp(minimum(-x, 80)))
  silu(x): x * sigmoid(x)
  gelu(x): 0.5 * x * (1 + erf(x * sqrt(0.5)))
  gelu_tanh(x): 0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3)))
  # Computing 1 + x loses the precision of a small x.
  log1p(x): where(abs(x) < 0.01, x * (1 - x * (0.5 - x / 3)), log(1 + x))
  softplus(x): maximum(x, 0) + log1p(exp(-abs(x)))

  # A language model's depthwise convolution over each sequence, with weight[channels, size] or a unit axis more.
  causal_conv(x, weight, bias=null):
    filters: reshape(weight, [x.shape[1], -1])
    convolved: sum(recent(x, filters.shape[1]) * filters, axis=-1)
    return: convolved if bias is null else convolved + bias

  split_heads(x, size): reshape(x, [len(x), -1, size])
  join_heads(x): reshape(x, [len(x), -1])

  # The rows `indices` of the cosines and the signed sines of `angles`, with each value twice along `axis`.
  rotation_rows(angles, indices, axis, gain=1):
    cosines: take(stack([cos(angles), cos(angles)], axis) * gain, indices, axis=0)
    sines: take(stack([-sin(angles), sin(angles)], axis) * gain, indices, axis=0)
    return: "[cosines, sines]"

  # The same for a long context, as the sum of two angles from tables of 512 and length / 512 rows.
  summed_rotation_rows(positions, frequencies, length, axis, gain):
    high: rotation_rows(arange(0, length, 512)[:, None] * frequencies, positions // 512, axis)
    low: rotation_rows(arange(512)[:, None] * frequencies, positions % 512, axis, gain)
    return: "[high[0] * low[0] - high[1] * low[1], high[1] * low[0] + high[0] * low[1]]"

  # From rotation rows for each axis of a position, those of the axis that each frequency follows.
  select_position_axes(rows, axes, axis):
    sum(where(arange(rows.shape[1])[:, None, None] == stack([axes, axes], axis), rows, 0), axis=1)

  # Rotates x[tokens, heads, size] by position: one pair of values per frequency. The rest of a head is unchanged.
  # A pair is two adjacent values, or one from each half of the rotated part. `gain` scales that part.
  # The angles cover `length` positions, so their sines and cosines fold into tables computed in float64.
  # If `positions` is [tokens, axes], `axes` gives each frequency the index of the axis that it follows.
  rope(x, positions, frequencies, adjacent=false, length=context, gain=1, axes=null):
    axis: -1 if adjacent else -2
    rows: >
      rotation_rows(arange(length)[:, None] * frequencies, positions, axis, gain) if length <= 8192
      else summed_rotation_rows(positions, frequencies, length, axis, gain)
    cosines: rows[0] if positions.ndim == 1 else select_position_axes(rows[0], axes, axis)
    sines: rows[1] if positions.ndim == 1 else select_position_axes(rows[1], axes, axis)
    size: cosines.shape[1] * cosines.shape[2]
    pairs: reshape(x[..., :size], x.shape[:2] + cosines.shape[1:])
    swapped: pairs[..., ::-1] if adjacent else pairs[..., ::-1, :]
    rotated: reshape(pairs * cosines[:, None] + swapped * sines[:, None], x.shape[:2] + [size])
    return: rotated if size == x.shape[2] else concatenate([rotated, x[..., size:]], -1)

  # `rope` for an encoder's x[texts, tokens, heads, size], where each text starts at position 0.
  rope_batch(x, frequencies, gain=1):
    positions: reshape(broadcast_to(arange(x.shape[1]), x.shape[:2]), -1)
    rotated: rope(reshape(x, [-1] + x.shape[2:]), positions, frequencies, length=x.shape[1], gain=gain)
    return: reshape(rotated, x.shape)

  rope_frequencies(size, base): base ** (arange(0, size, 2) / -size)

  # Llama 3 divides low frequencies by `factor`, leaves high ones unchanged, and interpolates in between.
  llama3_frequencies(frequencies, factor, low, high, trained_context):
    unscaled_fraction: clip((trained_context * frequencies / (2 * pi) - low) / (high - low), 0, 1)
    return: frequencies * (unscaled_fraction + (1 - unscaled_fraction) / factor)

  # YaRN keeps frequencies with over `fast` rotations in the original context, and scales those with under `slow`.
  yarn_frequencies(size, base, factor, trained_context, fast=32, slow=1, truncate=true):
    first: size * log(trained_context / (2 * pi * fast)) / (2 * log(base))
    last: size * log(trained_context / (2 * pi * slow)) / (2 * log(base))
    low: maximum(floor(first) if truncate else first, 0)
    high: minimum(ceil(last) if truncate else last, size - 1)
    scaled_fraction: clip((arange(size // 2) - low) / (high - low or 0.001), 0, 1)
    return: rope_frequencies(size, base) * (1 - scaled_fraction + scaled_fraction / factor)

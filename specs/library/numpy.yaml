# NumPy functions that are defined in a few lines from the built-in functions.
spec: 1

blocks:
  square(x): x * x
  sign(x): where(x != x, x, astype((x > 0) - (x < 0), x.dtype))
  log2(x): log(x) / log(2)
  log10(x): log(x) / log(10)

  tan(x): sin(x) / cos(x)
  arctan(x): arctan2(x, 1)
  arcsin(x): arctan2(x, sqrt((1.0 - x) * (1.0 + x)))
  arccos(x): arctan2(sqrt((1.0 - x) * (1.0 + x)), x)

  # Near 0, where 1 + x would round, the series of 2 * atanh(t) is used.
  log1p(x):
    t: x / (2.0 + x)
    series: 2 * t * (1 + t ** 2 * (1 / 3 + t ** 2 * (1 / 5 + t ** 2 * (1 / 7 + t ** 2 / 9))))
    return: where(abs(x) < 0.25, series, log(1.0 + x))

  expm1(x): where(abs(x) < 0.75, 2 * tanh(x / 2) / (1 - tanh(x / 2)), exp(x) - 1)

  isnan(x): x != x
  isfinite(x): ~isnan(x - x)
  isinf(x): ~(isfinite(x) | isnan(x))

  # Rounds half to even.
  round(a):
    lower: floor(a)
    return: lower + ((a - lower > 0.5) | ((a - lower == 0.5) & (lower % 2 == 1)))

  any(a, axis=null, keepdims=false): sum(a != 0, axis, keepdims=keepdims) > 0
  all(a, axis=null, keepdims=false): sum(a == 0, axis, keepdims=keepdims) == 0
  var(a, axis=null, keepdims=false): mean(abs(a - mean(a, axis, keepdims=true)) ** 2, axis, keepdims=keepdims)
  std(a, axis=null, keepdims=false): sqrt(var(a, axis, keepdims))
  median(a, axis=null, keepdims=false): quantile(a, 0.5, axis, keepdims=keepdims)
  percentile(a, q, axis=null, keepdims=false): quantile(a, astype(q, f32) / 100, axis, keepdims=keepdims)
  nansum(a, axis=null, keepdims=false): sum(where(isnan(a), 0, a), axis, keepdims=keepdims)
  nanmean(a, axis=null, keepdims=false): nansum(a * 1.0, axis, keepdims) / sum(~isnan(a), axis, keepdims=keepdims)

  # Any norm of vectors, and the Frobenius norm of matrices.
  norm(x, ord=null, axis=null, keepdims=false):
    magnitudes: astype(abs(x), f32)
    axis_count: x.ndim if axis is null else axis.size
    p: >-
      2 if ord is null or (ord == 'fro' and axis_count == 2) else ord if axis_count == 1
      else refuse('ord must be null or fro, except along one axis')
    return: >-
      max(magnitudes, axis, keepdims=keepdims) if p == inf else min(magnitudes, axis, keepdims=keepdims) if p == -inf
      else sum(astype(x != 0, f32), axis, keepdims=keepdims) if p == 0
      else sum(magnitudes ** p, axis, keepdims=keepdims) ** (1 / p)

  outer(a, b): reshape(a, [-1, 1]) * reshape(b, -1)

  zeros_like(a): zeros(a.shape, a.dtype)
  ones_like(a): ones(a.shape, a.dtype)
  full(shape, fill_value): broadcast_to(fill_value, shape)
  linspace(start, stop, num=50): start + arange(num) * ((stop - start) / maximum(num - 1, 1))
  eye(N): astype(arange(N)[:, None] == arange(N), f32)
  tril(m, k=0): where(arange(m.shape[-2])[:, None] + k >= arange(m.shape[-1]), m, zeros_like(m))
  triu(m, k=0): where(arange(m.shape[-2])[:, None] + k <= arange(m.shape[-1]), m, zeros_like(m))

  expand_dims(a, axis): stack([a], axis)

  roll(a, shift, axis=null):
    length: a.size if axis is null else a.shape[axis]
    return: reshape(take(a, (arange(length) - shift) % length, axis), a.shape)

  # A matrix with the vector v on diagonal k, or diagonal k of the matrix v.
  diag(v, k=0):
    row: maximum(-k, 0) if v.ndim in [1, 2] else refuse('v must have one or two axes')
    column: maximum(k, 0)
    steps: arange(len(v) + abs(k) if v.ndim == 1 else minimum(len(v) - row, v.shape[1] - column))
    return: >-
      where(steps[:, None] + k == steps, pad(v, [column, row]), zeros([], v.dtype)) if v.ndim == 1
      else v[steps + row, steps + column]

  # Tiles axis -1 - i, which it adds if necessary.
  tile_axis(a, i, reps):
    shape: "[1] + a.shape if a.ndim == i else a.shape"
    outer_shape: shape[:-1 - i]
    inner_shape: shape[-1 - i:]
    copies: broadcast_to(reshape(a, outer_shape + [1] + inner_shape), outer_shape + [reps[-1 - i]] + inner_shape)
    return: reshape(copies, outer_shape + [reps[-1 - i] * inner_shape[0]] + inner_shape[1:])

  tile(A, reps): repeat(partial(tile_axis, reps=reps if reps.ndim else [reps]), reps.size, A)

  first_difference(a, axis):
    pairs: sliding_window_view(a, 2, axis) if a.shape[axis] > 1 else stack([take(a, [], axis), take(a, [], axis)], -1)
    return: pairs[..., 1] != pairs[..., 0] if a.dtype == bool else pairs[..., 1] - pairs[..., 0]

  diff(a, n=1, axis=-1): repeat(partial(first_difference, axis=axis), n, a)

  # Advances `count` by `largest_step >> i` if that many further elements of `a` precede v. NaN is the largest.
  bisection_step(count, i, a, v, is_right, largest_step):
    candidate: count + (largest_step >> i)
    element: a[minimum(candidate, len(a)) - 1]
    precedes: (element <= v) | isnan(v) if is_right else (element < v) | (isnan(v) & ~isnan(element))
    return: where((candidate <= len(a)) & precedes, candidate, count)

  searchsorted(a, v, side='left'):
    is_right: side == 'right' if side in ['left', 'right'] else refuse('side must be left or right')
    step_count: astype(log2(len(a) + 0.5) + 1, i32) if a.ndim == 1 else refuse('a must have one axis')
    step: partial(bisection_step, a=a, v=broadcast_to(v, v.shape), is_right=is_right, largest_step=2 ** step_count // 2)
    return: repeat(step, step_count, zeros(v.shape, i32))

  interp(x, xp, fp, left=null, right=null):
    points: astype(x, f32) if xp.shape == fp.shape and len(xp) else refuse('xp and fp must have one length, above 0')
    low: maximum(searchsorted(xp, points, 'right') - 1, 0)
    high: minimum(low + 1, len(xp) - 1)
    slope: (fp[high] * 1.0 - fp[low]) / (xp[high] - xp[low])
    inside: where(points == xp[low], fp[low], fp[low] + slope * (points - xp[low]))
    below: where(points < xp[0], fp[0] if left is null else left, inside)
    return: where(points > xp[-1], fp[-1] if right is null else right, below)

  # The mask keeps an infinite or NaN tap from meeting the padding.
  convolve(a, v, mode='full'):
    pair: "[a, v] if a.ndim == v.ndim == 1 and len(a) and len(v) else refuse('a and v must be non-empty vectors')"
    signal: broadcast_to(pair[1 if len(v) > len(a) else 0], maximum(len(a), len(v)))
    taps: pair[0 if len(v) > len(a) else 1][::-1]
    padding: >-
      len(taps) - 1 if mode == 'full' else [len(taps) // 2, (len(taps) - 1) // 2] if mode == 'same'
      else 0 if mode == 'valid' else refuse('mode must be full, same or valid')
    mask: sliding_window_view(pad(ones(len(signal), bool), padding), len(taps))
    products: sliding_window_view(pad(signal, padding), len(taps)) * taps
    return: astype(sum(where(mask, products, 0), axis=1), products.dtype)

  fftfreq(n, d=1.0): ((arange(n) + n // 2) % n - n // 2) / (n * d)
  rfftfreq(n, d=1.0): arange(n // 2 + 1) / (n * d)

  # Rolls axis i of `axes` by half its length, in the direction of `sign`.
  roll_half(x, i, axes, sign): roll(x, sign * (x.shape[axes[i]] // 2), axes[i])
  roll_halves(x, axes, sign):
    indices: "[0, 1, 2, 3, 4, 5, 6, 7][:x.ndim] if axes is null else axes if axes.ndim else [axes]"
    return: repeat(partial(roll_half, axes=indices, sign=sign), len(indices), x)

  fftshift(x, axes=null): roll_halves(x, axes, 1)
  ifftshift(x, axes=null): roll_halves(x, axes, -1)
  hanning(M): ones(M) if M < 2 else sin(pi * arange(M) / (M - 1)) ** 2

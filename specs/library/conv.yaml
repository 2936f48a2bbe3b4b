# Convolution and pooling, on channels-last arrays: [batch, height, width, channels], or [batch, length, channels].
# Weights are in PyTorch's order: [out, in / groups, height, width]. A size, a stride, a padding or a dilation is a
# number or [along height, along width], and a padding may also be [[top, bottom], [left, right]].
spec: 1

blocks:
  pair(n): (n if len(n) == 2 else refuse('expected a number, or a list of two')) if n.ndim else [n, n]
  positive_pair(n):
    pair(n) if minimum(pair(n)[0], pair(n)[1]) > 0 else refuse('a size, a stride or a dilation is at least 1')

  # A view of each output's input window: [batch, rows, columns, window height, window width, channels].
  patches(x, size, stride=1, padding=0, dilation=1, fill=0):
    k: positive_pair(size)
    s: positive_pair(stride)
    d: positive_pair(dilation)
    padded: pad(x, [[0, 0], pair(pair(padding)[0]), pair(pair(padding)[1]), [0, 0]], constant_values=fill)
    windows: sliding_window_view(padded, [(k[0] - 1) * d[0] + 1, (k[1] - 1) * d[1] + 1], axis=[1, 2])
    return: transpose(windows, [0, 1, 2, 4, 5, 3])[:, ::s[0], ::s[1], ::d[0], ::d[1]]

  # Each output channel sums over its group of input channels. Groups of one channel need no matmul.
  mix_patches(seen, weight, groups):
    grouped: reshape(seen, seen.shape[:5] + [groups, weight.shape[1]])
    filters: reshape(weight, [groups, -1] + weight.shape[1:])
    return: sum(seen * transpose(weight[:, 0], [1, 2, 0]), axis=[3, 4]) if groups == len(weight) == seen.shape[5]
      else reshape(einsum('nhwijgc,gocij->nhwgo', grouped, filters), seen.shape[:3] + [len(weight)])

  conv2d(x, weight, bias=null, stride=1, padding=0, dilation=1, groups=1):
    mixed: mix_patches(patches(x, weight.shape[2:], stride, padding, dilation), weight, groups)
    return: mixed if bias is null else mixed + bias

  max_pool2d(x, size, stride=null, padding=0, dilation=1):
    max(patches(x, size, size if stride is null else stride, padding, dilation, fill=-inf), axis=[3, 4])

  # Padding counts as zeros.
  avg_pool2d(x, size, stride=null, padding=0):
    mean(patches(x, size, size if stride is null else stride, padding), axis=[3, 4])

  conv1d(x, weight, bias=null, stride=1, padding=0, dilation=1, groups=1):
    conv2d(x[:, None], weight[:, :, None], bias, [1, stride], [[0, 0], pair(padding)], [1, dilation], groups)[:, 0]

  max_pool1d(x, size, stride=null, padding=0, dilation=1):
    max_pool2d(x[:, None], [1, size], stride and [1, stride], [[0, 0], pair(padding)], [1, dilation])[:, 0]

  avg_pool1d(x, size, stride=null, padding=0):
    avg_pool2d(x[:, None], [1, size], stride and [1, stride], [[0, 0], pair(padding)])[:, 0]

  # A convolution's weight and bias with the following batch norm folded in. Both are computed once, at load time.
  with_batch_norm(weight, gain, shift, average, variance, eps=1e-5):
    scale: gain / sqrt(variance + eps)
    return: "[weight * reshape(scale, [-1] + [1, 1, 1][: weight.ndim - 1]), shift - average * scale]"

# Each output is a case of device_cases.py. The sizes leave partial tiles, and allow each variant's largest workgroup.
spec: 1
import: [nn]

inputs:
  rows: f32[3, 4112]
  grid: f32[272, 257]
  query: f32[1, 4, 64]
  keys: f32[1100, 2, 64]
  values: f32[1100, 2, 64]
  small: f32[256]
  special: f32[8]

graph:
  reduction: rows * sum(rows * rows, axis=1, keepdims=true) / 4112 - max(rows, axis=1, keepdims=true)
  elementwise: grid[::-1] * 2 + grid.reshape(257, 272).T
  attended: attention(query, keys, values)
  scan: cumsum(rows, 1)
  sorted: argsort(rows[0, :2100])
  few_bins: bincount(astype(rows[0] > 0, i32), rows[1], 5)
  many_bins: bincount(astype(rows[0] > 0, i32), rows[1], 49999)
  segments: segment_reduce(rows[0], minimum(arange(66) ** 2, 4112))
  spectrum: max(fft(rows[:, :64]).real, axis=1)
  functions: >-
    stack([tanh(small * 30), sigmoid(small * 30), erf(small), sin(small * 9999), cos(small), exp(small) / 20,
    log(abs(small)), 2 ** small, small % 0.7])
  masked: softmax(where(small > 0, small, -inf))
  nonfinite: stack([maximum(special, 0), minimum(special, 0), tanh(special), sin(special), exp(special)])

outputs:
  [reduction, elementwise, attended, scan, sorted, few_bins, many_bins, segments, spectrum, functions, masked, nonfinite]

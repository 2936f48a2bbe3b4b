plan: 1
for: "scores.yaml: N=1024, on NVIDIA H100 80GB HBM3"
kernels:
  - kernel: matvec
    config: {int8: 0, threads: 128, lanes: 8, span: 8, rows: 2, tokens: 4, unroll: 1, subgroup: 32}
    values:
      - centred = reduce f32[1024]
      - centred = divide f32[1024, 1]
      - centred = subtract f32[1024, 64]
      - scores = product f32[1024, 10]
      - scores = reduce f32[1024]
      - scores = sqrt f32[1024, 1]
      - scores = divide f32[1024, 10]
      - best = reduce i32[1024]

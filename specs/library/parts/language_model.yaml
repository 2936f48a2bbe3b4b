# A causal language model's inputs and output head, with the weights of `transformer`.
spec: 1
include: [transformer]

params:
  is_causal: {gguf: attention.causal, hf: is_causal, default: true, one_of: [true]}

weights:
  head: {shape: [vocab, width], gguf: output.weight, hf: lm_head.weight, default: embedding, required: not tied}

inputs:
  tokens: i32[T]
  positions: i32[T]

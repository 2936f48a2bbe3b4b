# BERT as a cross-encoder: a query and a document are one sequence, whose first token gives a relevance score.
spec: 1
include: [bert]

checkpoint:
  gguf: {architecture: bert, has: cls.output.weight}
  hf: {architecture: bert, has: classifier.weight, prefix: bert., ignore: embeddings.position_ids}

params:
  label_count: {gguf: classifier.output_labels.length, hf: [id2label.length, num_labels], default: 1, one_of: [1]}
  modules:     {hf: sentence_transformers.modules, default: Transformer, one_of: [Transformer]}
  hf_pooling: "'cls'"
  gguf_pooling: null

weights:
  # Older versions of llama.cpp's converter omit the pooler, without which the scores are wrong.
  w_pooler: {shape: [width, width], gguf: cls.weight,        hf: pooler.dense.weight}
  b_pooler: {shape: [width],        gguf: cls.bias,          hf: pooler.dense.bias}
  w_score:  {shape: [1, width],     gguf: cls.output.weight, hf: classifier.weight}
  b_score:  {shape: [1],            gguf: cls.output.bias,   hf: classifier.bias}

inputs:
  token_types: i32[B, T]

graph:
  features: tanh(linear(pooled, w_pooler, b_pooler))
  scores: linear(features, w_score, b_score)[:, 0]

outputs: [scores]

# A text encoder's inputs, and the pooling of its `hidden` states f32[B, T, width] into `embeddings`.
spec: 1

params:
  max_seq_length: {hf: sentence_transformers.max_seq_length, default: max_positions}
  max_length: minimum(max_seq_length, max_positions)
  modules:
    hf: sentence_transformers.modules
    default: Transformer+Pooling
    one_of: [Transformer+Pooling, Transformer+Pooling+Normalize]
  hf_pooling:
    hf: sentence_transformers.pooling
    default: mean
    one_of: [mean, mean_tokens, cls, cls_token, max, max_tokens, mean_sqrt_len_tokens, lasttoken]
  include_prompt: {hf: sentence_transformers.include_prompt, default: true, one_of: [true]}
  gguf_pooling: {gguf: pooling_type, default: 1, one_of: [1, 2, 3]}
  pooling: "'cls' if gguf_pooling == '2' else 'lasttoken' if gguf_pooling == '3' else hf_pooling"
  # GGUF does not record the normalization. llama.cpp applies it by default.
  is_normalized: format == 'gguf' or modules != 'Transformer+Pooling'

inputs:
  tokens: i32[B, T]
  lengths: i32[B]

graph:
  is_text: arange(T)[:, None] < lengths[:, None, None]
  is_last: arange(T)[:, None] == lengths[:, None, None] - 1
  count: maximum(lengths[:, None], 1)
  pooled: hidden[:, 0] if pooling in ['cls', 'cls_token']
    else max(where(is_text, hidden, -1e9), axis=1) if pooling in ['max', 'max_tokens']
    else sum(where(is_text, hidden * is_last, 0), axis=1) if pooling == 'lasttoken'
    else sum(where(is_text, hidden, 0), axis=1) / (sqrt(count) if pooling == 'mean_sqrt_len_tokens' else count)
  embeddings: pooled / maximum(sqrt(sum(pooled ** 2, axis=-1, keepdims=true)), 1e-12) if is_normalized else pooled

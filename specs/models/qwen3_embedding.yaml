# Qwen3-Embedding: Qwen3's causal layers over a padded batch of texts, pooled at the last token.
spec: 1
import: [nn, decoder, rotary]
include: [transformer, pooling]

checkpoint:
  gguf: {architecture: qwen3, has: qwen3.pooling_type, ignore: output.weight}
  hf: {architecture: qwen3, has: sentence_transformers, prefix: model., ignore: lm_head.weight}

params:
  max_positions: max_context
  has_window: {hf: use_sliding_window, default: false, one_of: [false]}
  is_causal:  {gguf: attention.causal, hf: is_causal, default: true, one_of: [true]}

blocks:
  project_heads(x, weight): reshape(linear(x, weight), [B, T, -1, head_dim])
  rotate(x, gain): rope_batch(rms_norm(x, gain, eps), frequencies, rope_gain)

  layer(x, i):
    normed: rms_norm(x, attn_norm[i], eps)
    q: rotate(project_heads(normed, wq[i]), q_norm[i])
    k: rotate(project_heads(normed, wk[i]), k_norm[i])
    v: project_heads(normed, wv[i])
    attended: attention(q, k, v, causal=true, lengths=lengths)
    mixed: x + linear(reshape(attended, [B, T, q_width]), wo[i])
    down: feed_forward(rms_norm(mixed, ffn_norm[i], eps), i)
    return: mixed + down

graph:
  frequencies: scaled_frequencies(head_dim)
  hidden: rms_norm(repeat(layer, layers, embedding[tokens]), final_norm, eps)

outputs: [embeddings]

# Gemma 2: sliding-window and full attention alternate, with a soft cap on the attention scores.
spec: 1
import: [nn, rotary, attention]
include: [gemma]

checkpoint:
  gguf: {architecture: gemma2, peft: true}
  hf: {architecture: gemma2, prefix: model.}

params:
  window:    {gguf: attention.sliding_window, hf: sliding_window, default: 4096}
  score_cap: {gguf: attn_logit_softcapping,   hf: attn_logit_softcapping, default: null}
  # GGUF does not store this. Only the 27B model, with its 46 layers, differs from the head size.
  query_scalar:
    hf: query_pre_attn_scalar
    default: 256 if format == 'hf' else width // heads if layers == 46 else head_dim

blocks:
  rotate(x): rope(split_heads(x, head_dim), positions, frequencies, gain=rope_gain)

  layer(x, i):
    is_local: layer_types[i] == 'sliding_attention' if layer_types else i % 2 == 0
    normed: norm(x, attn_norm[i])
    q: rotate(linear(normed, wq[i]))
    k: rotate(linear(normed, wk[i]))
    v: split_heads(linear(normed, wv[i]), head_dim)
    attended: attention(q, cache(k), cache(v), query_scalar ** -0.5, window if is_local else null, score=soft_cap(score_cap))
    out: linear(join_heads(attended), wo[i])
    mixed: x + norm(out, post_attn_norm[i])
    down: feed_forward(norm(mixed, ffn_norm[i]), i)
    return: mixed + norm(down, post_ffn_norm[i])

graph:
  frequencies: scaled_frequencies(head_dim)
  hidden: repeat(layer, layers, embedding[tokens] * sqrt(width))
  logits: cap_logits(norm(hidden, final_norm) @ head.T)

outputs: [logits]

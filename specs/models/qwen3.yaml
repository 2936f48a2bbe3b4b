# Qwen3: Llama's layer, with a norm on each head of Q and K.
spec: 1
import: [nn, decoder, rotary]
include: [language_model]

checkpoint:
  gguf: {architecture: qwen3, peft: true}
  hf: {architecture: qwen3, prefix: model.}

params:
  has_window:  {hf: use_sliding_window, default: false}
  window:      {hf: sliding_window, default: null}
  full_layers: {hf: max_window_layers, default: 28}

blocks:
  rotate(x, norm): rope(rms_norm(split_heads(x, head_dim), norm, eps), positions, frequencies, gain=rope_gain)

  layer(x, i):
    normed: rms_norm(x, attn_norm[i], eps)
    q: rotate(linear(normed, wq[i]), q_norm[i])
    k: rotate(linear(normed, wk[i]), k_norm[i])
    v: split_heads(linear(normed, wv[i]), head_dim)
    attended: attention(q, cache(k), cache(v), window=window if has_window and slides(i, i >= full_layers) else null)
    mixed: x + linear(join_heads(attended), wo[i])
    renormed: rms_norm(mixed, ffn_norm[i], eps)
    gate: silu(linear(renormed, w_gate[i]))
    up: linear(renormed, w_up[i])
    down: linear(gate * up, w_down[i])
    return: mixed + down

graph:
  frequencies: scaled_frequencies(head_dim)
  embedded: embedding[tokens]
  hidden: repeat(layer, layers, embedded)
  logits: rms_norm(hidden, final_norm, eps) @ head.T

outputs: [logits]

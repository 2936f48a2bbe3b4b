# Phi-3, Phi-3.5 and Phi-4: Llama's layer, with one matrix for Q, K and V, and one for the gate and up.
spec: 1
import: [nn, decoder, rotary]
include: [language_model]

checkpoint:
  gguf: {architecture: phi3, peft: true}
  hf: {architecture: phi3, prefix: model.}

params:
  window:        {gguf: attention.sliding_window, hf: sliding_window, default: null}
  rope_fraction: {hf: [rope_parameters.partial_rotary_factor, partial_rotary_factor], default: 1}
  rope_size:     {gguf: rope.dimension_count, default: "astype(head_dim * rope_fraction, i32)"}
  qkv_width: q_width + 2 * kv_width
  # An mlx-lm setting: the two values of a rotated pair are adjacent.
  rope_traditional: {hf: rope_traditional, default: false}

weights:
  w_qkv:         {shape: [qkv_width, width], gguf: blk.*.attn_qkv.weight, hf: layers.*.self_attn.qkv_proj.weight}
  w_gate_up:     {shape: [2 * ffn, width],   gguf: blk.*.ffn_up.weight,   hf: layers.*.mlp.gate_up_proj.weight}
  short_factors: {shape: [rope_size // 2],   gguf: rope_factors_short.weight, default: longrope_short}
  long_factors:  {shape: [rope_size // 2],   gguf: rope_factors_long.weight, default: longrope_long}

blocks:
  rotate(x): rope(split_heads(x, head_dim), positions, frequencies, adjacent=rope_traditional, gain=rope_gain)

  layer(x, i):
    wq: w_qkv[i][:q_width]
    wk: w_qkv[i][q_width:-kv_width]
    wv: w_qkv[i][-kv_width:]
    w_gate: w_gate_up[i][:ffn]
    w_up: w_gate_up[i][ffn:]
    normed: rms_norm(x, attn_norm[i], eps)
    q: rotate(linear(normed, wq))
    k: rotate(linear(normed, wk))
    v: split_heads(linear(normed, wv), head_dim)
    attended: attention(q, cache(k), cache(v), window=window or null)
    mixed: x + linear(join_heads(attended), wo[i])
    renormed: rms_norm(mixed, ffn_norm[i], eps)
    gate: silu(linear(renormed, w_gate))
    up: linear(renormed, w_up)
    down: linear(gate * up, w_down[i])
    return: mixed + down

graph:
  frequencies: scaled_frequencies(rope_size, short=short_factors, long=long_factors)
  embedded: embedding[tokens]
  hidden: repeat(layer, layers, embedded)
  logits: rms_norm(hidden, final_norm, eps) @ head.T

outputs: [logits]

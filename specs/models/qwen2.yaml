# Qwen2 and Qwen2.5: Llama's layer, with biases on Q, K and V.
spec: 1
import: [nn, decoder, rotary]

checkpoint:
  gguf: {architecture: qwen2}
  hf: {architecture: qwen2, prefix: model.}

params:
  windowed:    {hf: use_sliding_window, default: false}
  window:      {hf: sliding_window, default: null}
  full_layers: {hf: max_window_layers, default: 28}
  # An mlx-lm setting: the two values of a rotated pair are adjacent.
  rope_traditional: {hf: rope_traditional, default: false}

weights:
  embedding:  {shape: [vocab, width],    gguf: token_embd.weight,        hf: embed_tokens.weight}
  attn_norm:  {shape: [width],           gguf: blk.*.attn_norm.weight,   hf: layers.*.input_layernorm.weight}
  wq:         {shape: [q_width, width],  gguf: blk.*.attn_q.weight,      hf: layers.*.self_attn.q_proj.weight}
  wk:         {shape: [kv_width, width], gguf: blk.*.attn_k.weight,      hf: layers.*.self_attn.k_proj.weight}
  wv:         {shape: [kv_width, width], gguf: blk.*.attn_v.weight,      hf: layers.*.self_attn.v_proj.weight}
  bq:         {shape: [q_width],         gguf: blk.*.attn_q.bias,        hf: layers.*.self_attn.q_proj.bias}
  bk:         {shape: [kv_width],        gguf: blk.*.attn_k.bias,        hf: layers.*.self_attn.k_proj.bias}
  bv:         {shape: [kv_width],        gguf: blk.*.attn_v.bias,        hf: layers.*.self_attn.v_proj.bias}
  wo:         {shape: [width, q_width],  gguf: blk.*.attn_output.weight, hf: layers.*.self_attn.o_proj.weight}
  ffn_norm:   {shape: [width],           gguf: blk.*.ffn_norm.weight,    hf: layers.*.post_attention_layernorm.weight}
  w_gate:     {shape: [ffn, width],      gguf: blk.*.ffn_gate.weight,    hf: layers.*.mlp.gate_proj.weight}
  w_up:       {shape: [ffn, width],      gguf: blk.*.ffn_up.weight,      hf: layers.*.mlp.up_proj.weight}
  w_down:     {shape: [width, ffn],      gguf: blk.*.ffn_down.weight,    hf: layers.*.mlp.down_proj.weight}
  final_norm: {shape: [width],           gguf: output_norm.weight,       hf: norm.weight}
  head:       {shape: [vocab, width],    gguf: output.weight,            hf: lm_head.weight, default: embedding, required: not tied}

inputs:
  tokens: i32[T]
  positions: i32[T]

blocks:
  rotate(x): rope(split_heads(x, head_dim), positions, frequencies, adjacent=rope_traditional, gain=rope_gain)

  layer(x, i):
    normed: rms_norm(x, attn_norm[i], eps)
    q: rotate(linear(normed, wq[i], bq[i]))
    k: rotate(linear(normed, wk[i], bk[i]))
    v: split_heads(linear(normed, wv[i], bv[i]), head_dim)
    attended: attention(q, cache(k), cache(v), window=window if windowed and slides(i, i >= full_layers) else null)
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

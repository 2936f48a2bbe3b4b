# Llama 1 to 3 and Mistral, and the models that share their architecture, such as SmolLM2.
spec: 1
import: [nn, decoder, rotary]
include: [language_model, image_inputs]

checkpoint:
  gguf: {architecture: llama, ignore: [v.*, mm.*], peft: true, interleaved: {wq: head_dim, wk: head_dim}}
  hf: {architecture: [llama, mistral, ministral], prefix: model., ignore: "*.rotary_emb.inv_freq"}

params:
  rope_size: {gguf: rope.dimension_count, default: head_dim}
  family:    {hf: model_type, default: null}
  window:    {gguf: attention.sliding_window, hf: sliding_window, default: null}
  ffn_bias:  {hf: mlp_bias, default: false}
  # An mlx-lm setting: the two values of a rotated pair are adjacent.
  rope_traditional: {hf: rope_traditional, default: false}

weights:
  b_gate: {shape: [ffn],   gguf: blk.*.ffn_gate.bias, hf: layers.*.mlp.gate_proj.bias, default: null, required: ffn_bias}
  b_up:   {shape: [ffn],   gguf: blk.*.ffn_up.bias,   hf: layers.*.mlp.up_proj.bias,   default: null, required: ffn_bias}
  b_down: {shape: [width], gguf: blk.*.ffn_down.bias, hf: layers.*.mlp.down_proj.bias, default: null, required: ffn_bias}
  rope_divisors: {shape: [rope_size // 2], gguf: rope_freqs.weight, default: 1}

blocks:
  # GGUF reorders the rows of Q and K, so that the two values of a pair are adjacent.
  rotate(x):
    rope(split_heads(x, head_dim), positions, frequencies, adjacent=format == 'gguf' or rope_traditional, gain=rope_gain)

  layer(x, i):
    normed: rms_norm(x, attn_norm[i], eps)
    q: rotate(linear(normed, wq[i], bq[i]))
    k: rotate(linear(normed, wk[i], bk[i]))
    v: split_heads(linear(normed, wv[i], bv[i]), head_dim)
    attended: attention(q, cache(k), cache(v), window=window if window and slides(i, family != 'llama') else null)
    mixed: x + linear(join_heads(attended), wo[i], bo[i])
    renormed: rms_norm(mixed, ffn_norm[i], eps)
    gate: silu(linear(renormed, w_gate[i], b_gate[i]))
    up: linear(renormed, w_up[i], b_up[i])
    down: linear(gate * up, w_down[i], b_down[i])
    return: mixed + down

graph:
  frequencies: scaled_frequencies(rope_size) / rope_divisors
  embedded: embed_images(embedding[tokens])
  hidden: repeat(layer, layers, embedded)
  logits: rms_norm(hidden, final_norm, eps) @ head.T

outputs: [logits]

entry_points:
  # SmolVLM's GGUF architecture is `llama`.
  encoder:
    when: projector_type == 'idefics3' or patch_shape is not null
    prefix: [model.vision_model.]
    include: [smolvlm_tower]
    outputs: [image_embeddings]

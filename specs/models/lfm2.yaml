# LFM2: most layers mix tokens with a gated short convolution, and the others with Qwen3's attention.
spec: 1
import: [nn, decoder, rotary]
include: [language_model]

checkpoint:
  gguf: {architecture: lfm2, ignore: [v.*, mm.*], peft: true}
  hf:
    architecture: [lfm2, lfm2_vl]
    section: text_config
    prefix: [model., model.language_model.]
    ignore: [vision_tower.*, multi_modal_projector.*]

params:
  eps:       {gguf: attention.layer_norm_rms_epsilon, hf: norm_eps}
  conv_size: {gguf: shortconv.l_cache,                hf: conv_L_cache}
  window:    {gguf: attention.sliding_window, default: null}
  tied:      {hf: [tie_embedding, tie_word_embeddings], default: true}
  has_bias:  {hf: conv_bias, default: false, one_of: [false]}
  # GGUF lists the KV heads per layer, and config.json gives ffn before an adjustment, so the tensors give these.
  kv_width: -1
  ffn: -1

weights:
  attn_norm:  {shape: [width],            gguf: blk.*.attn_norm.weight,   hf: layers.*.operator_norm.weight}
  q_norm:     {shape: [head_dim],         gguf: blk.*.attn_q_norm.weight, hf: layers.*.self_attn.q_layernorm.weight}
  k_norm:     {shape: [head_dim],         gguf: blk.*.attn_k_norm.weight, hf: layers.*.self_attn.k_layernorm.weight}
  wo:         {shape: [width, q_width],   gguf: blk.*.attn_output.weight, hf: layers.*.self_attn.out_proj.weight}
  w_in:       {shape: [3 * width, width], gguf: blk.*.shortconv.in_proj.weight,  hf: layers.*.conv.in_proj.weight, default: null}
  w_conv:     {shape: [width, conv_size], gguf: blk.*.shortconv.conv.weight,     hf: layers.*.conv.conv.weight}
  w_out:      {shape: [width, width],     gguf: blk.*.shortconv.out_proj.weight, hf: layers.*.conv.out_proj.weight}
  ffn_norm:   {shape: [width],            gguf: blk.*.ffn_norm.weight,    hf: layers.*.ffn_norm.weight}
  w_gate:     {shape: [ffn, width],       gguf: blk.*.ffn_gate.weight,    hf: layers.*.feed_forward.w1.weight}
  w_up:       {shape: [ffn, width],       gguf: blk.*.ffn_up.weight,      hf: layers.*.feed_forward.w3.weight}
  w_down:     {shape: [width, ffn],       gguf: blk.*.ffn_down.weight,    hf: layers.*.feed_forward.w2.weight}
  final_norm: {shape: [width],            gguf: token_embd_norm.weight,   hf: embedding_norm.weight}

blocks:
  rotate(x, gain): rope(rms_norm(split_heads(x, head_dim), gain, eps), positions, frequencies, gain=rope_gain)

  short_conv(x, i):
    gated: linear(x, w_in[i][:width]) * linear(x, w_in[i][-width:])
    gate: linear(x, w_in[i][width:-width])
    return: linear(gate * causal_conv(gated, w_conv[i]), w_out[i])

  self_attention(x, i):
    q: rotate(linear(x, wq[i]), q_norm[i])
    k: rotate(linear(x, wk[i]), k_norm[i])
    v: split_heads(linear(x, wv[i]), head_dim)
    attended: attention(q, cache(k), cache(v), window=window or null)
    return: linear(join_heads(attended), wo[i])

  layer(x, i):
    normed: rms_norm(x, attn_norm[i], eps)
    mixed: x + (self_attention(normed, i) if w_in[i] is null else short_conv(normed, i))
    down: feed_forward(rms_norm(mixed, ffn_norm[i], eps), i)
    return: mixed + down

graph:
  frequencies: scaled_frequencies(head_dim, 1e6)
  hidden: repeat(layer, layers, embedding[tokens])
  logits: rms_norm(hidden, final_norm, eps) @ head.T

outputs: [logits]

# GPT-NeoX, as a user would write it: a parallel residual, a partial rope, and Q, K and V interleaved by head.
spec: 1
import: [nn, decoder, rotary]

checkpoint:
  hf: {architecture: gpt_neox, prefix: gpt_neox.}

params:
  eps: {hf: layer_norm_eps}
  rotary_share: {hf: [rope_parameters.partial_rotary_factor, rotary_pct]}
  parallel: {hf: use_parallel_residual, default: true}
  activation: {hf: hidden_act, one_of: [gelu]}
  rotary_size: astype(head_dim * rotary_share, i32)

weights:
  embedding: {shape: [vocab, width], hf: embed_in.weight}
  attn_norm: {shape: [width], hf: layers.*.input_layernorm.weight}
  attn_norm_b: {shape: [width], hf: layers.*.input_layernorm.bias}
  ffn_norm: {shape: [width], hf: layers.*.post_attention_layernorm.weight}
  ffn_norm_b: {shape: [width], hf: layers.*.post_attention_layernorm.bias}
  w_qkv: {shape: [3 * width, width], hf: layers.*.attention.query_key_value.weight}
  b_qkv: {shape: [3 * width], hf: layers.*.attention.query_key_value.bias}
  wo: {shape: [width, width], hf: layers.*.attention.dense.weight}
  bo: {shape: [width], hf: layers.*.attention.dense.bias}
  w_up: {shape: [ffn, width], hf: layers.*.mlp.dense_h_to_4h.weight}
  b_up: {shape: [ffn], hf: layers.*.mlp.dense_h_to_4h.bias}
  w_down: {shape: [width, ffn], hf: layers.*.mlp.dense_4h_to_h.weight}
  b_down: {shape: [width], hf: layers.*.mlp.dense_4h_to_h.bias}
  final_norm: {shape: [width], hf: final_layer_norm.weight}
  final_norm_b: {shape: [width], hf: final_layer_norm.bias}
  head: {shape: [vocab, width], hf: embed_out.weight}

inputs:
  tokens: i32[T]
  positions: i32[T]

blocks:
  rotate(x): rope(x, positions, scaled_frequencies(rotary_size), gain=rope_gain)

  layer(x, i):
    normed: layer_norm(x, attn_norm[i], attn_norm_b[i], eps)
    qkv: linear(normed, w_qkv[i], b_qkv[i]).reshape(T, heads, 3, head_dim)
    q: qkv[:, :, 0]
    k: qkv[:, :, 1]
    v: qkv[:, :, 2]
    attended: attention(rotate(q), cache(rotate(k)), cache(v))
    mixed: x + linear(join_heads(attended), wo[i], bo[i])
    ffn_in: layer_norm(x if parallel else mixed, ffn_norm[i], ffn_norm_b[i], eps)
    return: mixed + linear(gelu(linear(ffn_in, w_up[i], b_up[i])), w_down[i], b_down[i])

graph:
  hidden: repeat(layer, layers, embedding[tokens])
  logits: layer_norm(hidden, final_norm, final_norm_b, eps) @ head.T

outputs: [logits]

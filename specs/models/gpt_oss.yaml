# gpt-oss: sliding-window and full attention alternate, with a learned sink per head. Its experts have biases.
spec: 1
import: [nn, decoder, rotary]
include: [language_model, expert_layers]

checkpoint:
  gguf: {architecture: gpt-oss, peft: true}
  hf: {architecture: gpt_oss, prefix: model.}

params:
  window:       {gguf: attention.sliding_window, hf: sliding_window}
  swiglu_alpha: {hf: swiglu_alpha, default: 1.702}
  swiglu_limit: {hf: swiglu_limit, default: 7}
  attn_bias:    {hf: attention_bias, default: true}
  expert_ffn:   {gguf: expert_feed_forward_length, hf: intermediate_size}

weights:
  sinks:       {shape: [heads],          gguf: blk.*.attn_sinks.weight,          hf: layers.*.self_attn.sinks}
  ffn_norm:    {shape: [width],          gguf: blk.*.post_attention_norm.weight, hf: layers.*.post_attention_layernorm.weight}
  router:      {shape: [experts, width], gguf: blk.*.ffn_gate_inp.weight,        hf: layers.*.mlp.router.weight}
  router_bias: {shape: [experts],        gguf: blk.*.ffn_gate_inp.bias,          hf: layers.*.mlp.router.bias}
  b_gate:      {shape: [experts, expert_ffn], gguf: blk.*.ffn_gate_exps.bias}
  b_up:        {shape: [experts, expert_ffn], gguf: blk.*.ffn_up_exps.bias}
  b_down:      {shape: [experts, width],      gguf: blk.*.ffn_down_exps.bias, hf: layers.*.mlp.experts.down_proj_bias}
  # Safetensors interleave the rows of the gate and up matrices, and store float matrices transposed.
  b_gate_up:       {shape: [experts, 2 * expert_ffn],        hf: layers.*.mlp.experts.gate_up_proj_bias}
  w_gate_up_mxfp4: {shape: [experts, 2 * expert_ffn, width], hf: layers.*.mlp.experts.gate_up_proj_blocks}
  w_gate_up_float: {shape: [experts, width, 2 * expert_ffn], hf: layers.*.mlp.experts.gate_up_proj, default: null}
  w_down_float:    {shape: [experts, expert_ffn, width],     hf: layers.*.mlp.experts.down_proj, default: null}
  w_down_experts:  {shape: [experts, width, expert_ffn], gguf: blk.*.ffn_down_exps.weight, hf: layers.*.mlp.experts.down_proj_blocks}

blocks:
  rotate(x): rope(split_heads(x, head_dim), positions, frequencies, gain=rope_gain)
  get_experts(float_weights, weights, i): weights[i] if float_weights[i] is null else transpose(float_weights[i], [0, 2, 1])

  feed_forward(x, i):
    top: softmax_top_k(linear(x, router[i], router_bias[i]), experts_per_token)
    indices: top[1]
    gate_up: null if format == 'gguf'
      else routed(x[:, None], get_experts(w_gate_up_float, w_gate_up_mxfp4, i), indices) + b_gate_up[i][indices]
    gate: routed(x[:, None], get_gate_experts(i), indices) + b_gate[i][indices] if gate_up is null else gate_up[..., ::2]
    up: routed(x[:, None], get_up_experts(i), indices) + b_up[i][indices] if gate_up is null else gate_up[..., 1::2]
    clipped_gate: minimum(gate, swiglu_limit)
    gated: clipped_gate * sigmoid(swiglu_alpha * clipped_gate) * (clip(up, -swiglu_limit, swiglu_limit) + 1)
    bias: blend(b_down[i][indices], top[0])
    return: blend(routed(gated, get_experts(w_down_float, w_down_experts, i), indices), top[0]) + bias

  layer(x, i):
    normed: rms_norm(x, attn_norm[i], eps)
    q: rotate(linear(normed, wq[i], bq[i]))
    k: rotate(linear(normed, wk[i], bk[i]))
    v: split_heads(linear(normed, wv[i], bv[i]), head_dim)
    attended: attention(q, cache(k), cache(v), window=window if slides(i, i % 2 == 0) else null, sinks=sinks[i])
    mixed: x + linear(join_heads(attended), wo[i], bo[i])
    down: feed_forward(rms_norm(mixed, ffn_norm[i], eps), i)
    return: mixed + down

graph:
  frequencies: scaled_frequencies(head_dim, 150000)
  hidden: repeat(layer, layers, embedding[tokens])
  logits: rms_norm(hidden, final_norm, eps) @ head.T

outputs: [logits]

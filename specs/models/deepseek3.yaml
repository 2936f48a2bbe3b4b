# DeepSeek-V3 and GLM-4.7-Flash: latent attention, and a mixture of experts after the first few layers.
# The cache holds one latent vector per token. The matrices that would expand it apply to the queries and results instead.
spec: 1
import: [nn, decoder, rotary]
include: [language_model, sigmoid_routing]

checkpoint:
  gguf:
    architecture: deepseek2
    ignore: "blk.{draft_index}.*"
    unsupported:
      - when: {blk.*.exp_probs_b.bias.shape: null}
        reason: It has no routing bias, so it is a DeepSeek-V2 model.
  hf: {architecture: [deepseek_v3, glm4_moe_lite], prefix: model., ignore: "layers.{draft_index}.*"}

params:
  stored_layers:  {gguf: block_count,               hf: num_hidden_layers}
  draft_layers:   {gguf: nextn_predict_layers,      default: 0}
  draft_shape:    {gguf: blk.*.nextn.eh_proj.weight.shape, hf: layers.*.eh_proj.weight.shape, default: null}
  dense_layers:   {gguf: leading_dense_block_count, hf: first_k_dense_replace, default: 1 if format == 'hf' else 0}
  mlp_types:      {hf: mlp_layer_types, default: null}
  expert_period:  {hf: moe_layer_freq, default: 1, one_of: [1]}
  shared_experts: {gguf: expert_shared_count,       hf: n_shared_experts}
  q_rank:         {gguf: attention.q_lora_rank,     hf: q_lora_rank, default: null}
  kv_rank:        {gguf: attention.kv_lora_rank,    hf: kv_lora_rank}
  rope_size:      {gguf: rope.dimension_count,      hf: qk_rope_head_dim}
  hf_nope_size:   {hf: qk_nope_head_dim, default: null}
  head_dim:       {gguf: [attention.key_length_mla, attention.key_length], default: hf_nope_size + rope_size}
  value_size:     {gguf: [attention.value_length_mla, attention.value_length], hf: v_head_dim}
  is_adjacent:    {hf: rope_interleave, default: true}
  log_multiplier: {gguf: rope.scaling.yarn_log_multiplier, default: null}
  query_scaling:  {gguf: attention.temperature_scale, default: 0, one_of: [0, 0.0]}
  layers: stored_layers - draft_layers
  draft_index: layers if draft_shape else null
  nope_size: head_dim - rope_size
  q_width: heads * head_dim
  shared_ffn: shared_experts * expert_ffn
  # transformers gives the latent norms this epsilon, whatever the config states.
  latent_eps: 1e-6 if format == 'hf' else eps
  mscale_all: 10 * log_multiplier if log_multiplier else yarn_mscale_all
  score_scale: head_dim ** -0.5 * (yarn_gain(mscale_all) ** 2 if mscale_all and rope_type == 'yarn' else 1)

weights:
  wq_a:      {shape: [q_rank, width],   gguf: blk.*.attn_q_a.weight,       hf: layers.*.self_attn.q_a_proj.weight}
  q_norm:    {shape: [q_rank],          gguf: blk.*.attn_q_a_norm.weight,  hf: layers.*.self_attn.q_a_layernorm.weight}
  wq_b:      {shape: [q_width, q_rank], gguf: blk.*.attn_q_b.weight,       hf: layers.*.self_attn.q_b_proj.weight}
  kv_norm:   {shape: [kv_rank],         gguf: blk.*.attn_kv_a_norm.weight, hf: layers.*.self_attn.kv_a_layernorm.weight}
  wkv_a:     {shape: [kv_rank + rope_size, width],  gguf: blk.*.attn_kv_a_mqa.weight, hf: layers.*.self_attn.kv_a_proj_with_mqa.weight}
  wo:        {shape: [width, heads * value_size],   gguf: blk.*.attn_output.weight,   hf: layers.*.self_attn.o_proj.weight}
  wkv_b:     {shape: [heads * (nope_size + value_size), kv_rank], gguf: blk.*.attn_kv_b.weight, hf: layers.*.self_attn.kv_b_proj.weight}
  # Newer GGUF files split wkv_b into these.
  wk_b:      {shape: [heads, kv_rank, nope_size],  gguf: blk.*.attn_k_b.weight, default: null}
  wv_b:      {shape: [heads, value_size, kv_rank], gguf: blk.*.attn_v_b.weight}

blocks:
  rotate(x): rope(x, positions, frequencies, adjacent=is_adjacent, gain=1 if log_multiplier else rope_gain)

  # Multiplies each head of x by its own matrix of w[heads, rows, columns].
  project_heads(x, w): routed(x, w, broadcast_to(arange(heads), [T, heads]))

  latent_attention(x, i):
    kv_b: reshape(wkv_b[i], [heads, -1, kv_rank]) if wk_b[i] is null else null
    queries: linear(rms_norm(linear(x, wq_a[i]), q_norm[i], latent_eps), wq_b[i]) if q_rank else linear(x, wq[i])
    q: split_heads(queries, head_dim)
    absorbed: project_heads(q[..., :nope_size], wk_b[i] if kv_b is null else transpose(kv_b[:, :nope_size], [0, 2, 1]))
    latent: rms_norm(linear(x, wkv_a[i][:kv_rank]), kv_norm[i], latent_eps)
    k: rotate(linear(x, wkv_a[i][kv_rank:])[:, None])
    cached: cache(concatenate([latent[:, None], k], -1))
    attended: attention(concatenate([absorbed, rotate(q[..., nope_size:])], -1), cached, cached[..., :kv_rank], score_scale)
    v: project_heads(attended, wv_b[i] if kv_b is null else kv_b[:, nope_size:])
    return: linear(join_heads(v), wo[i])

  mix_experts(x, i):
    routing: route_tokens(x, i)
    shared: gated_mlp(x, w_gate_shared[i], w_up_shared[i], w_down_shared[i])
    return: apply_experts(x, i, routing) + shared

  layer(x, i):
    mixed: x + latent_attention(rms_norm(x, attn_norm[i], eps), i)
    renormed: rms_norm(mixed, ffn_norm[i], eps)
    is_dense: mlp_types[i] == 'dense' if mlp_types else i < dense_layers
    down: feed_forward(renormed, i) if is_dense else mix_experts(renormed, i)
    return: mixed + down

graph:
  frequencies: scaled_frequencies(rope_size)
  hidden: repeat(layer, layers, embedding[tokens])
  logits: rms_norm(hidden, final_norm, eps) @ head.T

outputs: [logits]

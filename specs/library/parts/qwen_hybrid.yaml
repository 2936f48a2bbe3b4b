# The token mixers of Qwen3.5 and Qwen4: gated DeltaNet layers, with a gated attention layer at a fixed interval.
spec: 1
import: [nn, decoder, rotary]
include: [language_model]

params:
  interval:      {gguf: full_attention_interval, hf: full_attention_interval, default: 4}
  is_recurrent:  {gguf: attention.recurrent_layers, default: null}
  draft_layers:  {gguf: nextn_predict_layers, default: 0}
  rope_fraction: {hf: [rope_parameters.partial_rotary_factor, partial_rotary_factor], default: 0.25}
  rope_size:     {gguf: rope.dimension_count, default: "astype(head_dim * rope_fraction, i32)"}
  conv_size:     {gguf: ssm.conv_kernel,    hf: linear_conv_kernel_dim}
  key_heads:     {gguf: ssm.group_count,    hf: linear_num_key_heads}
  key_size:      {gguf: ssm.state_size,     hf: linear_key_head_dim}
  value_heads:   {gguf: ssm.time_step_rank, hf: linear_num_value_heads}
  value_size:    {hf: linear_value_head_dim, default: null}
  value_width:   {gguf: ssm.inner_size, default: value_heads * value_size}
  key_width: key_heads * key_size
  channels: 2 * key_width + value_width
  # mlx-lm swaps the last two axes of conv1d weights [channels, 1, conv_size], and then adds 1 to norm weights.
  stored_conv_shape: {hf: layers.*.linear_attn.conv1d.weight.shape, default: null}
  is_mlx_layout: conv_size > 1 and stored_conv_shape == [channels, conv_size, 1]
  conv_shape: stored_conv_shape if is_mlx_layout else [channels, conv_size]

weights:
  wq:        {shape: [2 * q_width, width], gguf: blk.*.attn_q.weight,     hf: layers.*.self_attn.q_proj.weight}
  w_qkv:     {shape: [channels, width],    gguf: blk.*.attn_qkv.weight,   hf: layers.*.linear_attn.in_proj_qkv.weight}
  w_z:       {shape: [value_width, width], gguf: blk.*.attn_gate.weight,  hf: layers.*.linear_attn.in_proj_z.weight}
  w_step:    {shape: [value_heads, width], gguf: blk.*.ssm_alpha.weight,  hf: layers.*.linear_attn.in_proj_a.weight}
  w_rate:    {shape: [value_heads, width], gguf: blk.*.ssm_beta.weight,   hf: layers.*.linear_attn.in_proj_b.weight}
  step_bias: {shape: [value_heads],        gguf: blk.*.ssm_dt.bias,       hf: layers.*.linear_attn.dt_bias}
  ssm_a:     {shape: [value_heads],        gguf: blk.*.ssm_a,             hf: layers.*.linear_attn.A_log}
  w_conv:    {shape: conv_shape,           gguf: blk.*.ssm_conv1d.weight, hf: layers.*.linear_attn.conv1d.weight}
  out_norm:  {shape: [value_width // value_heads], gguf: blk.*.ssm_norm.weight, hf: layers.*.linear_attn.norm.weight}
  w_out:     {shape: [width, value_width], gguf: blk.*.ssm_out.weight,    hf: layers.*.linear_attn.out_proj.weight}
  # Newer GGUF files concatenate the matrices that read the same input.
  w_qkv_z:     {shape: [channels + value_width, width], gguf: blk.*.attn_qkv_gate.weight, default: null}
  w_rate_step: {shape: [2 * value_heads, width],        gguf: blk.*.ssm_beta_alpha.weight, default: null}

blocks:
  # The norm weights of GGUF and mlx-lm already include the added 1.
  norm(x, gain): rms_norm(x, gain if format == 'gguf' or is_mlx_layout else 1 + gain, eps)
  rotate(x, gain, token_positions=positions): rope(norm(x, gain), token_positions, frequencies, gain=rope_gain)
  l2_normalize(x): x / sqrt(sum(x ** 2, axis=-1, keepdims=true) + 1e-6)

  # In safetensors, adjacent value heads share a key head. In GGUF, value heads cycle through the key heads.
  split_key_heads(x):
    tiled: broadcast_to(x[:, None], [T, value_heads // key_heads, key_width])
    return: split_heads(tiled if format == 'gguf' else x, key_size)

  delta_net(x, i, activate=silu):
    qkv: linear(x, w_qkv[i] if w_qkv_z[i] is null else w_qkv_z[i][:channels])
    convolved: silu(causal_conv(qkv, w_conv[i]))
    q: l2_normalize(split_key_heads(convolved[:, :key_width])) * key_size ** -0.5
    k: l2_normalize(split_key_heads(convolved[:, key_width:2 * key_width]))
    v: reshape(convolved[:, 2 * key_width:], [T, value_heads, -1])
    step: softplus(linear(x, w_step[i] if w_rate_step[i] is null else w_rate_step[i][value_heads:]) + step_bias[i])
    decay: exp(step * (ssm_a[i] if format == 'gguf' else -exp(ssm_a[i])))
    rate: sigmoid(linear(x, w_rate[i] if w_rate_step[i] is null else w_rate_step[i][:value_heads]))
    z: activate(linear(x, w_z[i] if w_qkv_z[i] is null else w_qkv_z[i][channels:]))
    recalled: recurrence(q, k, v, decay, rate)
    gated: join_heads(rms_norm(recalled, out_norm[i], eps)) * z
    return: linear(gated, w_out[i])

  gated_attention(x, i, selected=null):
    both: split_heads(linear(x, wq[i]), 2 * head_dim)
    q: rotate(both[..., :head_dim], q_norm[i])
    k: rotate(split_heads(linear(x, wk[i]), head_dim), k_norm[i])
    v: split_heads(linear(x, wv[i]), head_dim)
    attended: attention(q, cache(k), cache(v), selected=selected)
    gated: attended * sigmoid(both[..., head_dim:])
    return: linear(join_heads(gated), wo[i])

  is_attention_layer(i): layer_types[i] != 'linear_attention' if layer_types
    else not is_recurrent[i] if is_recurrent else (i + 1) % interval == 0

graph:
  frequencies: scaled_frequencies(rope_size)

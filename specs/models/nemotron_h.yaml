# Nemotron-H: each layer is one of Mamba-2, attention without positions, or a feed-forward layer with squared ReLU.
spec: 1
include: [language_model]

checkpoint:
  gguf: {architecture: [nemotron_h, nemotron_h_moe]}
  hf: {architecture: nemotron_h, prefix: [backbone., model.], ignore: mtp.*}

params:
  layers:      {gguf: block_count, hf: [layers_block_type.length, hybrid_override_pattern.length]}
  width:       {gguf: embedding_length,                 hf: hidden_size}
  vocab:       {gguf: [vocab_size, tokenizer.ggml.tokens.length], hf: vocab_size}
  tied:        {hf: tie_word_embeddings, default: format == 'gguf'}
  max_context: {gguf: context_length,                   hf: max_position_embeddings}
  eps:         {gguf: [attention.layer_norm_rms_epsilon, attention.layer_norm_epsilon], hf: layer_norm_epsilon}
  head_dim:    {gguf: attention.key_length,             hf: [head_dim, attention_head_dim]}
  conv_size:   {gguf: ssm.conv_kernel,                  hf: [mamba_d_conv, conv_kernel]}
  groups:      {gguf: ssm.group_count,                  hf: [mamba_n_groups, n_groups]}
  state_size:  {gguf: ssm.state_size,                   hf: ssm_state_size}
  ssm_heads:   {gguf: ssm.time_step_rank,               hf: mamba_num_heads}
  ssm_size:    {hf: mamba_head_dim, default: null}
  ssm_width:   {gguf: ssm.inner_size, default: ssm_heads * ssm_size}
  step_limits: {hf: [mamba_dt_limit, time_step_limit], default: "[0, inf]"}
  has_conv_bias:  {hf: [mamba_conv_bias, use_conv_bias], default: format == 'hf'}
  activation:     {hf: mlp_hidden_act, default: relu2, one_of: [relu2]}
  ssm_activation: {hf: mamba_hidden_act, default: silu, one_of: [silu]}
  has_ssm_bias:   {hf: use_bias, default: false, one_of: [false]}
  has_ffn_bias:   {hf: mlp_bias, default: false, one_of: [false]}
  channels: ssm_width + 2 * groups * state_size
  norm_shape: "[groups, ssm_width // groups] if format == 'gguf' else [ssm_width]"

# GGUF lists the sizes of attention and feed-forward layers per layer, so they are taken from the tensors.
weights:
  embedding:  {shape: [vocab, width],     gguf: token_embd.weight,        hf: [embeddings.weight, embedding.weight]}
  final_norm: {shape: [width],            gguf: output_norm.weight,       hf: norm_f.weight}
  mixer_norm: {shape: [width],            gguf: blk.*.attn_norm.weight,   hf: layers.*.norm.weight}
  wq:         {shape: [-1, width],        gguf: blk.*.attn_q.weight,      hf: layers.*.mixer.q_proj.weight, default: null}
  wk:         {shape: [-1, width],        gguf: blk.*.attn_k.weight,      hf: layers.*.mixer.k_proj.weight}
  wv:         {shape: [-1, width],        gguf: blk.*.attn_v.weight,      hf: layers.*.mixer.v_proj.weight}
  wo:         {shape: [width, -1],        gguf: blk.*.attn_output.weight, hf: layers.*.mixer.o_proj.weight}
  w_up:       {shape: [-1, width],        gguf: blk.*.ffn_up.weight,      hf: layers.*.mixer.up_proj.weight}
  w_down:     {shape: [width, -1],        gguf: blk.*.ffn_down.weight,    hf: layers.*.mixer.down_proj.weight}
  w_in:       {shape: [ssm_width + channels + ssm_heads, width], gguf: blk.*.ssm_in.weight, hf: layers.*.mixer.in_proj.weight, default: null}
  w_conv:     {shape: [channels, conv_size], gguf: blk.*.ssm_conv1d.weight, hf: layers.*.mixer.conv1d.weight}
  b_conv:     {shape: [channels],         gguf: blk.*.ssm_conv1d.bias,    hf: layers.*.mixer.conv1d.bias, default: null, required: has_conv_bias}
  step_bias:  {shape: [ssm_heads],        gguf: blk.*.ssm_dt.bias,        hf: layers.*.mixer.dt_bias}
  ssm_a:      {shape: [ssm_heads],        gguf: blk.*.ssm_a,              hf: layers.*.mixer.A_log}
  ssm_d:      {shape: [ssm_heads],        gguf: blk.*.ssm_d,              hf: layers.*.mixer.D}
  out_norm:   {shape: norm_shape,         gguf: blk.*.ssm_norm.weight,    hf: layers.*.mixer.norm.weight}
  w_out:      {shape: [width, ssm_width], gguf: blk.*.ssm_out.weight,     hf: layers.*.mixer.out_proj.weight}

blocks:
  mamba(x, i):
    z: silu(linear(x, w_in[i][:ssm_width]))
    convolved: silu(causal_conv(linear(x, w_in[i][ssm_width:-ssm_heads]), w_conv[i], b_conv[i]))
    step: clip(softplus(linear(x, w_in[i][-ssm_heads:]) + step_bias[i]), step_limits[0], step_limits[1])
    v: reshape(convolved[:, :ssm_width], [T, ssm_heads, -1])
    k: split_heads(convolved[:, ssm_width:-groups * state_size], state_size)
    q: split_heads(convolved[:, -groups * state_size:], state_size)
    decay: exp(step * (ssm_a[i] if format == 'gguf' else -exp(ssm_a[i])))
    scanned: recurrence(q, k, v * step[..., None], decay) + v * ssm_d[i][:, None]
    gated: rms_norm(reshape(join_heads(scanned) * z, [T, groups, -1]), reshape(out_norm[i], [groups, -1]), eps)
    return: linear(join_heads(gated), w_out[i])

  self_attention(x, i):
    q: split_heads(linear(x, wq[i]), head_dim)
    k: split_heads(linear(x, wk[i]), head_dim)
    v: split_heads(linear(x, wv[i]), head_dim)
    attended: attention(q, cache(k), cache(v))
    return: linear(join_heads(attended), wo[i])

  feed_forward(x, i):
    up: relu(linear(x, w_up[i])) ** 2
    return: linear(up, w_down[i])

  layer(x, i):
    normed: rms_norm(x, mixer_norm[i], eps)
    mixed: mamba(normed, i) if w_in[i] is not null else self_attention(normed, i) if wq[i] is not null else feed_forward(normed, i)
    return: x + mixed

graph:
  hidden: repeat(layer, layers, embedding[tokens])
  logits: rms_norm(hidden, final_norm, eps) @ head.T

outputs: [logits]

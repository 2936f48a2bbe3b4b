# Gemma 4's tower: Gemma's layers with a 2-D rope, over an image of any aspect ratio.
# A token is a projection of its patches' mean.
spec: 1
include: [image_patches]

params:
  processor:
    hf: preprocessor.image_processor_type
    default: Gemma4ImageProcessor
    one_of: [Gemma4ImageProcessor]
  tower_layers: {gguf: clip.vision.block_count,      hf: vision_config.num_hidden_layers, default: 16}
  tower_width:  {gguf: clip.vision.embedding_length, hf: vision_config.hidden_size, default: 768}
  patch_shape:  {hf: patch_embedder.input_proj.weight.shape, default: null}
  merge_size:   {gguf: clip.vision.projector.scale_factor, hf: vision_config.pooling_kernel_size, default: 3}
  tower_rope_type: {hf: vision_config.rope_parameters.rope_type, default: axial, one_of: [axial, default]}
  tower_rope_base: {hf: vision_config.rope_parameters.rope_theta, default: 100}
  is_clipped:      {hf: vision_config.use_clipped_linears, default: false}
  is_standardized: {hf: vision_config.standardize, default: false}
  normalizes:       {hf: preprocessor.do_normalize, default: format == 'gguf'}
  image_mean:       {gguf: clip.vision.image_mean, hf: preprocessor.image_mean, default: 0}
  image_std:        {gguf: clip.vision.image_std,  hf: preprocessor.image_std,  default: 1}
  resample:         {hf: preprocessor.resample, default: 3}
  max_image_tokens: {hf: preprocessor.max_soft_tokens, default: 280}
  resize_policy: "'fixed_area'"
  image_marker:  "'<|image|>'"
  image_token:   "'<|image|>'"
  image_prefix:  "'<|image>'"
  image_suffix:  "'<image|>'"
  filter_shape: "[tower_width, 3, patch_size, patch_size] if format == 'gguf' else [tower_width, 3 * patch_size ** 2]"

weights:
  w_patch:        {shape: filter_shape,         gguf: v.patch_embd.weight,    hf: patch_embedder.input_proj.weight}
  position_table: {shape: [2, -1, tower_width], gguf: v.position_embd.weight, hf: patch_embedder.position_embedding_table}
  attn_norm:      {shape: [tower_width], gguf: v.blk.*.ln1.weight,            hf: encoder.layers.*.input_layernorm.weight}
  q_norm:         {shape: [-1],          gguf: v.blk.*.attn_q_norm.weight,    hf: encoder.layers.*.self_attn.q_norm.weight}
  k_norm:         {shape: [-1],          gguf: v.blk.*.attn_k_norm.weight,    hf: encoder.layers.*.self_attn.k_norm.weight}
  post_attn_norm: {shape: [tower_width], gguf: v.blk.*.attn_post_norm.weight, hf: encoder.layers.*.post_attention_layernorm.weight}
  ffn_norm:       {shape: [tower_width], gguf: v.blk.*.ln2.weight,            hf: encoder.layers.*.pre_feedforward_layernorm.weight}
  post_ffn_norm:  {shape: [tower_width], gguf: v.blk.*.ffn_post_norm.weight,  hf: encoder.layers.*.post_feedforward_layernorm.weight}
  pooled_shift:   {shape: [tower_width], gguf: v.std_bias,  hf: std_bias,  default: 0, required: is_standardized}
  pooled_scale:   {shape: [tower_width], gguf: v.std_scale, hf: std_scale, default: 1, required: is_standardized}
  projection:     {shape: [width, tower_width], gguf: mm.input_projection.weight, hf: embed_vision.embedding_projection.weight}
  # By layer and by the matrix's name. Each matrix may have limits on its input and its output.
  matrices: {shape: [-1, -1], gguf: v.blk.*.*.weight, hf: encoder.layers.*.*.linear.weight}
  limits:   {shape: [1],      gguf: v.blk.*.*.*,      hf: encoder.layers.*.*.*, default: null, required: is_clipped}

blocks:
  norm(x, gain=1): rms_norm(x, gain, tower_eps)

  project(x, i, gguf_name, hf_name):
    name: gguf_name if format == 'gguf' else hf_name
    limit: limits[i][name]
    product: linear(clip_if_limited(x, limit['input_min'], limit['input_max']), matrices[i][name])
    return: clip_if_limited(product, limit['output_min'], limit['output_max'])

  clip_if_limited(x, low, high): x if low is null else clip(x, low, high)

  # The first half of a head rotates by the column.
  rotate(x, gain): rope_2d(norm(split_heads(x, len(gain)), gain), patch_positions[:, ::-1], tower_rope_base, splits_head=true)

  layer(x, i):
    normed: norm(x, attn_norm[i])
    q: rotate(project(normed, i, 'attn_q', 'self_attn.q_proj'), q_norm[i])
    k: rotate(project(normed, i, 'attn_k', 'self_attn.k_proj'), k_norm[i])
    v: norm(split_heads(project(normed, i, 'attn_v', 'self_attn.v_proj'), len(k_norm[i])))
    out: project(join_heads(attention(q, k, v, scale=1)), i, 'attn_out', 'self_attn.o_proj')
    mixed: x + norm(out, post_attn_norm[i])
    renormed: norm(mixed, ffn_norm[i])
    gate: gelu_tanh(project(renormed, i, 'ffn_gate', 'mlp.gate_proj'))
    up: project(renormed, i, 'ffn_up', 'mlp.up_proj')
    down: project(gate * up, i, 'ffn_down', 'mlp.down_proj')
    return: mixed + norm(down, post_ffn_norm[i])

graph:
  projected: linear(2 * patch_values - 1, flatten_filters(w_patch) if format == 'gguf' else w_patch)
  embedded: projected + position_table[0][patch_positions[:, 1]] + position_table[1][patch_positions[:, 0]]
  pooled: mean(group_by_token(repeat(layer, tower_layers, embedded)), axis=1) * sqrt(tower_width)
  image_embeddings: linear(norm((pooled - pooled_shift) * pooled_scale), projection)

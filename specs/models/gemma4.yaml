# Gemma 4, without its audio tower. Global layers have larger heads, the last layers may reuse the KV caches of
# earlier ones, and each layer may add an embedding of its own.
spec: 1
include: [gemma, image_inputs]

checkpoint:
  gguf: {architecture: gemma4, ignore: [v.*, a.*, mm.*], peft: true}
  hf:
    architecture: [gemma4, gemma4_text]
    section: text_config
    prefix: [model., model.language_model., language_model.model., language_model.]
    ignore: [vision_tower.*, audio_tower.*, embed_vision.*, embed_audio.*]

params:
  window:          {gguf: attention.sliding_window,         hf: sliding_window, default: 512}
  window_pattern:  {gguf: attention.sliding_window_pattern, default: null}
  shared_layers:   {gguf: attention.shared_kv_layers,       hf: num_kv_shared_layers, default: 0}
  per_layer_width: {gguf: embedding_length_per_layer_input, hf: hidden_size_per_layer_input, default: 256}
  local_base:      {gguf: rope.freq_base_swa, hf: rope_parameters.sliding_attention.rope_theta, default: 1e4}
  global_base:     {gguf: rope.freq_base,     hf: rope_parameters.full_attention.rope_theta, default: 1e6}
  rope_fraction:   {hf: rope_parameters.full_attention.partial_rotary_factor, default: 0.25}
  rope_factor:     {hf: rope_parameters.full_attention.factor, default: 1}
  local_rope_type: {hf: rope_parameters.sliding_attention.rope_type, default: default, one_of: [default]}
  rope_type:       {hf: rope_parameters.full_attention.rope_type, default: proportional, one_of: [proportional]}
  is_key_value:    {hf: attention_k_eq_v, default: format == 'gguf'}
  pad_token:       {hf: pad_token_id, default: 0}
  # GGUF does not store this. The models without per-layer inputs have it.
  has_bidirectional_images: is_bidirectional == 'vision' if format == 'hf' else not per_layer_width
  # These sizes differ between layers, so each is taken from its tensor.
  head_dim: -1
  q_width: -1
  kv_width: -1
  ffn: -1

weights:
  layer_scale:   {shape: [1],  gguf: blk.*.layer_output_scale.weight, hf: layers.*.layer_scalar, default: 1, required: format == 'hf'}
  rope_divisors: {shape: [-1], gguf: rope_freqs.weight, default: null, required: format == 'gguf'}
  # Layers that reuse a cache may still store these. Global layers whose values are their keys have no V matrix.
  optional_wk:     {shape: [-1, width], gguf: blk.*.attn_k.weight,      hf: layers.*.self_attn.k_proj.weight, default: null}
  optional_wv:     {shape: [-1, width], gguf: blk.*.attn_v.weight,      hf: layers.*.self_attn.v_proj.weight, default: null}
  optional_k_norm: {shape: [-1],        gguf: blk.*.attn_k_norm.weight, hf: layers.*.self_attn.k_norm.weight, default: null}
  per_layer_embedding: {shape: [vocab, layers * per_layer_width], gguf: per_layer_token_embd.weight,
                        hf: embed_tokens_per_layer.weight, default: null, required: per_layer_width}
  w_per_layer:         {shape: [layers * per_layer_width, width], gguf: per_layer_model_proj.weight,
                        hf: per_layer_model_projection.weight, default: null, required: per_layer_width}
  per_layer_norm:      {shape: [per_layer_width], gguf: per_layer_proj_norm.weight,
                        hf: per_layer_projection_norm.weight, default: null, required: per_layer_width}
  w_input_gate:    {shape: [per_layer_width, width], gguf: blk.*.inp_gate.weight, hf: layers.*.per_layer_input_gate.weight}
  w_input_out:     {shape: [width, per_layer_width], gguf: blk.*.proj.weight,     hf: layers.*.per_layer_projection.weight}
  post_input_norm: {shape: [width], gguf: blk.*.post_norm.weight, hf: layers.*.post_per_layer_input_norm.weight}

blocks:
  norm(x, gain=1): rms_norm(x, gain, eps)
  is_local(i): window_pattern[i] if window_pattern else i < layers - 1 and (
    layer_types[i] == 'sliding_attention' if layer_types else (i + 1) % 6 != 0)

  # Global layers rotate only their highest frequencies.
  global_frequencies(size): rope_frequencies(size, global_base) / rope_divisors if format == 'gguf'
    else rope_frequencies(size, global_base) * (arange(size // 2) < rope_fraction * size // 2) / rope_factor

  rotate(x, gain, i):
    frequencies: rope_frequencies(len(gain), local_base) if is_local(i) else global_frequencies(len(gain))
    return: rope(norm(split_heads(x, len(gain)), gain), positions, frequencies)

  create_caches(x, i):
    keys: linear(x, wk[i])
    k: rotate(keys, k_norm[i], i)
    values: keys if is_key_value and not is_local(i) and optional_wv[i] is null else linear(x, wv[i])
    return: "[cache(k), cache(norm(split_heads(values, len(k_norm[i]))))]"

  get_per_layer_inputs():
    projected: norm(split_heads(linear(embedded, w_per_layer) / sqrt(width), per_layer_width), per_layer_norm)
    text_tokens: tokens if is_image is null else where(is_image, pad_token, tokens)
    return: (projected + split_heads(per_layer_embedding[text_tokens], per_layer_width) * sqrt(per_layer_width)) / sqrt(2)

  # An index array, unlike the number i, is not compiled into the kernel, so all layers share one shader.
  add_per_layer_input(x, i):
    gate: gelu_tanh(linear(x, w_input_gate[i]))
    out: linear(gate * join_heads(per_layer_inputs[:, arange(i, i + 1)]), w_input_out[i])
    return: x + norm(out, post_input_norm[i])

  feed_forward(x, i): gated_mlp(norm(x, ffn_norm[i]), w_gate[i], w_up[i], w_down[i], gelu_tanh)

  # The state is [x, the caches of the latest local layer, those of the latest global layer].
  layer(state, i):
    normed: norm(state[0], attn_norm[i])
    unused_weights: "[optional_wk[i], optional_wv[i], optional_k_norm[i]]"
    caches: create_caches(normed, i) if i < layers - shared_layers else state[1] if is_local(i) else state[2]
    q: rotate(linear(normed, wq[i]), q_norm[i], i)
    attended: >
      attention(q, caches[0], caches[1], 1, window, bidirectional_images=has_bidirectional_images) if is_local(i)
      else attention(q, caches[0], caches[1], 1)
    out: linear(join_heads(attended), wo[i])
    mixed: state[0] + norm(out, post_attn_norm[i])
    down: feed_forward(mixed, i)
    summed: mixed + norm(down, post_ffn_norm[i])
    scaled: (add_per_layer_input(summed, i) if per_layer_width else summed) * layer_scale[i]
    return: "[scaled, caches, state[2]] if is_local(i) else [scaled, state[1], caches]"

graph:
  embedded: embed_images(embedding[tokens] * sqrt(width))
  per_layer_inputs: get_per_layer_inputs() if per_layer_width else null
  hidden: repeat(layer, layers, [embedded, null, null])[0]
  logits: cap_logits(norm(hidden, final_norm) @ head.T)

outputs: [logits]

entry_points:
  encoder:
    when: projector_type == 'gemma4v' or patch_shape is not null
    prefix: [model.vision_tower., vision_tower.]
    include: [gemma4_tower]
    outputs: [image_embeddings]

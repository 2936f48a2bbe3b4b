# Qwen3.5: gated DeltaNet layers, with a gated attention layer at a fixed interval.
spec: 1
include: [qwen_hybrid, image_inputs, rotary_axes]

checkpoint:
  gguf: {architecture: qwen35, ignore: ["blk.{draft_index}.*", v.*, mm.*]}
  hf:
    architecture: [qwen3_5, qwen3_5_text]
    section: text_config
    prefix: [model., model.language_model., language_model.model., language_model.]
    ignore: [visual.*, vision_tower.*, mtp.*]
    unsupported:
      - when: {safetensors.format: mlx, linear_conv_kernel_dim: 1}
        reason: &ambiguous_norms MLX saved it, and no conv1d weight shows whether 1 was added to its norm weights.
          Use the original checkpoint, or a GGUF file.
      - when: {safetensors.format: mlx, layers.*.linear_attn.conv1d.weight.shape: null}
        reason: *ambiguous_norms

params:
  # A GGUF file stores the draft head as a last layer.
  draft_index: layers - draft_layers if draft_layers else null
  default_rope_sections: [11, 11, 10]

weights:
  ffn_norm: {shape: [width], gguf: blk.*.post_attention_norm.weight, hf: layers.*.post_attention_layernorm.weight}

blocks:
  rotate(x, gain): rope(norm(x, gain), rotary_positions, frequencies, gain=rope_gain, axes=frequency_axes)

  layer(x, i):
    normed: norm(x, attn_norm[i])
    mixed: x + (gated_attention(normed, i) if is_attention_layer(i) else delta_net(normed, i))
    renormed: norm(mixed, ffn_norm[i])
    gate: silu(linear(renormed, w_gate[i]))
    up: linear(renormed, w_up[i])
    down: linear(gate * up, w_down[i])
    return: mixed + down

graph:
  frequency_axes: assign_rotary_axes(rope_size // 2)
  embedded: embed_images(embedding[tokens])
  hidden: repeat(layer, layers - draft_layers, embedded)
  features: norm(hidden, final_norm)
  logits: features @ head.T

outputs: [logits]

entry_points:
  # The multi-token prediction head: one attention layer, which predicts the token after the next.
  draft:
    when: projection_shape is not null
    prefix: [mtp., model.mtp.]
    params:
      projection_shape: {gguf: blk.*.nextn.eh_proj.weight.shape, hf: fc.weight.shape, default: null}
      layer_index: draft_index or 0
    weights:
      gguf_token_norm:   {shape: [width],            gguf: blk.*.nextn.enorm.weight}
      gguf_feature_norm: {shape: [width],            gguf: blk.*.nextn.hnorm.weight}
      gguf_projection:   {shape: [width, 2 * width], gguf: blk.*.nextn.eh_proj.weight}
      token_norm:   {shape: [width],            hf: pre_fc_norm_embedding.weight, default: "gguf_token_norm[layer_index]"}
      feature_norm: {shape: [width],            hf: pre_fc_norm_hidden.weight,    default: "gguf_feature_norm[layer_index]"}
      projection:   {shape: [width, 2 * width], hf: fc.weight,                    default: "gguf_projection[layer_index]"}
      output_norm:  {shape: [width], gguf: blk.*.nextn.shared_head_norm.weight,   default: final_norm}
    inputs:
      features: f32[T, width]
    blocks:
      is_attention_layer(i): true
    graph:
      joined: concatenate([norm(embedded, token_norm), norm(features, feature_norm)], axis=-1)
      hidden: layer(linear(joined, projection), layer_index)
      next_features: norm(hidden, output_norm[layer_index])
      logits: next_features @ head.T
    outputs: [logits, next_features]

  encoder:
    when: projector_type == 'qwen3vl_merger' and not deepstack_shape or patch_shape is not null
    prefix: [model.visual., visual., vision_tower.]
    include: [qwen_tower]
    params:
      # Only Qwen3-VL's mmproj files have this.
      deepstack_shape: {gguf: v.deepstack.*.fc1.weight.shape, default: null}
    outputs: [image_embeddings]

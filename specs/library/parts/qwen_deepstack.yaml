# What makes a Qwen3 a Qwen3-VL: the tower, M-RoPE, and DeepStack, which adds features from inside the tower to the
# outputs of the first layers.
spec: 1
include: [image_inputs, rotary_axes]

params:
  default_rope_sections: [24, 20, 20]
  deepstack_count: {gguf: n_deepstack_layers, hf: vision_config.deepstack_visual_indexes.length, default: 3}

inputs:
  image_deepstack: f32[T, deepstack_count * width]

blocks:
  rotate(x, norm):
    rope(rms_norm(split_heads(x, head_dim), norm, eps), rotary_positions, frequencies, gain=rope_gain, axes=frequency_axes)

  deepstack_layer(x, i):
    layer(x, i) if is_image is null or i >= deepstack_count else layer(x, i) + image_deepstack[:, i * width:(i + 1) * width]

graph:
  frequency_axes: assign_rotary_axes(head_dim // 2)
  embedded: embed_images(embedding[tokens])
  hidden: repeat(deepstack_layer, layers, embedded)

entry_points:
  encoder:
    when: projector_type == 'qwen3vl_merger' and deepstack_shape is not null or patch_shape is not null
    prefix: [model.visual., visual., vision_tower.]
    include: [qwen_tower]
    params:
      deepstack_shape:    {gguf: v.deepstack.*.fc1.weight.shape, default: null}
      is_deepstack_layer: {gguf: clip.vision.is_deepstack_layers, default: null}
      listed_layers:      {hf: vision_config.deepstack_visual_indexes, default: "[8, 16, 24]"}
      deepstack_layers: repeat(append_if_deepstack, tower_layers, []) if format == 'gguf' else listed_layers
    weights:
      deep_gain:      {shape: [merged_width],               gguf: v.deepstack.*.norm.weight, hf: deepstack_merger_list.*.norm.weight}
      deep_shift:     {shape: [merged_width],               gguf: v.deepstack.*.norm.bias,   hf: deepstack_merger_list.*.norm.bias}
      w_deep_merge:   {shape: [merged_width, merged_width], gguf: v.deepstack.*.fc1.weight,  hf: deepstack_merger_list.*.linear_fc1.weight}
      b_deep_merge:   {shape: [merged_width],               gguf: v.deepstack.*.fc1.bias,    hf: deepstack_merger_list.*.linear_fc1.bias}
      w_deep_project: {shape: [width, merged_width],        gguf: v.deepstack.*.fc2.weight,  hf: deepstack_merger_list.*.linear_fc2.weight}
      b_deep_project: {shape: [width],                      gguf: v.deepstack.*.fc2.bias,    hf: deepstack_merger_list.*.linear_fc2.bias}
    blocks:
      append_if_deepstack(indices, i): indices + [i] if is_deepstack_layer[i] else indices

      tower_layer(outputs, i): outputs + [layer(outputs[-1], i)]

      append_features(features, i):
        # GGUF numbers a merger by the layer that it reads.
        merger: deepstack_layers[i] if format == 'gguf' else i
        grouped: join_heads(group_by_token(layer_outputs[deepstack_layers[i]]))
        normed: layer_norm(grouped, deep_gain[merger], deep_shift[merger], tower_eps)
        merged: gelu(linear(normed, w_deep_merge[merger], b_deep_merge[merger]))
        return: features + [linear(merged, w_deep_project[merger], b_deep_project[merger])]
    graph:
      layer_outputs: repeat(tower_layer, tower_layers, [embedded])[1:]
      hidden: layer_outputs[-1]
      image_deepstack: concatenate(repeat(append_features, deepstack_count, []), axis=1)
    outputs: [image_embeddings, image_deepstack]

# What every vision tower shares: its inputs, its sizes and its 2-D rope.
# An image token is a square of patches, and a row of the tower's activations is one patch.
spec: 1
import: [nn]
include: [pixel_normalization]

params:
  projector_type: {gguf: [clip.vision.projector_type, clip.projector_type], default: null}
  tower_layers:   {gguf: clip.vision.block_count, hf: [vision_config.num_hidden_layers, vision_config.depth], default: 12}
  tower_width:    {gguf: clip.vision.embedding_length, hf: vision_config.hidden_size, default: 1152}
  patch_size:     {gguf: clip.vision.patch_size, hf: vision_config.patch_size}
  image_mean:     {gguf: clip.vision.image_mean, hf: preprocessor.image_mean}
  image_std:      {gguf: clip.vision.image_std,  hf: preprocessor.image_std}
  tower_eps:
    gguf: clip.vision.attention.layer_norm_epsilon
    hf: [vision_config.layer_norm_eps, vision_config.rms_norm_eps]
    default: 1e-6
  tower_activation:
    hf: [vision_config.hidden_act, vision_config.hidden_activation]
    default: gelu_pytorch_tanh
    one_of: [gelu_pytorch_tanh]
  uses_silu: {gguf: clip.use_silu, default: false, one_of: [false]}

inputs:
  # Red is in a pixel's lowest byte.
  pixels: i32[M, merge_size ** 2, patch_size ** 2]
  # Each patch's row and column, and the image's count of each.
  coordinates: i32[M, merge_size ** 2, 2]
  grid: i32[2]

blocks:
  # A convolution's weight as a matrix over `patch_values`.
  flatten_filters(weight): reshape(transpose(weight, [0, 2, 3, 1]), [len(weight), -1])
  group_by_token(x): reshape(x, [-1, merge_size ** 2, x.shape[1]])

  # Rotates half of each head by positions[:, 0], and half by positions[:, 1]. With `splits_head`, those are the head's
  # two halves, each with pairs of its own. Otherwise a pair has one value in each half.
  rope_2d(x, positions, base, splits_head=false):
    length: max_image_tokens * merge_size
    angles: arange(length)[:, None] * rope_frequencies(x.shape[2] // 2, base)
    rows: rotation_rows(angles, clip(positions, 0, length - 1), -2)
    order: "[0, 1, 2, 3] if splits_head else [0, 2, 1, 3]"
    pairs: reshape(x, x.shape[:2] + [2, 2, -1])
    swapped: pairs[:, :, :, ::-1] if splits_head else pairs[:, :, ::-1]
    return: reshape(pairs * transpose(rows[0], order)[:, None] + swapped * transpose(rows[1], order)[:, None], x.shape)

graph:
  channel_values: (reshape(pixels, [-1, patch_size ** 2, 1]) >> arange(0, 24, 8)) & 255
  patch_values: join_heads(normalize_pixels(astype(channel_values, f32)))
  patch_positions: reshape(coordinates, [-1, 2])

# The tower of Qwen3-VL and Qwen3.5: SigLIP's layers with a 2-D rope, over an image of any size.
spec: 1
include: [siglip]

params:
  processor:
    hf: preprocessor.image_processor_type
    default: Qwen2VLImageProcessor
    one_of: [Qwen2VLImageProcessor, Qwen2VLImageProcessorFast]
  tower_heads: {gguf: clip.vision.attention.head_count, hf: vision_config.num_heads}
  tower_eps: 1e-6
  tower_rope_type: {hf: vision_config.rope_parameters.rope_type, default: axial, one_of: [axial, default]}
  tower_rope_base: {hf: vision_config.rope_parameters.rope_theta, default: 10000}
  table_rows:  {hf: vision_config.num_position_embeddings, default: 2304}
  image_size:  {gguf: clip.vision.image_size, default: "astype(sqrt(table_rows), i32) * patch_size"}
  frame_count: {hf: vision_config.temporal_patch_size, default: 2}
  patch_shape: {hf: patch_embed.proj.weight.shape, default: null}
  merge_size:  {gguf: clip.vision.spatial_merge_size, hf: vision_config.spatial_merge_size, default: 2}
  merged_width: merge_size ** 2 * tower_width
  resample:    {hf: preprocessor.resample, default: 3}
  min_pixels:  {gguf: clip.vision.image_min_pixels, hf: [preprocessor.min_pixels, preprocessor.size.shortest_edge], default: 256 ** 2}
  max_pixels:  {gguf: clip.vision.image_max_pixels, hf: [preprocessor.max_pixels, preprocessor.size.longest_edge], default: 4096 ** 2}
  # The published max_pixels allows 16,384 tokens, whose attention takes 16 times as long.
  max_image_tokens: 4096
  resize_policy: "'bounded_area'"
  image_marker:  "'<|image_pad|>'"
  image_token:   "'<|image_pad|>'"

weights:
  # A still image is in every frame of a video patch. GGUF stores a filter for each of two frames.
  w_patch:        {shape: [tower_width, 3, patch_size, patch_size], gguf: v.patch_embd.weight,   default: null, required: format == 'gguf'}
  w_second_patch: {shape: [tower_width, 3, patch_size, patch_size], gguf: v.patch_embd.weight.1, default: null, required: format == 'gguf'}
  w_video_patch:  {shape: [tower_width, 3, frame_count, patch_size, patch_size], hf: patch_embed.proj.weight, default: null}
  position_table: {shape: [table_side ** 2, tower_width], gguf: v.position_embd.weight,  hf: pos_embed.weight}
  w_qkv:          {shape: [3 * tower_width, tower_width], gguf: v.blk.*.attn_qkv.weight, hf: blocks.*.attn.qkv.weight}
  b_qkv:          {shape: [3 * tower_width],              gguf: v.blk.*.attn_qkv.bias,   hf: blocks.*.attn.qkv.bias}
  b_patch:     {shape: row,      gguf: v.patch_embd.bias,       hf: patch_embed.proj.bias}
  attn_gain:   {shape: row,      gguf: v.blk.*.ln1.weight,      hf: blocks.*.norm1.weight}
  attn_shift:  {shape: row,      gguf: v.blk.*.ln1.bias,        hf: blocks.*.norm1.bias}
  wo:          {shape: square,   gguf: v.blk.*.attn_out.weight, hf: blocks.*.attn.proj.weight}
  bo:          {shape: row,      gguf: v.blk.*.attn_out.bias,   hf: blocks.*.attn.proj.bias}
  ffn_gain:    {shape: row,      gguf: v.blk.*.ln2.weight,      hf: blocks.*.norm2.weight}
  ffn_shift:   {shape: row,      gguf: v.blk.*.ln2.bias,        hf: blocks.*.norm2.bias}
  w_up:        {shape: [-1, -1], gguf: v.blk.*.ffn_up.weight,   hf: blocks.*.mlp.linear_fc1.weight}
  b_up:        {shape: [-1],     gguf: v.blk.*.ffn_up.bias,     hf: blocks.*.mlp.linear_fc1.bias}
  w_down:      {shape: [-1, -1], gguf: v.blk.*.ffn_down.weight, hf: blocks.*.mlp.linear_fc2.weight}
  b_down:      {shape: [-1],     gguf: v.blk.*.ffn_down.bias,   hf: blocks.*.mlp.linear_fc2.bias}
  final_gain:  {shape: row,      gguf: v.post_ln.weight,        hf: merger.norm.weight}
  final_shift: {shape: row,      gguf: v.post_ln.bias,          hf: merger.norm.bias}
  w_merge:     {shape: [merged_width, merged_width], gguf: mm.0.weight, hf: merger.linear_fc1.weight}
  b_merge:     {shape: [merged_width],               gguf: mm.0.bias,   hf: merger.linear_fc1.bias}
  w_project:   {shape: [width, merged_width],        gguf: mm.2.weight, hf: merger.linear_fc2.weight}
  b_project:   {shape: [width],                      gguf: mm.2.bias,   hf: merger.linear_fc2.bias}

blocks:
  project_part(x, i, part):
    start: part * tower_width
    return: project_heads(x, w_qkv[i][start:start + tower_width], b_qkv[i][start:start + tower_width])

  attend(x, i):
    q: rope_2d(project_part(x, i, 0), patch_positions, tower_rope_base)
    k: rope_2d(project_part(x, i, 1), patch_positions, tower_rope_base)
    return: attention(q, k, project_part(x, i, 2))

  # Bilinear interpolation of the table, whose corners are those of the image.
  interpolate_positions():
    sources: patch_positions[..., None] * ((table_side - 1) / maximum(grid[:, None] - 1.0, 1))
    taps: astype(clip(floor(sources), 0, table_side - 1), i32) + arange(2)
    shares: 1 - abs(sources - taps)
    corners: look_up_positions(taps[:, 0, :, None], taps[:, 1, None, :])
    return: sum(corners * (shares[:, 0, :, None] * shares[:, 1, None, :])[..., None], axis=[1, 2])

graph:
  filters: flatten_filters(w_patch + w_second_patch if format == 'gguf' else sum(w_video_patch, axis=2))
  position_embeddings: interpolate_positions()
  image_embeddings: linear(gelu(linear(join_heads(group_by_token(encoded_patches)), w_merge, b_merge)), w_project, b_project)

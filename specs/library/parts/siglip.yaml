# SigLIP's vision transformer, over a square image. Its result is `encoded_patches`.
spec: 1
include: [image_patches]

params:
  image_size:  {gguf: clip.vision.image_size, hf: vision_config.image_size}
  tower_heads: {gguf: clip.vision.attention.head_count, hf: vision_config.num_attention_heads, default: 16}
  patch_shape: {hf: embeddings.patch_embedding.weight.shape, default: null}
  tower_head_dim: tower_width // tower_heads
  table_side: image_size // patch_size
  max_image_tokens: (table_side // merge_size) ** 2
  row: "[tower_width]"
  square: "[tower_width, tower_width]"

weights:
  w_patch:        {shape: [tower_width, 3, patch_size, patch_size], gguf: v.patch_embd.weight, hf: embeddings.patch_embedding.weight}
  position_table: {shape: [table_side ** 2, tower_width], gguf: v.position_embd.weight, hf: embeddings.position_embedding.weight}
  b_patch:    {shape: row,      gguf: v.patch_embd.bias,       hf: embeddings.patch_embedding.bias}
  attn_gain:  {shape: row,      gguf: v.blk.*.ln1.weight,      hf: encoder.layers.*.layer_norm1.weight}
  attn_shift: {shape: row,      gguf: v.blk.*.ln1.bias,        hf: encoder.layers.*.layer_norm1.bias}
  wq:         {shape: square,   gguf: v.blk.*.attn_q.weight,   hf: encoder.layers.*.self_attn.q_proj.weight}
  bq:         {shape: row,      gguf: v.blk.*.attn_q.bias,     hf: encoder.layers.*.self_attn.q_proj.bias}
  wk:         {shape: square,   gguf: v.blk.*.attn_k.weight,   hf: encoder.layers.*.self_attn.k_proj.weight}
  bk:         {shape: row,      gguf: v.blk.*.attn_k.bias,     hf: encoder.layers.*.self_attn.k_proj.bias}
  wv:         {shape: square,   gguf: v.blk.*.attn_v.weight,   hf: encoder.layers.*.self_attn.v_proj.weight}
  bv:         {shape: row,      gguf: v.blk.*.attn_v.bias,     hf: encoder.layers.*.self_attn.v_proj.bias}
  wo:         {shape: square,   gguf: v.blk.*.attn_out.weight, hf: encoder.layers.*.self_attn.out_proj.weight}
  bo:         {shape: row,      gguf: v.blk.*.attn_out.bias,   hf: encoder.layers.*.self_attn.out_proj.bias}
  ffn_gain:   {shape: row,      gguf: v.blk.*.ln2.weight,      hf: encoder.layers.*.layer_norm2.weight}
  ffn_shift:  {shape: row,      gguf: v.blk.*.ln2.bias,        hf: encoder.layers.*.layer_norm2.bias}
  w_up:       {shape: [-1, -1], gguf: v.blk.*.ffn_up.weight,   hf: encoder.layers.*.mlp.fc1.weight}
  b_up:       {shape: [-1],     gguf: v.blk.*.ffn_up.bias,     hf: encoder.layers.*.mlp.fc1.bias}
  w_down:     {shape: [-1, -1], gguf: v.blk.*.ffn_down.weight, hf: encoder.layers.*.mlp.fc2.weight}
  b_down:     {shape: [-1],     gguf: v.blk.*.ffn_down.bias,   hf: encoder.layers.*.mlp.fc2.bias}
  final_gain:  {shape: row,     gguf: v.post_ln.weight,        hf: post_layernorm.weight}
  final_shift: {shape: row,     gguf: v.post_ln.bias,          hf: post_layernorm.bias}

blocks:
  project_heads(x, weight, bias): split_heads(linear(x, weight, bias), tower_head_dim)
  attend(x, i): attention(project_heads(x, wq[i], bq[i]), project_heads(x, wk[i], bk[i]), project_heads(x, wv[i], bv[i]))

  layer(x, i):
    attended: attend(layer_norm(x, attn_gain[i], attn_shift[i], tower_eps), i)
    mixed: x + linear(join_heads(attended), wo[i], bo[i])
    renormed: layer_norm(mixed, ffn_gain[i], ffn_shift[i], tower_eps)
    # Older mmproj files exchange the names ffn_up and ffn_down.
    is_swapped: len(w_down[i]) != tower_width
    up: gelu_tanh(linear(renormed, w_down[i], b_down[i]) if is_swapped else linear(renormed, w_up[i], b_up[i]))
    down: linear(up, w_up[i], b_up[i]) if is_swapped else linear(up, w_down[i], b_down[i])
    return: mixed + down

  look_up_positions(rows, columns): position_table[clip(rows, 0, table_side - 1) * table_side + clip(columns, 0, table_side - 1)]

graph:
  filters: flatten_filters(w_patch)
  position_embeddings: look_up_positions(patch_positions[:, 0], patch_positions[:, 1])
  embedded: linear(patch_values, filters, b_patch) + position_embeddings
  hidden: repeat(layer, tower_layers, embedded)
  encoded_patches: layer_norm(hidden, final_gain, final_shift, tower_eps)

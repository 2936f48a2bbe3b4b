# The vision transformer: patches as tokens, after a class token whose final hidden state is classified.
spec: 1
import: [nn, conv, classifier]

checkpoint:
  hf: {architecture: vit, prefix: vit., ignore: [pooler.*]}

params:
  layers:     {hf: num_hidden_layers}
  width:      {hf: hidden_size}
  ffn:        {hf: intermediate_size}
  heads:      {hf: num_attention_heads}
  patch_size: {hf: patch_size, default: 16}
  image_size: {hf: image_size, default: 224}
  eps:        {hf: layer_norm_eps, default: 1e-12}
  has_bias:   {hf: qkv_bias, default: true}
  activation: {hf: hidden_act, default: gelu, one_of: [gelu]}
  processor:
    hf: [preprocessor.image_processor_type, preprocessor.feature_extractor_type]
    default: ViTImageProcessor
    one_of: [ViTImageProcessor, ViTImageProcessorFast, ViTImageProcessorPil, ViTFeatureExtractor]
  resample:   {hf: preprocessor.resample, default: 2}
  resize: "[image_size, image_size]"
  patch_count: (image_size // patch_size) ** 2

weights:
  w_patch:     {shape: [width, 3, patch_size, patch_size], hf: embeddings.patch_embeddings.projection.weight}
  b_patch:     {shape: [width],            hf: embeddings.patch_embeddings.projection.bias}
  class_token: {shape: [width],            hf: embeddings.cls_token}
  attn_gain:   {shape: [width],            hf: encoder.layer.*.layernorm_before.weight}
  attn_bias:   {shape: [width],            hf: encoder.layer.*.layernorm_before.bias}
  wq:          {shape: [width, width],     hf: encoder.layer.*.attention.attention.query.weight}
  bq:          {shape: [width],            hf: encoder.layer.*.attention.attention.query.bias, default: null, required: has_bias}
  wk:          {shape: [width, width],     hf: encoder.layer.*.attention.attention.key.weight}
  bk:          {shape: [width],            hf: encoder.layer.*.attention.attention.key.bias, default: null, required: has_bias}
  wv:          {shape: [width, width],     hf: encoder.layer.*.attention.attention.value.weight}
  bv:          {shape: [width],            hf: encoder.layer.*.attention.attention.value.bias, default: null, required: has_bias}
  w_out:       {shape: [width, width],     hf: encoder.layer.*.attention.output.dense.weight}
  b_out:       {shape: [width],            hf: encoder.layer.*.attention.output.dense.bias}
  ffn_gain:    {shape: [width],            hf: encoder.layer.*.layernorm_after.weight}
  ffn_bias:    {shape: [width],            hf: encoder.layer.*.layernorm_after.bias}
  w_up:        {shape: [ffn, width],       hf: encoder.layer.*.intermediate.dense.weight}
  b_up:        {shape: [ffn],              hf: encoder.layer.*.intermediate.dense.bias}
  w_down:      {shape: [width, ffn],       hf: encoder.layer.*.output.dense.weight}
  b_down:      {shape: [width],            hf: encoder.layer.*.output.dense.bias}
  final_gain:  {shape: [width],            hf: layernorm.weight}
  final_bias:  {shape: [width],            hf: layernorm.bias}
  position_embedding: {shape: [patch_count + 1, width], hf: embeddings.position_embeddings}
  w_head:      {shape: [labels, width],    hf: classifier.weight}
  b_head:      {shape: [labels],           hf: classifier.bias}

inputs:
  pixels: f32[B, image_size, image_size, 3]

blocks:
  layer(x, i):
    normed: layer_norm(x, attn_gain[i], attn_bias[i], eps)
    head_shape: "[B, patch_count + 1, heads, width // heads]"
    q: reshape(linear(normed, wq[i], bq[i]), head_shape)
    k: reshape(linear(normed, wk[i], bk[i]), head_shape)
    v: reshape(linear(normed, wv[i], bv[i]), head_shape)
    attended: attention(q, k, v)
    mixed: x + linear(reshape(attended, x.shape), w_out[i], b_out[i])
    renormed: layer_norm(mixed, ffn_gain[i], ffn_bias[i], eps)
    up: gelu(linear(renormed, w_up[i], b_up[i]))
    down: linear(up, w_down[i], b_down[i])
    return: mixed + down

graph:
  image: normalize_pixels(pixels)
  projected: reshape(conv2d(image, w_patch, b_patch, stride=patch_size), [B, patch_count, width])
  embedded: concatenate([broadcast_to(class_token, [B, 1, width]), projected], axis=1) + position_embedding
  hidden: repeat(layer, layers, embedded)
  logits: linear(layer_norm(hidden[:, 0], final_gain, final_bias, eps), w_head, b_head)
  probabilities: label_probabilities(logits)

outputs: [logits, probabilities]

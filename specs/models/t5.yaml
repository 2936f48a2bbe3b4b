# T5 and Flan-T5: an encoder-decoder with unscaled attention, and a learned bias for each range of relative positions.
spec: 1
import: [nn, attention]

checkpoint:
  hf:
    architecture: t5
    prefix: decoder.
    ignore: [encoder.*, decoder.embed_tokens.weight, "*.EncDecAttention.relative_attention_bias.weight"]

params:
  encoder_layers: {hf: num_layers}
  layers:         {hf: num_decoder_layers, default: encoder_layers}
  width:          {hf: d_model}
  ffn:            {hf: d_ff}
  heads:          {hf: num_heads}
  head_dim:       {hf: d_kv}
  vocab:          {hf: vocab_size}
  eps:            {hf: layer_norm_epsilon, default: 1e-6}
  buckets:        {hf: relative_attention_num_buckets, default: 32}
  max_distance:   {hf: relative_attention_max_distance, default: 128}
  activation:     {hf: feed_forward_proj, default: relu, one_of: [relu, gated-gelu]}
  nonlinearity:   {hf: dense_act_fn, default: relu, one_of: [relu, gelu_new]}
  tied:           {hf: tie_word_embeddings, default: true}
  scales_output:  {hf: scale_decoder_outputs, default: tied}
  decoder_start_token: {hf: decoder_start_token_id, default: 0}
  # Relative positions set no limit. This is the longest input that Flan-T5 was trained on.
  max_encoder_length: 2048
  max_context: max_encoder_length
  inner: heads * head_dim

# The encoder's layers have the same names under another prefix. Without cross-attention, the feed-forward is second.
weights:
  embedding:  {shape: [vocab, width],   hf: [shared.weight, embed_tokens.weight, encoder.embed_tokens.weight]}
  bias_table: {shape: [buckets, heads], hf: block.0.layer.0.SelfAttention.relative_attention_bias.weight}
  attn_norm:  {shape: [width],          hf: block.*.layer.0.layer_norm.weight}
  wq:         {shape: [inner, width],   hf: block.*.layer.0.SelfAttention.q.weight}
  wk:         {shape: [inner, width],   hf: block.*.layer.0.SelfAttention.k.weight}
  wv:         {shape: [inner, width],   hf: block.*.layer.0.SelfAttention.v.weight}
  wo:         {shape: [width, inner],   hf: block.*.layer.0.SelfAttention.o.weight}
  cross_norm: {shape: [width],          hf: block.*.layer.1.layer_norm.weight}
  cross_wq:   {shape: [inner, width],   hf: block.*.layer.1.EncDecAttention.q.weight}
  cross_wk:   {shape: [inner, width],   hf: block.*.layer.1.EncDecAttention.k.weight}
  cross_wv:   {shape: [inner, width],   hf: block.*.layer.1.EncDecAttention.v.weight}
  cross_wo:   {shape: [width, inner],   hf: block.*.layer.1.EncDecAttention.o.weight}
  ffn_norm:   {shape: [width],          hf: block.*.layer.2.layer_norm.weight}
  w_gate:     {shape: [ffn, width],     hf: block.*.layer.2.DenseReluDense.wi_0.weight}
  w_up:       {shape: [ffn, width],     hf: [block.*.layer.2.DenseReluDense.wi_1.weight, block.*.layer.2.DenseReluDense.wi.weight]}
  w_down:     {shape: [width, ffn],     hf: block.*.layer.2.DenseReluDense.wo.weight}
  final_norm: {shape: [width],          hf: final_layer_norm.weight}
  head:       {shape: [vocab, width],   hf: lm_head.weight, default: embedding, required: not tied}

inputs:
  tokens: i32[T]
  encoded: f32[S, width]

blocks:
  project(x, weight): split_heads(linear(x, weight), head_dim)

  # Of `count` buckets, half hold one distance each. The others grow geometrically, up to max_distance.
  find_buckets(distances, count):
    exact: count // 2
    starts: exact * (max_distance / exact) ** (arange(1, count - exact) / (count - exact))
    return: minimum(distances, exact) + sum(distances[:, None] >= starts - 1e-6, axis=-1)

  create_bias(bucket_ids): relative_bias(take(bias_table, bucket_ids, axis=0, mode='clip').T)

  feed_forward(x, i):
    normed: rms_norm(x, ffn_norm[i], eps)
    up: linear(normed, w_up[i])
    activated: relu(up) if activation == 'relu' else gelu_tanh(linear(normed, w_gate[i])) * up
    return: linear(activated, w_down[i])

  cross_attention(x, i):
    q: project(rms_norm(x, cross_norm[i], eps), cross_wq[i])
    k: encoder_cache(project(encoded, cross_wk[i]))
    v: encoder_cache(project(encoded, cross_wv[i]))
    return: linear(join_heads(attention(q, k, v, scale=1)), cross_wo[i])

  layer(x, i):
    normed: rms_norm(x, attn_norm[i], eps)
    k: cache(project(normed, wk[i]))
    v: cache(project(normed, wv[i]))
    attended: attention(project(normed, wq[i]), k, v, scale=1, score=bias)
    mixed: x + linear(join_heads(attended), wo[i])
    crossed: mixed + cross_attention(mixed, i)
    return: crossed + feed_forward(crossed, i)

graph:
  offsets: arange(-max_distance, max_distance + 1)   # of a key from its query
  bias: create_bias(find_buckets(maximum(-offsets, 0), buckets))
  hidden: repeat(layer, layers, embedding[tokens])
  logits: rms_norm(hidden, final_norm * (width ** -0.5 if scales_output else 1), eps) @ head.T

outputs: [logits]

entry_points:
  encoder:
    prefix: encoder.
    weights:
      ffn_norm: {shape: [width],      hf: block.*.layer.1.layer_norm.weight}
      w_gate:   {shape: [ffn, width], hf: block.*.layer.1.DenseReluDense.wi_0.weight}
      w_up:     {shape: [ffn, width], hf: [block.*.layer.1.DenseReluDense.wi_1.weight, block.*.layer.1.DenseReluDense.wi.weight]}
      w_down:   {shape: [width, ffn], hf: block.*.layer.1.DenseReluDense.wo.weight}
    inputs:
      source_tokens: i32[S]
    blocks:
      layer(x, i):
        normed: rms_norm(x, attn_norm[i], eps)
        attended: attention(project(normed, wq[i]), project(normed, wk[i]), project(normed, wv[i]), scale=1, score=bias)
        mixed: x + linear(join_heads(attended), wo[i])
        return: mixed + feed_forward(mixed, i)
    graph:
      # Later keys have the second half of the buckets.
      bias: create_bias(find_buckets(abs(offsets), buckets // 2) + (offsets > 0) * (buckets // 2))
      encoded: rms_norm(repeat(layer, encoder_layers, embedding[source_tokens]), final_norm, eps)
    outputs: [encoded]

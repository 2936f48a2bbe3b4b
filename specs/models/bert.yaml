# BERT as a sentence encoder: learned positions, bidirectional attention, post-residual layer norm, and pooling.
spec: 1
import: [nn]
include: [pooling]

checkpoint:
  gguf: {architecture: bert}
  hf: {architecture: bert, prefix: bert., ignore: [embeddings.position_ids, pooler.*, cls.*]}

params:
  layers:        {gguf: block_count,                     hf: num_hidden_layers}
  width:         {gguf: embedding_length,                hf: hidden_size}
  ffn:           {gguf: feed_forward_length,             hf: intermediate_size}
  heads:         {gguf: attention.head_count,            hf: num_attention_heads}
  vocab:         {gguf: tokenizer.ggml.tokens.length,    hf: vocab_size}
  type_count:    {gguf: tokenizer.ggml.token_type_count, hf: type_vocab_size, default: 2}
  max_positions: {gguf: context_length,                  hf: max_position_embeddings}
  eps:           {gguf: attention.layer_norm_epsilon,    hf: layer_norm_eps, default: 1e-12}
  is_decoder:    {gguf: attention.causal,                hf: is_decoder, default: false, one_of: [false]}
  activation:    {hf: hidden_act, default: gelu, one_of: [gelu, gelu_new, gelu_pytorch_tanh, relu]}
  position_type: {hf: position_embedding_type, default: absolute, one_of: [absolute]}

weights:
  embedding:          {shape: [vocab, width],         gguf: token_embd.weight,    hf: embeddings.word_embeddings.weight}
  position_embedding: {shape: [max_positions, width], gguf: position_embd.weight, hf: embeddings.position_embeddings.weight}
  type_embedding:
    {shape: [type_count, width], gguf: token_types.weight, hf: embeddings.token_type_embeddings.weight,
     default: "zeros([1, width])", required: format == 'hf'}
  wq:     {shape: [width, width], gguf: blk.*.attn_q.weight,      hf: encoder.layer.*.attention.self.query.weight}
  bq:     {shape: [width],        gguf: blk.*.attn_q.bias,        hf: encoder.layer.*.attention.self.query.bias}
  wk:     {shape: [width, width], gguf: blk.*.attn_k.weight,      hf: encoder.layer.*.attention.self.key.weight}
  bk:     {shape: [width],        gguf: blk.*.attn_k.bias,        hf: encoder.layer.*.attention.self.key.bias}
  wv:     {shape: [width, width], gguf: blk.*.attn_v.weight,      hf: encoder.layer.*.attention.self.value.weight}
  bv:     {shape: [width],        gguf: blk.*.attn_v.bias,        hf: encoder.layer.*.attention.self.value.bias}
  w_out:  {shape: [width, width], gguf: blk.*.attn_output.weight, hf: encoder.layer.*.attention.output.dense.weight}
  b_out:  {shape: [width],        gguf: blk.*.attn_output.bias,   hf: encoder.layer.*.attention.output.dense.bias}
  w_up:   {shape: [ffn, width],   gguf: blk.*.ffn_up.weight,      hf: encoder.layer.*.intermediate.dense.weight}
  b_up:   {shape: [ffn],          gguf: blk.*.ffn_up.bias,        hf: encoder.layer.*.intermediate.dense.bias}
  w_down: {shape: [width, ffn],   gguf: blk.*.ffn_down.weight,    hf: encoder.layer.*.output.dense.weight}
  b_down: {shape: [width],        gguf: blk.*.ffn_down.bias,      hf: encoder.layer.*.output.dense.bias}
  embedding_gain: {shape: [width], gguf: token_embd_norm.weight, hf: [embeddings.LayerNorm.weight, embeddings.LayerNorm.gamma]}
  embedding_bias: {shape: [width], gguf: token_embd_norm.bias,   hf: [embeddings.LayerNorm.bias, embeddings.LayerNorm.beta]}
  attn_gain: {shape: [width], gguf: blk.*.attn_output_norm.weight,
              hf: [encoder.layer.*.attention.output.LayerNorm.weight, encoder.layer.*.attention.output.LayerNorm.gamma]}
  attn_bias: {shape: [width], gguf: blk.*.attn_output_norm.bias,
              hf: [encoder.layer.*.attention.output.LayerNorm.bias, encoder.layer.*.attention.output.LayerNorm.beta]}
  ffn_gain:  {shape: [width], gguf: blk.*.layer_output_norm.weight,
              hf: [encoder.layer.*.output.LayerNorm.weight, encoder.layer.*.output.LayerNorm.gamma]}
  ffn_bias:  {shape: [width], gguf: blk.*.layer_output_norm.bias,
              hf: [encoder.layer.*.output.LayerNorm.bias, encoder.layer.*.output.LayerNorm.beta]}

blocks:
  activate(x): gelu(x) if activation == 'gelu' else relu(x) if activation == 'relu' else gelu_tanh(x)

  layer(x, i):
    head_shape: "[B, T, heads, width // heads]"
    q: reshape(linear(x, wq[i], bq[i]), head_shape)
    k: reshape(linear(x, wk[i], bk[i]), head_shape)
    v: reshape(linear(x, wv[i], bv[i]), head_shape)
    attended: attention(q, k, v, lengths=lengths)
    mixed: x + linear(reshape(attended, x.shape), w_out[i], b_out[i])
    normed: layer_norm(mixed, attn_gain[i], attn_bias[i], eps)
    up: activate(linear(normed, w_up[i], b_up[i]))
    down: normed + linear(up, w_down[i], b_down[i])
    return: layer_norm(down, ffn_gain[i], ffn_bias[i], eps)

graph:
  token_types: 0
  embedded:
    layer_norm(embedding[tokens] + type_embedding[token_types] + position_embedding[:T], embedding_gain, embedding_bias, eps)
  hidden: repeat(layer, layers, embedded)

outputs: [embeddings]

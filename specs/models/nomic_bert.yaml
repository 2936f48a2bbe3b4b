# nomic-bert: BERT with rotary positions, a gated feed-forward layer, and no biases in its matrices.
spec: 1
import: [nn]
include: [pooling]

checkpoint:
  gguf: {architecture: nomic-bert}
  hf: {architecture: nomic_bert, prefix: [nomic_bert., bert.], ignore: [pooler.*, cls.*]}

params:
  layers:     {gguf: block_count,                     hf: [n_layer, num_hidden_layers]}
  width:      {gguf: embedding_length,                hf: [n_embd, hidden_size]}
  ffn:        {gguf: feed_forward_length,             hf: [n_inner, intermediate_size]}
  heads:      {gguf: attention.head_count,            hf: [n_head, num_attention_heads]}
  vocab:      {gguf: tokenizer.ggml.tokens.length,    hf: vocab_size}
  type_count: {gguf: tokenizer.ggml.token_type_count, hf: type_vocab_size, default: 2}
  eps:        {gguf: attention.layer_norm_epsilon,    hf: [layer_norm_epsilon, layer_norm_eps], default: 1e-12}
  rope_theta: {gguf: rope.freq_base,                  hf: [rotary_emb_base, rope_parameters.rope_theta], default: 1000}
  # Dynamic rope scaling has no effect within the trained length, which is therefore the limit.
  max_positions: {gguf: context_length, hf: [max_trained_positions, max_position_embeddings], default: 2048}
  rope_type:     {gguf: rope.scaling.type, hf: rope_parameters.rope_type, default: default, one_of: [default, none, dynamic]}
  activation:    {hf: [activation_function, hidden_act], default: silu, one_of: [swiglu, silu]}
  rope_fraction: {hf: rotary_emb_fraction, default: 1, one_of: [1, 1.0]}
  is_adjacent:   {hf: rotary_emb_interleaved, default: false, one_of: [false]}
  is_prenorm:    {hf: prenorm, default: false, one_of: [false]}
  is_causal:     {hf: causal, default: false, one_of: [false]}
  expert_period: {hf: moe_every_n_layers, default: 0, one_of: [0]}

weights:
  embedding:      {shape: [vocab, width],      gguf: token_embd.weight,        hf: embeddings.word_embeddings.weight}
  type_embedding: {shape: [type_count, width], gguf: token_types.weight,       hf: embeddings.token_type_embeddings.weight}
  embedding_gain: {shape: [width],             gguf: token_embd_norm.weight,   hf: emb_ln.weight}
  embedding_bias: {shape: [width],             gguf: token_embd_norm.bias,     hf: emb_ln.bias}
  w_qkv:          {shape: [3 * width, width],  gguf: blk.*.attn_qkv.weight,    hf: encoder.layers.*.attn.Wqkv.weight}
  wo:             {shape: [width, width],      gguf: blk.*.attn_output.weight, hf: encoder.layers.*.attn.out_proj.weight}
  w_gate:         {shape: [ffn, width],        gguf: blk.*.ffn_gate.weight,    hf: encoder.layers.*.mlp.fc12.weight}
  w_up:           {shape: [ffn, width],        gguf: blk.*.ffn_up.weight,      hf: encoder.layers.*.mlp.fc11.weight}
  w_down:         {shape: [width, ffn],        gguf: blk.*.ffn_down.weight,    hf: encoder.layers.*.mlp.fc2.weight}
  attn_gain:      {shape: [width], gguf: blk.*.attn_output_norm.weight,        hf: encoder.layers.*.norm1.weight}
  attn_bias:      {shape: [width], gguf: blk.*.attn_output_norm.bias,          hf: encoder.layers.*.norm1.bias}
  ffn_gain:       {shape: [width], gguf: blk.*.layer_output_norm.weight,       hf: encoder.layers.*.norm2.weight}
  ffn_bias:       {shape: [width], gguf: blk.*.layer_output_norm.bias,         hf: encoder.layers.*.norm2.bias}

blocks:
  project_heads(x, weight): reshape(linear(x, weight), [B, T, heads, -1])

  layer(x, i):
    q: rope_batch(project_heads(x, w_qkv[i][:width]), frequencies)
    k: rope_batch(project_heads(x, w_qkv[i][width:-width]), frequencies)
    v: project_heads(x, w_qkv[i][-width:])
    attended: attention(q, k, v, lengths=lengths)
    mixed: x + linear(reshape(attended, x.shape), wo[i])
    normed: layer_norm(mixed, attn_gain[i], attn_bias[i], eps)
    gate: silu(linear(normed, w_gate[i]))
    up: linear(normed, w_up[i])
    down: normed + linear(gate * up, w_down[i])
    return: layer_norm(down, ffn_gain[i], ffn_bias[i], eps)

graph:
  frequencies: rope_frequencies(width // heads, rope_theta)
  embedded: layer_norm(embedding[tokens] + type_embedding[0], embedding_gain, embedding_bias, eps)
  hidden: repeat(layer, layers, embedded)

outputs: [embeddings]

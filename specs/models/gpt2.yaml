# GPT-2: learned positions, layer norm, biases, and one matrix for Q, K and V.
spec: 1
import: [nn]

checkpoint:
  gguf: {architecture: gpt2, peft: true}
  hf:
    architecture: gpt2
    prefix: transformer.
    ignore: [h.*.attn.bias, h.*.attn.masked_bias]
    unsupported:
      - when: {safetensors.format: mlx, wte.weight.shape: null}
        reason: mlx-lm has renamed and transposed its matrices. Use the original checkpoint, or a GGUF file.

params:
  layers:      {gguf: gpt2.block_count,                  hf: n_layer}
  width:       {gguf: gpt2.embedding_length,             hf: n_embd}
  ffn:         {gguf: gpt2.feed_forward_length,          hf: n_inner, default: 4 * width}
  heads:       {gguf: gpt2.attention.head_count,         hf: n_head}
  max_context: {gguf: gpt2.context_length,               hf: n_positions}
  eps:         {gguf: gpt2.attention.layer_norm_epsilon, hf: layer_norm_epsilon}
  vocab:       {gguf: [gpt2.vocab_size, tokenizer.ggml.tokens.length], hf: vocab_size}
  activation:  {hf: activation_function, default: gelu_new, one_of: [gelu_new, gelu_pytorch_tanh]}
  is_scaled:   {hf: scale_attn_weights, default: true}
  tied:        {hf: tie_word_embeddings, default: true}
  is_scaled_by_layer: {hf: scale_attn_by_inverse_layer_idx, default: false}
  head_dim: width // heads

weights:
  embedding:  {shape: [vocab, width],       gguf: token_embd.weight,        hf: wte.weight}
  attn_gain:  {shape: [width],              gguf: blk.*.attn_norm.weight,   hf: h.*.ln_1.weight}
  attn_bias:  {shape: [width],              gguf: blk.*.attn_norm.bias,     hf: h.*.ln_1.bias}
  w_qkv:      {shape: [3 * width, width],   gguf: blk.*.attn_qkv.weight,    hf: h.*.attn.c_attn.weight, transposed: hf}
  b_qkv:      {shape: [3 * width],          gguf: blk.*.attn_qkv.bias,      hf: h.*.attn.c_attn.bias}
  w_out:      {shape: [width, width],       gguf: blk.*.attn_output.weight, hf: h.*.attn.c_proj.weight, transposed: hf}
  b_out:      {shape: [width],              gguf: blk.*.attn_output.bias,   hf: h.*.attn.c_proj.bias}
  ffn_gain:   {shape: [width],              gguf: blk.*.ffn_norm.weight,    hf: h.*.ln_2.weight}
  ffn_bias:   {shape: [width],              gguf: blk.*.ffn_norm.bias,      hf: h.*.ln_2.bias}
  w_up:       {shape: [ffn, width],         gguf: blk.*.ffn_up.weight,      hf: h.*.mlp.c_fc.weight, transposed: hf}
  b_up:       {shape: [ffn],                gguf: blk.*.ffn_up.bias,        hf: h.*.mlp.c_fc.bias}
  w_down:     {shape: [width, ffn],         gguf: blk.*.ffn_down.weight,    hf: h.*.mlp.c_proj.weight, transposed: hf}
  b_down:     {shape: [width],              gguf: blk.*.ffn_down.bias,      hf: h.*.mlp.c_proj.bias}
  final_gain: {shape: [width],              gguf: output_norm.weight,       hf: ln_f.weight}
  final_bias: {shape: [width],              gguf: output_norm.bias,         hf: ln_f.bias}
  position_embedding: {shape: [max_context, width], gguf: position_embd.weight, hf: wpe.weight}
  head:       {shape: [vocab, width],       gguf: output.weight,            hf: lm_head.weight, default: embedding, required: not tied}

inputs:
  tokens: i32[T]
  positions: i32[T]

blocks:
  layer(x, i):
    normed: layer_norm(x, attn_gain[i], attn_bias[i], eps)
    qkv: reshape(linear(normed, w_qkv[i], b_qkv[i]), [T, 3, heads, head_dim])
    scale: (head_dim ** -0.5 if is_scaled else 1) / (i + 1 if is_scaled_by_layer else 1)
    attended: attention(qkv[:, 0], cache(qkv[:, 1]), cache(qkv[:, 2]), scale)
    mixed: x + linear(join_heads(attended), w_out[i], b_out[i])
    renormed: layer_norm(mixed, ffn_gain[i], ffn_bias[i], eps)
    up: gelu_tanh(linear(renormed, w_up[i], b_up[i]))
    down: linear(up, w_down[i], b_down[i])
    return: mixed + down

graph:
  embedded: embedding[tokens] + position_embedding[positions]
  hidden: repeat(layer, layers, embedded)
  logits: layer_norm(hidden, final_gain, final_bias, eps) @ head.T

outputs: [logits]

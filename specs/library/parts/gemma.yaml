# What Gemma 2, 3 and 4 share: a norm before and after each residual branch, GELU, and a soft cap on the logits.
spec: 1
include: [language_model]

# A multimodal config.json omits the values that equal transformers' defaults.
params:
  layers:      {gguf: block_count,                      hf: num_hidden_layers, default: 26}
  width:       {gguf: embedding_length,                 hf: hidden_size, default: 2304}
  ffn:         {gguf: feed_forward_length,              hf: intermediate_size, default: 9216}
  vocab:       {gguf: [vocab_size, tokenizer.ggml.tokens.length], hf: vocab_size, default: 262208}
  max_context: {gguf: context_length,                   hf: max_position_embeddings, default: 131072}
  eps:         {gguf: attention.layer_norm_rms_epsilon, hf: rms_norm_eps, default: 1e-6}
  heads:       {gguf: attention.head_count,             hf: num_attention_heads, default: 8}
  kv_heads:    {gguf: attention.head_count_kv,          hf: num_key_value_heads, default: 4}
  head_dim:    {gguf: attention.key_length,             hf: head_dim, default: 256}
  logit_cap:   {gguf: final_logit_softcapping,          hf: final_logit_softcapping, default: null}
  layer_types: {hf: layer_types, default: null}
  tied:        {hf: tie_word_embeddings, default: true}
  activation:  {hf: hidden_activation, default: gelu_pytorch_tanh, one_of: [gelu_pytorch_tanh]}
  is_bidirectional: {hf: use_bidirectional_attention, default: false, one_of: [false, vision]}
  q_width: heads * head_dim
  kv_width: kv_heads * head_dim

weights:
  post_attn_norm: {shape: [width], gguf: blk.*.post_attention_norm.weight, hf: layers.*.post_attention_layernorm.weight}
  ffn_norm:       {shape: [width], gguf: blk.*.ffn_norm.weight,            hf: layers.*.pre_feedforward_layernorm.weight}
  post_ffn_norm:  {shape: [width], gguf: blk.*.post_ffw_norm.weight,       hf: layers.*.post_feedforward_layernorm.weight}

blocks:
  # GGUF's norm weights already include the added 1.
  norm(x, gain): rms_norm(x, gain if format == 'gguf' else 1 + gain, eps)
  cap_logits(x): logit_cap * tanh(x / logit_cap) if logit_cap else x
  feed_forward(x, i): gated_mlp(x, w_gate[i], w_up[i], w_down[i], gelu_tanh)

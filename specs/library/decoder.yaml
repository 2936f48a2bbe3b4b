# The hyperparameters that all Llama-family models store under the same keys.
spec: 1

params:
  layers:      {gguf: block_count,                      hf: num_hidden_layers}
  width:       {gguf: embedding_length,                 hf: hidden_size}
  ffn:         {gguf: feed_forward_length,              hf: intermediate_size}
  vocab:       {gguf: [vocab_size, tokenizer.ggml.tokens.length], hf: vocab_size}
  eps:         {gguf: attention.layer_norm_rms_epsilon, hf: rms_norm_eps}
  heads:       {gguf: attention.head_count,             hf: num_attention_heads}
  kv_heads:    {gguf: attention.head_count_kv,          hf: num_key_value_heads, default: heads}
  head_dim:    {gguf: attention.key_length,             hf: head_dim, default: width // heads}
  activation:  {hf: hidden_act, default: silu, one_of: [silu, swish]}
  tied:        {hf: tie_word_embeddings, default: true}
  layer_types: {hf: layer_types, default: null}
  q_width: heads * head_dim
  kv_width: kv_heads * head_dim

blocks:
  # Whether layer i uses sliding-window attention. `otherwise` applies if the checkpoint lists no layer types.
  slides(i, otherwise): layer_types[i] == 'sliding_attention' if layer_types else otherwise

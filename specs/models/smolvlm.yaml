# SmolVLM and Idefics3: a Llama that reads images.
spec: 1
include: [llama]

checkpoint:
  hf:
    architecture: [idefics3, smolvlm]
    section: text_config
    prefix: [model.text_model., model.]
    ignore: [vision_model.*, connector.*]

# A multimodal config.json may omit the head counts that equal transformers' defaults.
params:
  family:   {hf: model_type, default: llama, one_of: [llama]}
  heads:    {hf: num_attention_heads, default: 32}
  kv_heads: {hf: num_key_value_heads, default: heads}
  head_dim: {hf: head_dim, default: width // heads}
  q_width: heads * head_dim
  kv_width: kv_heads * head_dim

outputs: [logits]

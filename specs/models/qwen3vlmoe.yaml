# Qwen3-VL-MoE: a Qwen3-MoE that reads images.
spec: 1
include: [qwen3moe, qwen_deepstack]

checkpoint:
  gguf: {architecture: qwen3vlmoe, ignore: [v.*, mm.*], peft: true}
  hf:
    architecture: [qwen3_vl_moe, qwen3_vl_moe_text]
    section: text_config
    prefix: [model., model.language_model., language_model.model., language_model.]
    ignore: [visual.*, vision_tower.*]

params:
  norm_topk_prob: true
  down_shape: {hf: layers.*.mlp.experts.down_proj.shape, default: null}
  stated_expert_ffn: {gguf: expert_feed_forward_length, hf: moe_intermediate_size}
  expert_ffn: >
    stated_expert_ffn if down_shape is null or down_shape[1] == width
    else refuse('these safetensors store their experts transposed; use a GGUF file')

outputs: [logits]

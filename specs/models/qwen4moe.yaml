# Qwen4-MoE's text model: Qwen4 with Qwen3.5-MoE's mixture of experts as the feed-forward layer.
spec: 1
include: [qwen4, qwen_experts]

checkpoint:
  gguf: {architecture: qwen4exp, has: blk.0.ffn_gate_inp.weight, ignore: ["blk.{draft_index}.*", v.*, mm.*]}
  hf:
    architecture: [qwen4_moe, qwen4_moe_text]
    section: text_config
    prefix: [model., model.language_model.]
    ignore: [visual.*, mtp.*]

outputs: [logits]

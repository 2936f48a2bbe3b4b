# Qwen3.5-MoE's text model: Qwen3.5 with a mixture of experts as the feed-forward layer.
spec: 1
include: [qwen35, qwen_experts]

checkpoint:
  gguf: {architecture: qwen35moe, ignore: ["blk.{draft_index}.*", v.*, mm.*]}
  hf:
    architecture: [qwen3_5_moe, qwen3_5_moe_text]
    section: text_config
    prefix: [model., model.language_model., language_model.model., language_model.]
    ignore: [visual.*, vision_tower.*, mtp.*]

blocks:
  layer(x, i):
    normed: norm(x, attn_norm[i])
    mixed: x + (gated_attention(normed, i) if is_attention_layer(i) else delta_net(normed, i))
    down: feed_forward(norm(mixed, ffn_norm[i]), i)
    return: mixed + down

outputs: [logits]

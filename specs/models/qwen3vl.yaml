# Qwen3-VL: a Qwen3 that reads images.
spec: 1
include: [qwen3, qwen_deepstack]

checkpoint:
  gguf: {architecture: qwen3vl, ignore: [v.*, mm.*], peft: true}
  hf:
    architecture: [qwen3_vl, qwen3_vl_text]
    section: text_config
    prefix: [model., model.language_model., language_model.model., language_model.]
    ignore: [visual.*, vision_tower.*]

outputs: [logits]

# Gemma 4 with a mixture of experts beside each dense feed-forward layer.
spec: 1
include: [gemma4, expert_layers]

checkpoint:
  gguf: {architecture: gemma4, has: blk.0.ffn_gate_inp.weight, ignore: [v.*, a.*, mm.*]}
  hf:
    architecture: [gemma4, gemma4_text]
    has: layers.0.router.proj.weight
    section: text_config
    prefix: [model., model.language_model., language_model.model., language_model.]
    ignore: [vision_tower.*, audio_tower.*, embed_vision.*, embed_audio.*]

params:
  expert_ffn: {gguf: expert_feed_forward_length, hf: [moe_intermediate_size, expert_intermediate_size]}

weights:
  router:            {shape: [experts, width], gguf: blk.*.ffn_gate_inp.weight,    hf: layers.*.router.proj.weight}
  router_gain:       {shape: [width],          gguf: blk.*.ffn_gate_inp.scale,     hf: layers.*.router.scale}
  expert_scales:     {shape: [experts],        gguf: blk.*.ffn_down_exps.scale,    hf: layers.*.router.per_expert_scale}
  experts_norm:      {shape: [width],          gguf: blk.*.pre_ffw_norm_2.weight,  hf: layers.*.pre_feedforward_layernorm_2.weight}
  post_dense_norm:   {shape: [width],          gguf: blk.*.post_ffw_norm_1.weight, hf: layers.*.post_feedforward_layernorm_1.weight}
  post_experts_norm: {shape: [width],          gguf: blk.*.post_ffw_norm_2.weight, hf: layers.*.post_feedforward_layernorm_2.weight}
  w_gate_experts:    {shape: [experts, expert_ffn, width], gguf: blk.*.ffn_gate_exps.weight, hf: layers.*.experts.#.gate_proj.weight}
  w_up_experts:      {shape: [experts, expert_ffn, width], gguf: blk.*.ffn_up_exps.weight,   hf: layers.*.experts.#.up_proj.weight}
  w_gate_up_experts:
    {shape: [experts, 2 * expert_ffn, width], gguf: blk.*.ffn_gate_up_exps.weight, hf: layers.*.experts.gate_up_proj, default: null}
  w_down_experts:
    shape: [experts, width, expert_ffn]
    gguf: blk.*.ffn_down_exps.weight
    hf: [layers.*.experts.down_proj, layers.*.experts.#.down_proj.weight]

blocks:
  feed_forward(x, i):
    dense: gated_mlp(norm(x, ffn_norm[i]), w_gate[i], w_up[i], w_down[i], gelu_tanh)
    top: softmax_top_k(linear(norm(x, router_gain[i]), router[i]) / sqrt(width), experts_per_token)
    sparse: apply_experts(norm(x, experts_norm[i]), i, [top[0] * expert_scales[i][top[1]], top[1]], gelu_tanh)
    return: norm(dense, post_dense_norm[i]) + norm(sparse, post_experts_norm[i])

outputs: [logits]

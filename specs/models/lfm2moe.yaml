# LFM2-MoE: LFM2 with a mixture of experts after the first few layers.
spec: 1
include: [lfm2, expert_layers]

checkpoint:
  gguf: {architecture: lfm2moe}
  hf: {architecture: lfm2_moe, prefix: model.}

params:
  dense_layers:    {gguf: leading_dense_block_count, hf: num_dense_layers}
  score_function:  {gguf: expert_gating_func, default: 2, one_of: [2]}
  routing_scale:   {gguf: expert_weights_scale, hf: routed_scaling_factor, default: 1}
  norm_topk_prob:  {hf: norm_topk_prob, default: true}
  has_router_bias: {hf: use_expert_bias, default: true}

weights:
  router:      {shape: [experts, width], gguf: blk.*.ffn_gate_inp.weight, hf: layers.*.feed_forward.gate.weight}
  router_bias: {shape: [experts],        gguf: blk.*.exp_probs_b.bias,    hf: layers.*.feed_forward.expert_bias}
  w_gate_experts: {shape: [experts, expert_ffn, width], gguf: blk.*.ffn_gate_exps.weight, hf: layers.*.feed_forward.experts.#.w1.weight}
  w_up_experts:   {shape: [experts, expert_ffn, width], gguf: blk.*.ffn_up_exps.weight,   hf: layers.*.feed_forward.experts.#.w3.weight}
  w_down_experts: {shape: [experts, width, expert_ffn], gguf: blk.*.ffn_down_exps.weight, hf: layers.*.feed_forward.experts.#.w2.weight}

blocks:
  route_tokens(x, i):
    scores: linear(x, router[i])
    return: sigmoid_top_k(scores, router_bias[i] if has_router_bias else 0, experts_per_token, norm_topk_prob, routing_scale, eps=1e-6)

  feed_forward(x, i): gated_mlp(x, w_gate[i], w_up[i], w_down[i]) if i < dense_layers else apply_experts(x, i, route_tokens(x, i))

outputs: [logits]

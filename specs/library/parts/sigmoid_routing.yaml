# DeepSeek-V3's routing, which Nemotron-H also uses: sigmoid scores, a selection bias, and groups of experts.
spec: 1
include: [expert_layers]

params:
  expert_groups:  {gguf: expert_group_count,      hf: n_group, default: 1}
  top_groups:     {gguf: expert_group_used_count, hf: topk_group, default: expert_groups}
  routing_scale:  {gguf: expert_weights_scale,    hf: routed_scaling_factor, default: 1}
  norm_topk_prob: {gguf: expert_weights_norm,     hf: norm_topk_prob, default: format == 'hf'}
  score_function: {gguf: expert_gating_func,      hf: scoring_func, default: sigmoid, one_of: [sigmoid, 2]}
  topk_method:    {hf: topk_method, default: noaux_tc, one_of: [noaux_tc]}

weights:
  router_bias: {shape: [experts], gguf: blk.*.exp_probs_b.bias, hf: layers.*.mlp.gate.e_score_correction_bias}

blocks:
  route_tokens(x, i):
    scores: linear(x, router[i])
    return: sigmoid_top_k(scores, router_bias[i], experts_per_token, norm_topk_prob, routing_scale, expert_groups, top_groups)

# The feed-forward layer of Qwen3.5-MoE and Qwen4-MoE: routed experts, and a shared expert with a sigmoid gate.
spec: 1
include: [expert_layers]

params:
  ffn: null
  shared_ffn:     {gguf: expert_shared_feed_forward_length, hf: shared_expert_intermediate_size}
  norm_topk_prob: {gguf: expert_weights_norm,               hf: norm_topk_prob, default: true}
  dense_layers:   {hf: mlp_only_layers.length, default: 0, one_of: [0]}

weights:
  shared_router: {shape: [1, width], gguf: blk.*.ffn_gate_inp_shexp.weight, hf: layers.*.mlp.shared_expert_gate.weight}

blocks:
  feed_forward(x, i):
    routing: softmax_top_k(linear(x, router[i]), experts_per_token, norm_topk_prob)
    shared_weight: sigmoid(linear(x, shared_router[i]))
    shared: gated_mlp(x, w_gate_shared[i], w_up_shared[i], w_down_shared[i])
    return: apply_experts(x, i, routing) + shared * shared_weight

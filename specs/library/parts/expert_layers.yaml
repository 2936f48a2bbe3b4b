# The weights of a mixture of gated experts, under their usual names. A `routing` is [weights, indices], each [T, k].
spec: 1
import: [nn, experts]

params:
  experts:           {gguf: expert_count,               hf: [num_experts, num_local_experts, n_routed_experts]}
  experts_per_token: {gguf: expert_used_count,          hf: [num_experts_per_tok, top_k_experts]}
  expert_ffn:        {gguf: expert_feed_forward_length, hf: moe_intermediate_size}

weights:
  router: {shape: [experts, width], gguf: blk.*.ffn_gate_inp.weight, hf: layers.*.mlp.gate.weight}
  w_gate_experts:
    shape: [experts, expert_ffn, width]
    gguf: blk.*.ffn_gate_exps.weight
    hf: [layers.*.mlp.experts.#.gate_proj.weight, layers.*.mlp.switch_mlp.gate_proj.weight]
  w_up_experts:
    shape: [experts, expert_ffn, width]
    gguf: blk.*.ffn_up_exps.weight
    hf: [layers.*.mlp.experts.#.up_proj.weight, layers.*.mlp.switch_mlp.up_proj.weight]
  w_gate_up_experts:
    shape: [experts, 2 * expert_ffn, width]
    gguf: blk.*.ffn_gate_up_exps.weight
    hf: layers.*.mlp.experts.gate_up_proj
    default: null
  w_down_experts:
    shape: [experts, width, expert_ffn]
    gguf: blk.*.ffn_down_exps.weight
    hf: [layers.*.mlp.experts.#.down_proj.weight, layers.*.mlp.experts.down_proj, layers.*.mlp.switch_mlp.down_proj.weight]
  w_gate_shared:
    shape: [shared_ffn, width]
    gguf: blk.*.ffn_gate_shexp.weight
    hf: [layers.*.mlp.shared_expert.gate_proj.weight, layers.*.mlp.shared_experts.gate_proj.weight]
  w_up_shared:
    shape: [shared_ffn, width]
    gguf: blk.*.ffn_up_shexp.weight
    hf: [layers.*.mlp.shared_expert.up_proj.weight, layers.*.mlp.shared_experts.up_proj.weight]
  w_down_shared:
    shape: [width, shared_ffn]
    gguf: blk.*.ffn_down_shexp.weight
    hf: [layers.*.mlp.shared_expert.down_proj.weight, layers.*.mlp.shared_experts.down_proj.weight]

blocks:
  get_gate_experts(i): w_gate_experts[i] if w_gate_up_experts[i] is null else w_gate_up_experts[i][:, :expert_ffn]
  get_up_experts(i): w_up_experts[i] if w_gate_up_experts[i] is null else w_gate_up_experts[i][:, expert_ffn:]

  apply_experts(x, i, routing, activate=silu):
    gate: activate(routed(x[:, None], get_gate_experts(i), routing[1]))
    up: routed(x[:, None], get_up_experts(i), routing[1])
    return: blend(routed(gate * up, w_down_experts[i], routing[1]), routing[0])

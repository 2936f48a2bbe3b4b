# Nemotron 3: Nemotron-H whose feed-forward layers are mixtures of experts, optionally in a narrower latent space.
spec: 1
include: [nemotron_h, sigmoid_routing]

checkpoint:
  gguf: {architecture: nemotron_h_moe, has: blk.*.ffn_gate_inp.weight, ignore: "blk.{draft_index}.*"}
  hf: {architecture: nemotron_h, has: layers.*.mixer.gate.weight, prefix: [backbone., model.], ignore: mtp.*}

params:
  stored_layers: {gguf: block_count, hf: [layers_block_type.length, hybrid_override_pattern.length]}
  draft_layers:  {gguf: nextn_predict_layers, default: 0}
  shared_ffn:    {gguf: expert_shared_feed_forward_length, hf: moe_shared_expert_intermediate_size}
  latent_width:  {gguf: moe_latent_size, hf: moe_latent_size, default: null}
  expert_width: latent_width or width
  layers: stored_layers - draft_layers
  draft_index: layers if draft_layers else null

weights:
  router:        {shape: [experts, width],      gguf: blk.*.ffn_gate_inp.weight,    hf: layers.*.mixer.gate.weight}
  router_bias:   {shape: [experts],             gguf: blk.*.exp_probs_b.bias,       hf: layers.*.mixer.gate.e_score_correction_bias}
  w_up_shared:   {shape: [shared_ffn, width],   gguf: blk.*.ffn_up_shexp.weight,    hf: layers.*.mixer.shared_experts.up_proj.weight}
  w_down_shared: {shape: [width, shared_ffn],   gguf: blk.*.ffn_down_shexp.weight,  hf: layers.*.mixer.shared_experts.down_proj.weight}
  w_to_latent:   {shape: [latent_width, width], gguf: blk.*.ffn_latent_down.weight, hf: layers.*.mixer.fc1_latent_proj.weight}
  w_from_latent: {shape: [width, latent_width], gguf: blk.*.ffn_latent_up.weight,   hf: layers.*.mixer.fc2_latent_proj.weight}
  w_up_experts:
    shape: [experts, expert_ffn, expert_width]
    gguf: blk.*.ffn_up_exps.weight
    hf: [layers.*.mixer.experts.#.up_proj.weight, layers.*.mixer.experts.up_proj]
  w_down_experts:
    shape: [experts, expert_width, expert_ffn]
    gguf: blk.*.ffn_down_exps.weight
    hf: [layers.*.mixer.experts.#.down_proj.weight, layers.*.mixer.experts.down_proj]

blocks:
  feed_forward(x, i):
    routing: route_tokens(x, i)
    latent: linear(x, w_to_latent[i]) if latent_width else x
    up: relu(routed(latent[:, None], w_up_experts[i], routing[1])) ** 2
    down: blend(routed(up, w_down_experts[i], routing[1]), routing[0])
    shared_up: relu(linear(x, w_up_shared[i])) ** 2
    shared: linear(shared_up, w_down_shared[i])
    return: (linear(down, w_from_latent[i]) if latent_width else down) + shared

outputs: [logits]

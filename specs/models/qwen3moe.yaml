# Qwen3-MoE: Qwen3's attention, with each token routed to a few of many small experts.
spec: 1
import: [nn, decoder, rotary]
include: [language_model, expert_layers]

checkpoint:
  gguf: {architecture: qwen3moe, peft: true}
  hf: {architecture: qwen3_moe, prefix: model.}

params:
  ffn: null
  norm_topk_prob: {gguf: expert_weights_norm, hf: norm_topk_prob, default: format == 'gguf'}
  has_window:     {hf: use_sliding_window, default: false}
  window:         {hf: sliding_window, default: null}
  sparse_step:    {hf: decoder_sparse_step, default: 1, one_of: [1]}
  dense_layers:   {hf: mlp_only_layers.length, default: 0, one_of: [0]}

blocks:
  rotate(x, norm): rope(rms_norm(split_heads(x, head_dim), norm, eps), positions, frequencies, gain=rope_gain)

  layer(x, i):
    normed: rms_norm(x, attn_norm[i], eps)
    q: rotate(linear(normed, wq[i]), q_norm[i])
    k: rotate(linear(normed, wk[i]), k_norm[i])
    v: split_heads(linear(normed, wv[i]), head_dim)
    attended: attention(q, cache(k), cache(v), window=window if has_window else null)
    mixed: x + linear(join_heads(attended), wo[i])
    renormed: rms_norm(mixed, ffn_norm[i], eps)
    scores: linear(renormed, router[i])
    best: top_k(scores, experts_per_token)
    chosen: best[1]
    shares: softmax(best[0]) if norm_topk_prob else top_k(softmax(scores), experts_per_token)[0]
    gate: silu(routed(renormed[:, None], get_gate_experts(i), chosen))
    up: routed(renormed[:, None], get_up_experts(i), chosen)
    down: routed(gate * up, w_down_experts[i], chosen)
    return: mixed + blend(down, shares)

graph:
  frequencies: scaled_frequencies(head_dim)
  embedded: embedding[tokens]
  hidden: repeat(layer, layers, embedded)
  logits: rms_norm(hidden, final_norm, eps) @ head.T

outputs: [logits]

# Mixtral: Mistral's attention, with a mixture of experts as the feed-forward layer.
spec: 1
import: [nn, decoder, rotary]
include: [language_model, expert_layers]

checkpoint:
  gguf: {architecture: llama, has: blk.0.ffn_gate_inp.weight, peft: true, interleaved: {wq: head_dim, wk: head_dim}}
  hf: {architecture: mixtral, prefix: model.}

params:
  expert_ffn: ffn
  window: {gguf: attention.sliding_window, hf: sliding_window, default: null}
  # An mlx-lm setting: the two values of a rotated pair are adjacent.
  rope_traditional: {hf: rope_traditional, default: false}

weights:
  rope_divisors: {shape: [head_dim // 2], gguf: rope_freqs.weight, default: 1}
  router:
    shape: [experts, width]
    gguf: blk.*.ffn_gate_inp.weight
    hf: [layers.*.block_sparse_moe.gate.weight, layers.*.mlp.gate.weight]
  w_gate_experts:
    shape: [experts, ffn, width]
    gguf: [blk.*.ffn_gate_exps.weight, blk.*.ffn_gate.#.weight]
    hf: [layers.*.block_sparse_moe.experts.#.w1.weight, layers.*.block_sparse_moe.switch_mlp.gate_proj.weight]
  w_up_experts:
    shape: [experts, ffn, width]
    gguf: [blk.*.ffn_up_exps.weight, blk.*.ffn_up.#.weight]
    hf: [layers.*.block_sparse_moe.experts.#.w3.weight, layers.*.block_sparse_moe.switch_mlp.up_proj.weight]
  w_down_experts:
    shape: [experts, width, ffn]
    gguf: [blk.*.ffn_down_exps.weight, blk.*.ffn_down.#.weight]
    hf: [layers.*.block_sparse_moe.experts.#.w2.weight, layers.*.mlp.experts.down_proj,
         layers.*.block_sparse_moe.switch_mlp.down_proj.weight]

blocks:
  # GGUF reorders the rows of Q and K, so that the two values of a pair are adjacent.
  rotate(x):
    rope(split_heads(x, head_dim), positions, frequencies, adjacent=format == 'gguf' or rope_traditional, gain=rope_gain)

  layer(x, i):
    normed: rms_norm(x, attn_norm[i], eps)
    q: rotate(linear(normed, wq[i]))
    k: rotate(linear(normed, wk[i]))
    v: split_heads(linear(normed, wv[i]), head_dim)
    attended: attention(q, cache(k), cache(v), window=window or null)
    mixed: x + linear(join_heads(attended), wo[i])
    renormed: rms_norm(mixed, ffn_norm[i], eps)
    scores: linear(renormed, router[i])
    best: top_k(scores, experts_per_token)
    chosen: best[1]
    shares: softmax(best[0])
    gate: silu(routed(renormed[:, None], get_gate_experts(i), chosen))
    up: routed(renormed[:, None], get_up_experts(i), chosen)
    down: routed(gate * up, w_down_experts[i], chosen)
    return: mixed + blend(down, shares)

graph:
  frequencies: scaled_frequencies(head_dim, 1e6 if format == 'hf' else 1e4) / rope_divisors
  embedded: embedding[tokens]
  hidden: repeat(layer, layers, embedded)
  logits: rms_norm(hidden, final_norm, eps) @ head.T

outputs: [logits]

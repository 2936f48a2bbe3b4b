# Qwen4's text model: Qwen3.5's token mixers on several residual streams (hyper-connections).
# An indexer selects the blocks of keys that each token attends to.
spec: 1
include: [qwen_hybrid]

checkpoint:
  gguf: {architecture: qwen4exp, ignore: ["blk.{draft_index}.*", v.*, mm.*]}
  hf:
    architecture: [qwen4, qwen4_text]
    section: text_config
    prefix: [model., model.language_model.]
    ignore: [visual.*, mtp.*]

params:
  streams:        {gguf: hyper_connection.count,       hf: hc_count}
  stream_rank:    {gguf: hyper_connection.low_rank,    hf: hc_lowrank}
  index_heads:    {gguf: attention.indexer.head_count, hf: indexer_n_heads}
  index_size:     {gguf: attention.indexer.key_length, hf: indexer_head_dim}
  key_budget:     {gguf: attention.indexer.top_k,      hf: indexer_budget}
  block_sizes:    {gguf: attention.compress_ratios,    hf: indexer_compress_ratio}
  ngram_layers:   {gguf: ple.layers.length,            hf: ple_layer_ids.length, default: 0, one_of: [0]}
  index_kv_heads: {hf: indexer_kv_heads, default: 1, one_of: [1]}
  gate_type:      {hf: output_gate_type, default: silu, one_of: [silu, sigmoid]}
  rope_fraction:  {hf: [rope_parameters.partial_rotary_factor, partial_rotary_factor], default: 1}
  draft_index: layers - draft_layers if draft_layers else null
  stream_width: streams * width
  index_width: index_heads * index_size

weights:
  w_index_qk:   {shape: [index_width + index_size, width], hf: layers.*.self_attn.indexer.index_qk_proj.weight}
  w_index_q:    {shape: [index_width, width], gguf: blk.*.indexer.q_proj.weight}
  w_index_k:    {shape: [index_size, width],  gguf: blk.*.indexer.k_proj.weight}
  index_q_norm: {shape: [index_size], gguf: blk.*.indexer.q_norm.weight, hf: layers.*.self_attn.indexer.q_layernorm.weight}
  index_k_norm: {shape: [index_size], gguf: blk.*.indexer.k_norm.weight, hf: layers.*.self_attn.indexer.k_layernorm.weight}
  attn_norm:   {shape: [stream_width],              gguf: blk.*.hc_attn_norm.weight,   hf: layers.*.attn_hyper_connection.hc_norm.weight}
  attn_down:   {shape: [stream_rank, stream_width], gguf: blk.*.hc_attn_down.weight,   hf: layers.*.attn_hyper_connection.input_mix_weight_down.weight}
  attn_up:     {shape: [stream_width, stream_rank], gguf: blk.*.hc_attn_up.weight,     hf: layers.*.attn_hyper_connection.input_mix_weight_up.weight}
  attn_inject: {shape: [streams, stream_width],     gguf: blk.*.hc_attn_inject.weight, hf: layers.*.attn_hyper_connection.block_inject_weight.weight}
  ffn_norm:    {shape: [stream_width],              gguf: blk.*.hc_ffn_norm.weight,    hf: layers.*.mlp_hyper_connection.hc_norm.weight}
  ffn_down:    {shape: [stream_rank, stream_width], gguf: blk.*.hc_ffn_down.weight,    hf: layers.*.mlp_hyper_connection.input_mix_weight_down.weight}
  ffn_up:      {shape: [stream_width, stream_rank], gguf: blk.*.hc_ffn_up.weight,      hf: layers.*.mlp_hyper_connection.input_mix_weight_up.weight}
  ffn_inject:  {shape: [streams, stream_width],     gguf: blk.*.hc_ffn_inject.weight,  hf: layers.*.mlp_hyper_connection.block_inject_weight.weight}
  final_norm:  {shape: [stream_width],              gguf: output_hc_norm.weight,       hf: hyper_connection_mixer.hc_norm.weight}
  final_down:  {shape: [stream_rank, stream_width], gguf: output_hc_down.weight,       hf: hyper_connection_mixer.input_mix_weight_down.weight}
  final_up:    {shape: [stream_width, stream_rank], gguf: output_hc_up.weight,         hf: hyper_connection_mixer.input_mix_weight_up.weight}
  # Newer GGUF files concatenate the matrices that read the same input.
  attn_down_inject: {shape: [stream_rank + streams, stream_width], gguf: blk.*.hc_attn_down_inject.weight, default: null}
  ffn_down_inject:  {shape: [stream_rank + streams, stream_width], gguf: blk.*.hc_ffn_down_inject.weight, default: null}

blocks:
  # A block's index key is cached at its last token: the mean of its tokens' keys, rotated to its first position.
  run_indexer(x, i):
    size: block_sizes[i] if format == 'gguf' else block_sizes
    index_q: rotate(split_heads(linear(x, w_index_q[i] if format == 'gguf' else w_index_qk[i][:index_width]), index_size), index_q_norm[i])
    index_k: linear(x, w_index_k[i] if format == 'gguf' else w_index_qk[i][index_width:])
    pooled: rotate(mean(recent(index_k, size), axis=-1)[:, None], index_k_norm[i], maximum(positions - size + 1, 0))
    return: select_keys(index_q, cache(pooled), size, key_budget)

  mix_tokens(x, i): gated_attention(x, i, run_indexer(x, i)) if is_attention_layer(i)
    else delta_net(x, i, sigmoid if format == 'gguf' or gate_type == 'sigmoid' else silu)

  norm_streams(x, gain): norm(x, reshape(gain, [streams, width]))

  merge_streams(normed, down_weight, up_weight):
    bottleneck: silu(linear(join_heads(normed), down_weight) / streams)
    gates: sigmoid(linear(bottleneck, up_weight))
    return: mean(split_heads(gates, width) * normed, axis=1)

  # Runs `branch` on a gated mean of the streams x[T, streams, width], and adds a multiple of its result to each.
  add_branch(x, i, branch, gain, down, up, inject, down_inject):
    normed: norm_streams(x, gain[i])
    merged: merge_streams(normed, down[i] if down_inject[i] is null else down_inject[i][:stream_rank], up[i])
    injection: linear(join_heads(normed), inject[i] if down_inject[i] is null else down_inject[i][stream_rank:])
    out: branch(merged, i)
    return: x + out[:, None] * (2 * sigmoid(injection / streams))[..., None]

  layer(x, i):
    mixed: add_branch(x, i, mix_tokens, attn_norm, attn_down, attn_up, attn_inject, attn_down_inject)
    return: add_branch(mixed, i, feed_forward, ffn_norm, ffn_down, ffn_up, ffn_inject, ffn_down_inject)

graph:
  hidden: repeat(layer, layers - draft_layers, broadcast_to(embedding[tokens][:, None], [T, streams, width]))
  logits: merge_streams(norm_streams(hidden, final_norm), final_down, final_up) @ head.T

outputs: [logits]

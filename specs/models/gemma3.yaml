# Gemma 3. Most layers use sliding-window attention, and each residual branch ends in a norm.
spec: 1
import: [nn, rotary]
include: [gemma, image_inputs]

checkpoint:
  gguf:
    architecture: gemma3
    peft: true
    ignore: [v.*, mm.*]
    unsupported:
      - when: {vision.block_count: 27, rope.scaling.factor: null}
        reason: It omits the model's rope scaling. Use a file from llama.cpp's converter.
  hf:
    architecture: [gemma3_text, gemma3]
    section: text_config
    prefix: [model., language_model.model., model.language_model., language_model.]
    ignore: [vision_tower.*, multi_modal_projector.*]

params:
  window: {gguf: attention.sliding_window,         hf: sliding_window, default: 4096 if format == 'hf' else 0}
  period: {gguf: attention.sliding_window_pattern, hf: sliding_window_pattern, default: 6}
  local_rope_type: {hf: rope_parameters.sliding_attention.rope_type, default: default, one_of: [default]}
  local_base:
    gguf: rope.freq_base_swa
    hf: [rope_parameters.sliding_attention.rope_theta, rope_local_base_freq]
    default: 10000
  # GGUF does not store this. Only the 27B model, with its 62 layers, differs from the head size.
  query_scalar:
    hf: query_pre_attn_scalar
    default: 256 if format == 'hf' else width // heads if layers == 62 else head_dim

blocks:
  rotate(x, is_local): >
    rope(x, positions, local_frequencies) if is_local else rope(x, positions, frequencies, gain=rope_gain)

  layer(x, i):
    is_local: layer_types[i] == 'sliding_attention' if layer_types else window and (i + 1) % period != 0
    normed: norm(x, attn_norm[i])
    q: rotate(norm(split_heads(linear(normed, wq[i]), head_dim), q_norm[i]), is_local)
    k: rotate(norm(split_heads(linear(normed, wk[i]), head_dim), k_norm[i]), is_local)
    v: split_heads(linear(normed, wv[i]), head_dim)
    attended: attention(q, cache(k), cache(v), query_scalar ** -0.5, window if is_local else null, bidirectional_images=true)
    out: linear(join_heads(attended), wo[i])
    mixed: x + norm(out, post_attn_norm[i])
    renormed: norm(mixed, ffn_norm[i])
    gate: gelu_tanh(linear(renormed, w_gate[i]))
    up: linear(renormed, w_up[i])
    down: linear(gate * up, w_down[i])
    return: mixed + norm(down, post_ffn_norm[i])

graph:
  frequencies: scaled_frequencies(head_dim, 1e6)
  local_frequencies: rope_frequencies(head_dim, local_base)
  embedded: embed_images(embedding[tokens] * sqrt(width))
  hidden: repeat(layer, layers, embedded)
  logits: cap_logits(norm(hidden, final_norm) @ head.T)

outputs: [logits]

entry_points:
  encoder:
    when: projector_type == 'gemma3' or patch_shape is not null
    prefix: [vision_tower.vision_model., model.vision_tower.vision_model., vision_tower., model.vision_tower.]
    include: [gemma3_tower]
    outputs: [image_embeddings]

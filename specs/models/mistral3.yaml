# Ministral 3 and the text model of Mistral 3: Llama's layer, with queries that grow past the trained context.
spec: 1
import: [nn, decoder, rotary]
include: [language_model]

checkpoint:
  gguf: {architecture: mistral3, ignore: [v.*, mm.*], peft: true, interleaved: {wq: head_dim, wk: head_dim}}
  hf:
    architecture: [mistral3, ministral3]
    section: text_config
    prefix: [model., language_model.model., model.language_model., language_model.]
    ignore: [vision_tower.*, multi_modal_projector.*]

params:
  text_model_type: {hf: text_config.model_type, default: mistral, one_of: [mistral, ministral3]}
  window:          {gguf: attention.sliding_window, hf: sliding_window, default: null}
  gguf_mscale_all: {gguf: rope.scaling.yarn_log_multiplier, default: null}
  query_scale_beta:
    gguf: attention.temperature_scale
    hf: [rope_parameters.llama_4_scaling_beta, rope_scaling.llama_4_scaling_beta]
    default: 0
  rotation_gain: yarn_gain(1) / yarn_gain(gguf_mscale_all) if gguf_mscale_all else rope_gain

blocks:
  # GGUF reorders the rows of Q and K, so that the two values of a pair are adjacent.
  rotate(x): rope(split_heads(x, head_dim), positions, frequencies, adjacent=format == 'gguf', gain=rotation_gain)

  layer(x, i):
    normed: rms_norm(x, attn_norm[i], eps)
    q: rotate(linear(normed, wq[i])) * query_scale
    k: rotate(linear(normed, wk[i]))
    v: split_heads(linear(normed, wv[i]), head_dim)
    attended: attention(q, cache(k), cache(v), window=window or null)
    mixed: x + linear(join_heads(attended), wo[i])
    down: feed_forward(rms_norm(mixed, ffn_norm[i], eps), i)
    return: mixed + down

graph:
  frequencies: scaled_frequencies(head_dim)
  query_scale: 1 + query_scale_beta * log(1 + positions[:, None, None] // trained_context) if query_scale_beta else 1
  hidden: repeat(layer, layers, embedding[tokens])
  logits: rms_norm(hidden, final_norm, eps) @ head.T

outputs: [logits]

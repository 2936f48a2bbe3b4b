# A checkpoint's rope scaling: linear, Llama 3, YaRN or LongRoPE.
# transformers 4 writes `rope_scaling`. Version 5 writes `rope_parameters`, optionally per layer type.
spec: 1
import: [nn]

params:
  rope_type:
    gguf: rope.scaling.type
    hf: [rope_scaling.rope_type, rope_scaling.type, rope_parameters.rope_type, rope_parameters.type,
         rope_parameters.full_attention.rope_type]
    default: linear
    one_of: [default, none, linear, llama3, yarn, longrope, su]
  rope_theta:
    gguf: rope.freq_base
    hf: [rope_scaling.rope_theta, rope_parameters.rope_theta, rope_parameters.full_attention.rope_theta, rope_theta]
    default: null
  rope_factor:
    gguf: [rope.scaling.factor, rope.scale_linear]
    hf: [rope_scaling.factor, rope_parameters.factor, rope_parameters.full_attention.factor]
    default: null
  configured_context: {gguf: context_length, hf: max_position_embeddings, default: null}
  trained_context:
    gguf: rope.scaling.original_context_length
    hf: [original_max_position_embeddings, rope_scaling.original_max_position_embeddings,
         rope_parameters.original_max_position_embeddings,
         rope_parameters.full_attention.original_max_position_embeddings]
    default: configured_context
  llama3_low:
    hf: [rope_scaling.low_freq_factor, rope_parameters.low_freq_factor,
         rope_parameters.full_attention.low_freq_factor]
    default: 1
  llama3_high:
    hf: [rope_scaling.high_freq_factor, rope_parameters.high_freq_factor,
         rope_parameters.full_attention.high_freq_factor]
    default: 4
  yarn_fast:
    gguf: rope.scaling.yarn_beta_fast
    hf: [rope_scaling.beta_fast, rope_parameters.beta_fast, rope_parameters.full_attention.beta_fast]
    default: 32
  yarn_slow:
    gguf: rope.scaling.yarn_beta_slow
    hf: [rope_scaling.beta_slow, rope_parameters.beta_slow, rope_parameters.full_attention.beta_slow]
    default: 1
  yarn_truncate:
    gguf: rope.scaling.yarn_truncate
    hf: [rope_scaling.truncate, rope_parameters.truncate, rope_parameters.full_attention.truncate]
    default: true
  yarn_mscale:
    hf: [rope_scaling.mscale, rope_parameters.mscale, rope_parameters.full_attention.mscale]
    default: null
  yarn_mscale_all:
    hf: [rope_scaling.mscale_all_dim, rope_parameters.mscale_all_dim,
         rope_parameters.full_attention.mscale_all_dim]
    default: null
  longrope_short:
    hf: [rope_scaling.short_factor, rope_parameters.short_factor, rope_parameters.full_attention.short_factor]
    default: null
  long_factors_shape: {gguf: rope_factors_long.weight.shape, default: null}
  longrope_long:
    hf: [rope_scaling.long_factor, rope_parameters.long_factor, rope_parameters.full_attention.long_factor]
    default: null
  attention_factor:
    gguf: rope.scaling.yarn_attn_factor
    hf: [rope_scaling.attention_factor, rope_parameters.attention_factor,
         rope_parameters.full_attention.attention_factor]
    default: null
  gguf_attention_factor: {gguf: rope.scaling.attn_factor, default: 1}

  rope_stretch: rope_factor or (configured_context / trained_context if rope_type in ['yarn', 'longrope', 'su'] else 1)
  # Users often enable YaRN without raising the checkpoint's context length.
  max_context: >
    maximum(configured_context, astype(rope_stretch * trained_context, i32)) if rope_type == 'yarn' and configured_context
    else configured_context
  # LongRoPE's short factors apply until a sequence is longer.
  initial_context: trained_context if longrope_long or long_factors_shape else null
  # The factor by which YaRN and LongRoPE multiply the rotated values.
  rope_gain: >
    gguf_attention_factor * (attention_factor or (
      sqrt(1 + log(maximum(rope_stretch, 1)) / log(trained_context)) if longrope_long
      else 1 if rope_type != 'yarn'
      else yarn_gain(yarn_mscale) / yarn_gain(yarn_mscale_all) if yarn_mscale and yarn_mscale_all
      else yarn_gain(1)))

blocks:
  yarn_gain(mscale): 1 + 0.1 * mscale * log(maximum(rope_stretch, 1))

  longrope_factors(short, long):
    refuse('LongRoPE needs short_factor and long_factor, which the checkpoint lacks') if short is null or long is null
    else long if context > trained_context else short

  # The frequencies for `size` rotated values. `base` is the default if the checkpoint specifies none.
  # LongRoPE divides them by `short`, or by `long` if the context is longer than the original one.
  scaled_frequencies(size, base=10000, short=longrope_short, long=longrope_long):
    theta: rope_theta or base
    unscaled: rope_frequencies(size, theta)
    return: >
      unscaled / longrope_factors(short, long) if long is not null or rope_type in ['longrope', 'su']
      else yarn_frequencies(size, theta, rope_stretch, trained_context, yarn_fast, yarn_slow, yarn_truncate)
      if rope_type == 'yarn'
      else llama3_frequencies(unscaled, rope_stretch, llama3_low, llama3_high, trained_context) if rope_type == 'llama3'
      else unscaled / rope_stretch if rope_type == 'linear'
      else unscaled

# Interleaved M-RoPE: the frequencies follow an image token's time, row and column in turn, and the last ones its time.
spec: 1

params:
  rope_sections:
    gguf: rope.dimension_sections
    hf: [rope_parameters.mrope_section, rope_scaling.mrope_section]
    default: default_rope_sections

inputs:
  rotary_positions: i32[T]

blocks:
  assign_rotary_axes(frequency_count):
    axes: arange(frequency_count) % 3
    return: where(arange(frequency_count) // 3 < where(axes == 1, rope_sections[1], rope_sections[2]), axes, 0)

{# Dequantization of weights. See layouts/quantization_formats.py, and memory/repack.wgsl for the bit order. #}

%% from "codegen/shader.wgsl" import planes_struct

%% macro word_type(bits)
{{- "vec%d<u32>" % (bits // 32) if bits > 32 else "u32" -}}
%% endmacro

%% macro planes(name, quant_format, plane_sizes)
%% set grid = quant_format.grid
%% set members = [("table", word_type(grid.entry_bits), 2 ** grid.index_bits)] if grid else []
%% for plane in quant_format.planes
%% set _ = members.append((plane.name, word_type(plane.bits), plane_sizes[loop.index0] // ([plane.bits, 32] | max // 8)))
%% endfor
{{ planes_struct(name, members) }}
%% endmacro

{# Unpacking needs only the block index modulo 16. `phase` may give that by an expression that all rows share. #}
%% macro load_block(buffer, quant_format, phase="block")
{%- if quant_format.has_float_codes -%}
vec3({{ buffer }}.codes[block], {{ buffer }}.d[block / {{ quant_format.file_block_size // 8 }}u])
{%- else -%}
{{- quant_format.name }}_Raw({{ phase }}
{%- for plane in quant_format.planes -%}
, {{ buffer }}.{{ plane.name }}[block{% set blocks_per_word = plane.group_size // 32 * ([32 // plane.bits, 1] | max) %}{% if blocks_per_word > 1 %} / {{ blocks_per_word }}u{% endif %}]
{%- endfor -%}
)
{%- endif -%}
{%- endmacro %}

{# A self-inverse transpose between eight words that each hold one bit of 32 values, and the values' bytes. #}
%% macro transposer(name)
struct {{ name }}_Words { low: vec4<u32>, high: vec4<u32> }
// Swaps the bits of `low` outside `mask` with the bits of `high` inside it.
fn {{ name }}_swap_bits(low: vec4<u32>, high: vec4<u32>, shift: u32, mask: u32) -> {{ name }}_Words {
  let shifted_left = high << vec4(shift);
  let shifted_right = low >> vec4(shift);
  return {{ name }}_Words(shifted_left ^ ((shifted_left ^ low) & vec4(mask)), high ^ ((high ^ shifted_right) & vec4(mask)));
}
// Swaps bit j of word k with bit k of word j, in each of the four bytes.
fn {{ name }}_transpose(low: vec4<u32>, high: vec4<u32>) -> {{ name }}_Words {
  let nibbles_swapped = {{ name }}_swap_bits(low, high, 4u, 0x0f0f0f0fu);
  let pairs_swapped = {{ name }}_swap_bits(vec4(nibbles_swapped.low.xy, nibbles_swapped.high.xy), vec4(nibbles_swapped.low.zw, nibbles_swapped.high.zw), 2u, 0x33333333u);
  let bits_swapped = {{ name }}_swap_bits(vec4(pairs_swapped.low.xz, pairs_swapped.high.xz), vec4(pairs_swapped.low.yw, pairs_swapped.high.yw), 1u, 0x55555555u);
  return {{ name }}_Words(vec4(bits_swapped.low.x, bits_swapped.high.x, bits_swapped.low.z, bits_swapped.high.z), vec4(bits_swapped.low.y, bits_swapped.high.y, bits_swapped.low.w, bits_swapped.high.w));
}
%% endmacro

{# Sets `low` and `high`, the codes of a block, from the fields of its record and the table in `buffer`. #}
%% macro look_up_codes(grid, buffer)
%% for index in range(grid.index_count)
let entry{{ index }} = {{ buffer }}.table[index{{ index }}];
%% endfor
%% for half in ("low", "high")
%% set first = loop.index0 * grid.index_count // 2
%% if grid.has_nibble_entries
var {{ half }} = vec4(entry{{ first }}, entry{{ first }} >> 4u, entry{{ first + 1 }}, entry{{ first + 1 }} >> 4u) & vec4(0x0f0f0f0fu);
%% else
var {{ half }} = vec4({% for index in range(grid.index_count // 2) %}entry{{ first + index }}{{ ", " if not loop.last }}{% endfor %});
%% endif
%% if grid.signs_source
// Negates the bytes whose sign is set. None is zero, so no carry leaves a byte.
let {{ half }}_signs = (vec4(signs) >> (vec4(0u, 1u, 2u, 3u) + {{ 4 * loop.index0 }}u)) & vec4(0x01010101u);
{{ half }} = ({{ half }} ^ ({{ half }}_signs * 255u)) + {{ half }}_signs;
%% endif
%% endfor
%% endmacro

{# `buffer` is any weight in `quant_format`: all of them start with the same table. #}
%% macro dequantizer(quant_format, buffer)
{{ float_dequantizer(quant_format.name) if quant_format.has_float_codes else integer_dequantizer(quant_format, buffer) }}
%% endmacro

{# A block is eight FP8 codes and their scale. #}
%% macro float_dequantizer(name)
alias {{ name }}_Raw = vec3<u32>;
// With its fields moved into those of an f16, a code is 256 times too small.
fn {{ name }}_unpack_word(codes: u32) -> vec4<f32> {
  let even = unpack2x16float((codes << 7u & 0x3f803f80u) | (codes << 8u & 0x80008000u));
  let odd = unpack2x16float((codes >> 1u & 0x3f803f80u) | (codes & 0x80008000u));
  return vec4(even.x, odd.x, even.y, odd.y);
}
fn {{ name }}_unpack(raw: {{ name }}_Raw) -> mat2x4<f32> {
  return mat2x4({{ name }}_unpack_word(raw.x), {{ name }}_unpack_word(raw.y)) * (256.0 * bitcast<f32>(raw.z));
}
%% endmacro

%% macro integer_dequantizer(quant_format, buffer)
%% if quant_format.codebook
{{ transposer(quant_format.name) }}
%% endif
struct {{ quant_format.name }}_Raw { block: u32{% for plane in quant_format.planes %}, {{ plane.name }}: {{ word_type(plane.bits) }}{% endfor %} }
fn {{ quant_format.name }}_unpack(raw: {{ quant_format.name }}_Raw) -> Block {
  let block = raw.block;
%% for field in quant_format.planes if field.read_source
  let {{ field.name }} = raw.{{ field.name }}{% if field.bits < 32 %} >> (block / {{ field.group_size // 32 }}u % {{ 32 // field.bits }}u * {{ field.bits }}u){% endif %};
%% endfor
%% for name, expression in (quant_format.grid.field_expressions.items() if quant_format.grid else ())
  let {{ name }} = {{ expression }};
%% endfor
  {{ quant_format.scale_source }}
%% if quant_format.grid
  {{ look_up_codes(quant_format.grid, buffer) }}
%% elif quant_format.code_bits == 8
  let low = raw.codes;
  let high = raw.upper;
%% elif quant_format.codebook
  let bits = raw.codes;
  %% for formula in quant_format.codebook_formulas
  let bit{{ loop.index0 }} = {{ formula }};
  %% endfor
  let bytes = {{ quant_format.name }}_transpose(vec4(bit0, bit1, bit2, bit3), vec4(bit4, bit5, bit6, bit7));
  let low = bytes.low;
  let high = bytes.high;
%% elif quant_format.has_fp4_codes
  // Bit 3 of each nibble becomes the majority of bit 0, not bit 1 and not bit 3.
  let bit0 = raw.codes << vec4(3u);
  let bit1 = raw.codes << vec4(2u);
  let majority = (bit0 & ~bit1) | (~raw.codes & (bit0 | ~bit1));
  let low = (raw.codes & vec4(0x0f0f0f0fu)) + 13u * (majority >> vec4(3u) & vec4(0x01010101u));
  let high = (raw.codes >> vec4(4u) & vec4(0x0f0f0f0fu)) + 13u * (majority >> vec4(7u) & vec4(0x01010101u));
%% elif quant_format.code_bits == 1
  let low = (vec4(raw.codes) >> vec4(0u, 1u, 2u, 3u)) & vec4(0x01010101u);
  let high = (vec4(raw.codes) >> vec4(4u, 5u, 6u, 7u)) & vec4(0x01010101u);
%% elif quant_format.code_bits == 2
  let low = (vec4(raw.codes.x) >> vec4(0u, 2u, 4u, 6u)) & vec4(0x03030303u);
  let high = (vec4(raw.codes.y) >> vec4(0u, 2u, 4u, 6u)) & vec4(0x03030303u);
%% elif quant_format.code_bits == 3
  let spare_bits = (vec3(raw.codes, raw.upper) >> vec3(3u, 2u, 1u)) & vec3(0x11111111u, 0x22222222u, 0x44444444u);
  let nibbles = vec4(raw.codes, raw.upper, spare_bits.x | spare_bits.y | spare_bits.z);
  let low = nibbles & vec4(0x07070707u);
  let high = (nibbles >> vec4(4u)) & vec4(0x07070707u);
%% else
  var low = raw.codes & vec4(0x0f0f0f0fu);
  var high = (raw.codes >> vec4(4u)) & vec4(0x0f0f0f0fu);
%% endif
%% if quant_format.code_bits == 5
  low |= (vec4(raw.upper) << vec4(4u, 3u, 2u, 1u)) & vec4(0x10101010u);
  high |= (vec4(raw.upper) >> vec4(0u, 1u, 2u, 3u)) & vec4(0x10101010u);
%% elif quant_format.code_bits == 6
  low |= vec4(raw.upper.x << 4u, raw.upper.x << 2u, raw.upper.x, raw.upper.x >> 2u) & vec4(0x30303030u);
  high |= vec4(raw.upper.y << 4u, raw.upper.y << 2u, raw.upper.y, raw.upper.y >> 2u) & vec4(0x30303030u);
%% endif
  return Block(low, high, vec2(scale), vec2({{ "scale * " ~ quant_format.zero_point | float if quant_format.zero_point else "offset" if quant_format.has_offset else "0.0" }}));
}
fn {{ quant_format.name }}_dequantize_vec4(block: Block, codes: u32, half: u32) -> vec4<f32> {
  %% set selector = "[half]" if quant_format.has_half_block_scales else ".x"
  return block.scale{{ selector }} * vec4<f32>(unpack4xI8(codes)){% if quant_format.has_offset %} - block.offset{{ selector }}{% endif %};
}
%% endmacro

{# Values 8 * part to 8 * part + 7 of an unpacked block. #}
%% macro dequantize_vec8(quant_format, block, part)
{%- set codes = block ~ (".low" if part < 2 else ".high") -%}
mat2x4({% for word in ("xy", "zw")[part % 2] %}{{ quant_format.name }}_dequantize_vec4({{ block }}, {{ codes }}.{{ word }}, {{ part // 2 }}u){{ ", " if loop.first }}{% endfor %})
{%- endmacro %}

{# The factors of the weights' offsets, from the two sums of the ActivationBlock `x`. #}
%% macro get_offset_factors(quant_format, x)
{%- if quant_format.has_half_block_scales -%}
{{ x }}.scales.yw{% if quant_format.zero_point %} * {{ quant_format.zero_point | float }}{% endif %}
{%- else -%}
vec2({{ x }}.scales.y + {{ x }}.scales.w, 0.0)
{%- endif -%}
%% endmacro

{# `sum` plus the dot product of the unpacked Block `w` and the ActivationBlock `x`, as a chain of multiply-adds. #}
%% macro accumulate_block_dot(sum, quant_format, w, x, factors=none)
{%- set factors = "(" ~ (factors or get_offset_factors(quant_format, x)) ~ ")" -%}
{%- set low = x ~ ".scales.x * dot16(" ~ w ~ ".low, " ~ x ~ ".low)" -%}
{%- set high = x ~ ".scales.z * dot16(" ~ w ~ ".high, " ~ x ~ ".high)" -%}
{%- if quant_format.has_half_block_scales -%}
{{ sum }} + {{ w }}.scale.x * ({{ low }}{% if quant_format.zero_point %} - {{ factors }}.x{% endif %}) + {{ w }}.scale.y * ({{ high }}{% if quant_format.zero_point %} - {{ factors }}.y{% endif %})
{%- if quant_format.has_offset and not quant_format.zero_point %} - {{ w }}.offset.x * {{ factors }}.x - {{ w }}.offset.y * {{ factors }}.y{% endif %}
{%- else -%}
{{ sum }} + {{ w }}.scale.x * ({{ low }} + {{ high }}){% if quant_format.has_offset %} - {{ w }}.offset.x * {{ factors }}.x{% endif %}
{%- endif -%}
{%- endmacro %}

%% macro chunk_reader(name, buffer, quant_format, statements, block_index, is_row_aligned)
fn {{ name }}(row: u32, chunk: u32) -> {{ quant_format.name }}_Raw {
  {{ statements }}
  let block = {{ block_index }};
  return {{ load_block(buffer, quant_format, "chunk" if is_row_aligned else "block") }};
}
%% endmacro

%% macro element_reader(buffer, quant_format)
fn {{ buffer }}_value(index: u32) -> f32 {
%% if quant_format.has_float_codes
  let block = index / 8u;
  let values = {{ quant_format.name }}_unpack({{ load_block(buffer, quant_format) }});
  return select(values[0], values[1], index % 8u >= 4u)[index % 4u];
%% else
  let block = index / 32u;
  let half = index / 16u % 2u;
  let unpacked = {{ quant_format.name }}_unpack({{ load_block(buffer, quant_format) }});
  let codes = select(unpacked.low, unpacked.high, half == 1u)[index / 4u % 4u];
  return {{ quant_format.name }}_dequantize_vec4(unpacked, codes, half)[index % 4u];
%% endif
}
%% endmacro

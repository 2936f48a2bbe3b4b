{# Activations quantized to int8, with one scale per 16 values. The two halves of each 32 are in separate planes. #}

%% from "codegen/shader.wgsl" import planes_struct
%% from "codegen/stage_emitter.wgsl" import all_reduce

%% macro planes(name, block_count, writable)
{{ planes_struct(name, [("codes", "vec4<u32>", 2 * block_count), ("scales", "vec2<f32>" if writable else "vec4<f32>", none)]) }}
%% endmacro

%% macro quantize_vec4()
// Adding 1.5 * 2^23 rounds to an integer in the lowest bits, faster than a conversion instruction.
fn quantize_vec4(x: vec4<f32>, inverse_scale: f32) -> u32 {
  let bits = bitcast<vec4<u32>>(x * inverse_scale + 12582912.0);
  return (bits.x & 0xffu) | (bits.y << 8u & 0xff00u) | (bits.z << 16u & 0xff0000u) | (bits.w << 24u);
}
%% endmacro

{# `values` is either all 16 values of a block, or 4 in each of four lanes. In that case lane 0 gathers all the codes.
   #}
%% macro quantize_block(values)
%% set quarters = range(values | length // 4)
%% for components in values | batch(4)
let quarter{{ loop.index0 }} = vec4({{ components | join(", ") }});
%% endfor
// Magnitudes are compared as integers, so that a NaN or an infinity propagates to the scale and to the matmul.
var magnitudes = vec4(0x0da24260u);  // 1e-30
%% for quarter in quarters
magnitudes = max(magnitudes, bitcast<vec4<u32>>(quarter{{ quarter }}) & vec4(0x7fffffffu));
%% endfor
var max_magnitude = max(max(magnitudes.x, magnitudes.y), max(magnitudes.z, magnitudes.w));
%% if not quarters[1:]
{{ all_reduce("max_magnitude", 4, "max({}, {})".format) }}
%% endif
let scale = bitcast<f32>(max_magnitude) / 127.0;
let inverse_scale = 1.0 / scale;
%% for word_index in range(4)
let word{{ word_index }} = {{ "quantize_vec4(quarter%d, inverse_scale)" % word_index if word_index in quarters else "subgroupShuffleXor(word0, %du)" % word_index }};
%% endfor
let codes = vec4(word0, word1, word2, word3);
// The matmul uses the sum of the quantized values to subtract a weight's offset.
let scales = vec2(scale, scale * dot16(codes, vec4(0x01010101u)));
%% endmacro

%% macro store_block(prefix, half_index, block_count)
if (lane == 0u) {
  {{ prefix }}codes[{{ half_index }} % 2u * {{ block_count }}u + {{ half_index }} / 2u] = codes;
  {{ prefix }}scales[{{ half_index }}] = scales;
}
%% endmacro

%% macro block_type()
// `scales` holds the scale and the sum of the low half, then those of the high half.
struct ActivationBlock { low: vec4<u32>, high: vec4<u32>, scales: vec4<f32> }
%% endmacro

%% macro chunk_reader(name, buffer, chunk_count, block_count)
fn {{ name }}(row: u32, chunk: u32) -> ActivationBlock {
  let block = row * {{ chunk_count }}u + chunk;
  return ActivationBlock({{ buffer }}.codes[block], {{ buffer }}.codes[block + {{ block_count }}u], {{ buffer }}.scales[block]);
}
%% endmacro

%% macro shared_chunk_reader(name, tile, chunk_count, row_count)
fn {{ name }}(row: u32, chunk: u32) -> ActivationBlock {
  let block = row % {{ row_count }}u * {{ chunk_count }}u + chunk;
  let scales = vec4({{ tile }}_scales[block * 2u], {{ tile }}_scales[block * 2u + 1u]);
  return ActivationBlock({{ tile }}_codes[block], {{ tile }}_codes[block + {{ row_count * chunk_count }}u], scales);
}
%% endmacro

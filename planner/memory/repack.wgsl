%% from "codegen/dequantization.wgsl" import transposer
// Repacks a file's {{ quant_format.name }} blocks into planes, with one thread per 32 values.
struct Chunk { first: u32, count: u32, planes: array<u32, {{ quant_format.planes | length }}> }
@group(0) @binding(0) var<storage, read> chunk: Chunk;
@group(0) @binding(1) var<storage, read> file: array<u32>;
@group(0) @binding(2) var<storage, read_write> planes: array<u32>;
var<private> block_start: u32 = 0u;

// Sets `block_start` to the file block that holds the values of `thread`, and returns their index in that block.
fn seek_block(thread: u32) -> u32 {
  block_start = thread / {{ quant_format.file_block_size // 32 }}u * {{ quant_format.file_block_bytes }}u;
  return thread % {{ quant_format.file_block_size // 32 }}u * 32u;
}

fn read_word(offset: u32) -> u32 {
  let byte_index = block_start + offset;
  let shift = byte_index % 4u * 8u;
  return (file[byte_index / 4u] >> shift) | select(0u, file[byte_index / 4u + 1u] << ((32u - shift) % 32u), shift != 0u);
}

// Moves each of the low four bits into the lowest bit of one byte.
fn spread_bits(bits: u32) -> u32 { return (bits & 15u) * 0x00204081u & 0x01010101u; }

fn merge_words(words: vec4<u32>) -> u32 { return words.x | words.y | words.z | words.w; }

%% set grid = quant_format.grid
%% if grid
// Reads an index whose low byte and upper bits are stored separately.
fn read_split_index(low_offset: u32, upper_offset: u32, upper_shift: u32) -> u32 {
  return (read_word(low_offset) & 255u) | ((read_word(upper_offset) >> upper_shift) << 8u);
}

fn read_index(i: u32) -> u32 {
  {{ grid.index_source }}
}
%% if grid.step_bits
fn read_steps(i: u32) -> u32 { {{ grid.steps_source }} }
%% endif
%% if grid.signs_source
// Completes seven signs with the one that makes the number of negative values even.
fn append_parity(signs: u32) -> u32 { return (signs & 127u) | (countOneBits(signs & 127u) << 7u); }

fn read_8_signs(i: u32) -> u32 { {{ grid.signs_source }} }

// Bit k of byte j is the sign of value 4 * k + j.
fn read_32_signs(i: u32) -> u32 {
  var signs = 0u;
  for (var k = 0u; k < 8u; k++) { signs |= spread_bits(read_8_signs(i + k / 2u * 8u) >> (k % 2u * 4u)) << k; }
  return signs;
}
%% endif
%% else
// Moves each of the low four nibbles into one byte.
fn spread_nibbles(nibbles: u32) -> u32 { return pack4xU8((vec4(nibbles) >> vec4(0u, 4u, 8u, 12u)) & vec4(15u)); }

%% if quant_format.has_fp4_codes
// Replaces each byte of `indices` with that nibble of `table`.
fn translate_nibbles(indices: u32, table: vec2<u32>) -> u32 {
  let index = unpack4xU8(indices);
  return pack4xU8(select(table.xxxx, table.yyyy, index >= vec4(8u)) >> (index % 8u * 4u) & vec4(15u));
}

%% endif
fn read_4_codes(i: u32) -> u32 { return {{ quant_format.codes_source }}; }

fn read_16_codes(i: u32) -> vec4<u32> { return vec4(read_4_codes(i), read_4_codes(i + 4u), read_4_codes(i + 8u), read_4_codes(i + 12u)); }
%% endif

fn store_words(plane: u32, entry: u32, words: vec4<u32>, count: u32) {
  for (var index = 0u; index < count; index++) { planes[chunk.planes[plane] + entry * count + index] = words[index]; }
}

%% if quant_format.codebook
{{ transposer(quant_format.name) }}
%% endif

%% for field in quant_format.planes if field.read_source
fn read_{{ field.name }}(i: u32) -> {{ "vec4<u32>" if field.bits > 32 else "u32" }} {
  {{ field.read_source }}
}
%% endfor

@compute @workgroup_size({{ threads }})
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
  if (id.x >= chunk.count) { return; }
  let block = chunk.first + id.x;
%% if not grid
  let i = seek_block(id.x);
  let low = read_16_codes(i);
  let high = read_16_codes(i + 16u);
%% endif
%% if quant_format.has_float_codes
  store_words(0u, 2u * block, low, 4u);
  store_words(0u, 2u * block + 1u, high, 4u);
%% elif quant_format.code_bits == 8
  store_words(0u, block, low, 4u);
  store_words(1u, block, high, 4u);
%% elif quant_format.codebook
  store_words(0u, block, {{ quant_format.name }}_transpose(low, high).low, 4u);
%% elif quant_format.code_bits == 1
  store_words(0u, block, vec4(merge_words((low << vec4(0u, 1u, 2u, 3u)) | (high << vec4(4u, 5u, 6u, 7u)))), 1u);
%% elif quant_format.code_bits == 2
  let shifts = vec4(0u, 2u, 4u, 6u);
  store_words(0u, block, vec4(merge_words(low << shifts), merge_words(high << shifts), 0u, 0u), 2u);
%% elif quant_format.code_bits == 3
  // The fourth word of nibbles is packed into the unused bits of the other three.
  let nibbles = low | (high << vec4(4u));
  let words = nibbles | ((vec4(nibbles.w) << vec4(3u, 2u, 1u, 0u)) & vec4(0x88888888u));
  store_words(0u, block, words, 2u);
  store_words(1u, block, words.zzzz, 1u);
%% elif not grid
  let nibbles = vec4(0x0f0f0f0fu);
  store_words(0u, block, (low & nibbles) | ((high & nibbles) << vec4(4u)), 4u);
  let low_rest = (low >> vec4(4u)) & nibbles;
  let high_rest = (high >> vec4(4u)) & nibbles;
%% endif
%% if quant_format.code_bits == 5
  store_words(1u, block, vec4(merge_words((low_rest << vec4(0u, 1u, 2u, 3u)) | (high_rest << vec4(4u, 5u, 6u, 7u)))), 1u);
%% elif quant_format.code_bits == 6
  let shifts = vec4(0u, 2u, 4u, 6u);
  store_words(1u, block, vec4(merge_words(low_rest << shifts), merge_words(high_rest << shifts), 0u, 0u), 2u);
%% endif
%% for field in quant_format.planes if field.read_source
%% set plane, blocks = quant_format.planes.index(field), field.group_size // 32
%% if field.bits < 32
%% set blocks_per_word = 32 // field.bits * blocks
  if (block % {{ blocks_per_word }}u == 0u) {
    var word = 0u;
    for (var part = 0u; part < {{ 32 // field.bits }}u; part++) {
      word = insertBits(word, read_{{ field.name }}(seek_block(id.x + part * {{ blocks }}u)), part * {{ field.bits }}u, {{ field.bits }}u);
    }
    store_words({{ plane }}u, block / {{ blocks_per_word }}u, vec4(word), 1u);
  }
%% else
  if (block % {{ blocks }}u == 0u) {
    store_words({{ plane }}u, block / {{ blocks }}u, vec4(read_{{ field.name }}(seek_block(id.x))), {{ field.bits // 32 }}u);
  }
%% endif
%% endfor
}

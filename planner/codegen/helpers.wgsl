%% macro from_bits()
// A constant infinity does not compile, and with fast math a compiler may delete the code that uses one.
var<private> run_time_zero: u32 = 0u;
fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits | run_time_zero); }
%% endmacro

%% macro wrap_index()
// `index` is from -length to length - 1. As unsigned, a negative one is the larger operand.
fn wrap_index(index: i32, length: i32) -> u32 { return min(u32(index), u32(index + length)); }
%% endmacro

%% macro normalize_index()
fn normalize_index(index: i32, length: i32) -> u32 {
  return u32(clamp(select(index, index + length, index < 0), 0, length - 1));
}
%% endmacro

%% macro unpack_bf16()
fn unpack_bf16(pair: u32) -> vec2<f32> { return bitcast<vec2<f32>>(vec2(pair << 16u, pair & 0xffff0000u)); }
%% endmacro

%% macro pack_F16()
// Some devices truncate when packing, so the 13 bits that f16 lacks are rounded off first. A value outside the range of
// f16 becomes NaN, which propagates to the logits and is reported there.
fn pack_vec4_f16(x: vec4<f32>) -> vec2<u32> {
  let bits = bitcast<vec4<u32>>(x);
  let rounded = bitcast<vec4<f32>>((bits + vec4(0x1000u)) & vec4(0xffffe000u));
  let nan = select(vec4(0u), vec4(0x7fffu), (bits & vec4(0x7fffffffu)) >= vec4(0x477ff000u));
  return vec2(pack2x16float(rounded.xy), pack2x16float(rounded.zw)) | nan.xz | (nan.yw << vec2(16u));
}
fn pack_F16(x: mat2x4<f32>) -> vec4<u32> { return vec4(pack_vec4_f16(x[0]), pack_vec4_f16(x[1])); }
%% endmacro

{# See executors/reference/int8_cache.py. #}
%% macro pack_I8()
// The lowest bit of each code stores one bit of the scale's exponent.
fn pack_vec4_i8(x: vec4<f32>, exponent_bits: u32) -> u32 {
  let low_bits = vec4<i32>((vec4(exponent_bits) >> vec4(0u, 1u, 2u, 3u)) & vec4(1u));
  return pack4xI8(2 * vec4<i32>(round((clamp(x, vec4(-126.0), vec4(126.0)) - vec4<f32>(low_bits)) / 2.0)) + low_bits);
}
fn pack_I8(x: mat2x4<f32>) -> vec2<u32> {
  let magnitudes = max(bitcast<vec4<u32>>(x[0]) & vec4(0x7fffffffu), bitcast<vec4<u32>>(x[1]) & vec4(0x7fffffffu));
  // As integers, NaN and infinity are the largest. The bounds are 2^-100 and 2^100.
  let max_magnitude = bitcast<f32>(clamp(max(max(magnitudes.x, magnitudes.y), max(magnitudes.z, magnitudes.w)), 0x0d800000u, 0x71800000u));
  let exponent = clamp(ceil(8.0 * log2(max_magnitude / 126.0)) + 176.0, 0.0, 255.0);
  let scaled = x * exp2((176.0 - exponent) / 8.0);
  return vec2(pack_vec4_i8(scaled[0], u32(exponent)), pack_vec4_i8(scaled[1], u32(exponent) >> 4u));
}
%% endmacro

%% macro unpack_chunk_I8()
fn unpack_chunk_I8(x: vec2<u32>) -> mat2x4<f32> {
  let exponent = ((x.x & 0x01010101u) | (x.y << 4u & 0x10101010u)) * 0x01020408u >> 24u;
  // The largest exponent marks an overflow, and gives NaN.
  let scale = bitcast<u32>(exp2(f32(exponent) / 8.0 - 22.0)) | select(0u, 0x7fc00000u, exponent == 255u);
  return mat2x4(vec4<f32>(unpack4xI8(x.x)), vec4<f32>(unpack4xI8(x.y))) * bitcast<f32>(scale);
}
%% endmacro

%% macro unpack_chunk_BF16()
fn unpack_chunk_BF16(x: vec4<u32>) -> mat2x4<f32> {
  let even = bitcast<vec4<f32>>(x << vec4(16u));
  let odd = bitcast<vec4<f32>>(x & vec4(0xffff0000u));
  return mat2x4(even.x, odd.x, even.y, odd.y, even.z, odd.z, even.w, odd.w);
}
%% endmacro

%% macro unpack_chunk_F16()
fn unpack_chunk_F16(x: vec4<u32>) -> mat2x4<f32> {
  return mat2x4(vec4(unpack2x16float(x.x), unpack2x16float(x.y)), vec4(unpack2x16float(x.z), unpack2x16float(x.w)));
}
%% endmacro

%% macro Block()
// 32 codes, one in each byte, with a scale and an offset for each half. A value is scale * code - offset.
struct Block { low: vec4<u32>, high: vec4<u32>, scale: vec2<f32>, offset: vec2<f32> }
%% endmacro

%% macro add_dot()
// In a single chain, each term compiles to one multiply-add.
fn add_dot4(sum: f32, a: vec4<f32>, b: vec4<f32>) -> f32 { return sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }
fn add_dot8(sum: f32, a: mat2x4<f32>, b: mat2x4<f32>) -> f32 { return add_dot4(add_dot4(sum, a[0], b[0]), a[1], b[1]); }
%% endmacro

%% macro dot16()
// Adding a small integer to the bits of 1.5 * 2^23 converts it to f32 faster than a conversion instruction.
fn dot16(a: vec4<u32>, b: vec4<u32>) -> f32 {
  let sum = dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z) + dot4I8Packed(a.w, b.w);
  return bitcast<f32>(sum + 0x4b400000) - 12582912.0;
}
%% endmacro

%% macro sort_key_f32()
// Maps floats to integers with the same order. NaN is the largest, as in NumPy's argmax.
fn sort_key_f32(x: f32) -> u32 {
  let bits = bitcast<u32>(x);
  let magnitude = bits & 0x7fffffffu;
  return select(select(0x80000000u + magnitude, 0x80000000u - magnitude, bits != magnitude), 0xffffffffu, magnitude > 0x7f800000u);
}
%% endmacro

%% macro sort_key_i32()
fn sort_key_i32(x: i32) -> u32 { return bitcast<u32>(x) ^ 0x80000000u; }
%% endmacro

%% macro sort_key_u32()
fn sort_key_u32(x: u32) -> u32 { return x; }
%% endmacro

%% macro combine_argmax()
// `a` and `b` are (sort key, index) pairs. Ties go to the lower index.
fn combine_argmax(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
  return select(a, b, b.x > a.x || (b.x == a.x && b.y < a.y));
}
%% endmacro

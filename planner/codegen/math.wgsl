{# The element-wise functions whose WGSL builtins differ from NumPy: at NaN, near zero, or at large arguments. #}

%% macro float_bits()
// Compilers may assume that floats are finite, so special values are tested as bits.
const INFINITY_BITS = 0x7f800000u;
fn magnitude_bits(x: f32) -> u32 { return bitcast<u32>(x) & 0x7fffffffu; }
fn is_nan(x: f32) -> bool { return magnitude_bits(x) > INFINITY_BITS; }
fn nan_if(condition: bool, x: f32) -> f32 { return bitcast<f32>(select(bitcast<u32>(x), 0x7fc00000u, condition)); }
fn nan_unless_finite(x: f32, result: f32) -> f32 { return nan_if(magnitude_bits(x) >= INFINITY_BITS, result); }
fn copy_sign(x: f32, source: f32) -> f32 { return bitcast<f32>(magnitude_bits(x) | (bitcast<u32>(source) & 0x80000000u)); }
%% endmacro

%% macro maximum_f32()
fn maximum_f32(x: f32, y: f32) -> f32 { return nan_if(is_nan(x) | is_nan(y), max(x, y)); }
%% endmacro

%% macro minimum_f32()
fn minimum_f32(x: f32, y: f32) -> f32 { return nan_if(is_nan(x) | is_nan(y), min(x, y)); }
%% endmacro

%% macro tanh_f32()
// Near zero the Taylor series keeps the relative error small. At 20 the result is 1 in f32.
fn tanh_f32(x: f32) -> f32 {
  let magnitude = min(abs(x), 20.0);
  let squared = magnitude * magnitude;
  let series = 1.0 + squared * (-1.0 / 3.0 + squared * (2.0 / 15.0 + squared * (-17.0 / 315.0 + squared * (62.0 / 2835.0 - squared * (1382.0 / 155925.0)))));
  return nan_if(is_nan(x), copy_sign(select(1.0 - 2.0 / (exp(2.0 * magnitude) + 1.0), magnitude * series, magnitude < 0.4), x));
}
%% endmacro

%% macro erf_f32()
// Abramowitz and Stegun 7.1.26, within 1.5e-7. Near zero the Taylor series keeps the relative error as small.
fn erf_f32(x: f32) -> f32 {
  let magnitude = min(abs(x), 10.0);
  let t = 1.0 / (1.0 + 0.3275911 * magnitude);
  let squared = magnitude * magnitude;
  let tail = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
  let series = 1.0 + squared * (-1.0 / 3.0 + squared * (0.1 + squared * (-1.0 / 42.0 + squared * (1.0 / 216.0 - squared / 1320.0))));
  return nan_if(is_nan(x), copy_sign(select(1.0 - tail * exp(-squared), 1.1283791671 * magnitude * series, squared < 0.25), x));
}
%% endmacro

%% macro erfinv_f32()
// The single-precision polynomials of Giles (2010). To round alike in every shader, it uses explicit multiply-adds, and
// sets the sign as a bit, which keeps the compiler from merging the last product with a consumer's.
fn erfinv_f32(x: f32) -> f32 {
  // The `abs` keeps the compiler from merging the 1 with a constant term of x, which would round it.
  let w = -log((1.0 - abs(x)) * (1.0 + abs(x)));
  var t = w - 2.5;
  var p = 2.81022636e-8f;
  %% for coefficient in (3.43273939e-7, -3.5233877e-6, -4.39150654e-6, 2.1858087e-4, -1.25372503e-3, -4.17768164e-3, 0.246640727, 1.50140941)
  p = fma(p, t, {{ coefficient }});
  %% endfor
  if (!(w < 5.0)) {
    t = sqrt(w) - 3.0;
    p = -2.00214257e-4;
    %% for coefficient in (1.00950558e-4, 1.34934322e-3, -3.67342844e-3, 5.73950773e-3, -7.6224613e-3, 9.43887047e-3, 1.00167406, 2.83297682)
    p = fma(p, t, {{ coefficient }});
    %% endfor
    let magnitude = magnitude_bits(x);
    p = nan_if(magnitude > 0x3f800000u, bitcast<f32>(select(bitcast<u32>(p), INFINITY_BITS, magnitude == 0x3f800000u)));
  }
  return copy_sign(p * abs(x), x);
}
%% endmacro

%% macro arctan2_f32()
// The builtin may be off by 4096 ULPs. The angle is reduced to at most pi / 8, where the Taylor series converges fast.
fn arctan2_f32(y: f32, x: f32) -> f32 {
  let low = min(magnitude_bits(x), magnitude_bits(y));
  let high = max(magnitude_bits(x), magnitude_bits(y));
  // Some devices flush the reciprocal of a huge divisor to zero.
  let scale = select(1.0, 0.25, high > 0x7e000000u);
  let ratio = select(bitcast<f32>(low) * scale / (bitcast<f32>(high) * scale), f32(high != 0u), low == high);
  let is_shifted = ratio > 0.4142135624;
  let t = select(ratio, (ratio - 1.0) / (ratio + 1.0), is_shifted);
  var series = 0.0f;
  %% for n in range(8, -1, -1)
  series = series * (t * t) + {{ (1 - n % 2 * 2) / (2 * n + 1) }};
  %% endfor
  var angle = t * series + select(0.0, 0.7853981634, is_shifted);
  angle = select(angle, 1.5707963268 - angle, magnitude_bits(y) > magnitude_bits(x));
  angle = select(angle, 3.1415926536 - angle, bitcast<i32>(x) < 0);
  return nan_if(high > INFINITY_BITS, copy_sign(angle, y));
}
%% endmacro

%% macro log2_f32()
// Near 1 the builtin bounds only its absolute error, so the series of 2 * atanh((x - 1) / (x + 1)) replaces it.
fn log2_f32(x: f32) -> f32 {
  let t = (x - 1.0) / (x + 1.0);
  let squared = t * t;
  let series = 2.8853900818 * t * (1.0 + squared * (1.0 / 3.0 + squared * (0.2 + squared * (1.0 / 7.0 + squared / 9.0))));
  return nan_if(is_nan(x), select(log2(x), series, bitcast<u32>(x) - 0x3f300000u < 0x00880000u));
}
%% endmacro

%% macro log_f32()
fn log_f32(x: f32) -> f32 { return log2_f32(x) * 0.6931471806; }
%% endmacro

%% macro power_f32()
// The builtin is undefined for a base that is not positive.
fn power_f32(x: f32, y: f32) -> f32 {
  let base = magnitude_bits(x);
  let is_extreme = (base == 0u) | (base == INFINITY_BITS);
  let limit = bitcast<f32>(select(0u, INFINITY_BITS, (base == 0u) == (y < 0.0)));
  let magnitude = select(select(exp2(y * log2_f32(abs(x))), limit, is_extreme), 1.0, base == 0x3f800000u);
  let is_integer = y == floor(y);
  let is_odd = is_integer & (y * 0.5 != floor(y * 0.5));
  let is_invalid = is_nan(x) | is_nan(y) | ((x < 0.0) & !is_integer & !is_extreme);
  let is_one = (magnitude_bits(y) == 0u) | (bitcast<u32>(x) == 0x3f800000u);
  return select(nan_if(is_invalid, select(magnitude, copy_sign(magnitude, x), is_odd)), 1.0, is_one);
}
%% endmacro

%% macro shifted_sine()
// The high word of a 24-bit by 32-bit product.
fn multiply_high(a: u32, b: u32) -> u32 {
  let middle = (a & 0xffffu) * (b >> 16u) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
  return (a >> 16u) * (b >> 16u) + (middle >> 16u) + (((a >> 16u) * (b & 0xffffu) + (middle & 0xffffu)) >> 16u);
}
// Payne-Hanek reduction: the significand times the 96 bits of 2 / pi that matter at its exponent.
// It returns the remainder and the number of quarter turns, modulo 4.
fn reduce_large_angle(bits: u32) -> vec2<f32> {
  let start = (bits >> 23u) - 120u;
  var words = vec4(0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u);
  %% for word in ("0xf534ddc0u", "0xdb629599u", "0x3c439041u", "0xfe5163abu")
  words = select(words, vec4(words.yzw, {{ word }}), start >= {{ 32 * loop.index }}u);
  %% endfor
  let window = (words.xyz << vec3(start % 32u)) | ((words.yzw >> vec3(1u)) >> vec3(31u - start % 32u));
  let significand = (bits & 0x7fffffu) | 0x800000u;
  let carry = multiply_high(significand, window.z);
  let low = significand * window.y + carry;
  let high = significand * window.x + multiply_high(significand, window.y) + u32(low < carry);
  let fraction = f32(bitcast<i32>((high << 2u) | (low >> 30u)) >> 8u) * 256.0;
  let remainder = f32(((high & 0x3fu) << 26u) | (low >> 6u)) / 16777216.0;
  return vec2((fraction + remainder) * 3.6572951981678992e-10, f32((high + 0x20000000u) >> 30u));
}
// sin(abs(x) + shift * pi / 2). The builtins are accurate only from -pi to pi, and there only absolutely.
fn shifted_sine(x: f32, shift: u32) -> f32 {
  var quarter_turns = round(abs(x) * 0.6366197724);
  // Cody-Waite reduction: the first three parts of pi / 2 have 12 bits, so their products are exact.
  // The `min` calls never change a value; they prevent the compiler from summing the parts first.
  var angle = min(fma(quarter_turns, -1.5703125, abs(x)), 8.0);
  angle = min(fma(quarter_turns, -4.837512969970703e-4, angle), 4.0);
  angle = min(fma(quarter_turns, -7.549533620476723e-8, angle), 2.0);
  angle = fma(quarter_turns, -2.5633440682570896e-12, angle);
  if (magnitude_bits(x) > 0x45800000u) {
    let reduced = reduce_large_angle(magnitude_bits(x));
    angle = reduced.x;
    quarter_turns = reduced.y;
  }
  let quadrant = u32(quarter_turns) + shift;
  let squared = angle * angle;
  let sine = angle + angle * squared * (-1.0 / 6.0 + squared * (1.0 / 120.0 + squared * (-1.0 / 5040.0 + squared / 362880.0)));
  let cosine = 1.0 + squared * (-0.5 + squared * (1.0 / 24.0 + squared * (-1.0 / 720.0 + squared / 40320.0)));
  let value = bitcast<u32>(select(sine, cosine, (quadrant & 1u) != 0u));
  return nan_unless_finite(x, bitcast<f32>(value ^ ((quadrant & 2u) << 30u)));
}
%% endmacro

%% macro sin_f32()
fn sin_f32(x: f32) -> f32 { return shifted_sine(x, (bitcast<u32>(x) >> 31u) * 2u); }
%% endmacro

%% macro cos_f32()
fn cos_f32(x: f32) -> f32 { return shifted_sine(x, 1u); }
%% endmacro

%% macro floor_divide_i32()
fn floor_divide_i32(x: i32, y: i32) -> i32 {
  let quotient = x / y;
  return select(quotient - i32(quotient * y != x && (x < 0) != (y < 0)), 0, y == 0);
}
%% endmacro

%% macro remainder_i32()
fn remainder_i32(x: i32, y: i32) -> i32 {
  let remainder = x - x / y * y;
  return select(remainder + select(0, y, remainder != 0 && (x < 0) != (y < 0)), 0, y == 0);
}
%% endmacro

%% macro floor_divide_u32()
fn floor_divide_u32(x: u32, y: u32) -> u32 { return select(x / y, 0u, y == 0u); }
%% endmacro

%% macro remainder_u32()
fn remainder_u32(x: u32, y: u32) -> u32 { return select(x % y, 0u, y == 0u); }
%% endmacro

{# WGSL takes a shift count modulo 32. NumPy shifts all bits out. #}
%% macro left_shift_i32()
fn left_shift_i32(x: i32, count: i32) -> i32 { return select(0i, x << (u32(count) % 32u), u32(count) < 32u); }
%% endmacro

%% macro left_shift_u32()
fn left_shift_u32(x: u32, count: u32) -> u32 { return select(0u, x << (count % 32u), count < 32u); }
%% endmacro

%% macro right_shift_i32()
fn right_shift_i32(x: i32, count: i32) -> i32 { return x >> min(u32(count), 31u); }
%% endmacro

%% macro right_shift_u32()
fn right_shift_u32(x: u32, count: u32) -> u32 { return select(0u, x >> (count % 32u), count < 32u); }
%% endmacro

%% macro threefry_u32()
// Threefry-2x32-20. Two calls that differ only in `word` compile to one evaluation.
fn threefry_u32(key0: u32, key1: u32, counter0: u32, counter1: u32, word: u32) -> u32 {
  let key2 = key0 ^ key1 ^ 0x1bd11bdau;
  var x0 = counter0 + key0;
  var x1 = counter1 + key1;
  %% for injection in range(1, 6)
  %% for rotation in loop.cycle((13, 15, 26, 6), (17, 29, 16, 24))
  x0 += x1; x1 = x0 ^ ((x1 << {{ rotation }}u) | (x1 >> {{ 32 - rotation }}u));
  %% endfor
  x0 += key{{ injection % 3 }}; x1 += key{{ (injection + 1) % 3 }} + {{ injection }}u;
  %% endfor
  return select(x0, x1, word != 0u);
}
%% endmacro

%% macro fmod()
// a * b modulo m, for a and b below m < 2^24. The f32 quotient is off by less than 32, which the u32 remainder repairs.
fn multiply_modulo(a: u32, b: u32, m: u32) -> u32 {
  return (a * b - (u32(f32(a) * f32(b) / f32(m)) - 32u) * m) % m;
}
// The exact remainder of truncated division, computed on the significands. It has no loop, since llvmpipe limits those.
fn fmod(x: f32, y: f32) -> f32 {
  let bits = vec2(magnitude_bits(x), magnitude_bits(y));
  let exponents = max(bits >> vec2(23u), vec2(1u));
  let significands = bits - ((exponents - 1u) << vec2(23u));
  let modulus = max(significands.y, 1u);
  let shift = max(exponents.x, exponents.y) - exponents.y;
  var remainder = (significands.x << min(shift, 8u)) % modulus;
  if (shift > 8u) {
    var power = (1u << ((shift - 8u) >> 3u)) % modulus;
    %% for bit in (2, 1, 0)
    power = (multiply_modulo(power, power, modulus) << (((shift - 8u) >> {{ bit }}u) & 1u)) % modulus;
    %% endfor
    remainder = multiply_modulo(remainder, power, modulus);
  }
  let magnitude = f32(remainder) / 8388608.0 * bitcast<f32>(exponents.y << 23u);
  let is_invalid = (bits.x >= INFINITY_BITS) | is_nan(y) | (bits.y == 0u);
  return nan_if(is_invalid, select(copy_sign(magnitude, x), x, bits.x < bits.y));
}
// Whether `remainder`, from truncated division, is nonzero and differs in sign from `y`, so that flooring adjusts it.
fn has_opposite_sign(remainder: f32, y: f32) -> bool {
  return (magnitude_bits(remainder) != 0u) & ((bitcast<u32>(remainder) ^ bitcast<u32>(y)) >= 0x80000000u);
}
%% endmacro

%% macro remainder_f32()
fn remainder_f32(x: f32, y: f32) -> f32 {
  let remainder = fmod(x, y);
  return select(copy_sign(remainder, y), remainder + y, has_opposite_sign(remainder, y));
}
%% endmacro

%% macro floor_divide_f32()
// x - remainder is a multiple of y, so rounding to the nearest repairs the error of the device's division.
fn floor_divide_f32(x: f32, y: f32) -> f32 {
  let remainder = fmod(x, y);
  return select(round((x - remainder) / y) - f32(has_opposite_sign(remainder, y)), x / y, magnitude_bits(y) == 0u);
}
%% endmacro

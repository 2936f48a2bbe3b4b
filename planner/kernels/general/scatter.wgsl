{# See scatter.py. `role` is "counts", "maxima" (each bin's largest magnitude) or "floats". A float sum is two words, the
   low one first. #}

%% macro bin_guard(bin_count, threads, statements)
let bin = group * {{ threads }}u + tid;
if (bin < {{ bin_count }}u) {
  {{ statements }}
}
%% endmacro

%% macro clear_bin(is_float)
%% if is_float
max_magnitudes[bin] = 0u;
sums[2u * bin] = 0u;
sums[2u * bin + 1u] = 0u;
%% else
sums[bin] = 0u;
%% endif
%% endmacro

%% macro negate_i64()
fn negate_i64(x: vec2<u32>) -> vec2<u32> { return vec2(0u - x.x, ~x.y + u32(x.x == 0u)); }
%% endmacro

%% macro atomic_add_i64(name, array)
fn {{ name }}(bin: u32, term: vec2<u32>) {
  let low = atomicAdd(&{{ array }}[2u * bin], term.x);
  let high = term.y + u32(low + term.x < low);
  if (high != 0u) { atomicAdd(&{{ array }}[2u * bin + 1u], high); }
}
%% endmacro

%% macro add_term(role, is_private, node, headroom)
%% set bin_count, width = node.shape
%% if role == "floats"
{{ negate_i64() }}
{{ atomic_add_i64("add_to_global", "sums") }}
{{ atomic_add_i64("add_to_private", "private_bins") if is_private }}
// If a bin's largest term is not finite, its two words count the positive and the negative infinities.
fn to_fixed_point(bits: u32, max_magnitude: u32) -> vec2<u32> {
  let magnitude = bits & 0x7fffffffu;
  let is_negative = magnitude != bits;
  let significand = (magnitude & 0x7fffffu) | select(0u, 0x800000u, magnitude >= 0x800000u);
  let shift = {{ headroom }} + i32(max(magnitude >> 23u, 1u)) - i32(max(max_magnitude >> 23u, 1u));
  let right_shift = u32(clamp(-shift, 0, 31));
  let left_shift = u32(max(shift, 0));
  let rounded = (significand + ((1u << right_shift) >> 1u)) >> right_shift;
  let shifted = vec2(rounded << (left_shift % 32u), (rounded >> 1u) >> (31u - left_shift % 32u));
  let term = select(shifted, vec2(0u, shifted.x), left_shift >= 32u);
  let infinities = vec2(u32(!is_negative), u32(is_negative)) * u32(magnitude == 0x7f800000u);
  return select(select(term, negate_i64(term), is_negative), infinities, max_magnitude >= 0x7f800000u);
}
%% endif
fn add_term(index: u32, bin_row: i32, column: u32, update: {{ node.dtype }}) {
  let row = u32({% if node.attributes.wraps_negative_indices %}select(bin_row, bin_row + {{ bin_count }}, bin_row < 0){% else %}bin_row{% endif %});
  if (index < {{ node.args[1].size }}u && row < {{ bin_count }}u) {
    let bin = row * {{ width }}u + column;
    %% if role == "counts"
    atomicAdd(&{{ "private_bins" if is_private else "sums" }}[bin], bitcast<u32>(update));
    %% elif role == "maxima"
    atomicMax(&{{ "private_bins" if is_private else "max_magnitudes" }}[bin], bitcast<u32>(update) & 0x7fffffffu);
    %% else
    add_to_{{ "private" if is_private else "global" }}(bin, to_fixed_point(bitcast<u32>(update), max_magnitudes[bin]));
    %% endif
  }
}
%% endmacro

%% macro accumulate_terms(role, config, threads, node, loads, terms)
%% set stride = threads * config.quads
%% if config.private
// WGSL promises that workgroup memory starts as zeros, but under wgpu-py it does not.
for (var index = tid; index < {{ node.size * (2 if role == "floats" else 1) }}u; index += {{ threads }}u) { atomicStore(&private_bins[index], 0u); }
workgroupBarrier();
%% endif
for (var iteration = loop_start; iteration < {{ config.rounds }}u; iteration++) {
  let first = (group * {{ config.rounds }}u + iteration) * {{ stride }}u + tid;
  {{ loads }}
  %% for term in terms
  add_term({{ term | join(", ") }});
  %% endfor
}
%% if config.private
workgroupBarrier();
for (var bin = tid; bin < {{ node.size }}u; bin += {{ threads }}u) {
  %% if role == "floats"
  let sum = vec2(atomicLoad(&private_bins[2u * bin]), atomicLoad(&private_bins[2u * bin + 1u]));
  if ((sum.x | sum.y) != 0u) { add_to_global(bin, sum); }
  %% else
  let word = atomicLoad(&private_bins[bin]);
  if (word != 0u) { {{ "atomicAdd(&sums" if role == "counts" else "atomicMax(&max_magnitudes" }}[bin], word); }
  %% endif
}
%% endif
%% endmacro

%% macro read_sum(dtype, headroom)
%% if dtype == "f32"
{{ negate_i64() }}
fn power_of_two(exponent: i32) -> f32 { return bitcast<f32>(u32(exponent + 127) << 23u); }
fn read_sum(bin: u32) -> f32 {
  let max_magnitude = max_magnitudes[bin];
  let sum = vec2(sums[2u * bin], sums[2u * bin + 1u]);
  let is_negative = sum.y >= 0x80000000u;
  let magnitude = select(sum, negate_i64(sum), is_negative);
  // The scale may underflow an f32, so it is applied in two steps.
  let exponent = i32(max(max_magnitude >> 23u, 1u)) - {{ 150 + headroom }};
  let partially_scaled = (f32(magnitude.y) * 4294967296.0 + f32(magnitude.x)) * power_of_two(exponent / 2);
  let value = ldexp(partially_scaled, exponent - exponent / 2);
  let is_nan = max_magnitude > 0x7f800000u || (sum.x != 0u && sum.y != 0u);
  let not_finite = select(select(0x7f800000u, 0xff800000u, sum.x == 0u), 0x7fc00000u, is_nan);
  return select(select(value, -value, is_negative), bitcast<f32>(not_finite), max_magnitude >= 0x7f800000u);
}
%% else
fn read_sum(bin: u32) -> {{ dtype }} { return bitcast<{{ dtype }}>(sums[bin]); }
%% endif
%% endmacro

{# See fft.py. A point is a complex number, as a vec2. #}

%% macro functions(statements, real, imag, store_statements)
fn load_point(row: u32, column: u32) -> vec2<f32> {
  {{ statements }}
  return vec2({{ real }}, {{ imag }});
}
%% if store_statements
fn store_point(row: u32, column: u32, point: vec2<f32>) {
  {{ store_statements }}
}
%% endif
fn multiply(a: vec2<f32>, b: vec2<f32>) -> vec2<f32> { return vec2(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x); }
fn multiply_by_minus_i(a: vec2<f32>) -> vec2<f32> { return vec2(a.y, -a.x); }
// exp(-2 pi i numerator / denominator). The angle is reduced to an eighth of a turn in integers, which is exact.
fn get_unit_root(numerator: u32, denominator: u32) -> vec2<f32> {
  let quarter_turns = (4u * numerator + denominator / 2u) / denominator;
  let angle = f32(i32(4u * numerator) - i32(quarter_turns * denominator)) * (1.5707963268 / f32(denominator));
  let squared = angle * angle;
  let sine = angle + angle * squared * (-1.0 / 6.0 + squared * (1.0 / 120.0 + squared * (-1.0 / 5040.0 + squared * (1.0 / 362880.0))));
  let cosine = 1.0 + squared * (-0.5 + squared * (1.0 / 24.0 + squared * (-1.0 / 720.0 + squared * (1.0 / 40320.0))));
  let root = select(vec2(cosine, -sine), vec2(-sine, -cosine), (quarter_turns & 1u) != 0u);
  return select(root, -root, (quarter_turns & 2u) != 0u);
}
%% endmacro

{# The DFT of a prime number of the variables `x`, in place. Results k and -k share their products. #}
%% macro prime_dft(x, get_unit_root)
%% set prime = x | length
%% if prime == 2
{ let difference = {{ x[0] }} - {{ x[1] }}; {{ x[0] }} += {{ x[1] }}; {{ x[1] }} = difference; }
%% else
%% set pairs = range(1, prime // 2 + 1)
{
  %% for j in pairs
  let sum{{ j }} = {{ x[j] }} + {{ x[-j] }};
  let difference{{ j }} = multiply_by_minus_i({{ x[j] }} - {{ x[-j] }});
  %% endfor
  %% for k in pairs
  let even{{ k }} = {{ x[0] }}{% for j in pairs %} + sum{{ j }} * {{ get_unit_root(j * k, prime).real }}{% endfor %};
  let odd{{ k }} = {% for j in pairs %}{{ " + " if not loop.first }}difference{{ j }} * {{ -get_unit_root(j * k, prime).imag }}{% endfor %};
  {{ x[k] }} = even{{ k }} + odd{{ k }};
  {{ x[-k] }} = even{{ k }} - odd{{ k }};
  %% endfor
  {{ x[0] }} += {% for j in pairs %}{{ " + " if not loop.first }}sum{{ j }}{% endfor %};
}
%% endif
%% endmacro

{# Multiplies point t by the t-th power of a root. Powers 1 and 4 are computed directly, which limits the rounding error. #}
%% macro apply_twiddles(fft_pass, prefix)
%% for t in range(1, fft_pass.radix)
%% if t in (1, 4)
let twiddle{{ t }} = get_unit_root(butterfly % {{ fft_pass.span }}u * {{ t }}u, {{ fft_pass.span * fft_pass.radix }}u);
%% else
%% set factor = 1 if t < 4 else t % 4 or 4
let twiddle{{ t }} = multiply(twiddle{{ t - factor }}, twiddle{{ factor }});
%% endif
{{ prefix }}{{ t }} = multiply({{ prefix }}{{ t }}, twiddle{{ t }});
%% endfor
%% endmacro

{# Runs the caller's statements for each of a thread's butterflies, with the prefix of that butterfly's variables.
   An excess thread repeats another's, so that no branch separates the loads. D3D12 rejects such stores as a race. #}
%% macro for_each_butterfly(layout, fft_pass, is_store=false)
%% set is_transposed = layout.is_transposed and fft_pass.span == 1
%% set lane = "tid / %du" % layout.tile.rows if is_transposed else "tid %% %du" % layout.lanes
%% for i in range(fft_pass.butterflies_per_thread)
%% set lane_count = fft_pass.butterfly_count - i * layout.lanes
{{ "if (%s < %du) " % (lane, lane_count) if is_store and lane_count < layout.lanes }}{
  %% if is_transposed
  let local_row = tid % {{ layout.tile.rows }}u;
  %% else
  let local_row = min(tid / {{ layout.lanes }}u, {{ layout.tile.rows - 1 }}u);
  %% endif
  let butterfly = min({{ lane }} + {{ i * layout.lanes }}u, {{ fft_pass.butterfly_count - 1 }}u);
  let row = min(row0 + local_row, {{ layout.tile.total_rows - 1 }}u);
  {{ caller("x%d_%d_" % (fft_pass.span, i)) }}
}
%% endfor
%% endmacro

%% macro store_results(layout, fft_pass, part)
%% call(prefix) for_each_butterfly(layout, fft_pass, is_store=true)
%% for point_index in fft_pass.plan_butterfly()[1]
points[{{ layout.get_store_address(fft_pass, loop.index0) }}] = {{ prefix }}{{ point_index }}{{ part }};
%% endfor
%% endcall
%% endmacro

%% macro compute_butterfly(fft_pass, prefix, get_unit_root)
{{ apply_twiddles(fft_pass, prefix) if fft_pass.span > 1 }}
%% for step in fft_pass.plan_butterfly()[0]
%% set names = []
%% for t in step.point_indices
%% set _ = names.append(prefix ~ t)
%% endfor
{{ prime_dft(names, get_unit_root) }}
%% for twiddle in step.twiddles
%% set name = names[loop.index0]
%% if twiddle.real == 0 and twiddle.imag == -1
{{ name }} = multiply_by_minus_i({{ name }});
%% elif twiddle != 1
{{ name }} = multiply({{ name }}, vec2({{ twiddle.real }}, {{ twiddle.imag }}));
%% endif
%% endfor
%% endfor
%% endmacro

{# Without an `epilogue`, the last pass calls `store_point`. #}
%% macro transform_rows(layout, get_unit_root, epilogue)
let row0 = group * {{ layout.tile.rows }}u;
%% for fft_pass in layout.passes
// Radix {{ fft_pass.radix }}: combines transforms of length {{ fft_pass.span }}.
%% for i in range(fft_pass.butterflies_per_thread)
{% for t in range(fft_pass.radix) %}var x{{ fft_pass.span }}_{{ i }}_{{ t }} = vec2(0.0f); {% endfor %}
%% endfor
%% if loop.first
%% call(prefix) for_each_butterfly(layout, fft_pass)
%% for t in range(fft_pass.radix)
{{ prefix }}{{ t }} = load_point(row, butterfly + {{ t * fft_pass.butterfly_count }}u);
%% endfor
%% endcall
%% else
%% set previous_pass = loop.previtem
%% for part in ([".x", ".y"] if layout.is_split else [""])
{{ "workgroupBarrier();" if previous_pass.span > 1 or not loop.first }}
{{ store_results(layout, previous_pass, part) }}
workgroupBarrier();
%% call(prefix) for_each_butterfly(layout, fft_pass)
%% for t in range(fft_pass.radix)
{{ prefix }}{{ t }}{{ part }} = points[{{ layout.get_load_address(previous_pass, fft_pass, t) }}];
%% endfor
%% endcall
%% endfor
%% endif
%% call(prefix) for_each_butterfly(layout, fft_pass)
{{ compute_butterfly(fft_pass, prefix, get_unit_root) }}
%% endcall
%% endfor
%% set last_pass = layout.passes[-1]
%% if epilogue
{{ "workgroupBarrier();" if last_pass.span > 1 }}
{{ store_results(layout, last_pass, "") }}
{{ epilogue }}
%% else
%% call(prefix) for_each_butterfly(layout, last_pass, is_store=true)
%% for point_index in last_pass.plan_butterfly()[1]
store_point(row, butterfly + {{ loop.index0 * last_pass.span }}u, {{ prefix }}{{ point_index }});
%% endfor
%% endcall
%% endif
%% endmacro

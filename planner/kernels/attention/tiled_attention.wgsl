%% from "codegen/stage_emitter.wgsl" import all_reduce
%% from "kernels/attention/common.wgsl" import locate_sequence

%% macro int8_functions()
struct QuantizedHalf { codes: vec4<u32>, scale: f32 }
// Four adjacent lanes quantize a block of 32 values. The first and the third receive the codes of its two halves.
fn quantize_across_lanes(x: mat2x4<f32>) -> QuantizedHalf {
  // Magnitudes are compared as integers, so that a NaN or an infinity propagates to the scale.
  let magnitudes = max(bitcast<vec4<u32>>(abs(x[0])), bitcast<vec4<u32>>(abs(x[1])));
  var max_magnitude = max(max(magnitudes.x, magnitudes.y), max(magnitudes.z, max(magnitudes.w, 0x0da24260u)));
  {{ all_reduce("max_magnitude", 4, "max({}, {})".format) }}
  let scale = bitcast<f32>(max_magnitude) / 127.0;
  let codes = vec2(quantize_vec4(x[0], 1.0 / scale), quantize_vec4(x[1], 1.0 / scale));
  return QuantizedHalf(vec4(codes, subgroupShuffleXor(codes, 1u)), scale);
}
// Starting from the bits of 1.5 * 2^23 converts the sum to f32 faster than a conversion instruction.
fn dot32(a_low: vec4<u32>, a_high: vec4<u32>, b_low: vec4<u32>, b_high: vec4<u32>) -> f32 {
  return bitcast<f32>(0x4b400000{% for half in ("low", "high") %}{% for word in "xyzw" %} + dot4I8Packed(a_{{ half }}.{{ word }}, b_{{ half }}.{{ word }}){% endfor %}{% endfor %}) - 12582912.0;
}
%% endmacro

{# Declares the tile's first token `row0`, `token_count`, which may be 0, `first_position` and `position_step`.

   In a paged batch, a tile ends at a multiple of the tile size or at the end of its sequence. The first tiles begin at
   those multiples, and each later one at the first token of a sequence or of the padding. Sequences are in the order of
   their indices, each with consecutive positions. Padding comes last, and repeats position 0 of sequence 0. #}
%% macro locate_tokens(config, problem, metadata)
%% set tokens, total = config.tokens, problem.token_count
%% if problem.has_kv_cache
%% set aligned_count = (total + tokens - 1) // tokens
// The last tokens have the most keys, so they start first.
var row0 = ({{ aligned_count - 1 }}u - tile_index) * {{ tokens }}u;
var is_active = true;
%% if tokens > 1
if (tile_index >= {{ aligned_count }}u) {
  let sequence = i32(tile_index - {{ aligned_count - 1 }}u);
  var last_earlier_row = 0u;
  %% for bit in range((total - 1).bit_length()) | reverse
  {
    let row = min(last_earlier_row + {{ 2 ** bit }}u, {{ total - 1 }}u);
    let is_padding = ({{ metadata.sequence_indices }}(row) | {{ metadata.positions }}(row)) == 0;
    if ({{ metadata.sequence_indices }}(row) < sequence && !is_padding) { last_earlier_row = row; }
  }
  %% endfor
  row0 = min(last_earlier_row + 1u, {{ total - 1 }}u);
  is_active = row0 > last_earlier_row && row0 % {{ tokens }}u != 0u && ({{ metadata.sequence_indices }}(row0) == sequence || sequence == {{ problem.sequence_count }});
}
%% endif
let first_position = u32({{ metadata.positions }}(row0));
let position_step = u32(row0 == 0u || first_position > 0u || {{ metadata.sequence_indices }}(row0) > 0);
let max_row = min(row0 - row0 % {{ tokens }}u + {{ tokens - 1 }}u, {{ total - 1 }}u);
var last_row = row0;
%% for bit in range((tokens - 1).bit_length()) | reverse
{
  let row = min(last_row + {{ 2 ** bit }}u, max_row);
  if (({{ metadata.sequence_indices }}(row) == {{ metadata.sequence_indices }}(row0)) & (u32({{ metadata.positions }}(row)) == first_position + (row - row0) * position_step)) { last_row = row; }
}
%% endfor
let token_count = select(0u, last_row + 1u - row0, is_active);
%% else
%% set length = problem.tokens_per_sequence
%% set tile_count = "row_tile_count" if problem.sequence_count == 1 else "%du" % ((length + tokens - 1) // tokens)
let first_position = ({{ tile_count }} - 1u - tile_index % {{ tile_count }}) * {{ tokens }}u;
const position_step = 1u;
let row0 = tile_index / {{ tile_count }} * {{ length }}u + first_position;
let token_count = min({{ tokens }}u, {{ length }}u - first_position);
%% endif
%% endmacro

{# The inclusive bounds of the keys of a query at `position`. #}
%% macro max_key(problem, position)
{{ position if problem.has_kv_cache else "min(%s, last_key)" % position if problem.causal else "last_key" }}
{%- endmacro %}
%% macro min_key(problem, position)
%% set max_key_distance = [problem.window or 1, problem.max_kv_length] | min - 1
{{ "(max(%s, %du) - %du)" % (max_key(problem, position), max_key_distance, max_key_distance) if problem.window else "0u" }}
{%- endmacro %}

{# `max_key` of the tile's token at `offset`, or the bound that the batch metadata gives it. #}
%% macro extended_max_key(problem, metadata, position, offset)
{{ "u32(%s(row0 + %s))" % (metadata.last_keys, offset) if problem.has_last_keys else max_key(problem, position) }}
{%- endmacro %}

{# The token offset and the head of the tile's query `query`. Queries past the last token repeat it. #}
%% macro token_offset(config, query)
min(({{ query }}) / {{ config.heads }}u, token_count - 1u)
{%- endmacro %}
%% macro query_head(config, query)
(head0 + ({{ query }}) % {{ config.heads }}u)
{%- endmacro %}
%% macro read_query(config, problem, readers, query, vector)
({{ readers.query.emit_unpack("%s((row0 + %s) * %du + %s, %s)" % (readers.read_query, token_offset(config, query), problem.head_count, query_head(config, query), vector)) }} * {{ readers.scale }})
{%- endmacro %}

{# The first row of the block of keys from `start`, which lies within one page. #}
%% macro find_block(problem, metadata, start, page_size)
{{ "u32(%s(page_table_offset + %s / %du)) * %du + %s %% %du" % (metadata.page_table, start, page_size, page_size, start, page_size) if problem.has_kv_cache else "first_key + " ~ start }}
{%- endmacro %}

{# Eight values of the key `key` of the block `block`. Rows past the last key may be uninitialized, so they repeat it. #}
%% macro load_vector(problem, operand, block, key, vector)
{{ operand.emit_load("((%s_row + min(%s, final_key - %s_start)) * %du + kv_head)" % (block, key, block, problem.kv_head_count), vector) }}
{%- endmacro %}

{# Loads this thread's part of a slice, which has `key_count` keys of `vector_count` vectors, into registers. #}
%% macro prefetch_slice(config, problem, operand, name, keyword, block, first_key, key_count, first_vector, vector_count)
%% for offset in range(0, key_count * vector_count, config.threads)
%% set item = "(tid + %du)" % offset
{{ keyword }} {{ name }}{{ loop.index0 }} = {{ load_vector(problem, operand, block, "%du + %s / %du" % (first_key, item, vector_count), "min(%du + %s %% %du, %du)" % (first_vector, item, vector_count, operand.row_vectors - 1)) }};
%% endfor
%% endmacro

{# Unpacks the prefetched slice. The caller's block stores `x`, which is the vector `vector` of the slice's key `key`. #}
%% macro store_slice(config, operand, name, key_count, vector_count)
%% for offset in range(0, key_count * vector_count, config.threads)
{
  let key = (tid + {{ offset }}u) / {{ vector_count }}u;
  let vector = (tid + {{ offset }}u) % {{ vector_count }}u;
  let x = {{ operand.unpack_function }}({{ name }}{{ loop.index0 }});
  {{ caller("key < %du" % key_count if offset + config.threads > key_count * vector_count else "true") }}
}
%% endfor
%% endmacro

{# Stores the vector `x` of a query or a key. `codes` and `scale` are elements in terms of `step` and `half`. #}
%% macro store_score_operand(config, codes, scale, condition)
%% if config.int8
let quantized = quantize_across_lanes(x);
let step = vector / 4u;
let half = vector / 2u % 2u;
if ({{ condition }} && vector % 2u == 0u) {
  {{ codes }} = quantized.codes;
  if (half == 0u) { {{ scale }} = quantized.scale; }
}
%% else
if ({{ condition }}) {
  let step = vector;
  {% for half in range(2) %}{ const half = {{ half }}u; {{ codes }} = x[{{ half }}]; } {% endfor %}
}
%% endif
%% endmacro

{# Runs the caller's block for each `step` below `count`. #}
%% macro step_loop(count, unroll)
{{ "for (var first_step = 0u; first_step < %du; first_step += %du) {" % (count, unroll) if unroll < count else "{ const first_step = 0u;" }}
  %% for offset in range(unroll)
  {
    let step = first_step + {{ offset }}u;
    {{ caller() }}
  }
  %% endfor
}
%% endmacro

%% macro add_score_step(config, query_step)
%% for key in range(config.keys)
let key_low{{ key }} = key_tile[step][0][{{ key }}][lane];
let key_high{{ key }} = key_tile[step][1][{{ key }}][lane];
%% if config.int8
let key_scale{{ key }} = key_scales[step][{{ key }}][lane];
{{ "var max_key_scale = key_scale0; var max_query_scale = 0.0;" if loop.first else "max_key_scale = max(max_key_scale, key_scale%d);" % key }}
%% endif
%% endfor
%% for row in range(config.rows)
{
  let low = query_tile[{{ query_step }}][row_group][{{ 2 * row }}];
  let high = query_tile[{{ query_step }}][row_group][{{ 2 * row + 1 }}];
  %% if config.int8
  let scale = query_scales[{{ query_step }}][row_group][{{ row }}];
  max_query_scale = max(max_query_scale, scale);
  %% endif
  %% for key in range(config.keys)
  %% if config.int8
  score{{ row }}_{{ key }} += dot32(low, high, key_low{{ key }}, key_high{{ key }}) * (scale * key_scale{{ key }});
  %% else
  score{{ row }}_{{ key }} = add_dot4(add_dot4(score{{ row }}_{{ key }}, low, key_low{{ key }}), high, key_high{{ key }});
  %% endif
  %% endfor
}
%% endfor
{{ "max_scale_product = max(max_scale_product, max_query_scale * max_key_scale);" if config.int8 }}
%% endmacro

{# The error of an int8 score grows with the product of its blocks' scales. Outliers make it too large. #}
%% macro recompute_scores_in_f32(config, problem, readers)
{% for row in range(config.rows) %}{% for key in range(config.keys) %}score{{ row }}_{{ key }} = 0.0; {% endfor %}{% endfor %}
for (var vector = 0u; vector < {{ problem.key_vectors }}u; vector++) {
  %% for key in range(config.keys)
  let key{{ key }} = {{ readers.keys.unpack_function }}({{ load_vector(problem, readers.keys, "block", "lane + %du" % (key * config.lanes), "vector") }});
  %% endfor
  %% for row in range(config.rows)
  let q{{ row }} = {{ read_query(config, problem, readers, "query0 + %du" % row, "vector") }};
  {% for key in range(config.keys) %}score{{ row }}_{{ key }} = add_dot8(score{{ row }}_{{ key }}, q{{ row }}, key{{ key }}); {% endfor %}
  %% endfor
}
%% endmacro

{# Turns a row's scores into weights, relative to `reference`, and declares the factor that rescales its earlier sums.

   In f16, the reference follows each block's own maximum, so that small weights do not underflow, and exceeds it by
   enough that the block's sum cannot overflow. #}
%% macro update_softmax(config, row)
var block_max{{ row }} = score{{ row }}_0;
{% for key in range(1, config.keys) %}block_max{{ row }} = max(block_max{{ row }}, score{{ row }}_{{ key }}); {% endfor %}
{{ all_reduce("block_max%d" % row, config.lanes, "max({}, {})".format) }}
running_max{{ row }} = max(running_max{{ row }}, block_max{{ row }});
let new_reference{{ row }} = {{ "max(block_max%d + %d.0, running_max%d - 40.0)" % (row, config.block_keys.bit_length(), row) if config.f16 else "running_max%d" % row }};
let rescale_factor{{ row }} = exp2(reference{{ row }} - new_reference{{ row }});
reference{{ row }} = new_reference{{ row }};
{% for key in range(config.keys) %}let weight{{ row }}_{{ key }} = exp2(score{{ row }}_{{ key }} - reference{{ row }}); {% endfor %}
denominator{{ row }} = denominator{{ row }} * rescale_factor{{ row }}{% for key in range(config.keys) %} + weight{{ row }}_{{ key }}{% endfor %};
%% endmacro

%% macro store_results(config, problem, layout, output)
%% for row in range(config.rows)
{{ all_reduce("denominator%d" % row, config.lanes) }}
if ((query0 + {{ row }}u) / {{ config.heads }}u < token_count) {
  let result_row = (row0 + (query0 + {{ row }}u) / {{ config.heads }}u) * {{ problem.head_count }}u + {{ query_head(config, "query0 + %du" % row) }};
  let first_vec4 = (result_row * {{ config.splits }}u + split) * {{ problem.value_size // 4 }}u;
  let denominator = max(denominator{{ row }}, 1e-30);
  %% for vec4_index in range(layout.value_vec4_count)
  if (lane + {{ vec4_index * config.lanes }}u < {{ problem.value_size // 4 }}u) {
    let index = first_vec4 + lane + {{ vec4_index * config.lanes }}u;
    let result = sum{{ row }}_{{ vec4_index }} / denominator;
    {% if output %}{{ output }}[index] = result;{% else %}{% for component in range(4) %}split_sums[index * 4u + {{ component }}u] = result[{{ component }}]; {% endfor %}{% endif %}
  }
  %% endfor
  %% if not output
  if (lane == 0u) { split_log_sums[result_row * {{ config.splits }}u + split] = reference{{ row }} + log2(denominator); }
  %% endif
}
%% endfor
%% endmacro

%% macro attend(config, problem, layout, readers, output, page_size, score_unroll, value_unroll, max_scale_product)
%% set rows, keys, vec4_indices, metadata = range(config.rows), range(config.keys), range(layout.value_vec4_count), readers.metadata
%% set block_keys, head_tile_count = config.block_keys, problem.head_count // config.heads
%% set slice_vectors, slice_keys = layout.score_steps * layout.step_vectors, block_keys // config.value_slices
%% set query_vectors, step_keys = slice_vectors * config.key_slices, slice_keys // layout.value_steps
%% set value_type = layout.arrays.value_tile.element_type
let split = group % {{ config.splits }}u;
let head0 = group / {{ config.splits }}u % {{ head_tile_count }}u * {{ config.heads }}u;
let tile_index = group / {{ config.splits * head_tile_count }}u;
let kv_head = head0 / {{ problem.heads_per_kv_head }}u;
let lane = tid % {{ config.lanes }}u;
let row_group = tid / {{ config.lanes }}u;
let query0 = row_group * {{ config.rows }}u;
{{ locate_tokens(config, problem, metadata) }}
if (token_count > 0u) {
{{ locate_sequence(problem, metadata, "row0", page_size) }}
let last_position = first_position + (token_count - 1u) * position_step;
let final_key = {{ extended_max_key(problem, metadata, "last_position", "token_count - 1u") }};
let first_block = {{ min_key(problem, "first_position") }} / {{ block_keys }}u;
let final_start = final_key - final_key % {{ block_keys }}u;
let blocks_per_split = (final_key / {{ block_keys }}u - first_block) / {{ config.splits }}u + 1u;
var block_start = (first_block + split * blocks_per_split) * {{ block_keys }}u;
let key_end = min(final_key + 1u, block_start + blocks_per_split * {{ block_keys }}u);
var next_start = min(block_start, final_start);
var next_row = {{ find_block(problem, metadata, "next_start", page_size) }};
{{ prefetch_slice(config, problem, readers.keys, "raw_key", "var", "next", 0, block_keys, 0, slice_vectors) }}
for (var offset = 0u; offset < {{ config.query_count * query_vectors }}u; offset += {{ config.threads }}u) {
  let query = (offset + tid) / {{ query_vectors }}u;
  let vector = (offset + tid) % {{ query_vectors }}u;
  // Zeros pad the head to whole steps.
  let x = {{ read_query(config, problem, readers, "query", "min(vector, %du)" % (problem.key_vectors - 1)) }} * f32(vector < {{ problem.key_vectors }}u);
  %% set element = "[step][query / %du][query %% %du" % (config.rows, config.rows)
  {{ store_score_operand(config, "query_tile" ~ element ~ " * 2u + half]", "query_scales" ~ element ~ "]", "query < %du" % config.query_count) }}
}
%% for row in rows
%% if readers.sink_score
var running_max{{ row }} = select(-1e30, {{ readers.sink_score }}({{ query_head(config, "query0 + %du" % row) }}), split == 0u);
%% else
var running_max{{ row }} = -1e30;
%% endif
var reference{{ row }} = running_max{{ row }};
var denominator{{ row }} = {{ "f32(lane + split == 0u)" if readers.sink_score else "0.0" }};
{% for vec4_index in vec4_indices %}var sum{{ row }}_{{ vec4_index }} = vec4<f32>(); {% endfor %}
%% endfor
for (; block_start < key_end; block_start += {{ block_keys }}u) {
  let block_row = next_row;
  next_start = min(block_start + {{ block_keys }}u, final_start);
  next_row = {{ find_block(problem, metadata, "next_start", page_size) }};
  %% for row in rows
  {% for key in keys %}var score{{ row }}_{{ key }} = 0.0; {% endfor %}
  %% endfor
  {{ "var max_scale_product = 0.0;" if config.int8 }}
  %% for slice in range(config.key_slices)
  {{ "workgroupBarrier();" if slice }}
  %% call(condition) store_slice(config, readers.keys, "raw_key", block_keys, slice_vectors)
  %% set element = "[key / %du][key %% %du]" % (config.lanes, config.lanes)
  {{ store_score_operand(config, "key_tile[step][half]" ~ element, "key_scales[step]" ~ element, condition) }}
  %% endcall
  %% if loop.last
  {{ prefetch_slice(config, problem, readers.values, "raw_value", "var", "block", 0, slice_keys, 0, problem.value_vectors) }}
  %% else
  {{ prefetch_slice(config, problem, readers.keys, "raw_key", "", "block", 0, block_keys, (slice + 1) * slice_vectors, slice_vectors) }}
  %% endif
  workgroupBarrier();
  %% call step_loop(layout.score_steps, score_unroll)
  {{ add_score_step(config, "step + %du" % (slice * layout.score_steps)) }}
  %% endcall
  %% endfor
  %% if config.int8
  if (max_scale_product > {{ max_scale_product }}) {
    {{ recompute_scores_in_f32(config, problem, readers) }}
  }
  %% endif
  %% for row in rows if readers.modify_score
  %% set query = "query0 + %du" % row
  %% for key in keys
  score{{ row }}_{{ key }} = {{ readers.modify_score }}(score{{ row }}_{{ key }}, {{ query_head(config, query) }}, first_position + position_step * {{ token_offset(config, query) }}, block_start + lane + {{ key * config.lanes }}u);
  %% endfor
  %% endfor
  if (block_start + {{ block_keys - 1 }}u > {{ extended_max_key(problem, metadata, "first_position", "0u") }} || block_start < {{ min_key(problem, "last_position") }}) {
    // A masked score is so far below the initial maximum that its weight is zero.
    %% for row in rows
    let position{{ row }} = first_position + position_step * {{ token_offset(config, "query0 + %du" % row) }};
    %% for key in keys
    %% set key_position = "block_start + lane + %du" % (key * config.lanes)
    score{{ row }}_{{ key }} = select(-2e30, score{{ row }}_{{ key }}, ({{ key_position }} <= {{ extended_max_key(problem, metadata, "position%d" % row, token_offset(config, "query0 + %du" % row)) }}) & ({{ key_position }} >= {{ min_key(problem, "position%d" % row) }}));
    %% endfor
    %% endfor
  }
  %% for row in rows
  {{ update_softmax(config, row) }}
  %% for vec4_index in vec4_indices
  {{ "var partial%d_%d = vec4<f16>();" % (row, vec4_index) if config.f16 else "sum%d_%d *= rescale_factor%d;" % (row, vec4_index, row) }}
  %% endfor
  %% endfor
  %% for key in keys
  %% for row_batch in rows | batch(4)
  weight_tile[(lane + {{ key * config.lanes }}u) / {{ step_keys }}u][lane % {{ step_keys }}u][row_group][{{ loop.index0 }}] = {{ value_type }}(vec4({% for row in row_batch %}weight{{ row }}_{{ key }}, {% endfor %}));
  %% endfor
  %% endfor
  %% for slice in range(config.value_slices)
  {{ "workgroupBarrier();" if slice }}
  %% call(condition) store_slice(config, readers.values, "raw_value", slice_keys, problem.value_vectors)
  if ({{ condition }}) {
    %% for half in range(2)
    value_tile[key / {{ step_keys }}u][key % {{ step_keys }}u][vector / {{ config.lanes // 2 }}u][vector % {{ config.lanes // 2 }}u * 2u + {{ half }}u] = {{ value_type }}(x[{{ half }}]);
    %% endfor
  }
  %% endcall
  %% if loop.last
  {{ prefetch_slice(config, problem, readers.keys, "raw_key", "", "next", 0, block_keys, 0, slice_vectors) }}
  %% else
  {{ prefetch_slice(config, problem, readers.values, "raw_value", "", "block", (slice + 1) * slice_keys, slice_keys, 0, problem.value_vectors) }}
  %% endif
  workgroupBarrier();
  %% call step_loop(layout.value_steps, value_unroll)
  %% for key in range(step_keys)
  {
    {% for vec4_index in vec4_indices %}let value{{ vec4_index }} = value_tile[step][{{ key }}][{{ vec4_index }}][lane]; {% endfor %}
    %% for row_batch in rows | batch(4)
    let weights{{ loop.index0 }} = weight_tile[step + {{ slice * layout.value_steps }}u][{{ key }}][row_group][{{ loop.index0 }}];
    %% for row in row_batch
    %% set sum = ("partial%d_" if config.f16 else "sum%d_") % row
    {% for vec4_index in vec4_indices %}{{ sum }}{{ vec4_index }} = fma(vec4(weights{{ row // 4 }}[{{ row % 4 }}]), value{{ vec4_index }}, {{ sum }}{{ vec4_index }}); {% endfor %}
    %% endfor
    %% endfor
  }
  %% endfor
  %% endcall
  %% endfor
  %% for row in rows if config.f16
  {% for vec4_index in vec4_indices %}sum{{ row }}_{{ vec4_index }} = sum{{ row }}_{{ vec4_index }} * rescale_factor{{ row }} + vec4<f32>(partial{{ row }}_{{ vec4_index }}); {% endfor %}
  %% endfor
}
{{ store_results(config, problem, layout, output) }}
}
%% endmacro

%% from "codegen/stage_emitter.wgsl" import all_reduce
%% from "kernels/attention/common.wgsl" import bound_keys, locate_sequence, split_keys, tile_origin

{# The position of a key, clamped to the last key because later slots may be uninitialized. #}
%% macro clamp_key_position(config, problem, metadata, key_slot, iteration_offset=0)
%% set key_index = "min(key_start + reduction_group + %du, final_key)" % ((key_slot + iteration_offset * config.keys) * config.reduction_group_count)
{% if problem.selection_size %}clamp(u32({{ metadata.selection }}(selection_offset + {{ key_index }})), min_key0, max_key0){% else %}{{ key_index }}{% endif %}
{%- endmacro %}

%% macro look_up_pages(config, problem, metadata, page_size, keyword, iteration_offset)
%% for key_slot in range(config.keys) if problem.has_kv_cache
{{ keyword }} page{{ key_slot }} = {{ metadata.page_table }}(page_table_offset + {{ clamp_key_position(config, problem, metadata, key_slot, iteration_offset) }} / {{ page_size }}u);
%% endfor
%% endmacro

{# A decode step's first page lookups need not wait for its position. A key past the last maps to a written slot of the
   first page. #}
%% macro look_up_first_pages(config, problem, metadata, page_size)
%% for key_slot in range(config.keys)
%% set first_key = "(reduction_group + " ~ key_slot * config.reduction_group_count ~ "u)"
var page{{ key_slot }} = select({{ metadata.page_table }}(page_table_offset), {{ metadata.page_table }}(page_table_offset + min({{ first_key }} / {{ page_size }}u, {{ problem.max_kv_length // page_size - 1 }}u)), {{ first_key }} <= final_key);
%% endfor
%% endmacro

{# `loads` has the variable prefix, the operand and the vector count of the keys and, unless they share them, the values. #}
%% macro load_keys(config, problem, loads, metadata, page_size, keyword)
%% for key_slot in range(config.keys)
%% set position = clamp_key_position(config, problem, metadata, key_slot)
%% set slot = "(u32(page" ~ key_slot ~ ") * " ~ page_size ~ "u + " ~ position ~ " % " ~ page_size ~ "u)" if problem.has_kv_cache else "(first_key + " ~ position ~ ")"
{{ keyword }} kv_row{{ key_slot }} = {{ slot }} * {{ problem.kv_head_count }}u + kv_head;
%% endfor
%% for name, operand, vector_count in loads
%% for key_slot in range(config.keys)
%% for vector_offset in range(0, vector_count, config.lanes)
{{ keyword }} {{ name }}{{ key_slot }}_{{ vector_offset }} = {{ operand.emit_load("kv_row" ~ key_slot, "lane_index + " ~ vector_offset ~ "u") }};
%% endfor
%% endfor
%% endfor
{{ look_up_pages(config, problem, metadata, page_size, "", 1) }}
%% endmacro

{# The variable `prefix ~ index`, for a run-time `index` below `count`. #}
%% macro select_variable(prefix, index, count)
{% for _ in range(1, count) %}select({% endfor %}{{ prefix }}0{% for value in range(1, count) %}, {{ prefix }}{{ value }}, {{ index }} == {{ value }}u){% endfor %}
{%- endmacro %}

{# Sums the lanes' partial scores so that each lane receives a different one. The lane modifies it and broadcasts the
   result. A score is then modified once and not once per lane, and with fewer shuffles than a sum in every lane. #}
%% macro reduce_and_modify_scores(config, modify_score)
%% set score_count = config.query_count * config.keys
%% set lane_masks = (1, 2, 4, 8, 16) | select("lt", config.lanes) | list
%% for batch in range(score_count) | batch(config.lanes)
{
  %% for score_index in batch
  var partial{{ loop.index0 }} = score{{ score_index // config.keys }}_{{ score_index % config.keys }};
  %% endfor
  %% for lane_mask in lane_masks
  %% for low in range(0, batch | length, 2 * lane_mask)
  %% set high, is_high = low + lane_mask, "(lane_index & %du) != 0u" % lane_mask
  %% if high < batch | length
  partial{{ low }} = select(partial{{ low }}, partial{{ high }}, {{ is_high }}) + subgroupShuffleXor(select(partial{{ high }}, partial{{ low }}, {{ is_high }}), {{ lane_mask }}u);
  %% else
  partial{{ low }} += subgroupShuffleXor(partial{{ low }}, {{ lane_mask }}u);
  %% endif
  %% endfor
  %% endfor
  let score_index = min({{ batch[0] }}u + lane_index, {{ batch[-1] }}u);
  let query_position = {{ select_variable("position", "score_index / %du" % (config.keys * config.heads), config.tokens) }};
  let key_position = {{ select_variable("key_position", "score_index %% %du" % config.keys, config.keys) }};
  let modified = {{ modify_score }}(partial0, head0 + score_index / {{ config.keys }}u % {{ config.heads }}u, query_position, key_position);
  %% for score_index in batch
  score{{ score_index // config.keys }}_{{ score_index % config.keys }} = subgroupShuffle(modified, subgroup_lane - lane_index + {{ loop.index0 }}u);
  %% endfor
}
%% endfor
%% endmacro

%% macro attend(config, problem, tile, readers, page_size, prefetch, prologue)
%% set key_offsets, vector_offsets = range(0, problem.key_vectors, config.lanes), range(0, problem.value_vectors, config.lanes)
%% set queries, keys, metadata = range(config.query_count), range(config.keys), readers.metadata
%% set loads = [("k", readers.keys, problem.key_vectors), ("v", readers.values, problem.value_vectors)][:1 if problem.shares_kv else 2]
%% set distributes_scores = readers.modify_score and 1 < config.lanes <= config.subgroup
%% set read_queries
%% for query_index in queries
%% for vector_offset in key_offsets
let raw_q{{ query_index }}_{{ vector_offset }} = {{ readers.read_query }}(token{{ query_index // config.heads }} * {{ problem.head_count }}u + head0 + {{ query_index % config.heads }}u, lane_index + {{ vector_offset }}u);
%% endfor
%% endfor
%% endset
{{ tile_origin(tile, config.splits) }}
{{ prefetch }}
let reduction_group = tid / {{ config.lanes }}u;
let lane_index = tid % {{ config.lanes }}u;
let head0 = col0 / {{ problem.value_size }}u;
let kv_head = head0 / {{ problem.heads_per_kv_head }}u;
{{ locate_sequence(problem, metadata, "row0", page_size) }}
%% for token_index in range(config.tokens)
let token{{ token_index }} = min(row0 + {{ token_index }}u, {{ problem.token_count - 1 }}u);
{{ bound_keys(problem, metadata, "token" ~ token_index, token_index) }}
%% if problem.selection_size
// The loop iterates over the token's list of key positions.
let selection_offset = row0 * {{ problem.selection_size }}u;
let final_key = {{ problem.selection_size - 1 }}u; var key_start = 0u;
%% else
{{ "var final_key = max_key0; var key_start = min_key0;" if loop.first else "final_key = max(final_key, max_key" ~ token_index ~ "); key_start = min(key_start, min_key" ~ token_index ~ ");" }}
%% endif
%% endfor
{{ read_queries if not readers.query.in_shared_memory }}
{{ split_keys(config.splits) }}
%% if problem.has_kv_cache and problem.tokens_per_sequence == 1 and config.splits == 1 and not (problem.window or problem.selection_size)
{{ look_up_first_pages(config, problem, metadata, page_size) }}
%% else
{{ look_up_pages(config, problem, metadata, page_size, "var", 0) }}
%% endif
{{ load_keys(config, problem, loads, metadata, page_size, "var") }}
%% for query_index in queries
%% if readers.sink_score
// The sink is the first key of one reduction group.
var running_max{{ query_index }} = select(-1e30, {{ readers.sink_score }}(head0 + {{ query_index % config.heads }}u), reduction_group + split == 0u);
var denominator{{ query_index }} = f32(reduction_group + split == 0u);
%% else
var running_max{{ query_index }} = -1e30;
var denominator{{ query_index }} = 0.0;
%% endif
%% endfor
%% if prologue
{{ prologue }}
workgroupBarrier();
%% endif
{{ read_queries if readers.query.in_shared_memory }}
%% for query_index in queries
%% for vector_offset in key_offsets
let q{{ query_index }}_{{ vector_offset }} = {{ readers.query.emit_unpack("raw_q" ~ query_index ~ "_" ~ vector_offset) }} * {{ readers.scale }};
%% endfor
%% for vector_offset in vector_offsets
var sum{{ query_index }}_{{ vector_offset }} = mat2x4<f32>();
%% endfor
%% endfor
loop {
  %% for key_slot in keys
  let key_index{{ key_slot }} = key_start + reduction_group + {{ key_slot * config.reduction_group_count }}u;
  let key_position{{ key_slot }} = {% if problem.selection_size %}u32({{ metadata.selection }}(selection_offset + min(key_index{{ key_slot }}, final_key))){% else %}key_index{{ key_slot }}{% endif %};
  %% for name, operand, vector_count in loads if operand.appended_row
  if (key_position{{ key_slot }} >= max_key0) { {% for vector_offset in range(0, vector_count, config.lanes) %}{{ name }}{{ key_slot }}_{{ vector_offset }} = {{ operand.appended_row }}[lane_index + {{ vector_offset }}u]; {% endfor %}}
  %% endfor
  %% for vector_offset in key_offsets
  let keys{{ key_slot }}_{{ vector_offset }} = {{ readers.keys.unpack_function }}(k{{ key_slot }}_{{ vector_offset }});
  %% endfor
  %% for query_index in queries
  var score{{ query_index }}_{{ key_slot }} = 0.0;
  %% for vector_offset in key_offsets
  score{{ query_index }}_{{ key_slot }} = add_dot8(score{{ query_index }}_{{ key_slot }}, q{{ query_index }}_{{ vector_offset }}, keys{{ key_slot }}_{{ vector_offset }});
  %% endfor
  %% if config.lanes > config.subgroup
  lane_scores[{{ (query_index * config.keys + key_slot) * config.threads }}u + tid] = score{{ query_index }}_{{ key_slot }};
  %% elif not distributes_scores
  {{ all_reduce("score" ~ query_index ~ "_" ~ key_slot, config.lanes) }}
  %% endif
  %% endfor
  %% endfor
  %% if config.lanes > config.subgroup
  workgroupBarrier();
  %% for key_slot in keys
  %% for query_index in queries
  score{{ query_index }}_{{ key_slot }} = {% for lane in range(config.lanes) %}{{ " + " if lane }}lane_scores[tid - lane_index + {{ (query_index * config.keys + key_slot) * config.threads + lane }}u]{% endfor %};
  %% endfor
  %% endfor
  workgroupBarrier();
  %% endif
  %% if distributes_scores
  {{ reduce_and_modify_scores(config, readers.modify_score) }}
  %% elif readers.modify_score
  %% for key_slot in keys
  %% for query_index in queries
  score{{ query_index }}_{{ key_slot }} = {{ readers.modify_score }}(score{{ query_index }}_{{ key_slot }}, head0 + {{ query_index % config.heads }}u, position{{ query_index // config.heads }}, key_position{{ key_slot }});
  %% endfor
  %% endfor
  %% endif
  %% for key_slot in keys
  %% for vector_offset in vector_offsets
  let values{{ key_slot }}_{{ vector_offset }} = {{ readers.values.unpack_function }}({{ loads[-1][0] }}{{ key_slot }}_{{ vector_offset }});
  %% endfor
  %% endfor
  %% for query_index in queries
  {
    %% set token_index = query_index // config.heads
    var new_max = running_max{{ query_index }};
    // A masked score is so far below the initial maximum that its weight is zero.
    %% for key_slot in keys
    let score{{ key_slot }} = select(-2e30, score{{ query_index }}_{{ key_slot }}, key_index{{ key_slot }} < key_end{% if config.tokens > 1 or problem.selection_size %} && key_position{{ key_slot }} <= max_key{{ token_index }} && key_position{{ key_slot }} >= min_key{{ token_index }}{% endif %});
    new_max = max(new_max, score{{ key_slot }});
    %% endfor
    let rescale_factor = exp2(running_max{{ query_index }} - new_max);
    running_max{{ query_index }} = new_max;
    %% for key_slot in keys
    let weight{{ key_slot }} = exp2(score{{ key_slot }} - new_max);
    %% endfor
    denominator{{ query_index }} = denominator{{ query_index }} * rescale_factor{% for key_slot in keys %} + weight{{ key_slot }}{% endfor %};
    %% for vector_offset in vector_offsets
    sum{{ query_index }}_{{ vector_offset }} = sum{{ query_index }}_{{ vector_offset }} * rescale_factor{% for key_slot in keys %} + values{{ key_slot }}_{{ vector_offset }} * weight{{ key_slot }}{% endfor %};
    %% endfor
  }
  %% endfor
  key_start += {{ config.reduction_group_count * config.keys }}u;
  if (key_start >= key_end) { break; }
  {{ load_keys(config, problem, loads, metadata, page_size, "") }}
}
%% set merge_width = [config.lanes, config.subgroup] | max
%% set lane_masks = (1, 2, 4, 8, 16, 32, 64) | select("ge", config.lanes) | select("lt", merge_width) | list
%% for query_index in queries if lane_masks
{
  var new_max = running_max{{ query_index }};
  %% for lane_mask in lane_masks
  new_max = max(new_max, subgroupShuffleXor(new_max, {{ lane_mask }}u));
  %% endfor
  let rescale_factor = exp2(running_max{{ query_index }} - new_max);
  running_max{{ query_index }} = new_max;
  denominator{{ query_index }} *= rescale_factor;
  {% for vector_offset in vector_offsets %}sum{{ query_index }}_{{ vector_offset }} *= rescale_factor; {% endfor %}
  %% for lane_mask in lane_masks
  denominator{{ query_index }} += subgroupShuffleXor(denominator{{ query_index }}, {{ lane_mask }}u);
  %% for vector_offset in vector_offsets
  sum{{ query_index }}_{{ vector_offset }} += mat2x4(subgroupShuffleXor(sum{{ query_index }}_{{ vector_offset }}[0], {{ lane_mask }}u), subgroupShuffleXor(sum{{ query_index }}_{{ vector_offset }}[1], {{ lane_mask }}u));
  %% endfor
  %% endfor
}
%% endfor
if (tid % {{ merge_width }}u < {{ config.lanes }}u) {
  let partial_index = tid / {{ merge_width }}u;
  %% for query_index in queries
  if (lane_index == 0u) { partial_stats[partial_index][{{ query_index }}] = vec2(running_max{{ query_index }}, denominator{{ query_index }}); }
  %% for vector_offset in vector_offsets
  %% for half in range(2)
  partial_sums[partial_index][lane_index * 2u + {{ (query_index * problem.value_vectors + vector_offset) * 2 + half }}u] = sum{{ query_index }}_{{ vector_offset }}[{{ half }}];
  %% endfor
  %% endfor
  %% endfor
}
workgroupBarrier();
%% set result_count, partials = config.query_count * problem.value_size, range(config.partial_count)
for (var result_index = tid; result_index < {{ result_count }}u; result_index += {{ config.threads }}u) {
  let query = result_index / {{ problem.value_size }}u;
  var new_max = -1e30;
  %% for partial in partials
  let stats{{ partial }} = partial_stats[{{ partial }}][query];
  new_max = max(new_max, stats{{ partial }}.x);
  %% endfor
  var denominator = 1e-30;
  var sum = 0.0;
  %% for partial in partials
  let weight{{ partial }} = exp2(stats{{ partial }}.x - new_max);
  denominator += stats{{ partial }}.y * weight{{ partial }};
  sum += partial_sums[{{ partial }}][result_index / 4u][result_index % 4u] * weight{{ partial }};
  %% endfor
  %% if config.splits > 1
  let token = row0 + query / {{ config.heads }}u;
  let split_index = (token * {{ problem.head_count }}u + head0 + query % {{ config.heads }}u) * {{ config.splits }}u + split;
  if (token < {{ problem.token_count }}u) {
    split_sums[split_index * {{ problem.value_size }}u + result_index % {{ problem.value_size }}u] = sum / denominator;
    if (result_index % {{ problem.value_size }}u == 0u) { split_log_sums[split_index] = new_max + log2(denominator); }
  }
  %% else
  attention_output[result_index] = sum / denominator;
  %% endif
}
%% endmacro

{# The macros that the attention variants share. #}

%% macro modify_score(statements, value)
fn modify_score(score: f32, head: u32, query: u32, key: u32) -> f32 {
  {{ statements }}
  return {{ value }} * 1.442695041;
}
%% endmacro

%% macro sink_score(statements, value)
fn sink_score(head: u32) -> f32 {
  {{ statements }}
  return max({{ value }} * 1.442695041, -1e30);
}
%% endmacro

{# The keys of the sequence of `token`. #}
%% macro locate_sequence(problem, metadata, token, page_size)
%% if problem.has_kv_cache
let page_table_offset = u32({{ metadata.sequence_indices }}({{ token }})) * {{ problem.max_kv_length // page_size }}u;
%% elif "lengths" in metadata
let first_key = {{ token }} / {{ problem.tokens_per_sequence }}u * {{ problem.max_kv_length }}u;
let last_key = u32(clamp({{ metadata.lengths }}({{ token }} / {{ problem.tokens_per_sequence }}u), 1i, {{ problem.max_kv_length }}i)) - 1u;
%% else
const first_key = 0u;
const last_key = {{ problem.max_kv_length - 1 }}u;
%% endif
%% endmacro

{# The position of `token`, and the inclusive range of its keys, in variables that end in `suffix`. #}
%% macro bound_keys(problem, metadata, token, suffix)
let position{{ suffix }} = {% if problem.has_kv_cache %}u32({{ metadata.positions }}({{ token }})){% else %}{{ token }} % {{ problem.tokens_per_sequence }}u{% endif %};
let max_key{{ suffix }} = {% if problem.has_last_keys %}u32({{ metadata.last_keys }}({{ token }})){% elif problem.has_kv_cache %}position{{ suffix }}{% elif problem.causal %}min(position{{ suffix }}, last_key){% else %}last_key{% endif %};
%% set window_end = ("position" if problem.has_last_keys else "max_key") ~ suffix
let min_key{{ suffix }} = {% if problem.window %}{{ window_end }} - min({{ window_end }}, {{ [problem.window, problem.max_kv_length] | min - 1 }}u){% else %}0u{% endif %};
%% endmacro

{# Narrows the keys from `key_start` to `final_key` to this workgroup's split, which ends before `key_end`. #}
%% macro split_keys(split_count)
%% if split_count > 1
let keys_per_split = (final_key - key_start) / {{ split_count }}u + 1u;
key_start += split * keys_per_split;
let key_end = min(final_key + 1u, key_start + keys_per_split);
%% else
let key_end = final_key + 1u;
%% endif
%% endmacro

%% macro tile_origin(tile, splits)
let split = group % {{ splits }}u;
let col0 = group / {{ splits }}u % {{ tile.column_tile_count }}u * {{ tile.columns }}u;
// The last tokens have the most keys, so they start first.
let row0 = (row_tile_count - 1u - group / {{ splits * tile.column_tile_count }}u) * {{ tile.rows }}u;
%% endmacro

{# Each split has stored its attention result and the log2 of its softmax denominator. #}
%% macro merge_splits(split_count, problem, tile, prefetch)
%% set partials = range(split_count)
{{ tile_origin(tile, 1) }}
{{ prefetch }}
for (var offset = 0u; offset < {{ tile.columns }}u; offset += {{ tile.threads }}u) {
  let result_index = offset + tid;
  let first_split = (row0 * {{ problem.head_count }}u + (col0 + result_index) / {{ problem.value_size }}u) * {{ split_count }}u;
  {% for partial in partials %}var log_sum{{ partial }} = 0.0; var sum{{ partial }} = 0.0; {% endfor %}
  if (result_index < {{ tile.columns }}u) {
    %% for partial in partials
    log_sum{{ partial }} = split_log_sums[first_split / 4u + {{ partial // 4 }}u].{{ "xyzw"[partial % 4] }};
    sum{{ partial }} = split_sums[(first_split + {{ partial }}u) * {{ problem.value_size }}u + result_index % {{ problem.value_size }}u];
    %% endfor
  }
  // No data is shared here: the barrier prevents the compiler from serializing the loads above.
  workgroupBarrier();
  var max_log_sum = log_sum0;
  {% for partial in partials[1:] %}max_log_sum = max(max_log_sum, log_sum{{ partial }}); {% endfor %}
  {% for partial in partials %}let weight{{ partial }} = exp2(log_sum{{ partial }} - max_log_sum); {% endfor %}
  let sum = {% for partial in partials %}{{ " + " if partial }}sum{{ partial }} * weight{{ partial }}{% endfor %};
  if (result_index < {{ tile.columns }}u) { attention_output[result_index] = sum / ({% for partial in partials %}{{ " + " if partial }}weight{{ partial }}{% endfor %}); }
}
%% endmacro

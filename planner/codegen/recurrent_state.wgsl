{# Recurrent state. specs/ir/batch_metadata.py describes a token's state indices. #}

{# Loads an element's most recent values as tap0, tap1, ... `step_values` has those from this step's rows, oldest first.
   #}
%% macro load_taps(step_values, state_indices, state_buffer, items_per_token, item_offset)
%% set state_length = step_values | length - 1
let preceding_count = u32({{ state_indices[0] }});
let read_offset = (u32(max({{ state_indices[1] }}, 0i)) * {{ items_per_token }}u + {{ item_offset }}) * {{ state_length }}u + preceding_count;
%% for value in step_values[:-1]
%% set state_value = "select(0.0, " ~ state_buffer ~ "[read_offset + " ~ loop.index0 ~ "u], " ~ state_indices[1] ~ " >= 0i)"
%% if value
var tap{{ loop.index0 }} = {{ value }};
if (preceding_count < {{ loop.revindex }}u) { tap{{ loop.index0 }} = {{ state_value }}; }
%% else
let tap{{ loop.index0 }} = {{ state_value }};
%% endif
%% endfor
let tap{{ state_length }} = {{ step_values[-1] }};
%% endmacro

%% macro store_state(tap_count, state_indices, state_buffer, items_per_token, item_offset)
if ({{ state_indices[2] }} >= 0i) {
  let write_offset = (u32({{ state_indices[2] }}) * {{ items_per_token }}u + {{ item_offset }}) * {{ tap_count - 1 }}u;
  %% for tap_index in range(1, tap_count)
  {{ state_buffer }}[write_offset + {{ tap_index - 1 }}u] = tap{{ tap_index }};
  %% endfor
}
%% endmacro

%% macro store_taps(array, first_index, tap_count)
%% for tap_index in range(tap_count)
{{ array }}[{{ first_index.add(tap_index) }}] = tap{{ tap_index }};
%% endfor
%% endmacro

{# See linear_recurrence.py. specs/ir/batch_metadata.py describes a token's state indices. #}
%% from "codegen/stage_emitter.wgsl" import all_reduce

{# Loads or stores this thread's part of a state slot, whose shape is [heads, vectors per key, columns]. #}
%% macro transfer_state(config, problem, state_buffer, slot, is_store)
if ({{ slot }} >= 0i) {
  let state_index = u32({{ slot }}) * {{ problem.head_count * problem.vectors_per_key * problem.value_size }}u + state_offset;
  %% for vector_offset in range(0, problem.vectors_per_key, config.lanes)
  %% for column_offset in range(0, config.columns, config.reduction_group_count)
  %% set state, buffer_element = "state" ~ vector_offset ~ "x" ~ column_offset, state_buffer ~ "[state_index + " ~ (vector_offset * problem.value_size + column_offset) ~ "u]"
  {{ buffer_element if is_store else state }} = {{ state if is_store else buffer_element }};
  %% endfor
  %% endfor
}
%% endmacro

%% macro clear_state(config, problem, keyword)
%% for vector_offset in range(0, problem.vectors_per_key, config.lanes)
{% for column_offset in range(0, config.columns, config.reduction_group_count) %}{{ keyword }} state{{ vector_offset }}x{{ column_offset }} = vec4(0.0f); {% endfor %}
%% endfor
%% endmacro

{# All reduction groups read every token of a tile, so the operands go through shared memory. #}
%% macro load_operands(config, problem, readers)
%% set max_length = [problem.vectors_per_key, config.columns] | max
for (var slot = tid; slot < {{ config.tokens * max_length }}u; slot += {{ config.threads }}u) {
  let tile_row = slot / {{ max_length }}u;
  let position = slot % {{ max_length }}u;
  let token = min(row0 + tile_row, {{ problem.token_count - 1 }}u);
  // Threads past the end of an operand repeat its last element, so that no branch separates the loads.
  let vector_index = min(position, {{ problem.vectors_per_key - 1 }}u);
  let column = min(position, {{ config.columns - 1 }}u);
  %% for name, (reader, operand_heads) in readers.vectors.items()
  let loaded_{{ name }} = {{ reader }}((token * {{ operand_heads }}u + head / {{ problem.head_count // operand_heads }}u) * {{ problem.vectors_per_key }}u + vector_index);
  %% endfor
  let loaded_value = {{ readers.value }}(token * {{ problem.head_count * problem.value_size }}u + col0 + column);
  %% for name, reader in readers.gates.items()
  let loaded_{{ name }} = {{ reader }}(token * {{ problem.head_count }}u + head);
  %% endfor
  %% if not problem.is_decode
  let loaded_state_indices = vec4({% for field in range(3) %}{{ readers.state_indices }}(token * 3u + {{ field }}u), {% endfor %}0i);
  %% endif
  if (position == vector_index) { {% for name in readers.vectors %}{{ name }}[tile_row * {{ problem.vectors_per_key }}u + vector_index] = loaded_{{ name }}; {% endfor %}}
  if (position == column) { values[tile_row * {{ config.columns }}u + column] = loaded_value; }
  if (position == 0u) { {% for name in readers.gates | list + ([] if problem.is_decode else ["state_indices"]) %}{{ name }}[tile_row] = loaded_{{ name }}; {% endfor %}}
}
%% endmacro

%% macro update_state(config, problem)
%% set vector_offsets, column_offsets = range(0, problem.vectors_per_key, config.lanes), range(0, config.columns, config.reduction_group_count)
let first_vector = tile_row * {{ problem.vectors_per_key }}u + lane_index;
let first_column = tile_row * {{ config.columns }}u + reduction_group;
%% if not problem.has_channel_decay
let decay = decays[tile_row];
%% endif
%% for vector_offset in vector_offsets
let key{{ vector_offset }} = keys[first_vector + {{ vector_offset }}u];
{% for column_offset in column_offsets %}state{{ vector_offset }}x{{ column_offset }} *= {{ "decays[first_vector + " ~ vector_offset ~ "u]" if problem.has_channel_decay else "decay" }}; {% endfor %}
%% endfor
%% for column_offset in column_offsets
%% if problem.has_delta_rule
var predicted{{ column_offset }} = 0.0;
%% for vector_offset in vector_offsets
predicted{{ column_offset }} = add_dot4(predicted{{ column_offset }}, key{{ vector_offset }}, state{{ vector_offset }}x{{ column_offset }});
%% endfor
{{ all_reduce("predicted" ~ column_offset, config.lanes) }}
let delta{{ column_offset }} = rates[tile_row] * (values[first_column + {{ column_offset }}u] - predicted{{ column_offset }});
%% else
let delta{{ column_offset }} = values[first_column + {{ column_offset }}u];
%% endif
var result{{ column_offset }} = 0.0;
%% endfor
%% for vector_offset in vector_offsets
let query{{ vector_offset }} = queries[first_vector + {{ vector_offset }}u];
%% for column_offset in column_offsets
state{{ vector_offset }}x{{ column_offset }} += key{{ vector_offset }} * delta{{ column_offset }};
result{{ column_offset }} = add_dot4(result{{ column_offset }}, query{{ vector_offset }}, state{{ vector_offset }}x{{ column_offset }});
%% endfor
%% endfor
%% for column_offset in column_offsets
{{ all_reduce("result" ~ column_offset, config.lanes) }}
%% endfor
if (lane_index == 0u && is_active) { {% for column_offset in column_offsets %}outputs[first_column + {{ column_offset }}u] = result{{ column_offset }}; {% endfor %}}
%% endmacro

%% macro recurrence(config, problem, tile, readers, state_buffer, prefetch, prologue, epilogue)
%% set load_tile
{{ prefetch }}
%% if prologue
{{ prologue }}
workgroupBarrier();
%% endif
{{ load_operands(config, problem, readers) }}
workgroupBarrier();
%% endset
let col0 = group % {{ tile.column_tile_count }}u * {{ config.columns }}u;
let head = col0 / {{ problem.value_size }}u;
let lane_index = tid % {{ config.lanes }}u;
// Excess threads duplicate the last reduction group and store nothing.
let reduction_group = min(tid / {{ config.lanes }}u, {{ config.reduction_group_count - 1 }}u);
let is_active = tid < {{ config.reduction_group_count * config.lanes }}u;
let state_offset = (head * {{ problem.vectors_per_key }}u + lane_index) * {{ problem.value_size }}u + col0 % {{ problem.value_size }}u + reduction_group;
{{ clear_state(config, problem, "var") }}
%% if problem.is_decode
let row0 = group / {{ tile.column_tile_count }}u;
let read_slot = {{ readers.state_indices }}(row0 * 3u + 1u);
let write_slot = select(-1i, {{ readers.state_indices }}(row0 * 3u + 2u), is_active);
{{ transfer_state(config, problem, state_buffer, "read_slot", false) }}
{{ load_tile }}
{
  let tile_row = 0u;
  {{ update_state(config, problem) }}
}
{{ transfer_state(config, problem, state_buffer, "write_slot", true) }}
{{ epilogue }}
%% else
for (var row0 = loop_start; row0 < {{ problem.token_count }}u; row0 += {{ config.tokens }}u) {
  {{ load_tile }}
  for (var tile_row = 0u; tile_row < min({{ config.tokens }}u, {{ problem.token_count }}u - row0); tile_row++) {
    let token_state = state_indices[tile_row];
    if (token_state.x == 0i) {
      {{ clear_state(config, problem, "") }}
      {{ transfer_state(config, problem, state_buffer, "token_state.y", false) }}
    }
    {{ update_state(config, problem) }}
    let write_slot = select(-1i, token_state.z, is_active);
    {{ transfer_state(config, problem, state_buffer, "write_slot", true) }}
  }
  {{ epilogue }}
  workgroupBarrier();
}
%% endif
%% endmacro

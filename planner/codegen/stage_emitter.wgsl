{# The loops of kernel stages. See stage_emitter.py. #}

{# A loop of `name` from `start` to `end`, unrolled to one copy for each of `bodies`. #}
%% macro strided_loop(name, start, end, stride, bodies)
%% set unroll_factor = bodies | length
%% set counter = name if unroll_factor == 1 else "first_" ~ name
%% if stride * unroll_factor == end
{
  let {{ counter }} = {{ start }};
%% else
for (var {{ counter }} = {{ start }}; {{ counter }} < {{ end }}u; {{ counter }} += {{ stride * unroll_factor }}u) {
%% endif
%% if unroll_factor == 1
  {{ bodies[0] }}
%% else
%% for body in bodies
  {
    let {{ name }} = {{ counter }} + {{ loop.index0 * stride }}u;
    {{ body }}
  }
%% endfor
%% endif
}
%% endmacro

{# Distributes the (item, lane) slots of `stage_loop` over the threads. #}
%% macro item_loop(stage_loop, bodies)
%% set tile = stage_loop.tile
%% set slot_count = stage_loop.region.item_count * tile.rows * stage_loop.lanes
%% if slot_count > tile.threads
%% set slot_bodies = []
%% for body in bodies
%% set _ = slot_bodies.append(slot_body(stage_loop, body))
%% endfor
%% set remainder = slot_count % tile.threads if bodies | length > 1 else 0
{{ strided_loop("slot", "tid", slot_count - remainder, tile.threads, slot_bodies) }}
%% if remainder
if (tid < {{ remainder }}u) {
  let slot = tid + {{ slot_count - remainder }}u;
  {{ slot_bodies[0] }}
}
%% endif
%% else
%% set slot = "tid - " ~ stage_loop.first_thread ~ "u" if stage_loop.first_thread else "tid"
if ({{ slot }} < {{ slot_count }}u) {
  let slot = {{ slot }};
  {{ slot_body(stage_loop, bodies[0]) }}
}
%% endif
%% endmacro

%% macro slot_body(stage_loop, body)
%% set tile, region = stage_loop.tile, stage_loop.region
  let item = slot{% if stage_loop.lanes > 1 %} / {{ stage_loop.lanes }}u{% endif %};
  let lane = slot % {{ stage_loop.lanes }}u;
%% set row = "row0" ~ (" + item / " ~ region.item_count ~ "u") * (tile.rows > 1)
%% set col = ("col0 / " ~ region.covered_columns ~ "u * " ~ region.item_count ~ "u + ") * (region.item_count < region.total_items) ~ "item % " ~ region.item_count ~ "u"
%% if stage_loop.has_partial_tile
  let in_bounds = {{ row }} < {{ tile.total_rows }}u && {{ col }} < {{ region.total_items }}u;
%% endif
%% if stage_loop.unroll_factor > 1
  {# A branch per item would serialize the loads, so an out-of-bounds item repeats the last one and is not stored. #}
  %% set row, col = clamp_index(row, tile.total_rows, tile.rows), clamp_index(col, region.total_items, region.item_count)
%% endif
  let row = {{ row }};
  let col = {{ col }};
%% if stage_loop.has_partial_tile and stage_loop.unroll_factor == 1
  if (in_bounds) {
    {{ body }}
  }
%% else
  {{ body }}
%% endif
%% endmacro

%% macro prefetch_loop(stage_loop, loads_by_unroll_index)
%% set bodies = []
%% for loads in loads_by_unroll_index
{% for load in loads %}var {{ load.name }} = {{ load.wgsl_type }}(); {% endfor %}
%% set body
%% for load in loads
{{ load.name }} = {{ load.expression }};
%% endfor
%% endset
%% set _ = bodies.append(body)
%% endfor
{{ item_loop(stage_loop, bodies) }}
%% endmacro

{# A butterfly reduction of the variable `name`, whose result reaches all of `lane_count` adjacent lanes. #}
%% macro all_reduce(name, lane_count, combine=none)
%% for lane_mask in (1, 2, 4, 8, 16, 32, 64) if lane_mask < lane_count
%% set shuffled = "subgroupShuffleXor(" ~ name ~ ", " ~ lane_mask ~ "u)"
{{ name }} = {{ combine(name, shuffled) if combine else name ~ " + " ~ shuffled }};
%% endfor
%% endmacro

%% macro reduce(lane_loop, merge_loop, reduction_group, identity, accumulation, combine, partials, stores)
%% set lane_body
  var total = {{ identity }};
  {{ accumulation }}
  {{ all_reduce("total", reduction_group.shuffle_width, combine) }}
  %% if partials
  if (lane % {{ reduction_group.shuffle_width }}u == 0u) { {{ partials }}[slot / {{ reduction_group.shuffle_width }}u] = total; }
  %% elif reduction_group.lanes > 1
  if (lane == 0u) {
    {{ stores }}
  }
  %% else
  {{ stores }}
  %% endif
%% endset
{{ item_loop(lane_loop, [lane_body]) }}
%% if partials
%% set partial_count = reduction_group.lanes // reduction_group.shuffle_width
%% set merge_body
  var total = {{ partials }}[item * {{ partial_count }}u];
  %% for partial_index in range(1, partial_count)
  total = {{ combine("total", partials ~ "[item * " ~ partial_count ~ "u + " ~ partial_index ~ "u]") }};
  %% endfor
  {{ stores }}
%% endset
workgroupBarrier();
{{ item_loop(merge_loop, [merge_body]) }}
%% endif
%% endmacro

{# The loop of one element. `state` lists each variable's name, initial value, next value and type. #}
%% macro elementwise_loop(state, statements, trip_count, unroll_factor)
%% set state_update
%% for name, _, next_value, _ in state
{{ name }} = {{ next_value }};
%% endfor
%% endset
%% for name, initial_value, _, _ in state
var {{ name }} = {{ initial_value }};
%% endfor
%% for _ in range(trip_count % unroll_factor)
{
  {{ statements }}
  {{ state_update }}
}
%% endfor
%% if trip_count >= unroll_factor
for (var iteration = loop_start; iteration < {{ trip_count // unroll_factor }}u; iteration++) {
  %% for _ in range(unroll_factor - 1)
  {
    {{ statements }}
    {{ state_update }}
  }
  %% endfor
  {{ statements }}
  // Stop at a fixed point: later iterations would not change the state either.
  if ({% for name, _, next_value, dtype in state %}{{ " && " if not loop.first }}{% if dtype == "f32" %}bitcast<u32>({{ name }}) == bitcast<u32>({{ next_value }}){% else %}{{ name }} == {{ next_value }}{% endif %}{% endfor %}) { break; }
  {{ state_update }}
}
%% endif
%% endmacro

{# Clamps `index` to below `total` if the last tile is partial. #}
%% macro clamp_index(index, total, tile_size)
{{- "min(" ~ index ~ ", " ~ (total - 1) ~ "u)" if total % tile_size else index -}}
%% endmacro

{# Each accumulator group of a matmul has a separate range of column tiles. `loop` is the caller's Jinja loop. #}
%% macro begin_accumulator_group(accumulator_group, loop)
%% if loop.length > 1
{{ "} else " if not loop.first }}{% if not loop.last %}if (column_tile < {{ loop.nextitem.first_tile }}u) {% endif %}{
%% endif
let col0 = (column_tile - {{ accumulator_group.first_tile }}u) * {{ accumulator_group.main_loop.tile.columns }}u;
%% endmacro

%% macro end_accumulator_group(loop)
{{ "}" if loop.last and loop.length > 1 }}
%% endmacro

{# A scan over vec4s of consecutive elements. See scan.py. #}

%% macro combine(dtype, expression)
fn combine(a: {{ dtype }}, b: {{ dtype }}) -> {{ dtype }} { return {{ expression }}; }
fn combine4(a: vec4<{{ dtype }}>, b: vec4<{{ dtype }}>) -> vec4<{{ dtype }}> {
  return vec4(combine(a.x, b.x), combine(a.y, b.y), combine(a.z, b.z), combine(a.w, b.w));
}
%% endmacro

{# Without `stores`, writes each tile's total to `next_level_buffer`. With them, reads the scanned totals from it. #}
%% macro scan(level, identity, loads, values, next_level_buffer, stores)
%% set vec4s_per_row = (level.row_length + 3) // 4
%% set lane_masks = (1, 2, 4, 8, 16, 32, 64) | select("lt", level.shuffle_width) | list
let identity = {{ identity }};
let lane = tid % {{ level.lanes }}u;
let tile_index = min(group * {{ level.threads // level.lanes }}u + tid / {{ level.lanes }}u, {{ level.row_count * level.tiles_per_row - 1 }}u);
let row = tile_index / {{ level.tiles_per_row }}u;
let tile = tile_index % {{ level.tiles_per_row }}u;
// Each group of {{ level.shuffle_width }} lanes scans a contiguous range of the tile, one vec4 per lane at a time.
let first_vec4 = tile * {{ level.lanes * level.vec4s_per_thread }}u + lane / {{ level.shuffle_width }}u * {{ level.shuffle_width * level.vec4s_per_thread }}u + lane % {{ level.shuffle_width }}u;
%% for value in values
let vec4_index{{ loop.index0 }} = first_vec4 + {{ loop.index0 * level.shuffle_width }}u;
let ix{{ loop.index0 }} = min(vec4_index{{ loop.index0 }}, {{ vec4s_per_row - 1 }}u);
%% endfor
{{ loads }}
%% if stores and next_level_buffer
let tile_prefix = select(identity, {{ next_level_buffer }}[max(tile_index, 1u) - 1u], tile > 0u);
%% else
let tile_prefix = identity;
%% endif
%% for value in values
var x{{ loop.index0 }} = select(vec4(identity), {{ value }}, vec4(vec4_index{{ loop.index0 }} * 4u) + vec4(0u, 1u, 2u, 3u) < vec4({{ level.row_length }}u));
%% endfor
var total = identity;
%% if stores
%% for _ in values
%% set x = "x" ~ loop.index0
{
  {{ x }}.y = combine({{ x }}.x, {{ x }}.y);
  {{ x }}.z = combine({{ x }}.y, {{ x }}.z);
  {{ x }}.w = combine({{ x }}.z, {{ x }}.w);
  var lane_prefix = total;
  var lane_total = {{ x }}.w;
  %% for lane_mask in lane_masks
  let shuffled{{ lane_mask }} = subgroupShuffleXor(lane_total, {{ lane_mask }}u);
  lane_prefix = select(lane_prefix, combine(lane_prefix, shuffled{{ lane_mask }}), (lane & {{ lane_mask }}u) != 0u);
  lane_total = combine(lane_total, shuffled{{ lane_mask }});
  %% endfor
  {{ x }} = combine4(vec4(lane_prefix), {{ x }});
  total = combine(total, lane_total);
}
%% endfor
%% else
%% for i in range(1, level.vec4s_per_thread)
x0 = combine4(x0, x{{ i }});
%% endfor
total = combine(combine(x0.x, x0.y), combine(x0.z, x0.w));
%% for lane_mask in lane_masks
total = combine(total, subgroupShuffleXor(total, {{ lane_mask }}u));
%% endfor
%% endif
var group_prefix = identity;
%% for stride, count in level.shared_memory_rounds
if (tid % {{ stride }}u == 0u) { lane_totals_{{ stride }}[tid / {{ stride }}u] = total; }
workgroupBarrier();
total = identity;
%% for i in range(count)
group_prefix = select(group_prefix, combine(group_prefix, total), tid / {{ stride }}u % {{ count }}u == {{ i }}u);
total = combine(total, lane_totals_{{ stride }}[tid / {{ stride * count }}u * {{ count }}u + {{ i }}u]);
%% endfor
%% endfor
%% for statements in stores
if (vec4_index{{ loop.index0 }} < {{ vec4s_per_row }}u) {
  x{{ loop.index0 }} = combine4(vec4(tile_prefix), combine4(vec4(group_prefix), x{{ loop.index0 }}));
  {{ statements }}
}
%% else
if (lane == 0u) { {{ next_level_buffer }}[tile_index] = total; }
%% endfor
%% endmacro

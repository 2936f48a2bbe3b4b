{# See segments.py. Segment s starts at path position offsets[s] + s. `partials` has two values per tile: its part of the
   first segment that ends in it, and its part of the segment that continues past it (the carry).
   Indices are clamped, so invalid offsets, which a run-time check reports, cannot make a loop unbounded. #}

%% macro get_offset(layout, offset_reader)
fn get_offset(segment: u32) -> u32 { return min(u32({{ offset_reader }}(min(segment, {{ layout.segment_count }}u))), {{ layout.element_count }}u); }
%% endmacro

%% macro get_first_segment(hoisted_reader)
fn get_first_segment(tile: u32) -> u32 { return {{ "u32(%s(tile))" % hoisted_reader if hoisted_reader else "first_segments[tile]" }}; }
%% endmacro

%% macro find_first_segments(layout, threads, fan_out)
let tile = min(group * {{ threads }}u + tid, {{ layout.tiles_per_row }}u);
// Count the segments that end before the tile, one digit at a time. The loads of a step are independent.
var count = 0u;
for (var stride = {{ fan_out ** (layout.search_step_count - 1) }}u; stride > 0u; stride /= {{ fan_out }}u) {
  %% for digit in range(1, fan_out)
  let end{{ digit }} = get_offset(count + {{ digit }}u * stride) + count + {{ digit }}u * stride;
  %% endfor
  count += stride * ({% for digit in range(1, fan_out) %}{{ " + " if not loop.first }}u32(end{{ digit }} <= tile * {{ layout.tile_size }}u){% endfor %});
}
first_segments[tile] = min(count, {{ layout.segment_count }}u);
%% endmacro

%% macro functions(tree, dtype, identity, combination, stores)

fn combine(a: {{ dtype }}, b: {{ dtype }}) -> {{ dtype }} { return {{ combination }}; }
// Each step takes the highest node that starts at `position` and lies within the range.
{# One loop serves all levels. With loops for each level, a sparse product took 5% longer on an H200. #}
fn reduce_leaves(start: u32, end: u32) -> {{ dtype }} {
  var total = {{ identity }};
  var position = start;
  while (position < end) {
    var node_and_size = vec2(position, 1u);
    %% for level in tree.levels[1:]
    %% set size = tree.fan_out ** loop.index
    node_and_size = select(node_and_size, vec2({{ level.start }}u + position / {{ size }}u, {{ size }}u), position % {{ size }}u == 0u && position + {{ size }}u <= end);
    %% endfor
    total = combine(total, tree[node_and_size.x]);
    position += node_and_size.y;
  }
  return total;
}
fn store_total(index: u32, total: {{ dtype }}) {
  {{ stores }}
}
%% endmacro

%% macro build_tree(tree, threads)
workgroupBarrier();
%% for level in tree.levels[1:]
%% set first_child = tree.levels[loop.index0].start
%% for offset in range(0, level | length, threads)
if (tid + {{ offset }}u < {{ level | length }}u) {
  let child = {{ first_child + offset * tree.fan_out }}u + tid * {{ tree.fan_out }}u;
  var total = tree[child];
  %% for i in range(1, tree.fan_out)
  total = combine(total, tree[child + {{ i }}u]);
  %% endfor
  tree[{{ level.start + offset }}u + tid] = total;
}
%% endfor
workgroupBarrier();
%% endfor
%% endmacro

%% macro tile_functions(dtype, identity, statements, value)
fn load_vec4(vec4_index: u32) -> vec4<{{ dtype }}> {
  {{ statements }}
  return {{ value }};
}
fn get_bounds(segment: u32) -> vec2<u32> { return vec2(get_offset(segment), get_offset(segment + 1u)); }
fn reduce_vec4(values: vec4<{{ dtype }}>) -> {{ dtype }} { return combine(combine(values.x, values.y), combine(values.z, values.w)); }
// The unsigned difference wraps around, so one comparison tests both bounds.
fn reduce_vec4_range(vec4_index: u32, start: u32, count: u32) -> {{ dtype }} {
  return reduce_vec4(select(vec4({{ identity }}), elements[vec4_index], vec4(0u, 1u, 2u, 3u) + (4u * vec4_index - start) < vec4(count)));
}
fn reduce_elements(start: u32, end: u32) -> {{ dtype }} {
  let first = start / 4u;
  let last = max(end / 4u, first + 1u);
  var total = combine(reduce_vec4_range(first, start, end - start), reduce_vec4_range(last, start, end - start));
  if (first + 1u < last) { total = combine(total, reduce_leaves(first + 1u, last)); }
  return total;
}
%% endmacro

%% macro reduce_tile(layout, tree, checked_reader)
let row = group / {{ layout.tiles_per_row }}u;
let tile = group % {{ layout.tiles_per_row }}u;
let first_segment = get_first_segment(tile);
let end_count = min(get_first_segment(tile + 1u) - first_segment, {{ layout.tile_size }}u);
let row_start = row * {{ layout.element_count }}u;
let first_element = min(tile * {{ layout.tile_size }}u - first_segment, {{ layout.element_count }}u);
let end_element = min(first_element + {{ layout.tile_size }}u - end_count, {{ layout.element_count }}u);
let first_vec4 = (row_start + first_element) / 4u;
let last_vec4 = (max(row_start + end_element, 1u) - 1u) / 4u;
var offsets = get_bounds(first_segment + min(tid, end_count));
// Threads past the tile's last vec4 repeat it, so that no branch separates the loads.
%% for offset in range(0, tree.leaf_count, layout.threads)
let values{{ loop.index0 }} = load_vec4(min(first_vec4 + tid + {{ offset }}u, last_vec4));
%% endfor
%% for offset in range(0, tree.leaf_count, layout.threads)
elements[tid + {{ offset }}u] = values{{ loop.index0 }};
tree[tid + {{ offset }}u] = reduce_vec4(values{{ loop.index0 }});
%% endfor
{{ build_tree(tree, layout.threads) }}
for (var index = tid; index <= end_count; index += {{ layout.threads }}u) {
  if (index != tid) { offsets = get_bounds(first_segment + index); }
  let bounds = clamp(offsets, vec2(first_element), vec2(end_element)) + (row_start - 4u * first_vec4);
  let total = reduce_elements(bounds.x, bounds.y);
  if (index == end_count) {
    partials[2u * group + 1u] = total;
  } else if (index == 0u) {
    partials[2u * group] = total;
  } else {
    store_total(row * {{ layout.segment_count }}u + first_segment + index, total);
  }
}
%% if checked_reader
// Invalid offsets could make the tiles skip segments, so each checks a fixed range. The last threads are the least busy.
%% for start in range(0, layout.offsets_per_tile, layout.threads)
if ({{ start + layout.threads - 1 }}u - tid < {{ layout.offsets_per_tile }}u) {
  _ = {{ checked_reader }}(min(tile * {{ layout.offsets_per_tile }}u + {{ start + layout.threads - 1 }}u - tid, {{ layout.segment_count }}u));
}
%% endfor
%% endif
%% endmacro

{# Each thread completes the first segment that ends in its tile. #}
%% macro reduce_carries(layout, tree, identity)
let row = group / {{ layout.carry_workgroups_per_row }}u;
let first_tile = group % {{ layout.carry_workgroups_per_row }}u * {{ layout.threads }}u;
let row_partials = row * {{ 2 * layout.tiles_per_row }}u;
let tile = min(first_tile + tid, {{ layout.tiles_per_row - 1 }}u);
let segment = get_first_segment(tile);
let start_tile = min((get_offset(segment) + segment) / {{ layout.tile_size }}u, tile);
// Only one segment can start before `first_tile`. The first half of the leaves holds its earlier carries.
let open_segment = get_first_segment(first_tile);
var earlier_total = {{ identity }};
for (var index = (get_offset(open_segment) + open_segment) / {{ layout.tile_size }}u + tid; index < first_tile; index += {{ layout.threads }}u) {
  earlier_total = combine(earlier_total, partials[row_partials + 2u * index + 1u]);
}
tree[tid] = earlier_total;
tree[{{ layout.threads }}u + tid] = partials[row_partials + 2u * tile + 1u];
{{ build_tree(tree, layout.threads) }}
if (tile == first_tile + tid && get_first_segment(tile + 1u) > segment) {
  let start = select({{ layout.threads }}u + start_tile - first_tile, 0u, start_tile < first_tile);
  store_total(row * {{ layout.segment_count }}u + segment, combine(reduce_leaves(start, {{ layout.threads }}u + tid), partials[row_partials + 2u * tile]));
}
%% endmacro

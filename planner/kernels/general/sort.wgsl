{# See sort.py. An item is a value's bits or, for argsort, its sort key and its index. #}

{# Returns how many of the first `prefix_length` merged items come from the run at `a_start`. Ties go to that run. #}
%% macro merge_path_search(name, array)
fn {{ name }}(a_start: u32, a_count: u32, b_start: u32, b_count: u32, prefix_length: u32) -> u32 {
  var low = prefix_length - min(prefix_length, b_count);
  var high = min(prefix_length, a_count);
  while (low < high) {
    let middle = (low + high) / 2u;
    let takes_a = get_sort_key({{ array }}[a_start + middle]) <= get_sort_key({{ array }}[b_start + prefix_length - 1u - middle]);
    low = select(low, middle + 1u, takes_a);
    high = select(middle, high, takes_a);
  }
  return low;
}
%% endmacro

%% macro functions(layout, item_type, dtype, source, run_length, stores)
%% set is_argsort = item_type != "u32"
%% set last_index = layout.items_per_thread * layout.threads - 1
fn get_sort_key(item: {{ item_type }}) -> u32 { return {{ "item.x" if is_argsort else "sort_key_" ~ dtype ~ "(bitcast<" ~ dtype ~ ">(item))" }}; }
{{ merge_path_search("search_tile", "tile") }}
%% if run_length
{{ merge_path_search("search_runs", source) }}
var<workgroup> split_points: array<u32, 2>;
%% else
// Columns past the end of the row yield an item that sorts last.
fn load_item(row: u32, column: u32) -> {{ item_type }} {
  let value = {{ source }}(row * {{ layout.row_length }}u + min(column, {{ layout.row_length - 1 }}u));
  %% if is_argsort
  return vec2(select(0xffffffffu, sort_key_{{ dtype }}(value), column < {{ layout.row_length }}u), column);
  %% else
  return select({{ "0xffffffffu" if dtype == "u32" else "0x7fffffffu" }}, bitcast<u32>(value), column < {{ layout.row_length }}u);
  %% endif
}
%% endif
fn store_item(index: u32, item: {{ item_type }}) {
  {{ stores }}
}
// Merges two adjacent runs of the tile in place. This thread produces the items from `output_offset` on.
fn merge_in_tile(a_start: u32, a_count: u32, b_count: u32, output_offset: u32) {
  let b_start = a_start + a_count;
  let prefix_length = min(output_offset, a_count + b_count);
  let a_prefix_length = search_tile(a_start, a_count, b_start, b_count, prefix_length);
  var left = a_start + a_prefix_length;
  var right = b_start + prefix_length - a_prefix_length;
  var left_item = tile[min(left, {{ last_index }}u)];
  var right_item = tile[min(right, {{ last_index }}u)];
  %% for i in range(layout.items_per_thread)
  let takes_left{{ i }} = right >= b_start + b_count || (left < b_start && get_sort_key(left_item) <= get_sort_key(right_item));
  let item{{ i }} = select(right_item, left_item, takes_left{{ i }});
  %% if not loop.last
  left += u32(takes_left{{ i }});
  right += u32(!takes_left{{ i }});
  let next{{ i }} = tile[min(select(right, left, takes_left{{ i }}), {{ last_index }}u)];
  left_item = select(left_item, next{{ i }}, takes_left{{ i }});
  right_item = select(next{{ i }}, right_item, takes_left{{ i }});
  %% endif
  %% endfor
  workgroupBarrier();
  %% for i in range(layout.items_per_thread)
  tile[a_start + output_offset + {{ i }}u] = item{{ i }};
  %% endfor
  workgroupBarrier();
}
%% endmacro

%% macro locate_tile(layout)
let lane = tid % {{ layout.lanes }}u;
// Excess threads repeat the last tile, and store nothing.
let unclamped_tile_index = group * {{ layout.threads // layout.lanes }}u + tid / {{ layout.lanes }}u;
let tile_index = min(unclamped_tile_index, {{ layout.row_count * layout.tiles_per_row - 1 }}u);
let row = tile_index / {{ layout.tiles_per_row }}u;
let column = tile_index % {{ layout.tiles_per_row }}u * {{ layout.tile_size }}u;
let tile_offset = (tid - lane) * {{ layout.items_per_thread }}u;
%% endmacro

%% macro store_tile(layout)
if (tile_index == unclamped_tile_index) {
  %% for offset in range(0, layout.tile_size, layout.lanes)
  if (column + lane + {{ offset }}u < {{ layout.row_length }}u) { store_item(row * {{ layout.row_length }}u + column + lane + {{ offset }}u, tile[tile_offset + lane + {{ offset }}u]); }
  %% endfor
}
%% endmacro

%% macro sort_tile(layout)
{{ locate_tile(layout) }}
%% for i in range(layout.items_per_thread)
var item{{ i }} = load_item(row, column + lane * {{ layout.items_per_thread }}u + {{ i }}u);
%% endfor
// Odd-even transposition sort: swapping only adjacent items keeps it stable.
%% for phase in range(layout.items_per_thread)
%% for i in range(phase % 2, layout.items_per_thread - 1, 2)
if (get_sort_key(item{{ i + 1 }}) < get_sort_key(item{{ i }})) { let larger = item{{ i }}; item{{ i }} = item{{ i + 1 }}; item{{ i + 1 }} = larger; }
%% endfor
%% endfor
%% for i in range(layout.items_per_thread)
tile[tid * {{ layout.items_per_thread }}u + {{ i }}u] = item{{ i }};
%% endfor
workgroupBarrier();
for (var lanes = loop_start + 1u; lanes < {{ layout.lanes }}u; lanes *= 2u) {
  let merge_lane = tid & (2u * lanes - 1u);
  merge_in_tile((tid - merge_lane) * {{ layout.items_per_thread }}u, lanes * {{ layout.items_per_thread }}u, lanes * {{ layout.items_per_thread }}u, merge_lane * {{ layout.items_per_thread }}u);
}
{{ store_tile(layout) }}
%% endmacro

%% macro merge_runs(layout, source, run_length)
{{ locate_tile(layout) }}
let output_offset = column % {{ 2 * run_length }}u;
let merged_length = min({{ 2 * run_length }}u, {{ layout.row_length }}u - (column - output_offset));
let a_start = row * {{ layout.row_length }}u + column - output_offset;
let a_count = min({{ run_length }}u, merged_length);
let count = min({{ layout.tile_size }}u, merged_length - output_offset);
if (tid < 2u) { split_points[tid] = search_runs(a_start, a_count, a_start + a_count, merged_length - a_count, output_offset + tid * count); }
workgroupBarrier();
let a_item_count = split_points[1] - split_points[0];
let a_first = a_start + split_points[0];
let b_first = a_start + a_count + output_offset - split_points[0];
%% for offset in range(0, layout.tile_size, layout.lanes)
let index{{ loop.index0 }} = min(tid + {{ offset }}u, count - 1u);
tile[tid + {{ offset }}u] = {{ source }}[select(b_first - a_item_count, a_first, index{{ loop.index0 }} < a_item_count) + index{{ loop.index0 }}];
%% endfor
workgroupBarrier();
merge_in_tile(0u, a_item_count, count - a_item_count, tid * {{ layout.items_per_thread }}u);
{{ store_tile(layout) }}
%% endmacro

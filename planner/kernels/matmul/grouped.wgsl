{# The three dispatches of the grouped matmul. `panels` holds the number of panels, and then for each panel its expert,
   its row count and its assignments. #}

{# A stable counting sort with one thread per assignment. Every workgroup counts all assignments, so none waits for another. #}
%% macro sort_assignments(routing, panel_rows, threads, read_expert)
%% set tile_size = routing.sort_tiling.tile_rows * routing.assignments_per_row
let assignment_count = min(row_tile_count * {{ tile_size }}u, {{ routing.assignment_count }}u);
let first_assignment = group * {{ tile_size }}u;
for (var expert = tid; expert < {{ routing.expert_count }}u; expert += {{ threads }}u) {
  atomicStore(&expert_totals[expert], 0u);
  atomicStore(&earlier_counts[expert], 0u);
}
workgroupBarrier();
for (var assignment = tid; assignment < assignment_count; assignment += {{ threads }}u) {
  let expert = normalize_index({{ read_expert }}(assignment), {{ routing.expert_count }}i);
  atomicAdd(&expert_totals[expert], 1u);
  if (assignment < first_assignment) {
    atomicAdd(&earlier_counts[expert], 1u);
  } else if (assignment - first_assignment < {{ tile_size }}u) {
    tile_experts[assignment - first_assignment] = expert;
  }
}
workgroupBarrier();
if (tid < {{ tile_size }}u && first_assignment + tid < assignment_count) {
  let expert = tile_experts[tid];
  var rank = atomicLoad(&earlier_counts[expert]);
  for (var other = 0u; other < tid; other++) {
    rank += u32(tile_experts[other] == expert);
  }
  var first_panel = 0u;
  var panel_count = 0u;
  for (var other = loop_start; other < {{ routing.expert_count }}u; other++) {
    first_panel = select(first_panel, panel_count, other == expert);
    panel_count += (atomicLoad(&expert_totals[other]) + {{ panel_rows - 1 }}u) / {{ panel_rows }}u;
  }
  let header = 1u + (first_panel + rank / {{ panel_rows }}u) * {{ 2 + panel_rows }}u;
  panels[header + 2u + rank % {{ panel_rows }}u] = first_assignment + tid;
  if (rank % {{ panel_rows }}u == 0u) {
    panels[header] = expert;
    panels[header + 1u] = min(atomicLoad(&expert_totals[expert]) - rank, {{ panel_rows }}u);
  }
  if (first_assignment + tid == 0u) { panels[0] = panel_count; }
}
%% endmacro

{# The grid covers the largest possible number of panels. #}
%% macro multiply_panel(tile, main_loop)
let panel = group / {{ tile.column_tile_count }}u;
let column_tile = group % {{ tile.column_tile_count }}u;
if (panel < panels[0]) {
  let header = 1u + panel * {{ 2 + tile.rows }}u;
  let expert = panels[header];
  let valid_row_count = panels[header + 1u];
  {{ main_loop }}
}
%% endmacro

{# An empty row of the panel repeats its last assignment. #}
%% macro x_start(routing, panel_row, chunk_count)
{%- set assignment = "panels[header + 2u + min(" ~ panel_row ~ ", valid_row_count - 1u)]" -%}
vec2({{ assignment }} / {{ routing.assignments_per_row }}u, {% if routing.sums_assignments %}{{ assignment }} % {{ routing.assignments_per_row }}u * {{ chunk_count }}u{% else %}0u{% endif %})
{%- endmacro %}

%% macro store_results(tile, pool_offsets, partial_count)
workgroupBarrier();
for (var slot = tid; slot < valid_row_count * {{ tile.columns }}u; slot += {{ tile.threads }}u) {
  let assignment = panels[header + 2u + slot / {{ tile.columns }}u];
  let column = col0 + slot % {{ tile.columns }}u;
  if (column < {{ tile.total_columns }}u) {
    %% for offset in pool_offsets
    results[({{ loop.index0 * tile.total_rows }}u + assignment) * {{ tile.total_columns }}u + column] = {% for partial in range(partial_count) %}{{ " + " if partial }}tile[slot + {{ offset + partial * tile.rows * tile.columns }}u]{% endfor %};
    %% endfor
  }
}
%% endmacro

%% macro run_epilogue(tile, stages)
let row0 = group / {{ tile.column_tile_count }}u;
let col0 = group % {{ tile.column_tile_count }}u * {{ tile.columns }}u;
{{ stages }}
%% endmacro

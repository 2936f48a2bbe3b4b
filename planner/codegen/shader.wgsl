%% from "codegen/tlb_prefetch.wgsl" import declare_tlb_prefetch

%% macro entry_point(shader, grid, tlb_prefetch)
%% set grid_parameter = ", @builtin(num_workgroups) grid: vec3<u32>" if shader.has_dynamic_grid else ""
%% set row_tile_size = shader.workgroup_count // shader.row_tile_count
%% set has_loop_start = "loop_start" in shader.body or "loop_start" in shader.declarations
%% if has_loop_start and shader.hides_trip_counts
// Always 0. FXC takes seconds to simulate a loop whose trip count it can derive.
var<private> loop_start: u32 = 0u;
%% elif has_loop_start
const loop_start = 0u;
%% endif
@compute @workgroup_size({{ shader.workgroup_size }})
%% if shader.uses_subgroups
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(subgroup_id) subgroup_index: u32, @builtin(subgroup_size) subgroup_width: u32, @builtin(subgroup_invocation_id) subgroup_lane: u32{{ grid_parameter }}) {
  // Lane order need not match the local invocation index, so `tid` is derived from the subgroup.
  let tid = subgroup_index * subgroup_width + subgroup_lane;
%% else
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) tid: u32{{ grid_parameter }}) {
%% endif
%% if has_loop_start and shader.hides_trip_counts
  loop_start = id.z;
%% endif
%% if "run_time_zero" in shader.declarations
  run_time_zero = id.z;
%% endif
%% if shader.has_dynamic_grid
  // The dispatch launches only the row tiles that this run needs.
  let row_tile_count = min({{ "(grid.x - 1u)" if tlb_prefetch else "grid.x * grid.y" }} / {{ row_tile_size }}u, {{ shader.row_tile_count }}u);
%% elif shader.row_tiling
  const row_tile_count = {{ shader.row_tile_count }}u;
%% endif
%% set workgroup_count = "row_tile_count * %du" % row_tile_size if shader.has_dynamic_grid else "%du" % shader.workgroup_count
%% if tlb_prefetch
  {# An early return is not possible, because D3D12 rejects barriers after a return. #}
  if (id.x == {{ workgroup_count }}) {
    prefetch_tlb_entries(tid);
  } else {
    let group = id.x;
    {{ shader.body }}
  }
%% elif grid[1] == 1
  let group = id.x;
  {{ shader.body }}
%% else
  // The two-dimensional grid may have a few excess workgroups.
  let group = id.y * {{ "grid.x" if shader.has_dynamic_grid else "%du" % grid[0] }} + id.x;
  if (group < {{ workgroup_count }}) {
    {{ shader.body }}
  }
%% endif
}
{{ declare_tlb_prefetch(tlb_prefetch, shader.bindings | length) if tlb_prefetch }}
%% endmacro

%% macro function(signature, statements, result)
fn {{ signature }} {
  {{ statements }}
  return {{ result }};
}
%% endmacro

{# The loads are inside a branch, because a `select` after them would make the caller wait for memory. #}
%% macro padded_reader(name, statements, buffer, vec4_index, conditions)
fn {{ name }}(row: u32, chunk: u32) -> mat2x4<f32> {
  {{ statements }}
  var loaded = mat2x4<f32>();
  if ({{ conditions | join(" && ") or "true" }}) { loaded = mat2x4({{ buffer }}[{{ vec4_index }}], {{ buffer }}[{{ vec4_index.add(1) }}]); }
  return loaded;
}
%% endmacro

{# The type of a buffer that holds several arrays. `planes` lists the name, element type and length of each.
   D3D12 rejects an array dimension above 65,536, but never sees a struct that ends in a runtime-sized array. #}
%% macro planes_struct(name, planes)
struct {{ name }}_planes {
%% for plane_name, element_type, length in planes
  {{ plane_name }}: array<{{ element_type }}{% if not loop.last %}, {{ length }}{% endif %}>,
%% endfor
}
%% endmacro

{# The arrays are nested so that a thread's reads differ by constant offsets and share one bounds check. #}
%% macro layer_struct(name, element_type, width, count, byte_size)
struct {{ name }}_layer { @size({{ byte_size }}) rows: array<array<{{ element_type }}, {{ width }}>, {{ count }}> }
%% endmacro

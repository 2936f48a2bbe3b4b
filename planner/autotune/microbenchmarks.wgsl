{# Shaders that each saturate one resource of a device. See microbenchmarks.py. #}

%% macro microbenchmark(body, threads)
@group(0) @binding(0) var<storage, read> settings: array<u32>;
@group(0) @binding(1) var<storage, read> data: array<vec4<u32>>;
@group(0) @binding(2) var<storage, read_write> result: array<u32>;
%% if "tile" in body
var<workgroup> tile: array<vec4<u32>, 256>;
%% endif
@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>, @builtin(local_invocation_index) tid: u32) {
  {# On Metal, naga declares a temporary per operand of dot4I8Packed, and would declare one twice for a `let`. #}
  var mask = settings[1];
  let factor = bitcast<f32>(settings[2]);
  %% for k in range(8)
  var f{{ k }} = f32(tid + {{ k }}u);
  var u{{ k }} = tid * {{ 2 * k + 1 }}u + id.x;
  %% endfor
  %% if "tile" in body
  tile[tid % 256u] = vec4(u0, u1, u2, u3);
  workgroupBarrier();
  %% endif
  for (var round = 0u; round < settings[0]; round++) {
    %% for k in range(8)
    {{ body.format(k=k, j=(k + 1) % 8) }}
    %% endfor
  }
  // Never true, but the compiler cannot know that.
  if ((u0 ^ u1 ^ u2 ^ u3 ^ u4 ^ u5 ^ u6 ^ u7 ^ bitcast<u32>(f0 + f1 + f2 + f3 + f4 + f5 + f6 + f7)) == settings[3]) { result[0] = 1u; }
}
%% endmacro

{# Some compilers choose a smaller subgroup size for a shader with many live values. #}
%% macro subgroup_size_test(threads, live_value_count)
@group(0) @binding(0) var<storage, read_write> result: array<atomic<u32>>;
@compute @workgroup_size({{ threads }})
fn main(@builtin(subgroup_size) width: u32, @builtin(subgroup_id) subgroup: u32, @builtin(subgroup_invocation_id) lane_index: u32) {
  let tid = subgroup * width + lane_index;
  %% for k in range(live_value_count)
  var v{{ k }} = tid + {{ k }}u;
  %% endfor
  for (var round = 0u; round < width; round++) {
    %% for k in range(live_value_count)
    v{{ k }} = v{{ k }} * v{{ (k + 1) % live_value_count }} + round;
    %% endfor
  }
  var is_valid = tid < {{ threads }}u;
  for (var step = 1u; step < width; step *= 2u) { is_valid &= subgroupShuffleXor(tid, step) == (tid ^ step); }
  atomicMax(&result[0], select(1024u, 1024u / width, is_valid));
  atomicAdd(&result[1], {{ range(live_value_count) | map("string") | join(" ^ v") | replace("0", "v0", 1) }});
}
%% endmacro

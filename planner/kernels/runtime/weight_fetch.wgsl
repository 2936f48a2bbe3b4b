// Copies a weight from host memory to device memory.
@group(0) @binding(0) var<storage, read> weight: array<vec4<u32>>;
@group(0) @binding(1) var<storage, read_write> staging: array<vec4<u32>>;

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>, @builtin(local_invocation_index) tid: u32) {
  let first_index = (id.y * grid.x + id.x) * {{ threads * vectors_per_thread }}u + tid;
  %% for i in range(vectors_per_thread)
  let index{{ i }} = min(first_index + {{ i * threads }}u, arrayLength(&weight) - 1u);
  let words{{ i }} = weight[index{{ i }}];
  %% endfor
  %% for i in range(vectors_per_thread)
  staging[index{{ i }}] = words{{ i }};
  %% endfor
}

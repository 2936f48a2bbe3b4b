// Runs between two steps of a plan, and applies one of the earlier step's state updates.
@group(0) @binding(0) var<storage, read> next_state: array<u32>;
@group(0) @binding(1) var<storage, read_write> state: array<u32>;

@compute @workgroup_size({{ threads }})
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
  if (id.x < arrayLength(&state)) { state[id.x] = next_state[id.x]; }
}

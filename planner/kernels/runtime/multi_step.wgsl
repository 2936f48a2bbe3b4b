// Runs between two steps of a plan. `step_data` holds the index of the next step, followed by its input.
@group(0) @binding(0) var<storage, read> step_data: array<u32>;
@group(0) @binding(1) var<storage, read_write> varying_input: array<u32>;
@group(0) @binding(2) var<storage, read> output: array<u32>;
@group(0) @binding(3) var<storage, read_write> feedback_input: array<u32>;
@group(0) @binding(4) var<storage, read_write> outputs: array<u32>;

@compute @workgroup_size({{ threads }})
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
  let index = id.x;
  if (index < arrayLength(&varying_input)) { varying_input[index] = step_data[index + 1u]; }
  let output_length = arrayLength(&output);
  if (index < output_length) {
    feedback_input[index] = output[index];
    if (step_data[0] > 0u) { outputs[(step_data[0] - 1u) * output_length + index] = output[index]; }
  }
}

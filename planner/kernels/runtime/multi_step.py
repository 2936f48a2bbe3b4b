"""The kernels that pass each step's output and state to the next step within one submission."""

from planner.codegen.templating import render_template

WORKGROUP_SIZE = 256


def emit_multi_step_shader() -> str:
    return render_template("kernels/runtime/multi_step", threads=WORKGROUP_SIZE)


def emit_state_copy_shader() -> str:
    return render_template("kernels/runtime/state_copy", threads=WORKGROUP_SIZE)

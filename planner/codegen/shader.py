"""Builds a shader from its declarations and body, and emits its entry point and dispatch grid."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from planner.codegen.index_arithmetic import IndexExpression
from planner.codegen.templating import MAX_WORKGROUPS_PER_DIMENSION, compute_dispatch_grid, indent_wgsl, render_macro
from planner.fusion.groups import FusionGroup
from planner.layouts.quantization_formats import QUANT_FORMATS
from planner.layouts.storage import ACTIVATION_QUANT_FORMAT, get_plane_bytes, get_storage_format
from specs.ir.attributes import Check, KVCacheAttributes
from specs.ir.graph import DebugInfo, Node, strip_indices
from specs.support.integers import ceil_div

_MATH_DEPENDENCIES = {
    **dict.fromkeys(
        (
            "maximum_f32",
            "minimum_f32",
            "tanh_f32",
            "erf_f32",
            "log2_f32",
            "shifted_sine",
            "fmod",
            "arctan2_f32",
            "erfinv_f32",
        ),
        ("float_bits",),
    ),
    **dict.fromkeys(("log_f32", "power_f32"), ("log2_f32",)),
    **dict.fromkeys(("sin_f32", "cos_f32"), ("shifted_sine",)),
    **dict.fromkeys(("remainder_f32", "floor_divide_f32"), ("fmod",)),
}


class ScratchBuffer(NamedTuple):
    """A temporary buffer that the dispatches of one kernel variant share."""

    name: str
    bytes: int


STATUS = ScratchBuffer("status", 0)  # one buffer per plan, with a slot for each run-time check


class RowTiling(NamedTuple):
    """A tiling with one row tile per workgroup. The shader body reads the tile count from `row_tile_count`."""

    total_rows: int
    tile_rows: int


class Shader(NamedTuple):
    """The parts of one dispatch's shader, from which `emit_shader` generates the source."""

    declarations: str  # bindings, workgroup arrays and functions
    body: str  # may use `tid`, the thread index within the workgroup, and `group`, the workgroup index
    workgroup_count: int
    workgroup_size: int
    uses_subgroups: bool
    bindings: tuple[Node | ScratchBuffer, ...]
    writable: tuple[bool, ...]  # by binding
    checks: tuple[Check, ...]
    row_tiling: RowTiling | None
    has_dynamic_grid: bool = False  # whether a dispatch may launch only the first row tiles
    hides_trip_counts: bool = False  # whether `loop_start`, the 0 at which loops start, is unknown to the compiler
    role: str = "merge"  # the suffix of the kernel name for every dispatch but a variant's first

    @property
    def row_tile_count(self) -> int:
        return ceil_div(*self.row_tiling) if self.row_tiling else 1


class TlbPrefetch(NamedTuple):
    """An extra workgroup that reads one word from each page of some additional read-only bindings."""

    binding_count: int
    page_count: int  # per binding
    page_bytes: int


class EmittedShader(NamedTuple):
    source: str
    grid: tuple[int, int]
    writable: tuple[bool, ...]  # by binding, including those of the TLB prefetch


def emit_shader(shader: Shader, tlb_prefetch: TlbPrefetch | None = None) -> EmittedShader:
    """Generate the entry point and the dispatch grid of `shader`. `tlb_prefetch` requires a one-dimensional grid."""
    grid, writable = compute_dispatch_grid(shader.workgroup_count), shader.writable
    if tlb_prefetch:
        assert shader.workgroup_count < MAX_WORKGROUPS_PER_DIMENSION
        grid, writable = (shader.workgroup_count + 1, 1), (*writable, *[False] * tlb_prefetch.binding_count)
    entry_point = render_macro("codegen/shader", "entry_point", shader, grid, tlb_prefetch)
    return EmittedShader(indent_wgsl(f"{shader.declarations}\n{entry_point}"), grid, writable)


class ShaderBuilder:
    def __init__(self, group: FusionGroup, debug_info: Mapping[Node, DebugInfo]) -> None:
        self.group = group
        self.members = {node for fusion_node in group.fusion_nodes for node in fusion_node.members}
        # For each node in shared memory, a function from an element index to the WGSL that reads the element.
        self.shared_memory_readers: dict[Node, Callable[[IndexExpression], str]] = {}
        self.has_checks = any(fusion_node.has_checks for fusion_node in group.fusion_nodes)
        self._checks: dict[Check, str] = {}
        self._debug_info = debug_info
        self._identifiers: dict[object, str] = {}
        self._identifier_counts: dict[str, int] = {}
        self._array_lengths: dict[str, int] = {}
        self._bindings: dict[Node | ScratchBuffer, tuple[str, bool]] = {}
        self._declarations: dict[str, str] = {}

    def create_identifier(self, node: Node | str) -> str:
        """Return a unique identifier for `node`. Spec names are sanitized to ASCII letters and digits."""
        if isinstance(node, Node):
            debug_info = self._debug_info.get(node)
            node = strip_indices(debug_info.name).rpartition(".")[2] if debug_info else str(node.op)
        stem = re.sub(r"[^a-z0-9]+", "_", node.lower())[:24].strip("_")
        stem = stem if stem[:1].isalpha() else f"v{stem}"
        self._identifier_counts[stem] = self._identifier_counts.get(stem, 0) + 1
        return f"{stem}_{self._identifier_counts[stem]}"

    def get_identifier(self, node: Node, role: str) -> str:
        """Return the identifier of `node` in `role`, creating it on first use."""
        if (node, role) not in self._identifiers:
            self._identifiers[node, role] = f"{self.create_identifier(node)}_{role}"
        return self._identifiers[node, role]

    def declare_once(self, name: str, emit_declaration: Callable[[], str]) -> str:
        """Add the declaration that `emit_declaration` returns unless `name` is already declared. Return `name`."""
        if name not in self._declarations:
            self._declarations[name] = emit_declaration()
        return name

    def declare_helper(self, name: str) -> str:
        """Declare the macro `name` of helpers.wgsl, and return `name`."""
        return self.declare_once(name, lambda: render_macro("codegen/helpers", name))

    def declare_math(self, name: str) -> str:
        """Declare the function `name` of math.wgsl, with the functions that it calls. Return `name`."""
        for dependency in _MATH_DEPENDENCIES.get(name, ()):
            self.declare_math(dependency)
        return self.declare_once(name, lambda: render_macro("codegen/math", name))

    def declare_workgroup_array(self, name: str, element_type: str, length: int) -> str:
        """Declare a workgroup array. Redeclaring `name` grows the array to the larger `length`."""
        length = self._array_lengths[name] = max(length, self._array_lengths.get(name, 0))
        self._declarations[name] = f"var<workgroup> {name}: array<{element_type}, {length}>;"
        return name

    def declare_check(self, check: Check) -> str:
        """Return the variable that holds this thread's failure of `check`, until the shader ends."""
        self.bind_scratch(STATUS, "atomic<i32>", writable=True)
        name = self._checks[check] = f"failure{check.slot}"
        return self.declare_once(name, lambda: render_macro("codegen/runtime_checks", "declare_failure", name))

    def bind_recurrent_state(self, state_node: Node, element_type: str) -> str:
        return self._add_binding(
            state_node, self.get_identifier(state_node, "state"), f"array<{element_type}>", writable=True
        )

    def bind_scratch(self, scratch: ScratchBuffer, element_type: str, writable: bool) -> str:
        return self._add_binding(scratch, scratch.name, f"array<{element_type}>", writable)

    def bind_vector_output(self, output: Node, width: int) -> str:
        """Bind `output` as an array of vectors of `width` elements, each of which takes one store."""
        wgsl_type = f"array<vec{width}<{get_element_type(output)}>>"
        return self._add_binding(output, self.get_identifier(output, "out"), wgsl_type, writable=True)

    def bind_buffer(self, node: Node) -> str:
        """Bind the buffer of `node` in its storage format, and return the binding's name."""
        if node in self._bindings:
            return self._bindings[node][0]
        writable = node in self.group.outputs
        name, storage_format = self.get_identifier(node, "out" if writable else "in"), get_storage_format(node)
        if isinstance(cache := node.attributes, KVCacheAttributes) and (writable or not cache.is_gathered):
            wgsl_type = f"array<{get_cache_vector_type(node)}>"
        elif storage_format == ACTIVATION_QUANT_FORMAT:
            wgsl_type = self.declare_once(
                f"{name}_planes",
                lambda: render_macro("codegen/activation_quantization", "planes", name, node.size // 32, writable),
            )
        elif storage_format in QUANT_FORMATS:
            quant_format = QUANT_FORMATS[storage_format]
            plane_sizes = [get_plane_bytes(plane, node.size) for plane in quant_format.planes]
            self.declare_helper("Block")
            self.declare_once(
                storage_format, lambda: render_macro("codegen/dequantization", "dequantizer", quant_format, name)
            )
            wgsl_type = self.declare_once(
                f"{name}_planes",
                lambda: render_macro("codegen/dequantization", "planes", name, quant_format, plane_sizes),
            )
        else:
            element_type = get_element_type(node)
            wgsl_type = f"array<{element_type}>" if writable else f"array<vec4<{element_type}>>"
        return self._add_binding(node, name, wgsl_type, writable)

    def _add_binding(self, key: Node | ScratchBuffer, name: str, wgsl_type: str, writable: bool) -> str:
        access = "read_write" if writable else "read"
        self.declare_once(
            name, lambda: f"@group(0) @binding({len(self._bindings)}) var<storage, {access}> {name}: {wgsl_type};"
        )
        self._bindings[key] = name, writable
        return name

    def build(
        self,
        body: str,
        workgroup_count: int,
        workgroup_size: int,
        uses_subgroups: bool,
        *,
        functions: str = "",
        row_tiling: RowTiling | None = None,
    ) -> Shader:
        """Return the shader with `body`, the collected declarations and the additional `functions`."""
        declarations = sorted(self._declarations.values(), key=lambda text: not text.startswith(("@group", "var<")))
        if self._checks:
            body += render_macro("codegen/runtime_checks", "report_failures", self._checks)
        return Shader(
            declarations="\n".join([*declarations, functions]),
            body=body,
            workgroup_count=workgroup_count,
            workgroup_size=workgroup_size,
            uses_subgroups=uses_subgroups,
            bindings=tuple(self._bindings),
            writable=tuple(writable for _, writable in self._bindings.values()),
            checks=tuple(self._checks),
            row_tiling=row_tiling,
        )


def get_element_type(node: Node) -> str:
    """Return the WGSL type of one 32-bit word in the buffer of the unquantized `node`."""
    return {"F32": "f32", "I32": "i32"}.get(get_storage_format(node), "u32")


def get_cache_vector_type(cache: Node) -> str:
    """Return the WGSL type that holds eight values of `cache`."""
    return {"F32": "mat2x4<f32>", "F16": "vec4<u32>", "I8": "vec2<u32>"}[get_storage_format(cache)]

"""Renders WGSL templates. A template's name is its path within `planner`, without the suffix."""

import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from planner.version import compute_code_digest
from specs.ir.opcodes import Op
from specs.support.files import get_cache_directory, write_atomically
from specs.support.integers import ceil_div

MAX_WORKGROUPS_PER_DIMENSION = 65_535


class TemplateCache(jinja2.BytecodeCache):
    """An optional disk cache of compiled templates. Compiling them takes about as long as planning a small model."""

    def get_source_checksum(self, source: str) -> str:
        return super().get_source_checksum(f"{jinja2.__version__} {compute_code_digest()} {source}")

    def load_bytecode(self, bucket: jinja2.bccache.Bucket) -> None:
        with suppress(OSError, zlib.error):  # zlib's checksum detects corruption
            bucket.bytecode_from_string(zlib.decompress(self._get_path(bucket).read_bytes()))

    def dump_bytecode(self, bucket: jinja2.bccache.Bucket) -> None:
        with suppress(OSError):
            (path := self._get_path(bucket)).parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            write_atomically(path, zlib.compress(bucket.bytecode_to_string(), 1))

    def _get_path(self, bucket: jinja2.bccache.Bucket) -> Path:
        return get_cache_directory() / "templates" / bucket.key


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parents[1]),
        undefined=jinja2.StrictUndefined,
        line_statement_prefix="%%",
        auto_reload=False,
        bytecode_cache=TemplateCache(),
    )
    environment.globals["Op"] = Op
    return environment


def render_template(template_name: str, /, **values: Any) -> str:
    return _get_environment().get_template(f"{template_name}.wgsl").render(values)


def render_macro(template_name: str, macro_name: str, /, *args: Any, **values: Any) -> str:
    return str(getattr(_get_environment().get_template(f"{template_name}.wgsl").module, macro_name)(*args, **values))


def compute_dispatch_grid(workgroup_count: int) -> tuple[int, int]:
    """Return a (width, height) grid of at least `workgroup_count` workgroups within the per-dimension limit."""
    height = ceil_div(workgroup_count, MAX_WORKGROUPS_PER_DIMENSION)
    return ceil_div(workgroup_count, height), height


def indent_wgsl(source: str) -> str:
    """Indent `source` by brace depth, with a blank line between top-level declarations, for users to read."""
    lines: list[str] = []
    depth = 0
    for line in filter(None, map(str.strip, source.splitlines())):
        starts_declaration = depth == 0 and line.startswith(("fn ", "struct ", "@compute", "// "))
        if starts_declaration and lines and not lines[-1].startswith(("// ", "@compute")):
            lines.append("")
        lines.append("  " * (depth - line.startswith("}")) + line)
        depth += line.count("{") - line.count("}")
    return "\n".join(lines) + "\n"

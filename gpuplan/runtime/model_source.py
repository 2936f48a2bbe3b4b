"""Resolves a model name to a spec and an optional checkpoint. For fast startup, this does not import the planner."""

import ast
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from executors.locking import synchronized
from gpuplan.support.console import log_message
from specs.binding.binder import bind_batch, bind_spec, infer_sizes, read_param
from specs.binding.entry_points import find_entry_point
from specs.binding.model_registry import find_bundled_spec, validate_architecture
from specs.ir.batch_metadata import PAGE_SIZE, BatchShape
from specs.ir.graph import Shape
from specs.parser.params import override_params
from specs.parser.spec_parser import read_spec
from specs.parser.syntax_tree import ENCODER_ENTRY_POINT, Spec
from specs.support.errors import UserError, suggest_name

if TYPE_CHECKING:
    from specs.checkpoints.checkpoint import Checkpoint
    from specs.checkpoints.hub_reference import HubReference

DEFAULT_DIM_SIZE = 1024
DEFAULT_TEXT_TOKENS = 128


class ModelSource(NamedTuple):
    spec: Spec
    checkpoint: "Checkpoint | None"

    def resolve_sizes(self, dims: Mapping[str, int]) -> dict[str, int]:
        """Return `dims` plus defaults for the other sizes. Encoders and classifiers default to one text or image."""
        spec, checkpoint = self
        for size_name in dims.keys() - set(spec.size_names):
            raise UserError(f"the spec has no size '{size_name}'.{suggest_name(size_name, spec.size_names)}")
        sizes = dict.fromkeys(spec.size_names, DEFAULT_DIM_SIZE)
        if checkpoint and (spec.takes_text_batches or spec.is_classifier):
            token_count = min(DEFAULT_TEXT_TOKENS, read_param(spec, checkpoint, "max_length") or DEFAULT_TEXT_TOKENS)
            declaration, default_shape = (
                (spec.inputs["pixels"], (1,)) if spec.is_classifier else (spec.inputs["tokens"], (1, token_count))
            )
            axis_names = [ast.unparse(axis.tree) for axis in declaration.shape]
            sizes |= {name: length for name, length in zip(axis_names, default_shape, strict=False) if name in sizes}
        return sizes | dict(dims)

    def validate_spec(self, dims: Mapping[str, int] | None, shapes: Mapping[str, Shape] | None) -> None:
        """Bind the spec to raise its errors, if it is a language model or `dims` or `shapes` determine its sizes."""
        spec, checkpoint = self
        if spec.is_language_model:
            encoder_length = PAGE_SIZE * bool(spec.encoded_names)
            batch = BatchShape(1, 1, PAGE_SIZE, page_count=1, state_slot_count=2, encoder_length=encoder_length)
            bind_batch(spec, checkpoint, batch)
        elif shapes is not None and shapes.keys() == spec.inputs.keys():
            real_shapes = {name: shape + (2,) * spec.inputs[name].is_complex for name, shape in shapes.items()}
            bind_spec(spec, checkpoint, infer_sizes(spec, real_shapes))
        elif dims is not None:
            bind_spec(spec, checkpoint, self.resolve_sizes(dims))


def is_spec_path(source: str | Path) -> bool:
    return Path(source).suffix.lower() in (".yaml", ".yml")


def get_model_name(source: str | Path) -> str:
    """Return the last component of a path or hub id. For a hub URL, return its GGUF file's or repository's name."""
    if reference := _parse_remote_source(source):
        suffix = f":{reference.quantization}" if reference.quantization else ""
        return Path(reference.path if reference.is_gguf_file else reference.repo).name + suffix
    return Path(source).name or str(source)


def _parse_remote_source(source: str | Path) -> "HubReference | None":
    from specs.checkpoints.hub_reference import parse_hub_reference

    return parse_hub_reference(source) if isinstance(source, str) and not Path(source).expanduser().exists() else None


def read_model_source(
    source: str | Path, spec: str | Path | None, params: Mapping[str, Any] | None = None
) -> ModelSource:
    """Read the spec, with `params` overriding its own, and open the checkpoint."""
    if not isinstance(params, Mapping | None):
        raise UserError(f"params must be a mapping, as in {{'steps': 10}}, got {type(params).__name__}")
    parsed_spec, checkpoint = _open_model_source(source, spec)
    return ModelSource(synchronized(override_params)(parsed_spec, params or {}), checkpoint)


def _open_model_source(source: str | Path, spec: str | Path | None) -> ModelSource:
    """Open the checkpoint and the spec. `RUNTIME_LOCK` is held only for parsing, as a download can take minutes."""
    if is_spec_path(source):
        if spec:
            raise UserError(f"--spec requires a checkpoint as the model, got the spec file {source}")
        return ModelSource(synchronized(read_spec)(Path(source).expanduser()), None)
    custom_spec = synchronized(read_spec)(Path(spec).expanduser()) if spec else None
    from specs.checkpoints.loader import open_checkpoint

    checkpoint = open_checkpoint(source, None if custom_spec else synchronized(validate_architecture))
    parsed_spec = custom_spec or synchronized(find_bundled_spec)(checkpoint)
    if checkpoint.format == "gguf" and ENCODER_ENTRY_POINT in parsed_spec.entry_points:
        checkpoint = _attach_projector(source, parsed_spec, checkpoint)
    return ModelSource(parsed_spec, checkpoint)


def _attach_projector(source: str | Path, spec: Spec, checkpoint: "Checkpoint") -> "Checkpoint":
    """Return `checkpoint` with the best projector file beside it that `spec` accepts, if there is one."""
    from specs.checkpoints.projector import find_projector_files, merge_projector

    if reference := _parse_remote_source(source):
        from specs.checkpoints.hub.resolver import fetch_projector

        try:
            fetch_projector(reference, checkpoint.path)
        except UserError as error:
            log_message(f"{error} Without it, the model reads only text.")
    for projector in find_projector_files(checkpoint):
        merged = merge_projector(checkpoint, projector)
        if merged and synchronized(find_entry_point)(spec, merged, ENCODER_ENTRY_POINT):
            return merged
    return checkpoint

"""The syntax tree of a spec: its declarations, before binding to a checkpoint or to sizes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from specs.ir.graph import DType
from specs.ir.image_spans import IMAGE_INPUT_PREFIX, IMAGE_MASK_INPUT, ROTARY_POSITIONS_INPUT
from specs.parser.expressions import Expression
from specs.support.errors import SourceLocation

SPEC_FORMAT_VERSION = 1
ENCODER_ENTRY_POINT = "encoder"  # of a language model; it runs once per input of a request
PEAK_POWER_ENTRY_POINT = "peak_power"
CHECKPOINT_FORMATS = ("gguf", "hf")
LIBRARY_DIRECTORY = Path(__file__).parents[1] / "library"
PARTS_DIRECTORY = LIBRARY_DIRECTORY / "parts"
MODEL_SPECS_DIRECTORY = Path(__file__).parents[1] / "models"


@dataclass(frozen=True)
class ParamDeclaration:
    """A value from the checkpoint's metadata: that of the first key present, otherwise the default."""

    metadata_keys: Mapping[str, tuple[str, ...]]  # by file format
    default: Expression | None
    one_of: tuple[str, ...]
    location: SourceLocation


@dataclass(frozen=True)
class WeightDeclaration:
    """A checkpoint's tensor. Each `*` in its name is an index supplied by the spec, as in `wq[layer]`.

    A `#` is the index along the first axis, for checkpoints that store one tensor per index.
    """

    shape: Expression
    tensor_names: Mapping[str, tuple[str, ...]]  # by file format
    default: Expression | None
    required: Expression | None  # if true, the default does not apply
    transposed_formats: tuple[str, ...]  # the formats that store it with its axes reversed
    location: SourceLocation


@dataclass(frozen=True)
class InputDeclaration:
    dtype: DType
    shape: tuple[Expression, ...]
    location: SourceLocation
    is_complex: bool = False  # `c64[N]` is declared as f32[N, 2], which is how NumPy stores it


@dataclass(frozen=True)
class StateDeclaration:
    """A value that is initialized to zeros and overwritten after each call."""

    type: InputDeclaration
    next: Expression
    location: SourceLocation


@dataclass(frozen=True)
class BlockDeclaration:
    name: str
    parameters: Mapping[str, Expression | None]  # with their defaults
    body: Mapping[str, Expression]  # in topological order
    result: Expression
    location: SourceLocation


@dataclass(frozen=True)
class UnsupportedVariant:
    """Checkpoints that a spec rejects: those whose metadata has all the values in `conditions`."""

    conditions: Mapping[str, str]  # by metadata key; "null" matches an absent key
    reason: str


@dataclass(frozen=True)
class CheckpointMapping:
    """How one checkpoint format stores this architecture."""

    architectures: tuple[str, ...] = ()
    required_names: tuple[str, ...] = ()  # tensors or metadata keys that tell apart models of one architecture
    metadata_section: str = ""  # the metadata object that is searched first for the params' keys
    prefixes: tuple[str, ...] = ()  # optional prefixes of the tensor names
    ignore_patterns: tuple[str, ...] = ()  # patterns of tensors that the model does not need
    unsupported: tuple[UnsupportedVariant, ...] = ()
    accepts_peft: bool = False  # whether the matrices equal those of the hf format, apart from `interleaved_weights`
    # (weight, param) pairs: in each run of that many rows, this format interleaves the two halves of the hf format's
    interleaved_weights: tuple[tuple[str, str], ...] = ()
    entry_prefixes: tuple[str, ...] = ()  # an entry point's own `prefixes`; their layers shadow those of the others


Declaration = Expression | ParamDeclaration | WeightDeclaration | InputDeclaration | StateDeclaration | BlockDeclaration


@dataclass(frozen=True)
class EntryPoint:
    """A further graph over a spec's checkpoint. Its declarations replace the spec's of the same names."""

    declarations: Mapping[str, Declaration]
    outputs: Mapping[str, SourceLocation]
    prefixes: tuple[str, ...]  # of tensor names, tried before the spec's


@dataclass(frozen=True, eq=False)
class Spec:
    path: Path
    imports: tuple[Spec, ...]
    checkpoint_mappings: Mapping[str, CheckpointMapping]
    outputs: Mapping[str, SourceLocation]
    hints: tuple[str, ...]
    section_locations: Mapping[str, SourceLocation]
    entry_points: Mapping[str, EntryPoint]
    step_outputs: tuple[str, ...] = ("logits",)  # the values that a language model's step returns
    referenced_paths: tuple[Path, ...] = ()  # all files that it imports or includes, except bundled ones
    # `link_declarations` sets the rest.
    declarations: Mapping[str, Declaration] = field(default_factory=dict)  # in topological order
    dependencies: Mapping[str, frozenset[str]] = field(default_factory=dict)  # the names that each one references
    inputs: Mapping[str, InputDeclaration] = field(default_factory=dict)
    size_names: tuple[str, ...] = ()  # the names in the inputs' shapes that are bound at run time
    encoded_names: tuple[str, ...] = ()  # the encoder's outputs that cross-attention reads; they are not in `inputs`

    @property
    def is_bundled(self) -> bool:
        return self.path.parent in (LIBRARY_DIRECTORY, MODEL_SPECS_DIRECTORY)

    @property
    def image_input_names(self) -> list[str]:
        """The inputs of a language model that receive rows of its vision tower's outputs."""
        return [name for name in self.inputs if name.startswith(IMAGE_INPUT_PREFIX) and IMAGE_MASK_INPUT in self.inputs]

    @property
    def optional_input_names(self) -> set[str]:
        """The inputs that any language model may declare beside `tokens`."""
        return {"positions", ROTARY_POSITIONS_INPUT, IMAGE_MASK_INPUT, *self.image_input_names}

    @property
    def is_language_model(self) -> bool:
        return "logits" in self.outputs and self.inputs.keys() - self.optional_input_names == {"tokens"}

    @property
    def is_encoder(self) -> bool:
        return set(self.inputs) == {"tokens", "lengths"} and "embeddings" in self.outputs

    @property
    def is_reranker(self) -> bool:
        return set(self.inputs) - {"token_types"} == {"tokens", "lengths"} and "scores" in self.outputs

    @property
    def takes_text_batches(self) -> bool:
        return self.is_encoder or self.is_reranker

    @property
    def is_transcriber(self) -> bool:
        return self.is_language_model and PEAK_POWER_ENTRY_POINT in self.entry_points

    @property
    def is_classifier(self) -> bool:
        return set(self.inputs) == {"pixels"} and "probabilities" in self.outputs

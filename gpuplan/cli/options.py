"""The arguments that several commands share."""

import ast
import json
import re
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from specs.support.errors import UserError

ModelArgument = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A GGUF file, a Hugging Face directory, a hub id (org/repo@revision:Q4_K_M) or URL, or a spec.",
    ),
]
DeviceOption = Annotated[
    str | None, Option("--device", metavar="NAME|INDEX|numpy", help="See `gpuplan devices`. A,B splits the model.")
]
TokensOption = Annotated[int | None, Option("--tokens", help="Tokens in the step. By default one for each sequence.")]
DepthOption = Annotated[int, Option("--depth", "-d", help="Tokens that are already in the context.")]
SequencesOption = Annotated[int, Option("--sequences", help="Number of concurrent sequences.")]
DimsOption = Annotated[
    list[str] | None,
    Option("--dim", metavar="NAME=N", help="A run-time size of the spec. By default 1024, or a model's usual one."),
]
EncoderOption = Annotated[
    bool, Option("--encoder", help="Take a language model's encoder or vision tower, instead of its step.")
]
MaxTokensOption = Annotated[int | None, Option("--max-tokens", "-n", help="By default, until the model stops.")]
TemperatureOption = Annotated[float | None, Option("--temp", help="0 is greedy. By default the model's, or 0.8.")]
TopKOption = Annotated[int | None, Option("--top-k", help="0 disables it. By default the model's, or 40.")]
TopPOption = Annotated[float | None, Option("--top-p", help="1 disables it. By default the model's, or 0.95.")]
MinPOption = Annotated[float | None, Option("--min-p", help="0 disables it. By default the model's, or 0.05.")]
RepeatPenaltyOption = Annotated[
    float | None, Option("--repeat-penalty", help="Above 1, penalizes earlier tokens. By default the model's, or 1.")
]
SystemOption = Annotated[str | None, Option("--system", "-s", metavar="TEXT", help="The system prompt.")]
SeedOption = Annotated[int | None, Option("--seed", help="By default a random one.")]
OutputSyntaxOption = Annotated[
    Path | None,
    Option("--output-syntax", metavar="FILE", help="How the model writes reasoning and calls. By default detected."),
]
InputsOption = Annotated[
    list[str] | None, Option("--input", metavar="NAME=FILE", help="A .npy, .npz or .safetensors file.")
]


def read_text(file: Path | None = None) -> str:
    """Return the UTF-8 text of `file`, or of standard input if `file` is None."""
    try:
        return (file.read_bytes() if file else sys.stdin.buffer.read()).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{file or 'standard input'} is not UTF-8 text; save it as UTF-8") from None


def parse_dims(assignments: Sequence[str] | None) -> dict[str, int]:
    sizes = {}
    for assignment in assignments or ():
        name, _, length = assignment.partition("=")
        try:
            sizes[name.strip()] = int(length)
        except ValueError:
            raise UserError(f"cannot parse --dim {assignment}; expected NAME=INTEGER, such as N=1024") from None
    return sizes


def parse_params(assignments: Sequence[str] | None) -> dict[str, Any]:
    params = {}
    for assignment in assignments or ():
        name, _, text = map(str.strip, assignment.partition("="))
        try:
            params[name] = _parse_literal(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise UserError(
                f"cannot parse --param {assignment}; expected NAME=VALUE with a number, a word, a quoted string or a "
                "list, such as steps=10"
            ) from None
    return params


def _parse_literal(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    if re.fullmatch(r"(?!True$|False$|None$)[^\W\d][\w.-]*", text):
        return text
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(text)

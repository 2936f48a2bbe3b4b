"""The model loading options, shared by every command that loads a model."""

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from gpuplan.cli import options
from gpuplan.support.per_device import parse_per_device_values
from specs.support.errors import DeviceError, UserError

if TYPE_CHECKING:
    from gpuplan.api.model import Model

Command = Callable[..., None]
SPECULATION_OPTIONS = ("speculate", "draft")


class Precision(StrEnum):
    auto = "auto"
    exact = "exact"


class CacheType(StrEnum):
    auto = "auto"
    int8 = "int8"


class Speculation(StrEnum):
    auto = "auto"
    off = "off"


class Quantization(StrEnum):
    q8_0 = "q8_0"
    q4_0 = "q4_0"


@dataclass(frozen=True)
class ModelOptions:
    """The command-line form of the arguments of `load`."""

    source: options.ModelArgument
    spec: Annotated[Path | None, Option(metavar="FILE", help="A spec, overriding the checkpoint's bundled one.")] = None
    params: Annotated[
        list[str] | None, Option("--param", metavar="NAME=VALUE", help="Override a param of the spec.")
    ] = None
    lora: Annotated[Path | None, Option(metavar="PATH", help="A LoRA adapter: a PEFT directory or a GGUF file.")] = None
    device: options.DeviceOption = None
    context: Annotated[int | None, Option(metavar="N", help="Context length in tokens. By default the model's.")] = None
    precision: Annotated[Precision, Option(help="exact rounds nothing below f32.")] = Precision.auto
    quantize: Annotated[Quantization | None, Option(case_sensitive=False, help="Quantize float weights.")] = None
    cache_type: Annotated[CacheType, Option(help="int8 halves the KV cache, at lower precision.")] = CacheType.auto
    memory_limit: Annotated[str | None, Option(metavar="4GB", help="Memory limit per device.")] = None
    speculate: Annotated[
        Speculation | None, Option(help="Speculative decoding. auto, the default, drafts when that is faster.")
    ] = None
    draft: Annotated[str | None, Option(metavar="MODEL", help="A smaller model that drafts tokens.")] = None
    hints: Annotated[
        list[str] | None, Option("--hint", metavar="HINT", help="A planner hint: 'use(layer.down, threads=256)'.")
    ] = None
    plan: Annotated[Path | None, Option(metavar="FILE", help="Replay the choices that `explain --save` wrote.")] = None

    def to_load_arguments(self) -> dict[str, Any]:
        arguments = {name: value for name, value in vars(self).items() if value is not None}
        if self.params is not None:
            arguments["params"] = options.parse_params(self.params)
        return {name: value.value if isinstance(value, StrEnum) else value for name, value in arguments.items()}

    def load_model(
        self,
        dims: Mapping[str, int] | None = None,
        inputs: Mapping[str, Any] | None = None,
        *,
        needs_device: bool = True,
    ) -> "Model":
        """Load the model. Validate a user-supplied spec first, with `dims` or `inputs`, to report errors early."""
        from gpuplan.runtime.model_source import is_spec_path, read_model_source

        if self.spec or is_spec_path(self.source):
            shapes = None if inputs is None else {name: array.shape for name, array in inputs.items()}
            read_model_source(self.source, self.spec, options.parse_params(self.params)).validate_spec(dims, shapes)
        if needs_device:
            _start_device(self.device)
        from gpuplan import load

        return load(**self.to_load_arguments())


def add_model_options(*excluded_names: str) -> Callable[[Command], Command]:
    """Return a decorator that exposes a command's first parameter, a `ModelOptions`, as one Typer option per field.

    The fields in `excluded_names` are omitted.
    """

    def decorate_command(command: Command) -> Command:
        source, *model_parameters = [
            parameter for name, parameter in signature(ModelOptions).parameters.items() if name not in excluded_names
        ]
        _, *command_parameters = signature(command).parameters.values()

        @wraps(command)
        def call_command(**arguments: Any) -> None:
            model_options = ModelOptions(
                **{parameter.name: arguments.pop(parameter.name) for parameter in (source, *model_parameters)}
            )
            command(model_options, **arguments)

        all_parameters = [
            parameter.replace(kind=Parameter.KEYWORD_ONLY)
            for parameter in (source, *command_parameters, *model_parameters)
        ]
        call_command.__signature__ = Signature(all_parameters)  # type: ignore[attr-defined]
        call_command.__annotations__ = {parameter.name: parameter.annotation for parameter in all_parameters}
        return call_command

    return decorate_command


def _start_device(device_names: str | None) -> None:
    """Initialize the drivers of `device_names` in a background thread, overlapping imports and tokenizer loading."""
    from executors.webgpu.adapters import find_adapter
    from executors.webgpu.device import get_shared_gpu

    def open_adapters() -> None:
        with suppress(UserError, DeviceError):  # they are raised again when the device is needed
            for name in parse_per_device_values(device_names):
                if str(name).lower() != "numpy" and (adapter := find_adapter(name)):
                    get_shared_gpu(adapter)

    threading.Thread(target=open_adapters).start()

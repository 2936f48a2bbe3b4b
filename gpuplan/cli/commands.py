"""Registers the commands. Each imports its dependencies lazily, so that `--help` is fast."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated

import typer

from gpuplan.cli import batch, chat, devices, encoders, perplexity, plans, run, serve, transcribe
from gpuplan.cli.exit_handling import exit_on_error


@contextmanager
def _handle_failures() -> Iterator[None]:
    if os.name == "posix" and sys.stderr is sys.__stderr__:  # skip if a caller of `main` replaced stderr
        from gpuplan.cli.abort_handler import install_abort_handler

        with suppress(OSError):  # no writable temporary directory
            install_abort_handler()
    with exit_on_error():
        yield


app = typer.Typer(
    help="Specify a computation in YAML. An optimizer plans it for the available GPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"gpuplan {version('gpuplan')}")
        raise typer.Exit


@app.callback()
def _add_global_options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


for _command in (
    run.run,
    chat.chat,
    serve.serve,
    encoders.embed,
    encoders.rerank,
    transcribe.transcribe,
    batch.batch,
    plans.explain,
    run.bench,
    perplexity.perplexity,
    plans.tune,
    plans.check,
    run.tokenize,
    devices.devices,
    devices.calibrate,
    devices.selftest,
):
    # Typer would report a broken pipe as a failure, so errors are handled before they reach Typer.
    app.command()(_handle_failures()(_command))

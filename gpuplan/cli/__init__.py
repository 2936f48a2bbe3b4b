"""The `gpuplan` command."""

from gpuplan.cli.exit_handling import configure_standard_streams, exit_on_error, exit_on_interrupt
from specs.support.garbage_collection import defer_first_collection


def main() -> None:
    with exit_on_interrupt():
        defer_first_collection()
        configure_standard_streams()
        with exit_on_error():
            from gpuplan.cli.commands import app  # imported here to handle Ctrl-C during imports

            app(prog_name="gpuplan")

"""The `serve` command."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from gpuplan.cli import options
from gpuplan.cli.model_options import ModelOptions, add_model_options
from gpuplan.server.address import API_KEY_ENV_VAR, ListenAddress
from gpuplan.support.byte_sizes import parse_bytes
from gpuplan.support.console import log_message
from specs.support.errors import UserError


@add_model_options()
def serve(
    model_options: ModelOptions,
    host: Annotated[str, Option(help="A non-loopback address requires an API key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 selects a free port.")] = 8000,
    api_key: Annotated[str | None, Option(envvar=API_KEY_ENV_VAR, help="The key that clients must send.")] = None,
    allow_host: Annotated[list[str] | None, Option(metavar="NAME", help="An additional allowed Host header.")] = None,
    allow_origin: Annotated[list[str] | None, Option(metavar="ORIGIN", help="A web UI that may send requests.")] = None,
    output_syntax: options.OutputSyntaxOption = None,
    parallel: Annotated[int, Option(help="Maximum concurrent sequences.")] = 16,
    queue: Annotated[int, Option(min=0, help="Maximum queued sequences.")] = 256,
    cache_tokens: Annotated[int | None, Option(help="Shared KV cache size. By default it grows.")] = None,
    no_prefix_reuse: Annotated[bool, Option("--no-prefix-reuse", help="Disable prefix caching.")] = False,
    prefix_memory: Annotated[
        str | None, Option(metavar="SIZE", help="Host memory for cached prefixes. By default 1/4 of it, up to 8GB.")
    ] = None,
    prefix_cache: Annotated[
        Path | None, Option(metavar="DIRECTORY", help="Keep cached prefixes there, across restarts.")
    ] = None,
    prefix_cache_size: Annotated[str, Option(metavar="SIZE", help="The limit of that directory.")] = "32GB",
) -> None:
    """Serve a model over HTTP, to OpenAI and Anthropic clients."""
    try:
        import llguidance  # noqa: F401 (report a missing dependency at startup)

        from gpuplan.engine.config import DEFAULT_MEMORY_BYTES, PrefixStoreConfig
        from gpuplan.server.app import Server
        from gpuplan.server.services import ServingConfig
    except ModuleNotFoundError as error:
        raise UserError(f"the server requires {error.name}: pip install 'gpuplan[serve]'") from None

    if prefix_cache and no_prefix_reuse:
        raise UserError("--prefix-cache cannot be combined with --no-prefix-reuse")
    prefix_store = PrefixStoreConfig(
        parse_bytes(prefix_memory or DEFAULT_MEMORY_BYTES, "--prefix-memory"),
        prefix_cache,
        parse_bytes(prefix_cache_size, "--prefix-cache-size"),
    )
    config = ServingConfig(parallel, queue, cache_tokens, not no_prefix_reuse, output_syntax, prefix_store)
    address = ListenAddress(host, port, api_key, allow_host or (), allow_origin or ())
    with address.socket:
        model = model_options.load_model()
        server = Server(model, address, config)
        log_message(f"Serving {model.name} at {address.url}/v1")
        with suppress(KeyboardInterrupt):
            server.serve_forever()
